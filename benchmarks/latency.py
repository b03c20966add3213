"""`semint bench`: what a user's call costs on each engine, beside that engine's risk and width."""

import json
import math
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..calibration.scoring.evaluation import evaluate_model
from ..calibration.scoring.observe import observe_model
from ..calibration.scoring.scores import Score, score
from ..data.generated import generate
from ..data.samples import Purpose, Sample
from ..data.sources import Locations
from ..runtime.backends.engines import matching
from ..runtime.bundle.folder import Location
from ..runtime.bundle.graphs import generator_sizes, run_one
from ..runtime.drawing.painter import Painter
from ..runtime.encoders import open_encoder
from ..runtime.errors import CalibrationError, EngineError, InputError
from ..runtime.guarantee.calibrated import Calibrated
from ..runtime.inputs.device_frames import Prepared
from ..runtime.inputs.layouts import Layout
from ..runtime.inputs.preprocess import prepare, prepare_regions
from ..runtime.loading import load
from ..runtime.model import Model
from ..runtime.progress import track
from .contenders import interval_baselines, picture_baselines
from .jobs import time_jobs
from .machine import describe_machine
from .table import Table, leads, timed
from .timing import Call, interleave
from .workload import Workload, usual_inputs

BATCHES = (1, 16, 64, 256)
CAMERA_FPS = 30.0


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


def _quality(
    models: Sequence[Model], data: Locations | None, clip_frames: int | None, n: int | None
) -> list[dict[str, Any]]:
    """Each model's risk and width: on labelled pictures, or else on the same fresh samples, if any can be drawn."""
    bundle = models[0].bundle
    manifest = bundle.manifest
    scores: list[Score | None] = [None] * len(models)
    if data is not None:
        evaluations = [evaluate_model(model, data, clip_frames=clip_frames) for model in models]
        if not evaluations[0].held_out:
            raise CalibrationError(
                "the bundle has seen every row of this data, so its risk there shows nothing"
            )
        scores = [evaluation.overall for evaluation in evaluations]
    elif not manifest.labelled:
        n = min(max((1 << 25) // generator_sizes(manifest).resolution ** 2, 16), 1000) if n is None else n
        samples = list(
            track(generate(bundle, n, 0, Purpose.EVALUATION, engine=models[0].engine), "Sampling", n)
        )
        for i, model in enumerate(models):
            rows = observe_model(model, samples)
            calibrated = Calibrated(bundle, model.calibration)
            scores[i] = score(manifest, rows[rows.in_domain(calibrated.detector)], calibrated.widen)
    return [
        {"rows": found.n if found else 0}
        | {name: getattr(found, name, None) for name in ("risk", "error", "width")}
        for found in scores
    ]


def _probe(model: Model) -> Prepared:
    manifest = model.bundle.manifest
    return model.bundle.probes()[0], np.array(
        manifest.probe_inputs[0], np.float32
    ) if manifest.inputs else None


def _stages(model: Model, work: Workload, stack: ExitStack) -> dict[str, Call]:
    """The parts of a call on the host, each alone. The resize has one thread, and the rest are for one frame."""
    manifest = model.bundle.manifest
    rules = manifest.preprocessing
    runner, calibrated = open_encoder(model.bundle, model.engine, model.threads)
    stack.callback(runner.close)
    frame, inputs = _probe(model)
    output = run_one(runner, frame, inputs)
    result = calibrated.result(output, frame, inputs)

    def preprocess(i: int) -> object:
        if work.boxes is None:
            return prepare(rules, work.image(i), layout=work.layout)
        return list(prepare_regions(rules, work.image(i), work.regions(i), layout=work.layout))

    stages: dict[str, Call] = {
        "preprocess": preprocess,
        "engine": lambda i: runner.run(),
        "intervals": lambda i: calibrated.result(output, frame, inputs),
        "predict" if work.boxes is None else "predict_regions": work.on(model),
    }
    # A larger panel is its pictures' time and little else.
    if manifest.generator is None or manifest.generator.resolution <= 256:
        stages["panel"] = lambda i: model.panel(result)
    return stages


def _throughput(model: Model, seconds: float, p50: float) -> dict[str, float]:
    """Frames a second, by batch size, for one array of frames that have the encoder's size."""
    sizes = [size for size in BATCHES if size <= 16 or size * p50 < 500]
    images = np.resize(
        model.bundle.probes()[..., :3], (max(sizes), *model.bundle.manifest.preprocessing.shape[:2], 3)
    )
    region = (0, 0, images.shape[2], images.shape[1]) if model.needs_box else None
    predict = partial(model.predict_batch, region=region, inputs=usual_inputs(model))
    calls = {str(size): lambda i, size=size: predict(images[:size]) for size in sizes}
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
            styles = painter.styles(model.predict_prepared(*_probe(model)))
            calls[str(model.picture_engine)] = lambda i, painter=painter, styles=styles: painter.draw(styles)
    return calls


def _own_calls(models: Sequence[Model], work: Workload, stack: ExitStack) -> dict[str, Call]:
    """Each engine on frames in host memory, and then a default one that is on a GPU with its frames elsewhere."""
    calls = {str(model.engine): work.on(model) for model in models}
    default = models[0]
    if default.engine.on_gpu:
        from ..runtime.backends.gpu.cudart import Resources
        from .gpu_memory import elsewhere

        for place, moved in elsewhere(work, stack.enter_context(closing(Resources()))).items():
            calls[f"{default.engine}, {place}"] = moved.on(default)
    return calls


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
    jobs: bool = False,
    frame: tuple[int, int] | None = None,
    layout: Layout = "rgb",
    boxes: int = 0,
    data: Locations | None = None,
    clip_frames: int | None = None,
) -> dict[str, Any]:
    """Measure every matching engine that loads here, and return plain values, ready for JSON.

    Each line gets about `seconds`. Calls take a `frame` (width, height) in `layout`, by default of the
    encoder's size, whole or as so many `boxes`. Risk and width are from the labelled folder `data`, or
    else from `n` fresh samples: by default 1,000, or fewer for a large generator. `baselines` adds stock
    engines, with OpenCV and PyTorch where they are installed, and without `fps` a second table at 30 fps.
    `jobs` times the other calls and commands that serve a bundle, each at two sizes.
    """
    if not 0 < seconds < math.inf or (fps is not None and not fps > 0):
        raise InputError("seconds and fps must be above 0")
    with ExitStack() as stack:
        skipped: dict[str, str] = {}
        models = _models(bundle, backend, precision, threads, stack, skipped)
        default = models[0]
        manifest = default.bundle.manifest
        work = Workload.of(default.bundle, frame, layout, boxes)
        qualities = _quality(models, data, clip_frames, n)
        own = _own_calls(models, work, stack)
        others = interval_baselines(default, work, skipped) if baselines else {}
        intervals = timed(own, others, seconds, fps, "Timing intervals")
        paced = timed(own, others, seconds, CAMERA_FPS, "Timing at 30 fps") if others and fps is None else {}
        for model, quality in zip(models, qualities, strict=True):
            intervals[str(model.engine)] |= (
                quality | _cold_start(model) | {"version": model.engine.describe()}
            )
        pictures: Table = {}
        if manifest.generator is not None:
            painters = picture_baselines(default, skipped) if baselines else {}
            pictures = timed(_pictures(models, stack), painters, seconds, None, "Timing pictures")
        stages = timed(_stages(default, work, stack), {}, seconds, None, "Timing stages")
        box_count = 0 if work.boxes is None else work.batch
        return {
            "bundle": default.bundle.folder.name,
            "description": manifest.description,
            "machine": describe_machine(),
            "threads": default.threads,
            "fps": fps,
            "frame": {"width": work.size[0], "height": work.size[1], "layout": layout, "boxes": box_count},
            "default": str(default.engine),
            "intervals": intervals,
            "paced": paced,
            "leads": {"intervals": leads(intervals), "paced": leads(paced) if paced else []},
            "pictures": pictures,
            "stages": stages,
            "frames_per_second": _throughput(default, seconds / 2, stages["engine"]["p50"]),
            "jobs": time_jobs(default, seconds / 2) if jobs else [],
            "skipped": skipped,
        }
