"""Tests that the mean of independent losses in [0, 1] is below alpha, wrong with probability at most delta.

Hoeffding and Hoeffding-Bentkus follow Bates et al. 2021, WSR is the betting test of Waudby-Smith and
Ramdas 2024, and CRC is conformal risk control (Angelopoulos et al. 2024), which bounds only the
expectation. Every test is monotone: lowering a loss never turns a pass into a failure.
"""

import math
from bisect import bisect_left
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr, rel_entr

from ...runtime.bundle.promise import Bound, Control
from ...runtime.errors import CalibrationError
from .arrays import numeric


def check_choice(name: str, value: object, choices: object) -> None:
    """`choices` is a `Literal`."""
    if value not in get_args(choices):
        raise CalibrationError(f"unknown {name} {value!r}: use {', '.join(get_args(choices))}")


def check_levels(alpha: ArrayLike, delta: float, bound: Bound) -> None:
    check_choice("bound", bound, Bound)
    for name, given in (("alpha", alpha), ("delta", delta)):
        levels = numeric(name, given)
        wrong = levels[~((levels > 0) & (levels < 1))]
        if wrong.size:
            raise CalibrationError(
                f"{name} is {wrong[0]}: give a share strictly between 0 and 1, such as 0.1"
            )


def checked_alphas(alpha: ArrayLike, delta: float, bound: Bound, control: Control) -> NDArray[np.float64]:
    check_levels(alpha, delta, bound)
    check_choice("control", control, Control)
    alphas = numeric("alpha", alpha).astype(np.float64)
    if not alphas.size:
        raise CalibrationError("alpha is empty: give a share strictly between 0 and 1, such as 0.1")
    if control != "factor" and np.ptp(alphas) > 0:
        raise CalibrationError('an alpha for each coordinate needs rcps with control="factor"')
    return alphas


def hb_p_value(mean: float, n: int, risk: float) -> float:
    """The Hoeffding-Bentkus p-value for "the true risk is at least `risk`"."""
    capped = min(mean, risk)
    divergence = rel_entr(capped, risk) + rel_entr(1 - capped, 1 - risk)
    misses = math.ceil(n * mean * (1 - 1e-12))  # a whole count must not round up on float error
    return min(math.exp(-n * divergence), math.e * float(bdtr(misses, n, risk)))


def wsr_bets(variance: NDArray[np.float64], alpha: float, delta: float) -> NDArray[np.float64]:
    """A bet in [0, 1] for each row, given a guess at the losses' variance made from earlier rows."""
    variance = np.minimum(variance, alpha * (1 - alpha))  # the most that a mean of alpha allows
    return np.minimum(np.sqrt(2 * math.log(1 / delta) / (len(variance) * variance)), 1)


def wsr_certifies(losses: NDArray[np.float64], bets: NDArray[np.float64], alpha: float, delta: float) -> bool:
    return bool(np.log1p(bets * (alpha - losses)).cumsum().max() >= math.log(1 / delta))


def mean_certifies(mean: float, n: int, alpha: float, delta: float, bound: Bound) -> bool:
    """For the bounds that look at the mean alone."""
    if bound == "hoeffding":
        return mean + math.sqrt(math.log(1 / delta) / (2 * n)) <= alpha
    if bound == "crc":
        return (n * mean + 1) / (n + 1) <= alpha
    return hb_p_value(mean, n, alpha) <= delta


def allowed_misses(n: int, alpha: float, delta: float, bound: Bound) -> int:
    """The most misses among n losses of 0 or 1 that certify, or -1. The binomial tail is exact."""

    def fails(misses: int) -> bool:
        if bound == "crc":
            return not mean_certifies(misses / n, n, alpha, delta, bound)
        return bool(bdtr(misses, n, alpha) > delta)

    return bisect_left(range(n), True, key=fails) - 1


def rows_needed(
    alpha: ArrayLike = 0.1,
    delta: float = 0.1,
    bound: Bound = "wsr",
    *,
    control: Control = "average",
    factors: int = 1,
    sequences: bool = False,
) -> int:
    """The fewest independent rows, or sequences, with which a guarantee can be given at all.

    At this size every value must be covered, so intervals are wide: aim for twenty times as many.
    An `alpha` for each factor needs `control="factor"`, and gives the count for the smallest.
    """
    alphas = checked_alphas(alpha, delta, bound, control)
    alpha = float(alphas.min())
    factors = max(factors, alphas.size)
    surprise = math.log((factors if control == "factor" else 1) / delta)
    if bound == "crc":
        return max(math.ceil(1 / alpha - 1 - 1e-9), 1)
    if bound == "hb" or (control == "factor" and not sequences):
        return math.ceil(surprise / -math.log1p(-alpha))
    return math.ceil(surprise / (2 * alpha**2) if bound == "hoeffding" else surprise / math.log1p(alpha))
