"""`semint bench`: what a user's call costs on each engine, beside that engine's risk and width."""

import json
import math
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from ..calibration.scoring.evaluation import evaluate_model
from ..calibration.scoring.observe import observe_model
from ..calibration.scoring.scores import Score, score
from ..data.generated import generate
from ..data.samples import Purpose, Sample
from ..runtime.backends.engines import matching
from ..runtime.bundle.folder import Location
from ..runtime.bundle.graphs import generator_sizes, run_one
from ..runtime.drawing.painter import Painter
from ..runtime.encoders import open_encoder
from ..runtime.errors import CalibrationError, EngineError, InputError
from ..runtime.guarantee.calibrated import Calibrated
from ..runtime.inputs.layouts import Layout
from ..runtime.inputs.preprocess import prepare, prepare_regions
from ..runtime.loading import load
from ..runtime.model import Model
from ..runtime.progress import track
from .contenders import interval_baselines, picture_baselines
from .machine import describe_machine
from .timing import Call, Timing, interleave
from .workload import Workload

BATCHES = (1, 16, 64, 256)


def _cold_start(model: Model) -> dict[str, Any]:
    script = Path(__file__).with_name("cold.py").read_text("utf-8")
    arguments = [str(model.bundle.folder), model.backend, model.precision, str(model.threads)]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise EngineError(
            f"{model.engine} did not start in a new process: {done.stderr.strip().rpartition(chr(10))[2]}"
        )
    return json.loads(done.stdout.splitlines()[-1])


def predicting(model: Model, samples: Sequence[Sample]) -> Call:
    """From a uint8 RGB array to a result."""
    images = [sample.pixels for sample in samples[:32]]
    return lambda i: model.predict(images[i % len(images)])


def _quality(models: Sequence[Model], data: Location | None, n: int | None) -> list[dict[str, Any]]:
    """Each model's risk and width: on labelled pictures, or else on the same fresh samples, if any can be drawn."""
    bundle, manifest = models[0].bundle, models[0].bundle.manifest
    scores: list[Score | None] = [None] * len(models)
    if data is not None:
        evaluations = [evaluate_model(model, data) for model in models]
        if not evaluations[0].held_out:
            raise CalibrationError(
                f"the bundle has seen every row of {data}, so its risk there shows nothing"
            )
        scores = [evaluation.overall for evaluation in evaluations]
    elif not manifest.labelled:
        n = min(max((1 << 25) // generator_sizes(manifest).resolution ** 2, 16), 1000) if n is None else n
        samples = list(
            track(generate(bundle, n, 0, Purpose.EVALUATION, engine=models[0].engine), "Sampling", n)
        )
        for i, model in enumerate(models):
            rows, calibrated = observe_model(model, samples), Calibrated(bundle, model.calibration)
            scores[i] = score(manifest, rows[rows.in_domain(calibrated.detector)], calibrated.widen)
    return [
        {"rows": found.n if found else 0}
        | {name: getattr(found, name, None) for name in ("risk", "error", "width")}
        for found in scores
    ]


def _stages(model: Model, work: Workload, stack: ExitStack) -> dict[str, Call]:
    """The parts of a call on the host. The engine and the intervals are those of one frame."""
    runner, calibrated = open_encoder(model.bundle, model.engine, model.threads)
    stack.callback(runner.close)
    rules, result = model.bundle.manifest.preprocessing, model.predict(work.image(0), layout=work.layout)
    frame = prepare(rules, work.image(0), layout=work.layout)
    output = run_one(runner, frame)
    stages: dict[str, Call] = {
        "preprocess": lambda i: (
            prepare(rules, work.image(i), layout=work.layout)
            if work.boxes is None
            else list(prepare_regions(rules, work.image(i), work.regions(i), layout=work.layout))
        ),
        "engine": lambda i: runner.run(),
        "intervals": lambda i: calibrated.result(output, frame),
        "predict" if work.boxes is None else "predict_regions": work.on(model),
    }
    generator = model.bundle.manifest.generator
    if (
        generator is None or generator.resolution <= 256
    ):  # a larger panel is its pictures' time and little else
        stages["panel"] = lambda i: model.panel(result)
    return stages


def _throughput(model: Model, seconds: float, p50: float) -> dict[str, float]:
    """Frames a second, by batch size, for one array of frames that have the encoder's size."""
    sizes = [size for size in BATCHES if size <= 16 or size * p50 < 500]
    images = np.resize(
        model.bundle.probes()[..., :3], (max(sizes), *model.bundle.manifest.preprocessing.shape[:2], 3)
    )
    calls = {str(size): lambda i, size=size: model.predict_batch(images[:size]) for size in sizes}
    timings = interleave(calls, seconds, label="Timing batches")
    return {size: 1000 * int(size) / timing.p50 for size, timing in timings.items()}


def _models(
    bundle: Location,
    backend: str,
    precision: str,
    threads: int | None,
    stack: ExitStack,
    skipped: dict[str, str],
) -> list[Model]:
    """Every matching engine that loads here, with the one that `load` chooses first."""
    models = [stack.enter_context(load(bundle, backend=backend, precision=precision, threads=threads))]
    for engine in matching(backend, precision):
        if engine != models[0].engine and engine.calibration(models[0].bundle.manifest):
            try:
                models.append(stack.enter_context(Model(models[0].bundle, engine, threads)))
            except (CalibrationError, EngineError) as error:
                skipped[str(engine)] = str(error)
    return models


def _pictures(models: Sequence[Model], stack: ExitStack) -> dict[str, Call]:
    """One picture on each distinct generator engine, the default's first."""
    calls: dict[str, Call] = {}
    for model in models:
        if str(model.picture_engine) not in calls:
            painter = stack.enter_context(closing(Painter(model.bundle, model.engine, model.threads)))
            styles = painter.styles(model.predict(model.bundle.probes()[0]))
            calls[str(model.picture_engine)] = lambda i, painter=painter, styles=styles: painter.draw(styles)
    return calls


def _plain(timings: dict[str, Timing]) -> dict[str, dict[str, Any]]:
    return {name: dict(vars(timing)) for name, timing in timings.items()}


def bench(
    bundle: Location,
    *,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    seconds: float = 1.0,
    fps: float | None = None,
    n: int | None = None,
    baselines: bool = False,
    frame: tuple[int, int] | None = None,
    layout: Layout = "rgb",
    boxes: int = 0,
    data: Location | None = None,
) -> dict[str, Any]:
    """Measure every matching engine that loads here, and return plain values, ready for JSON.

    Each line gets about `seconds`. Calls take a `frame` (width, height) in `layout`, by default of the
    encoder's size, whole or as so many `boxes`. Risk and width are from the labelled folder `data`, or
    else from `n` fresh samples: by default 1,000, or fewer for a large generator. `baselines` adds stock
    engines, and OpenCV and PyTorch where they are installed.
    """
    if not 0 < seconds < math.inf or (fps is not None and not fps > 0):
        raise InputError("seconds and fps must be above 0")
    with ExitStack() as stack:
        skipped: dict[str, str] = {}
        models = _models(bundle, backend, precision, threads, stack, skipped)
        default, opened = models[0], models[0].bundle
        work, draws = Workload.of(opened, frame, layout, boxes), opened.manifest.generator is not None
        qualities = _quality(models, data, n)
        encoders = {str(model.engine): work.on(model) for model in models}
        pictures = _pictures(models, stack) if draws else {}
        if baselines:
            encoders |= interval_baselines(default, work, skipped)
            pictures |= picture_baselines(default, skipped) if draws else {}
        intervals = _plain(interleave(encoders, seconds, fps, "Timing intervals"))
        for model, quality in zip(models, qualities, strict=True):
            intervals[str(model.engine)] |= (
                quality | _cold_start(model) | {"version": model.engine.describe()}
            )
        stages = interleave(_stages(default, work, stack), seconds, label="Timing stages")
        return {
            "bundle": opened.folder.name,
            "description": opened.manifest.description,
            "machine": describe_machine(),
            "threads": default.threads,
            "fps": fps,
            "frame": {"width": work.size[0], "height": work.size[1], "layout": layout, "boxes": boxes},
            "default": str(default.engine),
            "intervals": intervals,
            "pictures": _plain(interleave(pictures, seconds, label="Timing pictures")) if draws else {},
            "stages": _plain(stages),
            "frames_per_second": _throughput(default, seconds / 2, stages["engine"].p50),
            "skipped": skipped,
        }
