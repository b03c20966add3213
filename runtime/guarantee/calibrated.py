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
from .domain import Detector
from .intervals import Floats, Widener

SCORE_TOLERANCE = 0.02
"""How far a probe's domain score may move, as a share of itself and of the score that flags a frame."""


def check_finite(values: Floats) -> None:
    # The dot product is the quick test, and fails also on values that are only very large.
    if not math.isfinite(values.dot(values)) and not np.isfinite(values).all():
        raise EngineError("the encoder's output is not finite: use a wider precision, such as fp32")


def wholly_masked(frame: Pixels) -> bool:
    """A frame with nothing to see is never in domain."""
    return frame.shape[2] == 4 and frame.item(3) > 0 and bool(frame[..., 3].all())


class Calibrated:
    """Applies one engine's calibration to that engine's outputs."""

    def __init__(self, bundle: Bundle, entry: EngineCalibration) -> None:
        manifest = bundle.manifest
        self.entry, self.factors, self.layout = entry, manifest.reported, OutputLayout.of(manifest)
        self.widen = Widener(entry.lam, manifest.promise, self.factors)
        self.detector = None
        if entry.detector is not None:
            self.detector = Detector.decode(bundle.read(entry.detector), manifest.outputs.summary)
        self._probes = bundle.probes()

    def reproduced_by(self, runner: Runner) -> bool:
        """Replay the probes. Agreement is a check that this is the calibrated engine, not a proof."""
        quantiles, summaries = self.layout.split(run_many(runner, self._probes))
        recorded = np.array(self.entry.probes, np.float32).swapaxes(0, 1)
        if recorded.shape != quantiles.shape or not self.widen.agree(quantiles, recorded):
            return False
        if self.detector is None:
            return True
        scores = [self.detector.score(row) for row in summaries]
        return np.allclose(
            scores, self.entry.probe_scores, rtol=SCORE_TOLERANCE, atol=SCORE_TOLERANCE * self.detector.limit
        )

    def result(self, output: Floats, frame: Pixels | None) -> Result:
        """`output` is one row of the encoder's, and becomes the result's own."""
        check_finite(output)
        quantiles, features = output.take(self.layout.quantiles), output[self.layout.features]
        lower, upper = self.widen(quantiles)
        in_domain, p_value = frame is None or not wholly_masked(frame), None
        if self.detector is not None:
            score = self.detector.score(output[self.layout.summary]) if in_domain else math.inf
            in_domain, p_value = score <= self.detector.limit, self.detector.p_value(score)
        return Result(self.factors, lower, quantiles[1], upper, in_domain, p_value, features, frame)

    def results(self, outputs: Floats, given: Iterable[Pixels] | None) -> list[Result]:
        """`result` for each row of `outputs`, with the arithmetic done once for all."""
        frames = [None] * len(outputs) if given is None else list(given)
        if len(frames) == 1:
            return [self.result(outputs[0], frames[0])]
        check_finite(outputs.reshape(-1))
        quantiles, summaries = self.layout.split(outputs)
        lower, upper = self.widen(quantiles)
        in_domain = [frame is None or not wholly_masked(frame) for frame in frames]
        p_values = [None] * len(frames)
        if (detector := self.detector) is not None:
            distances = np.linalg.norm((summaries - detector.mean) @ detector.whitening, axis=1)
            scores = np.where(in_domain, distances.astype(np.float64), np.inf)
            in_domain, p_values = (scores <= detector.limit).tolist(), map(detector.p_value, scores.tolist())
        features = outputs[:, self.layout.features]
        rows = zip(lower, quantiles[1], upper, in_domain, p_values, features, frames, strict=True)
        return [Result(self.factors, *row) for row in rows]
