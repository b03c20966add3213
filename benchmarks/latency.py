"""`semint bench`: what a user's call costs on each engine, beside that engine's risk and width."""

import json
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ..calibration.data.samples import Purpose, Sample, generate
from ..calibration.scoring.evaluation import score
from ..calibration.scoring.observe import observe
from ..runtime.backends.engines import matching
from ..runtime.bundle.folder import Location
from ..runtime.bundle.graphs import run_one
from ..runtime.drawing.painter import Painter
from ..runtime.errors import CalibrationError, EngineError, InputError
from ..runtime.guarantee.calibrated import Calibrated
from ..runtime.inputs.preprocess import prepare
from ..runtime.loading import load
from ..runtime.model import Model
from ..runtime.progress import track
from .machine import describe_machine
from .timing import Call, Timing, interleave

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


def _quality(models: Sequence[Model], samples: Sequence[Sample]) -> list[dict[str, Any]]:
    found = []
    for model in models:
        with closing(model.engine.open(model.bundle, "encoder", model.threads)) as runner:
            (rows,) = observe(model.bundle.manifest, [runner], samples)
        calibrated = Calibrated(model.bundle, model.calibration)
        rows = rows.accepted(calibrated.detector)
        scored = vars(score(model.bundle.manifest, rows, calibrated.widen)) if len(rows) else {}
        found.append({"rows": len(rows)} | {name: scored.get(name) for name in ("risk", "error", "width")})
    return found


def _stages(model: Model, samples: Sequence[Sample], stack: ExitStack) -> dict[str, Call]:
    runner = stack.enter_context(closing(model.engine.open(model.bundle, "encoder", model.threads)))
    calibrated, rules = Calibrated(model.bundle, model.calibration), model.bundle.manifest.preprocessing
    image, frame = samples[0].pixels, samples[0].frame
    output = run_one(runner, frame)
    return {
        "preprocess": lambda i: prepare(rules, image),
        "engine": lambda i: runner.run(),
        "intervals": lambda i: calibrated.result(output, frame),
        "predict": predicting(model, samples),
    }


def _pictures(models: Sequence[Model], samples: Sequence[Sample], stack: ExitStack) -> dict[str, Call]:
    """One picture on each distinct generator engine, the default's first."""
    calls: dict[str, Call] = {}
    for model in models:
        if str(model.picture_engine) not in calls:
            painter = stack.enter_context(closing(Painter(model.bundle, model.engine, model.threads)))
            styles = painter.styles(model.predict(samples[0].pixels))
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
) -> dict[str, Any]:
    """Measure every matching engine that loads here, and return plain values, ready for JSON.

    Each line gets about `seconds`. Risk and width are from `n` fresh samples: by default 1,000, or
    fewer for a large generator. `baselines` needs PyTorch.
    """
    if not seconds > 0 or (fps is not None and not fps > 0):
        raise InputError("seconds and fps must be above 0")
    with ExitStack() as stack:
        default = stack.enter_context(load(bundle, backend=backend, precision=precision, threads=threads))
        opened, models, skipped = default.bundle, [default], {}
        for engine in matching(backend, precision):
            if engine != default.engine and engine.calibration(opened.manifest):
                try:
                    models.append(
                        stack.enter_context(
                            load(bundle, backend=engine.backend, precision=engine.precision, threads=threads)
                        )
                    )
                except (CalibrationError, EngineError) as error:
                    skipped[str(engine)] = str(error)
        resolution = opened.manifest.generator.resolution
        n = min(max((1 << 25) // resolution**2, 16), 1000) if n is None else n
        samples = list(
            track(generate(opened, n, 0, Purpose.EVALUATION, engine=default.engine), "Sampling", n)
        )

        encoders = {str(model.engine): predicting(model, samples) for model in models}
        pictures = _pictures(models, samples, stack)
        if baselines:
            from .baselines import baseline_calls

            other_encoders, other_pictures = baseline_calls(
                opened.manifest, samples, default.threads, default.engine.on_gpu, skipped
            )
            encoders, pictures = encoders | other_encoders, pictures | other_pictures
        intervals = _plain(interleave(encoders, seconds, fps, "Timing intervals"))
        for model, quality in zip(models, _quality(models, samples), strict=True):
            intervals[str(model.engine)] |= (
                quality | _cold_start(model) | {"version": model.engine.describe()}
            )

        results = [default.predict(sample.pixels, sample.mask) for sample in samples[:32]]
        stages = _stages(default, samples, stack)
        if resolution <= 256:  # a larger panel is its pictures' time and little else
            stages["panel"] = lambda i: default.panel(results[i % len(results)])
        images = [samples[i % n].pixels for i in range(max(BATCHES))]
        sizes = [size for size in BATCHES if size <= 16 or size * intervals[str(default.engine)]["p50"] < 500]
        batches = interleave(
            {str(s): lambda i, s=s: default.predict_batch(images[:s]) for s in sizes},
            seconds / 2,
            label="Timing batches",
        )
        return {
            "bundle": opened.folder.name,
            "description": opened.manifest.description,
            "machine": describe_machine(),
            "threads": default.threads,
            "fps": fps,
            "default": str(default.engine),
            "intervals": intervals,
            "pictures": _plain(interleave(pictures, seconds, label="Timing pictures")),
            "stages": _plain(interleave(stages, seconds, label="Timing stages")),
            "frames_per_second": {size: 1000 * int(size) / timing.p50 for size, timing in batches.items()},
            "skipped": skipped,
        }
