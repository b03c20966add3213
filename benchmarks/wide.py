"""Time every other job at a small size and at ten times that, to show what grows faster than it should.

    python -m semint.benchmarks.wide [RUN]

With a generator run's folder, it also times the jobs that need PyTorch: export, inversion, training and wrap.
"""

import io
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from ..calibration import krcps, rcps
from ..data.generated import generate
from ..data.samples import Purpose
from ..runtime import load
from ..runtime.bundle.folder import Bundle
from ..runtime.inputs.frames import Pixels
from ..runtime.inputs.video import video_writer
from .timing import Call, interleave
from .workload import Workload

Line = tuple[str, str, float]
"""The job, its size, and milliseconds."""

_SCALES = (1, 10)


def _once(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def _command(*arguments: object) -> float:
    command = [sys.executable, "-m", "semint.cli", *map(str, arguments)]
    start, done = time.perf_counter(), subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"semint {arguments[0]} failed: {done.stderr}")
    return 1000 * (time.perf_counter() - start)


def _jpeg(scene: Pixels, size: tuple[int, int]) -> bytes:
    """With a sensor's noise, so that it has a photo's size."""
    noise, file = np.random.default_rng(0).integers(0, 12, (*size[::-1], 3), np.uint8), io.BytesIO()
    pixels = np.asarray(Image.fromarray(scene).resize(size)) // 8 * 7 + noise
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return file.getvalue()


def _serving() -> Iterator[Line]:
    with load("road").warm() as model:
        scenes = [sample.pixels for sample in generate(model.bundle, 100, 0, Purpose.SAMPLE, ["clean"])]
        calls: dict[tuple[str, str], Call] = {}

        def add(job: str, size: object, call: Callable[..., object], *arguments: object) -> None:
            calls[job, str(size)] = lambda i: call(*arguments)

        for size in ((608, 342), (1920, 1080)):
            for layout in ("rgb", "nv12", "yuyv"):
                calls[f"predict, {layout}", str(size)] = Workload.of(model.bundle, size, layout).on(model)
            frame = Workload.of(model.bundle, size).image(0)
            add("predict, with a mask", size, model.predict, frame, np.tri(*size[::-1], dtype=bool))
            add("predict, PIL image", size, model.predict, Image.fromarray(frame))
        for size in ((1280, 960), (4032, 3024)):
            add("predict, JPEG", size, model.predict, _jpeg(scenes[0], size))
        for scale in _SCALES:
            boxes = Workload.of(model.bundle, (1920, 1080), boxes=8 * scale)
            calls["predict_regions, 1080p", f"{8 * scale} boxes"] = boxes.on(model)
            add("predict_batch", 100 * scale, model.predict_batch, scenes * scale)
            add("stream", 100 * scale, lambda frames: list(model.stream(frames)), scenes * scale)
        timings = interleave({str(key): call for key, call in calls.items()}, 0.4)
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
    scene = np.asarray(Image.fromarray(Bundle.open("road").probes()[0, ..., :3]).resize((1280, 720)))
    clean = "--corruption", "clean", "--without", "all"  # no occluders, which a wrapped model cannot read
    for scale, frame in zip(_SCALES, ("608x342", "1920x1080"), strict=False):
        n, data, video = 500 * scale, folder / f"sample{scale}", folder / f"drive{scale}.mp4"
        yield (
            "semint sample",
            str(n),
            _command("sample", "road", "-n", n, *clean, "--out", data),
        )
        yield "semint predict --json", f"{n} files", _command("predict", "road", data, "--json")
        calibrating = "calibrate", "road", "-n", n, "--out", folder / f"bundle{scale}"
        yield "semint calibrate, CPU engines", str(n), _command(*calibrating)
        with video_writer(video) as add:
            for i in range(60 * scale):
                add(i / 30, np.roll(scene, 4 * i, 1))
        yield (
            "semint predict, 720p video",
            f"{60 * scale} frames",
            _command("predict", "road", video, "--json"),
        )
        freezing = "freeze", "road", "--frame", frame, "--out", folder / f"frozen{scale}.onnx"
        yield "semint freeze", frame, _command(*freezing)


def _foreign_model(file: Path) -> None:
    """A small convolutional network with one output, as a user would export it."""
    import torch
    from torch import nn

    from ..export.quiet import quiet

    stages = [(nn.Conv2d(*widths, 3, 2, 1), nn.ReLU()) for widths in ((3, 16), (16, 32), (32, 64), (64, 64))]
    network = nn.Sequential(*chain(*stages), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1))
    with quiet():
        torch.onnx.export(network.eval(), (torch.rand(1, 3, 128, 128),), file, verbose=False)


def _labelled(folder: Path) -> Iterator[Line]:
    """On the folders that `_commands` wrote. A few steps leave what grows with the folder: reading it."""
    _foreign_model(folder / "foreign.onnx")
    for scale in _SCALES:
        data, run, rows = folder / f"sample{scale}", folder / f"labelled{scale}", f"{500 * scale} rows"
        training = "train", data, "--factor", "offset", "--set", "encoder.steps=10", "--out", run
        yield "semint train DIR, 10 steps", rows, _command(*training)
        yield "semint export, labelled", rows, _command("export", run, "--out", folder / f"served{scale}")
        wrapping = "wrap", folder / "foreign.onnx", "--data", data, "--factor", "offset", "--pixels", "0-1"
        yield "semint wrap", rows, _command(*wrapping, "--out", folder / f"wrapped{scale}")


def _training(run: Path, folder: Path) -> Iterator[Line]:
    for scale in _SCALES:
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
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parts = [_serving(), _arrays(), _commands(folder)]
        parts += [] if run is None else [_labelled(folder), _training(Path(run), folder)]
        for job, size, milliseconds in chain(*parts):
            print(f"{job:30} {size:34} {milliseconds:10.2f} ms", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
