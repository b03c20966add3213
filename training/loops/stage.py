"""The resumable optimisation loop that every training stage uses."""

import io
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.optim import Optimizer

from ...runtime.bundle.atomic import write_file
from ...runtime.errors import CheckpointError
from ...runtime.progress import track
from .devices import device, rank, training_stream
from .optimisers import can_capture, restore, set_rate
from .settings import Schedule
from .steps import Descent, Replayed, Step

_CHECK_EVERY = 100  # steps. Reading the loss makes the host wait for the device.
log = logging.getLogger(__name__)


def _rate_share(schedule: Schedule, step: int) -> float:
    if not schedule.decay:
        return 1.0
    warm_up = min(100, schedule.steps / 10)
    return min(1.0, (step + 1) / warm_up, (1 - step / schedule.steps) / schedule.decay)


def _check_finite(*tensors: Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise CheckpointError("the loss is no longer finite: lower `rate`, and train into a new folder")


class Stage:
    """One stage of a run, which saves its state to `checkpoint` every `seconds`.

    `done` counts the finished steps on the device, for a step that changes as training goes on.
    """

    def __init__(self, checkpoint: Path, seed: int, seconds: float) -> None:
        self.checkpoint = checkpoint
        self.seed = seed
        self.seconds = seconds
        self.done = torch.zeros((), dtype=torch.int64, device=device())

    def minimise(
        self, schedule: Schedule, network: nn.Module, loss: Step, between: Callable[[], None] | None = None
    ) -> None:
        """Train one network, which is on the device, on the loss of a fresh batch."""
        descent = Descent(network, schedule)
        self.run(schedule, network, [descent.optimizer], lambda: descent(loss), between=between)

    def run(
        self,
        schedule: Schedule,
        state: nn.Module,
        optimizers: Sequence[Optimizer],
        step: Step,
        occasional: Sequence[tuple[int, Step]] = (),
        between: Callable[[], None] | None = None,
    ) -> None:
        """Take the steps not yet done, and after every so many, each `occasional` one.

        `state` holds all that a checkpoint needs but the optimisers. A lone process on a GPU
        replays the steps as CUDA graphs, if its optimisers allow that. `between` is never captured: it
        runs before each step, and may copy new data into the tensors that the step reads.
        """
        name = self.checkpoint.stem
        start = self._resume(state, optimizers)
        numbers = range(start, schedule.steps)
        with training_stream() as stream:
            if stream is not None and not dist.is_initialized() and all(map(can_capture, optimizers)):
                step = Replayed(step, stream)
                occasional = [(every, Replayed(other, stream)) for every, other in occasional]
            total = torch.zeros((), device=device())
            saved_at = time.monotonic()
            saved_step = start
            for number in (
                numbers if rank() else track(numbers, f"Training the {name}", schedule.steps, start)
            ):
                # Seeded by step, so that a resumed run does not repeat its first batches.
                torch.manual_seed(np.random.default_rng([self.seed, number, rank()]).integers(1 << 62))
                self.done.fill_(number)
                for optimizer in optimizers:
                    set_rate(optimizer, schedule.rate * _rate_share(schedule, number))
                if between is not None:
                    between()
                total += step()
                for every, other in occasional:
                    if number % every == 0:
                        other()
                done = number + 1
                if done % _CHECK_EVERY == 0:
                    _check_finite(total)
                if rank() == 0 and (time.monotonic() - saved_at >= self.seconds or done == schedule.steps):
                    _check_finite(total, *state.parameters())
                    count = done - saved_step
                    rate = (done - saved_step) / (time.monotonic() - saved_at)
                    message = "%s: step %d of %d, loss %.4g, %.3g steps a second"
                    log.info(message, name, done, schedule.steps, total.item() / count, rate)
                    self._save(done, state, optimizers)
                    total = total.zero_()
                    saved_at = time.monotonic()
                    saved_step = done

    def _save(self, step: int, state: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        file = io.BytesIO()
        states = [optimizer.state_dict() for optimizer in optimizers]
        torch.save({"step": step, "module": state.state_dict(), "optimizers": states}, file)
        write_file(self.checkpoint, file.getvalue())

    def _resume(self, state: nn.Module, optimizers: Sequence[Optimizer]) -> int:
        if not self.checkpoint.exists():
            return 0
        try:
            saved = torch.load(self.checkpoint, "cpu", weights_only=True)
            state.load_state_dict(saved["module"])
            for optimizer, averages in zip(optimizers, saved["optimizers"], strict=True):
                restore(optimizer, averages)
        except Exception as error:  # torch raises many types for a damaged archive
            raise CheckpointError(f"{self.checkpoint} is damaged: delete it to restart this stage") from error
        log.info("%s: resuming at step %d", self.checkpoint.stem, saved["step"])
        return saved["step"]
