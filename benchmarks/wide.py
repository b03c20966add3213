"""Time every other job at a small size and at ten times that, to show what grows faster than it should.

    python -m semint.benchmarks.wide [RUN]

With a training run's folder, it also times export, inversion and training.
"""

import io
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ..calibration import krcps, rcps
from ..calibration.data.generated import generate
from ..calibration.data.samples import Purpose
from ..runtime import load
from .timing import interleave

Line = tuple[str, str, float]
"""The job, its size, and milliseconds."""


def _once(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def _command(*arguments: object) -> float:
    command = [sys.executable, "-m", "semint.cli", *map(str, arguments)]
    return _once(lambda: subprocess.run(command, check=True, capture_output=True))


def _serving() -> Iterator[Line]:
    with load("road") as model:
        scenes = [sample.pixels for sample in generate(model.bundle, 100, 0, Purpose.SAMPLE, ["clean"])]
        calls: dict[tuple[str, str], Callable[[], object]] = {}
        for size in ((608, 342), (1920, 1080)):
            frame = np.asarray(Image.fromarray(scenes[0]).resize(size))
            planar = np.concatenate([frame[..., 0], frame[::2, :, 1]])
            calls["predict, RGB array", str(size)] = partial(model.predict, frame)
            calls["predict, BGR array", str(size)] = partial(model.predict, frame, layout="bgr")
            calls["predict, NV12 array", str(size)] = partial(model.predict, planar, layout="nv12")
        for size in ((1280, 960), (4032, 3024)):
            noise = np.random.default_rng(0).integers(0, 12, (*size[::-1], 3), np.uint8)
            file = io.BytesIO()
            Image.fromarray(np.asarray(Image.fromarray(scenes[0]).resize(size)) // 8 * 7 + noise).save(
                file, "JPEG", quality=90
            )
            calls["predict, JPEG", f"{size}, {file.tell() / 1e6:.1f} MB"] = partial(
                model.predict, file.getvalue()
            )
        for copies in (1, 10):
            calls["predict_batch", str(100 * copies)] = partial(model.predict_batch, scenes * copies)
        timings = interleave({str(key): lambda i, call=call: call() for key, call in calls.items()}, 0.5)
        yield from sorted(((*key, timings[str(key)].p50) for key in calls), key=lambda line: line[0])


def _arrays() -> Iterator[Line]:
    rng = np.random.default_rng(0)
    for shape in ((512, 4096), (5120, 4096), (5000, 9088)):
        truth = rng.standard_normal(shape, np.float32) * rng.uniform(0.1, 2, shape[1]).astype(np.float32)
        point = rng.standard_normal(shape, np.float32) / 20
        arrays = truth, point, point - 0.5, point + 0.5
        for method in (rcps, krcps):
            tracemalloc.start()
            method(*arrays)
            peak = tracemalloc.get_traced_memory()[1] / truth.nbytes
            tracemalloc.stop()
            times = [_once(partial(method, *arrays)) for _ in range(3)]
            yield method.__name__, f"{shape}, peak {peak:.2f} inputs", float(np.median(times))


def _commands(folder: Path) -> Iterator[Line]:
    for n in (1000, 10_000):
        data = folder / f"sample{n}"
        yield "semint sample", str(n), _command("sample", "road", "-n", n, "--out", data)
        yield "semint predict --json", f"{n} files", _command("predict", "road", data, "--json")
        yield (
            "semint calibrate, 5 engines",
            str(n),
            _command("calibrate", "road", "-n", n, "--out", folder / f"bundle{n}"),
        )


def _training(run: Path, folder: Path) -> Iterator[Line]:
    for scale in (1, 10):
        yield (
            "semint export",
            f"-n {500 * scale}",
            _command("export", run, "-n", 500 * scale, "--out", folder / f"export{scale}"),
        )
        clean = folder / f"clean{scale}"
        _command("sample", folder / "export1", "-n", 6 * scale, "--corruption", "clean", "--out", clean)
        yield (
            "semint invert",
            f"{6 * scale} pictures",
            _command("invert", run, clean, "--out", folder / f"inverted{scale}"),
        )
        # The difference between two runs leaves out start-up.
        short, long = (
            _command(
                "train",
                "fast",
                "--out",
                folder / f"run{scale}-{steps}",
                "--set",
                "generator.steps=1",
                "--set",
                f"encoder.steps={steps}",
                "--set",
                f"encoder.batch={16 * scale}",
            )
            for steps in (5, 45)
        )
        yield "a training step, fast preset", f"batch {16 * scale}", (long - short) / 40


def main(run: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        parts = [_serving(), _arrays(), _commands(Path(folder))]
        for part in parts if run is None else [*parts, _training(Path(run), Path(folder))]:
            for job, size, milliseconds in part:
                print(f"{job:30} {size:34} {milliseconds:10.2f} ms", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
