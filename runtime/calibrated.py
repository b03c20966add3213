"""An encoder together with its calibration: raw outputs in, results out."""

import math

import numpy as np

from .bundle import Bundle
from .domain import Detector
from .errors import EngineError
from .frames import Pixels
from .graphs import Runner, run_many
from .intervals import Floats, Widener
from .manifest import EngineCalibration
from .result import Result

SCORE_TOLERANCE = 0.02
"""How far a probe's domain score may move, as a share of the score at which frames are flagged."""


def split_outputs(outputs: Floats, factors: int) -> tuple[Floats, Floats]:
    """[n, 3K + F] -> quantiles [3, n, K] (lower, point, upper) and features [n, F]."""
    return outputs[:, : 3 * factors].reshape(-1, 3, factors).swapaxes(0, 1), outputs[:, 3 * factors :]


class Calibrated:
    """Applies one engine's calibration to that engine's outputs."""

    def __init__(self, bundle: Bundle, entry: EngineCalibration) -> None:
        manifest = bundle.manifest
        self.entry = entry
        self.names = manifest.names
        self.widen = Widener(entry.lam, manifest.promise.scaling, manifest.factors)
        self.detector = None
        if entry.detector is not None:
            self.detector = Detector.decode(bundle.read(entry.detector), manifest.sizes.features)
        self._probes = bundle.probes()

    def reproduced_by(self, runner: Runner) -> bool:
        """Replay the probes. Agreement is a check that this is the calibrated engine, not a proof."""
        quantiles, features = split_outputs(run_many(runner, self._probes), len(self.names))
        recorded = np.array(self.entry.probes, np.float32).swapaxes(0, 1)
        if recorded.shape != quantiles.shape or not self.widen.agree(quantiles, recorded):
            return False
        if self.detector is None:
            return True
        scores = [self.detector.score(row) for row in features]
        return np.allclose(
            scores, self.entry.probe_scores, rtol=0, atol=SCORE_TOLERANCE * self.detector.limit
        )

    def result(self, output: Floats, frame: Pixels | None) -> Result:
        """`output` is one frame's [3K + F], and becomes the result's own."""
        if not math.isfinite(output.dot(output)):
            raise EngineError("the encoder's output is not finite: use a wider precision, such as fp32")
        split = 3 * len(self.names)
        quantiles, features = output[:split].reshape(3, -1), output[split:]
        lower, upper = self.widen(quantiles)
        in_domain, p_value = True, None
        if self.detector is not None:
            score = self.detector.score(features)
            in_domain, p_value = score <= self.detector.limit, self.detector.p_value(score)
        return Result(self.names, lower, quantiles[1], upper, in_domain, p_value, features, frame)
