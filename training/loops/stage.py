"""The resumable optimisation loop that every training stage uses."""

import io
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytorch_optimizer
import torch
from torch import Tensor, nn

from ...runtime.bundle.atomic import write_file
from ...runtime.errors import CheckpointError
from ...runtime.progress import track
from ..config import Schedule
from .devices import average, rank

log = logging.getLogger(__name__)


def make_optimizer(
    parameters: Iterable[nn.Parameter], schedule: Schedule, momentum: float = 0.9
) -> torch.optim.Optimizer:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if schedule.optimizer == "soap":
        return pytorch_optimizer.SOAP(
            trained,
            schedule.rate,
            (0.95, 0.99),
            weight_decay=0,
            precondition_frequency=20,
            max_precondition_dim=512,
        )
    if schedule.optimizer == "muon":
        groups = [
            {"params": [p for p in trained if (p.ndim > 1) == muon], "use_muon": muon}
            for muon in (True, False)
        ]
        return pytorch_optimizer.Muon(groups, schedule.rate, weight_decay=0.05, use_adjusted_lr=True)
    if schedule.optimizer == "ranger":
        # Without this option the library's first five steps go uphill.
        return pytorch_optimizer.Ranger(trained, schedule.rate, degenerated_to_sgd=True)
    return torch.optim.Adam(trained, schedule.rate, betas=(momentum, 0.99))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    """Take one step down `loss`, and return its value."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    value = loss.detach()
    average([value, *(parameter.grad for parameter in parameters if parameter.grad is not None)])
    if not value.isfinite():
        raise CheckpointError("the loss is no longer finite: lower `rate`, and train into a new folder")
    optimizer.step()
    return value.item()


def _rate_share(schedule: Schedule, step: int) -> float:
    if not schedule.decay:
        return 1.0
    warm_up = min(100, schedule.steps / 10)
    return min(1.0, (step + 1) / warm_up, (1 - step / schedule.steps) / schedule.decay)


@dataclass(frozen=True)
class Stage:
    """One stage of a run, which saves its state to `checkpoint` every `seconds`."""

    checkpoint: Path
    seed: int
    seconds: float

    def run(
        self,
        schedule: Schedule,
        module: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        take_step: Callable[[int, np.random.Generator], float],
    ) -> None:
        """Call `take_step(step, rng)`, which returns a loss, for each step not yet done."""
        name = self.checkpoint.stem
        start = self._resume(module, optimizers)
        saved, losses = time.monotonic(), []
        steps = range(start, schedule.steps)
        for step in steps if rank() else track(steps, f"Training the {name}", schedule.steps, start):
            # Seeded by step, so that a resumed run does not repeat its first batches.
            rng = np.random.default_rng([self.seed, step, rank()])
            torch.manual_seed(rng.integers(1 << 62))
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = schedule.rate * _rate_share(schedule, step)
            losses.append(take_step(step, rng))
            if rank() == 0 and (time.monotonic() - saved >= self.seconds or step + 1 == schedule.steps):
                self._save(step + 1, module, optimizers)
                log.info("%s: step %d of %d, loss %.4g", name, step + 1, schedule.steps, np.mean(losses))
                saved, losses = time.monotonic(), []

    def _save(self, step: int, module: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        file = io.BytesIO()
        states = [optimizer.state_dict() for optimizer in optimizers]
        torch.save({"step": step, "module": module.state_dict(), "optimizers": states}, file)
        write_file(self.checkpoint, file.getvalue())

    def _resume(self, module: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> int:
        if not self.checkpoint.exists():
            return 0
        try:
            state = torch.load(self.checkpoint, "cpu", weights_only=True)
            module.load_state_dict(state["module"])
            for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
        except Exception as error:  # torch raises many types for a damaged archive
            raise CheckpointError(f"{self.checkpoint} is damaged: delete it to restart this stage") from error
        log.info("%s: resuming at step %d", self.checkpoint.stem, state["step"])
        return state["step"]
