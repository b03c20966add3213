"""The exact search for the least lambda that a bound certifies."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.bundle.promise import Bound
from ...runtime.errors import CalibrationError
from .arrays import Rows
from .bounds import allowed_misses, mean_certifies, wsr_bets, wsr_certifies

Critical = NDArray[np.float32]
"""[rows, d]. NaN marks a missing label, and sorts last."""

_LARGEST = int(np.finfo(np.float32).max.view(np.int32))
_PILOT_CLIPS = (4, 16, 64, 256, 1024)
_PILOT_VALUES = 1 << 16


def _float_at(rank: int) -> np.float32:
    """float32 values in order: rank 0 is zero, and each next rank is the next value."""
    return np.copysign(np.int32(abs(rank)).view(np.float32), np.float32(rank))


def _least(passes: Callable[[np.float32], bool]) -> float:
    """The least float32 that passes a monotone test. Losses change only at critical lambdas, so it is one."""
    failing = -_LARGEST
    passing = _LARGEST
    if not passes(_float_at(passing)):
        raise CalibrationError(
            "no finite lambda controls the risk: rescale the data, or use additive scaling"
        )
    while passing - failing > 1:
        middle = (failing + passing) // 2
        if passes(_float_at(middle)):
            passing = middle
        else:
            failing = middle
    return float(_float_at(passing))


class _Losses:
    """Each clip's share of misses among its known values, at any lambda. A lone row is a clip of one.

    `clips` numbers the rows' clips from 0, in order. Sorts each row of `critical` in place.
    """

    def __init__(self, critical: Critical, clips: Rows) -> None:
        critical.sort(axis=1)
        self.critical = critical
        self.clips = clips
        self._before_row = np.arange(len(critical)) * critical.shape[1] - 1
        self.sizes = self._covered(np.float32(np.inf))

    def __call__(self, lam: np.float32, rows: int | None = None) -> NDArray[np.float64]:
        covered = self._covered(lam, rows)
        sizes = self.sizes[: len(covered)]
        return (sizes - covered) / sizes

    def _covered(self, lam: np.float32, rows: int | None = None) -> NDArray[Any]:
        width = self.critical.shape[1]
        values = self.critical.reshape(-1)
        start = self._before_row[:rows]
        # A binary search in every row at once, for its last covered value.
        last = start.copy()
        left = width
        while left:
            step = (left + 1) // 2
            last += step * (values[last + step] <= lam)
            left -= step
        return np.bincount(self.clips[:rows], last - start)

    def variances(self, alpha: float) -> NDArray[np.float64]:
        """For each clip, the losses' variance among earlier clips, at a lambda that gives them risk alpha.

        Bets made from these do not depend on the lambda under test, which keeps WSR monotone in it.
        """
        variances = np.full(len(self.sizes), alpha * (1 - alpha))
        for count in (count for count in _PILOT_CLIPS if count < len(self.sizes)):
            rows = int(np.searchsorted(self.clips, count))
            # An odd step through sorted rows samples all of their ranks evenly.
            earlier = self.critical[:rows].reshape(-1)
            sample = earlier[:: len(earlier) // _PILOT_VALUES | 1]
            sample = np.sort(sample[~np.isnan(sample)])  # never empty: the first value is a known one
            losses = self(sample[int((1 - alpha) * (len(sample) - 1))], rows)
            variances[count:] = (alpha * (1 - alpha) + count * losses.var()) / (count + 1)
        return variances


def shared_lambda(critical: Critical, clips: Rows, alpha: float, delta: float, bound: Bound) -> float:
    """The least lambda that controls the mean loss. Clips must be in random order."""
    losses = _Losses(critical, clips)
    if bound == "wsr":
        bets = wsr_bets(losses.variances(alpha), alpha, delta)
        return _least(lambda lam: wsr_certifies(losses(lam), bets, alpha, delta))
    return _least(
        lambda lam: mean_certifies(float(losses(lam).mean()), len(losses.sizes), alpha, delta, bound)
    )


def own_lambdas(
    critical: Critical, clips: Rows | None, alphas: NDArray[np.float64], delta: float, bound: Bound
) -> NDArray[np.float64]:
    """[d]: for each coordinate, the least lambda that holds its own risk to its alpha, all at once.

    Each coordinate uses the rows in which it is known. Without `clips` the rows are independent.
    """
    delta /= len(alphas)
    if clips is not None:
        lams = []
        for column, alpha in zip(critical.T, alphas.tolist(), strict=True):
            known = ~np.isnan(column)
            own = np.unique(clips[known], return_inverse=True)[1]
            lams.append(shared_lambda(column[known, None], own, alpha, delta, bound))
        return np.array(lams)
    critical.sort(axis=0)
    counts = len(critical) - np.isnan(critical).sum(0)
    allowed = cache(lambda n, alpha: allowed_misses(n, alpha, delta, bound))
    misses = np.array([allowed(*case) for case in zip(counts.tolist(), alphas.tolist(), strict=True)])
    if misses.min() < 0:
        raise CalibrationError(f"{len(critical)} rows are too few for per-factor control: add rows")
    return critical[counts - 1 - misses, np.arange(len(alphas))].astype(np.float64)
