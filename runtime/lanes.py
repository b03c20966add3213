"""How a CPU's threads are spent on an encoder.

A small network's layers end too soon to be worth dividing among threads. So one frame may be quickest on one
thread, and many frames on two runners that work side by side, each on frames of its own.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .backends.engines import Engine
from .bundle.folder import Bundle
from .bundle.graphs import Runner
from .inputs.frames import Pixels
from .inputs.side import Rows
from .worker import Worker

Frames = Callable[[int, int, Worker | None], Sequence[Pixels] | Pixels]
"""Makes the frames from a start to a stop, with a worker's help if one is free."""

LANE_BATCH = 4
"""The batch size of each of the two runners."""

_BRIEF = 0.0005
"""Seconds on one thread. Below this, a second saved under a fifth back to back, and nothing after a pause."""
_TRIALS = 10
_SMALL = 3e10
"""A graph's bytes times its frame's pixels, which a convolutional network's work follows. `road` in int8 has 2e10."""


def may_be_brief(bundle: Bundle, engine: Engine) -> bool:
    """Whether one thread is worth trying, which costs a second compilation if it proves slow."""
    rules = bundle.manifest.preprocessing
    file = bundle.manifest.files.get(engine.file("encoder"))
    return not engine.on_gpu and file is not None and file.size * rules.height * rules.width <= _SMALL


def is_brief(runner: Runner) -> bool:
    for _ in range(_TRIALS):
        start = time.perf_counter()
        runner.run()
        if time.perf_counter() - start <= _BRIEF:
            return True
    return False


def worth_running(count: int, brief: bool) -> int:
    """How many rows to run for `count` frames. For a `brief` network, padding costs less than further runs."""
    left_over = count % (2 * LANE_BATCH)
    if brief and left_over >= LANE_BATCH - 1:
        return count + -count % LANE_BATCH
    return count


def run_batch(runner: Runner, frames: Sequence[Pixels] | Pixels, inputs: Rows | None) -> NDArray[Any]:
    """Up to one batch. The output is in the runner's buffer."""
    if isinstance(frames, np.ndarray):
        runner.input[: len(frames)] = frames
    else:
        np.concatenate(frames, out=runner.input[: len(frames)].reshape(-1, *frames[0].shape[1:]))
    if inputs is not None:
        runner.side_inputs[: len(frames)] = inputs
    return runner.run()[: len(frames)]


def run_side_by_side(
    runners: Sequence[Runner],
    worker: Worker,
    count: int,
    frames: Frames,
    inputs: Rows | None,
) -> tuple[NDArray[Any], list[Pixels]]:
    """The outputs and the frames of `count` rows. Each lane makes its own frames."""
    starts = iter(range(0, count, LANE_BATCH))
    made: list[Any] = [None] * count
    outputs: list[Any] = [None] * math.ceil(count / LANE_BATCH)

    def lane(runner: Runner) -> None:
        for start in starts:
            stop = min(start + LANE_BATCH, count)
            batch = frames(start, stop, None)
            own = None if inputs is None else inputs[start:stop]
            outputs[start // LANE_BATCH] = run_batch(runner, batch, own).copy()
            made[start:stop] = batch

    worker.both(lambda: lane(runners[0]), lambda: lane(runners[1]))
    return np.concatenate(outputs), made
