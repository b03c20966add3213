"""The exact search for the least lambda that a bound certifies."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ...runtime.bundle.promise import Bound
from ...runtime.errors import CalibrationError
from .bounds import allowed_misses, mean_certifies, wsr_bets, wsr_certifies
from .critical import Rows

Critical = NDArray[np.float32]

_LARGEST = int(np.finfo(np.float32).max.view(np.int32))
_PILOT_UNITS = (4, 16, 64, 256, 1024)
_PILOT_VALUES = 1 << 16


def _float_at(rank: int) -> np.float32:
    """float32 values in order: rank 0 is zero, and each next rank is the next value."""
    return np.copysign(np.int32(abs(rank)).view(np.float32), np.float32(rank))


def _least(passes: Callable[[np.float32], bool]) -> float:
    """The least float32 that passes a monotone test. Losses change only at critical lambdas, so it is one."""
    failing, passing = -_LARGEST, _LARGEST
    if not passes(_float_at(passing)):
        raise CalibrationError(
            "no finite lambda controls the risk: rescale the data, or use additive scaling"
        )
    while passing - failing > 1:
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if passes(_float_at(middle)) else (middle, passing)
    return float(_float_at(passing))


class _Losses:
    """Each independent unit's share of missed coordinates, at any lambda.

    `units` numbers the rows' sequences from 0, in order. Sorts each row of `critical` in place.
    """

    def __init__(self, critical: Critical, units: Rows) -> None:
        critical.sort(axis=1)
        self.critical, self.units = critical, units
        self.sizes = np.bincount(units) * critical.shape[1]
        self._before_row = np.arange(len(critical)) * critical.shape[1] - 1

    def __call__(self, lam: np.float32, rows: int | None = None) -> NDArray[np.float64]:
        width, values = self.critical.shape[1], self.critical.reshape(-1)
        start = self._before_row[:rows]
        # A binary search in every row at once, for its last covered value.
        last, left = start.copy(), width
        while left:
            step = (left + 1) // 2
            last += step * (values[last + step] <= lam)
            left -= step
        misses = np.bincount(self.units[:rows], width - (last - start))
        return misses / self.sizes[: len(misses)]

    def variances(self, alpha: float) -> NDArray[np.float64]:
        """For each unit, the losses' variance among earlier units, at a lambda that gives them risk alpha.

        Bets made from these do not depend on the lambda under test, which keeps WSR monotone in it.
        """
        variances = np.full(len(self.sizes), alpha * (1 - alpha))
        for count in (count for count in _PILOT_UNITS if count < len(self.sizes)):
            rows = int(np.searchsorted(self.units, count))
            # An odd step through sorted rows samples all of their ranks evenly.
            earlier = self.critical[:rows].reshape(-1)
            sample = earlier[:: len(earlier) // _PILOT_VALUES | 1]
            losses = self(np.quantile(sample, 1 - alpha, method="lower"), rows)
            variances[count:] = (alpha * (1 - alpha) + count * losses.var()) / (count + 1)
        return variances


def shared_lambda(critical: Critical, units: Rows, alpha: float, delta: float, bound: Bound) -> float:
    """The least lambda that controls the mean loss. Units must be in random order."""
    losses = _Losses(critical, units)
    if bound == "wsr":
        bets = wsr_bets(losses.variances(alpha), alpha, delta)
        return _least(lambda lam: wsr_certifies(losses(lam), bets, alpha, delta))
    return _least(
        lambda lam: mean_certifies(float(losses(lam).mean()), len(losses.sizes), alpha, delta, bound)
    )


def own_lambdas(
    critical: Critical, units: Rows, alpha: float, delta: float, bound: Bound, sequences: bool
) -> NDArray[np.float64]:
    """[d]: for each coordinate, the least lambda that controls its own risk, all at once."""
    n, width = critical.shape
    if sequences:
        return np.array(
            [
                shared_lambda(column[:, None].copy(), units, alpha, delta / width, bound)
                for column in critical.T
            ]
        )
    misses = allowed_misses(n, alpha, delta / width, bound)
    if misses < 0:
        raise CalibrationError(f"{n} rows are too few for per-factor control: add rows, or raise alpha")
    critical.partition(n - 1 - misses, axis=0)
    return critical[n - 1 - misses].astype(np.float64)
