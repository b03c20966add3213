"""Confidence bounds on a risk, from the losses of independent rows or clips. They hold at any sample size."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from scipy.special import betaincinv

CONFIDENCE = 0.95
_STAKE = 0.75  # the share of its capital that one bet may lose


def _binomial_below(misses: float, n: int, error: float) -> float:
    return float(betaincinv(misses, n - misses + 1, error)) if misses else 0.0


def _betting_below(values: NDArray[np.float64], error: float) -> float:
    """The largest mean that the betting test of Waudby-Smith and Ramdas (2024) rejects as too low."""
    n = len(values)
    goal = math.log(1 / error)
    seen = np.arange(1, n + 1)
    earlier, squares = (np.cumsum(part) - part for part in (values, values**2))
    variances = (0.25 + np.maximum(squares - earlier**2 / np.maximum(seen - 1, 1), 0)) / seen
    bets = np.sqrt(2 * goal / (n * variances))

    def evidence(mean: float) -> float:
        # The final capital, not the highest: a lucky start would give a bound that ignores the later rows.
        return float(np.log1p(np.minimum(bets, _STAKE / mean) * (values - mean)).sum()) - goal

    least = 1e-12
    return float(np.asarray(brentq(evidence, least, 1, xtol=least))) if evidence(least) > 0 else 0.0


def risk_bounds(losses: ArrayLike, binary: bool, confidence: float = CONFIDENCE) -> tuple[float, float]:
    """A lower and an upper bound on the mean of `losses` in [0, 1]. Each holds with `confidence`.

    `binary` says that a loss can only be 0 or 1, as with one factor of one frame. That allows the exact
    bounds of Clopper and Pearson. It must follow from how the rows were formed, not from their values.
    """
    values = np.asarray(losses, np.float64)
    error = 1 - confidence
    n = len(values)
    total = float(values.sum())
    if not n:
        return 0.0, 1.0
    # With no loss at all, the worst case for losses in [0, 1] is that they are binary.
    if binary or not total:
        return _binomial_below(total, n, error), 1 - _binomial_below(n - total, n, error)
    # Bets depend on earlier rows, so a sorted table would mislead them. The shuffle is repeatable.
    values = np.random.default_rng(n).permutation(values)
    lower = min(_betting_below(values, error), total / n)
    upper = max(1 - _betting_below(1 - values, error), total / n)
    return lower, upper
