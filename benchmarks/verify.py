"""`semint verify`: a board's acceptance test."""

from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np

from ..calibration.request import clips_needed
from ..calibration.scoring.evaluation import evaluate_model
from ..calibration.scoring.measures import PICTURE_PSNR, psnr
from ..calibration.scoring.observe import observe, observe_model
from ..calibration.scoring.verdict import Check
from ..data.samples import Purpose, Sample
from ..data.sources import Locations
from ..runtime.backends.engines import Engine, matching
from ..runtime.bundle.folder import Location
from ..runtime.bundle.promise import Promise
from ..runtime.drawing.painter import Painter
from ..runtime.errors import CalibrationError
from ..runtime.guarantee.intervals import Widener
from ..runtime.loading import load
from ..runtime.model import Model
from .timing import interleave
from .workload import Workload

FRAME_BUDGET_MS = 33.0
_PARITY = {"fp32": 0.001, "fp16": 0.05, "bf16": 0.1, "int8": 0.25}
_PARITY_ROWS = 64


def _reference(model: Model) -> Engine:
    """fp32 on the CPU, and on another backend where there is one, so that a shared fault cannot hide."""
    working = [
        engine for engine in matching(precision="fp32") if not engine.on_gpu and engine.obstacle() is None
    ]
    return min(
        working,
        key=lambda engine: engine.backend == model.backend,
        default=Engine(model.engine.backend, "fp32"),
    )


def _parity(model: Model, samples: list[Sample]) -> list[Check]:
    reference = _reference(model)
    manifest = model.bundle.manifest
    with closing(reference.open(model.bundle, "encoder")) as exact:
        expected = observe(manifest, [exact], samples)[0].quantiles
    found = observe_model(model, samples).quantiles
    lower, upper = Widener(model.calibration.lam, Promise(scaling=model.promise.scaling), model.factors)(
        expected
    )
    moved = np.mean(np.abs(found - expected).mean((0, 1)) / np.maximum((upper - lower).mean(0), 1e-30))
    # TensorRT-RTX multiplies fp32 as TF32 whatever its flags say, and TF32 has fp16's mantissa.
    limit = _PARITY["fp16" if model.engine == Engine("tensorrt", "fp32") else model.precision]
    checks = [Check.at_most(f"quantiles' distance from {reference}, in interval widths", moved, limit)]
    if manifest.generator is not None:
        results = [model.predict_prepared(sample.frame, sample.inputs) for sample in samples[:3]]
        with closing(Painter(model.bundle, reference, None)) as painter:
            drawn = np.stack([painter.draw(painter.styles(result)) for result in results])
        ratio = psnr(np.stack([np.asarray(model.render(r, model.names[0]).point) for r in results]), drawn)
        name = f"picture PSNR against {reference}, dB (at least)"
        checks.append(Check(name, ratio, PICTURE_PSNR, ratio >= PICTURE_PSNR))
    return checks


def verify(
    bundle: Location,
    *,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    data: Locations | None = None,
    clip_frames: int | None = None,
    n: int | None = None,
    budget_ms: float = FRAME_BUDGET_MS,
    seconds: float = 2.0,
) -> tuple[Engine, list[Check]]:
    """Check the engine that `load` chooses: parity with fp32, all of its promise, and p99 against a budget.

    Pictures in `data` that the bundle has seen are left out, and `clip_frames` cuts its long drives into clips.
    """
    with load(bundle, backend=backend, precision=precision, threads=threads) as model:
        if data is None and model.promise.source != "generated":
            raise CalibrationError(
                "this promise is about labelled pictures: give held-out ones with --data DIR"
            )
        evaluation = evaluate_model(model, data, n=n, clip_frames=clip_frames)
        needed = clips_needed(model.promise, model.names, clips=False)
        if evaluation.seen and (not evaluation.held_out or evaluation.overall.n < needed):
            raise CalibrationError(
                f"{evaluation.seen:,} rows of this data were trained or calibrated on, and too few others are left "
                "to check the risk: give other pictures"
            )
        risks = evaluation.checks()
        if model.promise.source == "both":
            risks += [replace(c, name=f"{c.name}, generated") for c in evaluate_model(model, n=n).checks()]
        samples = list(islice(evaluation.source.samples(Purpose.EVALUATION), _PARITY_ROWS))
        checks = _parity(model, samples)
        timing = interleave({"predict": Workload.of(model.bundle).on(model)}, seconds)["predict"]
        return model.engine, [
            *checks,
            *risks,
            Check.at_most(f"p99 of {timing.count} calls, ms", timing.p99, budget_ms),
        ]
