"""An encoder together with its calibration: raw outputs in, results out."""

import math
from collections.abc import Iterable

import numpy as np

from ..bundle.folder import Bundle
from ..bundle.graphs import OutputLayout, Runner, run_many
from ..bundle.manifest import EngineCalibration
from ..errors import EngineError
from ..inputs.frames import Pixels
from ..result import Result
from .domain import Detector, Exclusions, domain_scores, verdict
from .intervals import Floats, Widener

SCORE_TOLERANCE = 0.02
"""How far a probe's domain score may move, as a share of itself and of the score that flags a frame."""


def check_finite(values: Floats) -> None:
    # The dot product is the quick test, and fails also on values that are only very large.
    if not math.isfinite(values.dot(values)) and not np.isfinite(values).all():
        raise EngineError("the encoder's output is not finite: use a wider precision, such as fp32")


class Calibrated:
    """Applies one engine's calibration to that engine's outputs."""

    def __init__(self, bundle: Bundle, entry: EngineCalibration) -> None:
        manifest = bundle.manifest
        self.entry = entry
        self.factors = manifest.reported
        self.layout = OutputLayout.of(manifest)
        self.widen = Widener(entry.lam, manifest.promise, self.factors)
        self.excludes = Exclusions(manifest.inputs)
        self.detector = None
        if entry.detector is not None:
            self.detector = Detector.decode(bundle.read(entry.detector), manifest.outputs.summary)
        self._probes = bundle.probes()
        self._probe_inputs = np.array(manifest.probe_inputs, np.float32) if manifest.inputs else None

    def reproduced_by(self, runner: Runner) -> bool:
        """Replay the probes. Agreement is a check that this is the calibrated engine, not a proof."""
        quantiles, summaries = self.layout.split(run_many(runner, self._probes, self._probe_inputs))
        recorded = np.array(self.entry.probes, np.float32).swapaxes(0, 1)
        if recorded.shape != quantiles.shape or not self.widen.agree(quantiles, recorded):
            return False
        if self.detector is None:
            return True
        scores = self.detector.distance(summaries)
        slack = SCORE_TOLERANCE * self.detector.limit
        return np.allclose(scores, self.entry.probe_scores, rtol=SCORE_TOLERANCE, atol=slack)

    def result(self, output: Floats, frame: Pixels | None, inputs: Floats | None = None) -> Result:
        """`output` is one row of the encoder's, and becomes the result's own. `inputs` is float32 [S]."""
        return self._result(self._columns(output), frame, inputs)

    def results(
        self, outputs: Floats, frames: Iterable[Pixels] | None, inputs: Floats | None = None
    ) -> list[Result]:
        """`result` for each row of `outputs` and of `inputs` [n, S], with the arithmetic done once for all."""
        absent = [None] * len(outputs)
        rows = zip(*self._columns(outputs), strict=True)
        given = zip(
            rows, absent if frames is None else frames, absent if inputs is None else inputs, strict=True
        )
        return [self._result(*row) for row in given]

    def _columns(self, outputs: Floats) -> tuple[Floats, ...]:
        """[..., width] -> lower ends, points, upper ends, domain scores and features, of one row or many."""
        check_finite(outputs.ravel())
        layout = self.layout
        quantiles = outputs.take(layout.quantiles, -1).swapaxes(0, -2)
        lower, upper = self.widen(quantiles)
        scores = domain_scores(self.detector, outputs[..., layout.summary])
        return lower, quantiles[1], upper, scores, outputs[..., layout.features]

    def _result(self, row: tuple[Floats, ...], frame: Pixels | None, inputs: Floats | None) -> Result:
        lower, point, upper, score, features = row
        in_domain, p_value = verdict(self.detector, float(score), self.excludes(frame, inputs))
        return Result(self.factors, lower, point, upper, in_domain, p_value, features, frame, inputs)
