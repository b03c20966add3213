"""One engine's encoder at each batch size, each with the calibration that holds for it."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import chain, islice, tee
from typing import Any, NamedTuple, cast

import numpy as np

from .backends.engines import Engine
from .bundle.folder import Bundle
from .bundle.graphs import BATCH, BATCHES, Runner
from .errors import CalibrationError, EngineWarning, SemintError
from .guarantee.calibrated import Calibrated
from .inputs.batches import TURN, Pair
from .inputs.device_frames import FrameRunner
from .inputs.frames import Pixels, Region
from .inputs.images import ImageLike
from .inputs.layouts import Layout
from .result import Result
from .turns import Turns


class Encoder(NamedTuple):
    runner: Runner
    calibrated: Calibrated


def _remedy(bundle: Bundle, engine: Engine, threads: int | None) -> str:
    """The command that calibrates this engine here."""
    data = "" if bundle.manifest.promise.source == "generated" else " --data DIR"
    if engine.backend == "tensorrt":
        return f"`semint build {bundle.label} --out DEPLOYED --precision {engine.precision}{data}`"
    options = f"{engine.options}{f' --threads {threads}' if threads else ''}{data}"
    return f"`semint calibrate {bundle.label} {options}{' --out BUNDLE' if bundle.built_in else ''}`"


def open_encoder(bundle: Bundle, engine: Engine, threads: int | None, batch: int = 1) -> Encoder:
    """A batch may run on other kernels than a single frame, so each size must reproduce its own probes."""
    engine.describe()
    entry, remedy = engine.calibration(bundle.manifest, batch), _remedy(bundle, engine, threads)
    if entry is None:
        raise CalibrationError(f"the bundle has no calibration for {engine}: run {remedy}")
    calibrated = Calibrated(bundle, entry)
    runner = engine.open(bundle, "encoder", threads, batch)
    if not calibrated.reproduced_by(runner):
        runner.close()
        raise CalibrationError(
            f"{engine} gives other outputs here than when it was calibrated ({entry.version}): run {remedy}"
        )
    return Encoder(runner, calibrated)


class Encoders:
    """Frames to results. Batch sizes other than 1 are opened when they are first needed."""

    def __init__(self, bundle: Bundle, engine: Engine, threads: int | None) -> None:
        self.single = open_encoder(bundle, engine, threads)
        self._bundle, self._engine, self._threads = bundle, engine, threads
        self._sizes: dict[int, Encoder | None] = {1: self.single}
        self.gpu = cast(FrameRunner, self.single.runner) if engine.on_gpu else None
        self._turns = Turns()

    def _opened(self, batch: int) -> Encoder | None:
        if batch not in self._sizes:
            try:
                self._sizes[batch] = open_encoder(self._bundle, self._engine, self._threads, batch)
            except SemintError as error:
                self._sizes[batch] = None
                message = f"batches of {batch} run at another size, which is slower, because {error}"
                warnings.warn(message, EngineWarning, stacklevel=5)
        return self._sizes[batch]

    def _best(self, count: int) -> Encoder:
        """For the next of `count` frames. Padding a batch costs a GPU little, and a CPU the full price."""
        padded = [size for size in BATCHES if size >= count] if self.gpu else []
        sizes = padded + [size for size in reversed(BATCHES) if size <= count]
        return next(filter(None, map(self._opened, sizes)))

    def one(self, frame: Pixels) -> Result:
        runner, calibrated = self.single
        with self._turns:
            runner.input[0] = frame
            output = runner.run()[0].copy()
        return calibrated.result(output, frame)

    def many(self, frames: Iterable[Pixels]) -> list[Result]:
        """`frames` may be advanced during a turn, so it must not run the user's code."""
        frames, results = iter(frames), list[Result]()
        waiting = list(islice(frames, BATCH))
        while waiting:
            with self._turns:
                runner, calibrated = self._best(len(waiting))
                part, waiting = waiting[: len(runner.input)], waiting[len(runner.input) :]
                if self.gpu and len(part) == BATCH:  # further frames are prepared while these run
                    rows, kept = tee(chain(part, islice(frames, TURN - BATCH)))
                    outputs, part = cast(FrameRunner, runner).run_rows(rows), list(kept)
                else:
                    np.concatenate(part, out=runner.input[: len(part)].reshape(-1, *part[0].shape[1:]))
                    outputs = runner.run()[: len(part)].copy()
            results += calibrated.results(outputs, part)
            waiting += islice(frames, BATCH - len(waiting))
        return results

    def on_gpu(
        self,
        image: Any,
        regions: Sequence[Region | None],
        mask: ImageLike | None,
        layout: Layout,
        stream: int | None,
    ) -> list[Result]:
        """For a frame that `gpu` takes, and one region or more."""
        with self._turns:
            runner, calibrated = self._best(len(regions))
            outputs, frames = cast(FrameRunner, runner).run_frame(image, mask, layout, regions, stream)
        return calibrated.results(outputs, frames)

    def many_on_gpu(self, pairs: Sequence[Pair], layout: Layout, region: Region | None) -> list[Result]:
        """For frames in GPU memory, with their masks."""
        results: list[Result] = []
        while waiting := pairs[len(results) : len(results) + BATCH]:
            with self._turns:
                runner, calibrated = self._best(len(waiting))
                gpu, (image, mask) = cast(FrameRunner, runner), waiting[0]
                if len(runner.input) == 1:
                    outputs, frames = gpu.run_frame(image, mask, layout, [region])
                else:
                    outputs, frames = gpu.run_frames(waiting, layout, region)
            results += calibrated.results(outputs, frames)
        return results

    def warm(self, batches: bool, shapes: Sequence[tuple[int, ...]], layout: Layout) -> None:
        with self._turns:
            for runner, _ in filter(None, map(self._opened, BATCHES if batches else (1,))):
                for shape in shapes if self.gpu else ():
                    cast(FrameRunner, runner).warm(shape, layout)

    def close(self) -> None:
        def free() -> None:
            for runner, _ in filter(None, self._sizes.values()):
                runner.close()

        self._turns.close(free)
