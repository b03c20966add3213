"""`bench --jobs`: the other calls and commands that serve a bundle, small and ten times as large."""

import csv
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..runtime.errors import EngineError
from ..runtime.guarantee.online import OnlineCalibrator
from ..runtime.inputs.frames import Pixels
from ..runtime.inputs.video import video_writer
from ..runtime.model import Model
from .timing import Call, interleave
from .workload import Workload, usual_inputs

Job = tuple[str, str]
"""What is done, and its size."""

_SCALES = (1, 10)
_CAMERAS = ((608, 342), (1920, 1080))
_PHOTOS = ((1280, 960), (4032, 3024))
_VIDEO = (1280, 720)


def _scene(model: Model, size: tuple[int, int]) -> Pixels:
    """With a sensor's noise, so that it compresses as a photo does."""
    smooth = np.asarray(Image.fromarray(model.bundle.probes()[0, ..., :3]).resize(size))
    return smooth // 8 * 7 + np.random.default_rng(0).integers(0, 12, smooth.shape, np.uint8)


def _jpeg(pixels: Pixels) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return file.getvalue()


def _calls(model: Model) -> Iterator[tuple[Job, Call]]:
    rules = model.bundle.manifest.preprocessing

    def options(size: tuple[int, int]) -> dict[str, Any]:
        return {"region": (0, 0, *size) if model.needs_box else None, "inputs": usual_inputs(model)}

    def predicting(size: tuple[int, int], image: Any, mask: Any = None) -> Call:
        given = options(size)
        return lambda _: model.predict(image, mask, **given)

    for size in _CAMERAS:
        label = f"{size[0]}x{size[1]}"
        frame = _scene(model, size)
        yield ("predict, array", label), predicting(size, frame)
        yield ("predict, PIL image", label), predicting(size, Image.fromarray(frame))
        if rules.mask:
            yield ("predict, with a mask", label), predicting(size, frame, np.tri(*size[::-1], dtype=bool))
    for size in _PHOTOS:
        yield ("predict, JPEG", f"{size[0]}x{size[1]}"), predicting(size, _jpeg(_scene(model, size)))

    own_size = rules.width, rules.height
    given = options(own_size)
    frame = _scene(model, own_size)
    result = model.predict(frame, **given)
    truth = dict(zip(model.names, result.point.tolist(), strict=True))
    online = OnlineCalibrator(model)

    def learn(count: int) -> None:
        for _ in range(count):
            online.update(online.apply(result), truth)

    for scale in _SCALES:
        frames = [frame] * (100 * scale)
        label = f"{len(frames):,} frames"
        boxes = Workload.of(model.bundle, _CAMERAS[1], boxes=8 * scale)
        yield ("predict_regions", f"{8 * scale} boxes"), boxes.on(model)
        yield ("predict_batch", label), lambda _, frames=frames: model.predict_batch(frames, **given)
        yield ("stream", label), lambda _, frames=frames: list(model.stream(frames, **given))
        yield ("online apply and update", label), lambda _, count=100 * scale: learn(count)


def _predict_command(
    model: Model, source: Path, column: str, keys: list[Any], size: tuple[int, int]
) -> float:
    """Milliseconds, with start-up. A model that needs boxes or side inputs has a table, with a row for each key."""
    command = [sys.executable, "-m", "semint.cli", "predict", str(model.bundle.folder), str(source), "--json"]
    command += [*model.engine.options.split(), "--threads", str(model.threads)]
    if model.needs_box or model.inputs:
        cells = {"xmin": 0, "ymin": 0, "xmax": size[0], "ymax": size[1], **(usual_inputs(model) or {})}
        lines = [[column, *cells], *([key, *cells.values()] for key in keys)]
        table = source.with_name("boxes.csv")
        with table.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(lines)
        command += ["--boxes", str(table)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise EngineError(f"semint predict failed: {done.stderr.strip()}")
    return 1000 * (time.perf_counter() - start)


def _commands(model: Model, folder: Path) -> Iterator[tuple[Job, float]]:
    photo = _jpeg(_scene(model, _CAMERAS[0]))
    scene = _scene(model, _VIDEO)
    for scale in _SCALES:
        pictures = folder / f"pictures{scale}"
        pictures.mkdir()
        files = [pictures / f"{i:05}.jpg" for i in range(100 * scale)]
        for file in files:
            file.write_bytes(photo)
        took = _predict_command(model, pictures, "file", files, _CAMERAS[0])
        yield ("semint predict, JPEG files", f"{len(files):,} files"), took
        if find_spec("av") is not None:
            video = folder / f"drive{scale}.mp4"
            numbers = list(range(30 * scale))
            with video_writer(video) as add:
                for i in numbers:
                    add(i / 30, np.roll(scene, 4 * i, 1))
            took = _predict_command(model, video, "frame", numbers, _VIDEO)
            yield ("semint predict, 720p video", f"{len(numbers)} frames"), took


def time_jobs(model: Model, seconds: float) -> list[dict[str, Any]]:
    """The median of each call, and one run of each command, in ms. A job's two sizes lie together."""
    calls = dict(_calls(model))
    timings = interleave({str(job): call for job, call in calls.items()}, seconds, label="Timing jobs")
    times = {job: timings[str(job)].p50 for job in calls}
    with tempfile.TemporaryDirectory() as folder:
        times.update(_commands(model, Path(folder)))
    return [
        {"job": job, "size": size, "ms": times[job, size]}
        for job, size in sorted(times, key=lambda job: job[0])
    ]
