"""`semint verify`: a board's acceptance test."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from ..calibration.data.samples import Purpose, Sample, generate
from ..calibration.procedure import ROWS
from ..calibration.scoring.evaluation import Evaluation, evaluate
from ..calibration.scoring.measures import PICTURE_PSNR, psnr
from ..calibration.scoring.observe import observe
from ..runtime.backends.engines import Engine, matching
from ..runtime.bundle.folder import Location
from ..runtime.drawing.painter import Painter
from ..runtime.errors import CalibrationError
from ..runtime.guarantee.calibrated import Calibrated
from ..runtime.loading import load
from ..runtime.model import Model
from .latency import predicting
from .timing import interleave

FRAME_BUDGET_MS = 33.0
_PARITY = {"fp32": 0.001, "fp16": 0.05, "bf16": 0.1, "int8": 0.25}
_FALSE_FAILURE = 0.001
_MOST_FLAGGED = 0.1


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float
    passed: bool

    @staticmethod
    def at_most(name: str, value: float, limit: float) -> "Check":
        return Check(name, float(value), float(limit), bool(value <= limit))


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
    with (
        closing(model.engine.open(model.bundle, "encoder", model.threads)) as served,
        closing(reference.open(model.bundle, "encoder")) as exact,
    ):
        found, expected = (
            rows.quantiles for rows in observe(model.bundle.manifest, [served, exact], samples)
        )
    lower, upper = Calibrated(model.bundle, model.calibration).widen(expected)
    moved = np.mean(np.abs(found - expected).mean((0, 1)) / np.maximum((upper - lower).mean(0), 1e-30))
    results = [model.predict(sample.pixels, sample.mask) for sample in samples[:3]]
    with closing(Painter(model.bundle, reference, None)) as painter:
        drawn = np.stack([painter.draw(painter.styles(result)) for result in results])
    ratio = psnr(
        np.stack([np.asarray(model.render(result, model.names[0]).point) for result in results]), drawn
    )
    return [
        Check.at_most(
            f"quantiles' distance from {reference}, in interval widths", moved, _PARITY[model.precision]
        ),
        Check(f"picture PSNR against {reference}, dB (at least)", ratio, PICTURE_PSNR, ratio >= PICTURE_PSNR),
    ]


def _risks(evaluation: Evaluation) -> list[Check]:
    """Every risk that the promise bounds, each allowed its sampling error."""
    promise = evaluation.manifest.promise
    scores = {}
    for name, whole in (
        evaluation.by_corruption() if promise.per_corruption else {None: evaluation.overall}
    ).items():
        for factor, found in (
            evaluation.by_factor(name) if promise.control == "factor" else {None: whole}
        ).items():
            scores[" ".join(filter(None, ("held-out risk", factor, name)))] = found
    margin = ndtri(1 - _FALSE_FAILURE / len(scores))
    checks = [
        Check.at_most(name, found.risk, promise.alpha + margin * found.error)
        for name, found in scores.items()
    ]
    if promise.domain_check:
        checks.append(Check.at_most("share flagged out of domain", evaluation.flagged, _MOST_FLAGGED))
    return checks


def verify(
    bundle: Location,
    *,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    data: Location | None = None,
    n: int = ROWS,
    budget_ms: float = FRAME_BUDGET_MS,
    seconds: float = 2.0,
) -> tuple[Engine, list[Check]]:
    """Check the engine that `load` chooses: parity with fp32, held-out risk, and p99 against a budget."""
    with load(bundle, backend=backend, precision=precision, threads=threads) as model:
        if data is None and model.promise.source in ("data", "pooled"):
            raise CalibrationError(
                "this promise is about labelled pictures: give held-out ones with --data DIR"
            )
        samples = list(generate(model.bundle, min(n, 64), 1, Purpose.EVALUATION, engine=model.engine))
        checks = _parity(model, samples)
        evaluation = evaluate(bundle, data=data, **vars(model.engine), threads=threads, n=n)
        if not evaluation.held_out:
            raise CalibrationError(
                f"{data} was calibrated on, so it cannot check the risk: give other pictures"
            )
        timing = interleave({"predict": predicting(model, samples)}, seconds)["predict"]
        return model.engine, [
            *checks,
            *_risks(evaluation),
            Check.at_most(f"p99 of {timing.count} calls, ms", timing.p99, budget_ms),
        ]
