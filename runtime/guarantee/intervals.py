"""From quantiles and a lambda to intervals: the arithmetic that calibration and serving share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.factors import Factor
from ..bundle.promise import Promise, Scaling
from .sides import endless

Floats = NDArray[np.floating[Any]]

FLOOR = 1e-12
"""The least half-width. A side of no width could never be widened by a multiplier."""

TOLERANCE = 0.0025
"""How far an engine's probe intervals may move, as a share of their width. Served ends are padded as much."""
LEAST_POSITIVE = 1e-30
MOST_LOGARITHM = 80.0  # its exponential still fits float32


def half_widths(point: Floats, lower: Floats, upper: Floats) -> Floats:
    """[2, ...]: the distances below and above the point. Crossed quantiles get the floor."""
    halves = np.empty((2, *point.shape), point.dtype)
    np.subtract(point, lower, out=halves[0, ...])
    np.subtract(upper, point, out=halves[1, ...])
    return np.maximum(halves, FLOOR, out=halves)


def reach(halves: Floats, lam: Floats, scaling: Scaling) -> Floats:
    """How far the calibrated ends lie from the point. They never pass it."""
    return halves * lam if scaling == "multiplicative" else np.maximum(halves + lam, 0)


def on_scale(values: Floats, logs: NDArray[np.bool_]) -> Floats:
    """[..., K] on the scale where lambda acts: the logarithms of the factors marked in `logs` [K]."""
    return np.where(logs, np.log(np.maximum(values, LEAST_POSITIVE)), values)


def off_scale(values: Floats, logs: NDArray[np.bool_]) -> Floats:
    """Undo `on_scale`."""
    return np.where(logs, np.exp(np.minimum(values, MOST_LOGARITHM)), values)


class Widener:
    """Turns one engine's raw quantiles into the intervals that are served.

    `least` and `most` [K] are the physical limits. `free` [2, K] marks the ends that a one-sided
    promise leaves at those limits, and `logs` [K] the factors that are widened on a log scale.
    """

    def __init__(self, lam: float | Sequence[float], promise: Promise, factors: Sequence[Factor]) -> None:
        self.lam = np.full(len(factors), lam, np.float32)
        self.scaling: Scaling = promise.scaling
        self.least, self.most = np.array([(f.least, f.most) for f in factors], np.float32).T.copy()
        self._endless = endless([promise.sides_of(factor.name) for factor in factors])
        self.free = self._endless > 0
        self._one_sided = bool(self.free.any())
        self._limited = bool(np.isfinite([self.least, self.most]).any())
        self.logs = np.array([factor.widening == "log" for factor in factors])
        self._any_log = bool(self.logs.any())
        self._floor = np.array(FLOOR, np.float32)
        self._tolerance = np.array(TOLERANCE, np.float32)

    def _reach(self, quantiles: Floats) -> Floats:
        halves = quantiles[1:] - quantiles[:2]  # `half_widths` in one step: this runs for every frame
        return reach(np.maximum(halves, self._floor), self.lam, self.scaling)

    def __call__(self, quantiles: Floats) -> tuple[Floats, Floats]:
        """float32 [3, ..., K] (lower, point, upper) -> the lower and upper ends, [..., K] each."""
        if self._any_log:
            quantiles = on_scale(quantiles, self.logs)
        sides = self._reach(quantiles)
        below = sides[0]
        above = sides[1]
        padding = (below + above) * self._tolerance
        point = quantiles[1]
        lower = point - (below + padding)
        upper = point + (above + padding)
        if self._any_log:
            return self.within_limits(off_scale(lower, self.logs), off_scale(upper, self.logs))
        return self.within_limits(lower, upper)

    def within_limits(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """No true value passes a physical limit, so cutting an interval there loses no coverage."""
        if self._one_sided:
            lower = lower - self._endless[0]
            upper = upper + self._endless[1]
        if not self._limited:
            return lower, upper
        # np.clip would take several times as long.
        lower = np.minimum(np.maximum(lower, self.least), self.most)
        return lower, np.minimum(np.maximum(upper, self.least), self.most)

    def agree(self, quantiles: Floats, recorded: Floats) -> bool:
        """Whether each end from `quantiles` is within the tolerance of the end from `recorded`."""
        quantiles = on_scale(quantiles, self.logs)
        recorded = on_scale(recorded, self.logs)
        sides = self._reach(quantiles)
        expected = self._reach(recorded)
        shift = quantiles[1] - recorded[1]
        moved = np.abs(sides - expected + np.stack([-shift, shift]))
        rounding = 4 * np.spacing(np.abs(recorded[1]) + self.logs)
        return bool(np.all(moved <= TOLERANCE * expected.sum(0) + rounding))
