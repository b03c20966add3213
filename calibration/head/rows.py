"""One factor's tuning rows, and the intervals that given spreads make on them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...runtime.bundle.factors import Factor
from ...runtime.guarantee.intervals import Floats

_SIGNS = np.array([-1.0, 1.0])
_AROUND = np.geomspace(0.5, 2, 9)
_JUMP = 0.4  # in a lambda's logarithm, from one share missed to another. Tied labels make far larger ones.


def least_positive(factor: Factor) -> float:
    """Before its logarithm is taken, a network's value is raised to this."""
    return max(factor.span[0] / 2, factor.least)


def scaled(factor: Factor, values: Floats) -> Floats:
    """`values` on the scale where the factor is widened."""
    if factor.widening == "log":
        return np.log(np.maximum(values, least_positive(factor)))
    return values


@dataclass(frozen=True)
class Rows:
    """`truth` and `point` [n] are on the factor's scale, and so are all `sides` [n, 2]: below and above the point.

    `strata` are masks of the rows on which one lambda must hold. The first has the pictures as recorded.
    `missed` is the share that the intervals aim to miss.
    """

    factor: Factor
    truth: Floats
    point: Floats
    clips: NDArray[np.intp]
    strata: list[NDArray[np.bool_]]
    missed: float

    @cached_property
    def clip_count(self) -> int:
        return len(np.unique(self.clips))

    @cached_property
    def excess(self) -> Floats:
        """[n, 2]: how far the truth is below and above the point. One of the two is negative."""
        return np.multiply.outer(self.truth - self.point, _SIGNS)

    @cached_property
    def shares(self) -> Floats:
        """[strata, n]: each row's share of each stratum, in which every clip counts once."""
        shares = np.zeros((len(self.strata), len(self.truth)))
        for own, stratum in zip(shares, self.strata, strict=True):
            clips = self.clips[stratum]
            own[stratum] = 1 / np.bincount(clips)[clips]
        return shares / shares.sum(1, keepdims=True)

    def priorities(self, recorded: float) -> Floats:
        """[strata]: the share `recorded` for the first, and the rest for the others together."""
        others = len(self.strata) - 1
        return np.array([recorded, *[(1 - recorded) / others] * others]) if others else np.ones(1)

    def lambdas(self, sides: Floats) -> Floats:
        """[strata]: the lambda that each needs. A mean over shares around `missed` is steadier than one quantile."""
        levels = np.maximum(1 - self.missed * _AROUND, 0.05)
        needed = (self.excess / sides).max(1)
        order = np.argsort(needed)
        found = []
        for shares in self.shares:
            own = order[shares[order] > 0]
            covered = np.cumsum(shares[own]) - shares[own] / 2
            found.append(np.interp(levels, covered, needed[own]))
        logs = np.log(np.maximum(found, 1e-6))
        middle = logs[:, len(levels) // 2, None]
        return np.exp(logs.clip(middle - _JUMP, middle + _JUMP).mean(1))

    def _in_unit(self, values: Floats) -> Floats:
        return np.exp(np.minimum(values, 60)) if self.factor.widening == "log" else values

    def widths(self, sides: Floats) -> Floats:
        """[strata]: mean widths in the factor's unit, once they are cut at its limits."""
        ends = self._in_unit(self.point[:, None] + _SIGNS * sides).clip(self.factor.least, self.factor.most)
        return np.maximum(self.shares @ (ends[:, 1] - ends[:, 0]), 1e-30)

    def room(self) -> Floats:
        """[n, 2]: the sides that reach the factor's limits."""
        limits = np.array([self.factor.least, self.factor.most])
        return np.abs(scaled(self.factor, limits) - self.point[:, None])

    def trimmed(self, sides: Floats, cap: float) -> Floats:
        """`sides` cut to a width of `cap`, in the factor's unit. The longer, with the thinner tail, gives first."""
        point = self._in_unit(self.point)[:, None]
        reach = np.abs(self._in_unit(self.point[:, None] + _SIGNS * sides) - point)
        reach = np.minimum(reach, np.maximum(cap / 2, cap - reach[:, ::-1]))
        if self.factor.widening == "log":
            return np.abs(np.log1p(np.maximum(_SIGNS * reach / point, 1e-9 - 1)))
        return reach
