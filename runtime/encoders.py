"""One engine's encoder at each batch size, each with the calibration that holds for it."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, tee
from typing import Any, NamedTuple, cast

import numpy as np

from .backends.engines import Engine, thread_count
from .bundle.folder import Bundle
from .bundle.graphs import BATCH, BATCHES, Runner
from .errors import CalibrationError, EngineWarning, SemintError
from .guarantee.calibrated import Calibrated
from .guarantee.intervals import Floats
from .inputs.batches import BLOCK, Pair, with_rows
from .inputs.device_frames import FrameRunner, Prepared
from .inputs.frames import Pixels, Region
from .inputs.images import ImageLike
from .inputs.layouts import Layout
from .inputs.preprocess import Regions
from .inputs.side import Rows
from .lanes import LANE_BATCH, Frames, is_brief, may_be_brief, run_batch, run_side_by_side, worth_running
from .lock import EngineLock
from .result import Result
from .worker import Worker


class Encoder(NamedTuple):
    runner: Runner
    calibrated: Calibrated


def _remedy(bundle: Bundle, engine: Engine, threads: int | None) -> str:
    """The command that calibrates this engine here."""
    data = "" if bundle.manifest.promise.source == "generated" else " --data DIR"
    if engine.backend == "tensorrt":
        return f"`semint build {bundle.label} --out DEPLOYED --precision {engine.precision}{data}`"
    command = f"semint calibrate {bundle.label} {engine.options}"
    if threads:
        command += f" --threads {threads}"
    out = " --out BUNDLE" if bundle.built_in else ""
    return f"`{command}{data}{out}`"


def open_encoder(bundle: Bundle, engine: Engine, threads: int | None, batch: int = 1) -> Encoder:
    """A batch may run on other kernels than a single frame, so each size must reproduce its own probes."""
    engine.describe()
    entry = engine.calibration(bundle.manifest, batch)
    remedy = _remedy(bundle, engine, threads)
    if entry is None:
        raise CalibrationError(f"the bundle has no calibration for {engine}: run {remedy}")
    calibrated = Calibrated(bundle, entry)
    if batch == 1 and thread_count(threads) > 1 and may_be_brief(bundle, engine):
        runner = engine.open(bundle, "encoder", 1)
        if is_brief(runner) and calibrated.reproduced_by(runner):
            return Encoder(runner, calibrated)
        runner.close()
    runner = engine.open(bundle, "encoder", threads, batch)
    if not calibrated.reproduced_by(runner):
        runner.close()
        raise CalibrationError(
            f"{engine} gives other outputs here than when it was calibrated ({entry.version}): run {remedy}"
        )
    return Encoder(runner, calibrated)


def _unzipped(prepared: Iterable[Prepared]) -> tuple[Sequence[Pixels], Rows | None]:
    frames, inputs = zip(*prepared, strict=True)
    return frames, None if inputs[0] is None else np.array(inputs)


def _sliced(frames: Sequence[Pixels], start: int, stop: int, _: Worker | None) -> Sequence[Pixels]:
    return frames[start:stop]


class Encoders:
    """Frames to results. Batch sizes other than 1 are opened when they are first needed."""

    def __init__(self, bundle: Bundle, engine: Engine, threads: int | None) -> None:
        self.single = open_encoder(bundle, engine, threads)
        self.gpu = cast(FrameRunner, self.single.runner) if engine.on_gpu else None
        self._open = partial(open_encoder, bundle, engine)
        self._threads = threads
        count = thread_count(threads)
        self.worker = Worker() if count > 1 else None
        self._lane_threads = 0 if engine.on_gpu or count % 2 else count // 2
        self._brief = may_be_brief(bundle, engine) and is_brief(self.single.runner)
        self._lanes: list[Encoder] | None = None
        self._sizes: dict[int, Encoder | None] = {1: self.single}
        self._lock = EngineLock()

    def _opened(self, batch: int) -> Encoder | None:
        if batch not in self._sizes:
            try:
                self._sizes[batch] = self._open(self._threads, batch)
            except SemintError as error:
                self._sizes[batch] = None
                message = f"batches of {batch} run at another size, which is slower, because {error}"
                warnings.warn(message, EngineWarning, stacklevel=5)
        return self._sizes[batch]

    def _side_by_side(self) -> list[Encoder]:
        """Two encoders with half a CPU's threads each, which take the place of the largest batch, or else none."""
        if self._lanes is None:
            opened: list[Encoder] = []

            def open_lane() -> None:
                with suppress(SemintError):  # bf16 rounds otherwise on other threads, and may fail its probes
                    opened.append(self._open(self._lane_threads, LANE_BATCH))

            if self._lane_threads and self.worker is not None:
                self.worker.both(open_lane, open_lane)
            self._lanes = opened if len(opened) == 2 else []
        return self._lanes

    def _best(self, count: int) -> list[Encoder]:
        """For the next of `count` frames. Padding a batch costs a GPU little, and a CPU nearly the full price."""
        count = worth_running(count, self._brief)
        if count >= 2 * LANE_BATCH and (lanes := self._side_by_side()):
            return lanes
        if self._brief and count >= LANE_BATCH and (lanes := self._side_by_side()):
            return lanes[:1]  # which spares compiling a third
        padded = [size for size in BATCHES if size >= count] if self.gpu else []
        sizes = padded + [size for size in reversed(BATCHES) if size <= count]
        return [next(filter(None, map(self._opened, sizes)))]

    def one(self, frame: Pixels, inputs: Rows | None = None) -> Result:
        runner, calibrated = self.single
        with self._lock:
            runner.input[0] = frame
            if inputs is not None:
                runner.side_inputs[0] = inputs
            output = runner.run()[0].copy()
        return calibrated.result(output, frame, inputs)

    def _run(
        self, encoders: list[Encoder], count: int, frames: Frames, inputs: Rows | None
    ) -> tuple[Floats, Sequence[Pixels] | Pixels, Rows | None]:
        """The outputs, frames and inputs of as many of `count` rows as `encoders` take."""
        runners = [encoder.runner for encoder in encoders]
        if len(runners) == 1:
            count = min(count, len(runners[0].input))
            inputs = None if inputs is None else inputs[:count]
            batch = frames(0, count, self.worker)
            return run_batch(runners[0], batch, inputs).copy(), batch, inputs
        if worth_running(count, self._brief) % (2 * LANE_BATCH):  # an odd batch would leave one lane idle
            count -= count % (2 * LANE_BATCH)
        inputs = None if inputs is None else inputs[:count]
        return *run_side_by_side(runners, cast(Worker, self.worker), count, frames, inputs), inputs

    def many(self, prepared: Iterable[Prepared]) -> list[Result]:
        """`prepared` may be advanced under the lock, so it must not run the user's code."""
        prepared = iter(prepared)
        results: list[Result] = []
        waiting = list(islice(prepared, BATCH))
        while waiting:
            with self._lock:
                encoders = self._best(len(waiting))
                runner, calibrated = encoders[0]
                if self.gpu and len(runner.input) == len(waiting) == BATCH:
                    # Further frames are prepared while these run.
                    rows, kept = tee(chain(waiting, islice(prepared, BLOCK - BATCH)))
                    outputs = cast(FrameRunner, runner).run_rows(rows)
                    frames, inputs = _unzipped(kept)
                else:
                    ready, inputs = _unzipped(waiting)
                    outputs, frames, inputs = self._run(encoders, len(ready), partial(_sliced, ready), inputs)
            results += calibrated.results(outputs, frames, inputs)
            del waiting[: len(outputs)]
            waiting += islice(prepared, BATCH - len(waiting))
        return results

    def regions(self, regions: Regions, inputs: Rows | None) -> list[Result]:
        """Each batch of boxes is resized by the thread that will run it."""
        if self.gpu:
            return self.many(with_rows(regions, inputs))
        results: list[Result] = []
        while (done := len(results)) < len(regions):
            count = min(len(regions) - done, BLOCK)
            with self._lock:
                encoders = self._best(count)
                own = None if inputs is None else inputs[done:]
                ran = self._run(encoders, count, regions.after(done).frames, own)
            results += encoders[0].calibrated.results(*ran)
        return results

    def on_gpu(
        self,
        image: Any,
        regions: Sequence[Region | None],
        mask: ImageLike | None,
        layout: Layout,
        stream: int | None,
        inputs: Rows | None,
    ) -> list[Result]:
        """For a frame that `gpu` takes, and one region or more."""
        with self._lock:
            runner, calibrated = self._best(len(regions))[0]
            outputs, frames = cast(FrameRunner, runner).run_frame(
                image, mask, layout, regions, stream, inputs
            )
        return calibrated.results(outputs, frames, inputs)

    def many_on_gpu(
        self, pairs: Sequence[Pair], layout: Layout, region: Region | None, inputs: Rows | None
    ) -> list[Result]:
        """For frames in GPU memory, with their masks."""
        results: list[Result] = []
        while (done := len(results)) < len(pairs):
            with self._lock:
                runner, calibrated = self._best(min(len(pairs) - done, BATCH))[0]
                gpu = cast(FrameRunner, runner)
                part = slice(done, done + len(runner.input))
                own = None if inputs is None else inputs[part]
                if len(runner.input) == 1:
                    outputs, frames = gpu.run_frame(*pairs[done], layout, [region], None, own)
                else:
                    outputs, frames = gpu.run_frames(pairs[part], layout, region, own)
            results += calibrated.results(outputs, frames, own)
        return results

    def warm(self, batches: bool, shapes: Sequence[tuple[int, ...]], layout: Layout) -> None:
        with self._lock:
            for runner, _ in (self._best(count)[0] for count in (BATCHES if batches else (1,))):
                for shape in shapes if self.gpu else ():
                    cast(FrameRunner, runner).warm(shape, layout)

    def close(self) -> None:
        def free() -> None:
            for runner, _ in filter(None, [*self._sizes.values(), *(self._lanes or ())]):
                runner.close()
            if self.worker is not None:
                self.worker.close()

        self._lock.close(free)
