"""From quantiles and a lambda to intervals: the arithmetic that calibration and serving share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.factors import Factor
from ..bundle.promise import Scaling

Floats = NDArray[np.floating[Any]]

FLOOR = 1e-12
"""The least half-width. A side of no width could never be widened by a multiplier."""

TOLERANCE = 0.0025
"""How far an engine's probe intervals may move, as a share of their width. Served ends are padded as much."""


def half_widths(point: Floats, lower: Floats, upper: Floats) -> Floats:
    """[2, ...]: the distances below and above the point. Crossed quantiles get the floor."""
    halves = np.empty((2, *point.shape), point.dtype)
    np.subtract(point, lower, out=halves[0, ...])
    np.subtract(upper, point, out=halves[1, ...])
    return np.maximum(halves, FLOOR, out=halves)


def reach(halves: Floats, lam: Floats, scaling: Scaling) -> Floats:
    """How far the calibrated ends lie from the point. They never pass it."""
    return halves * lam if scaling == "multiplicative" else np.maximum(halves + lam, 0)


class Widener:
    """Turns one engine's raw quantiles into the intervals that are served."""

    def __init__(self, lam: float | Sequence[float], scaling: Scaling, factors: Sequence[Factor]) -> None:
        self._lam = np.full(len(factors), lam, np.float32)
        self._scaling: Scaling = scaling
        spans = [factor.span if factor.bounded else (-np.inf, np.inf) for factor in factors]
        self._least, self._most = np.array(spans, np.float32).T.copy()
        self._tolerance = np.full(len(factors), TOLERANCE, np.float32)

    def _reach(self, quantiles: Floats) -> Floats:
        return reach(half_widths(quantiles[1], quantiles[0], quantiles[2]), self._lam, self._scaling)

    def __call__(self, quantiles: Floats) -> tuple[Floats, Floats]:
        """float32 [3, ..., K] (lower, point, upper) -> the lower and upper ends, [..., K] each."""
        sides = self._reach(quantiles)
        sides += (sides[0] + sides[1]) * self._tolerance
        point = quantiles[1]
        return self.within_spans(point - sides[0], point + sides[1])

    def within_spans(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """A bounded factor's truth is inside its span, so cutting an interval there loses no coverage."""
        least, most = self._least, self._most  # np.clip would take several times as long
        return np.minimum(np.maximum(lower, least), most), np.minimum(np.maximum(upper, least), most)

    def agree(self, quantiles: Floats, recorded: Floats) -> bool:
        """Whether each end from `quantiles` is within the tolerance of the end from `recorded`."""
        sides, expected = self._reach(quantiles), self._reach(recorded)
        shift = quantiles[1] - recorded[1]
        moved = np.abs(sides - expected + np.stack([-shift, shift]))
        rounding = 4 * np.spacing(np.abs(recorded[1]))
        return bool(np.all(moved <= TOLERANCE * expected.sum(0) + rounding))
