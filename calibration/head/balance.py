"""Size one factor's spreads so that a lambda near 1 suits every stratum, and none is wider than a blind guess."""

from itertools import product
from typing import NamedTuple

import numpy as np

from ...runtime.guarantee.intervals import Floats
from .rows import Rows

_BOOSTS = np.linspace(-0.5, 2.5, 13)
_CAPS = (0.8, 0.85, 0.9, 0.95)  # shares of the blind width, which leave room for a lambda above 1
_FLOOR = 0.1
"""Of the mean side. Tied labels would leave a side with nothing for lambda to scale."""
_CAP_PRICE = 0.2  # a cap that is 10% higher must save 2% of the mean width
_RECORDED = 0.9  # the weight of recorded pictures' width, beside that of the degraded ones
_NOISE = 1.0  # over the root of the clips: how unsure the ratio of two strata's lambdas is


class Balance(NamedTuple):
    """Sides are `exp(logs + boost * hardness + shift)`, at least `floor`, and trimmed to a width of `cap`."""

    boost: float
    shift: float
    floor: float
    cap: float


def _sized(rows: Rows, logs: Floats, boost: float, cap: float, least: float) -> tuple[Balance, Floats]:
    """The balance at which recorded pictures need a lambda of 1, and its sides."""
    untrimmed = np.exp(logs)
    floor = _FLOOR * rows.shares[0] @ untrimmed.mean(1)
    untrimmed = np.maximum(untrimmed, floor)
    scale = rows.lambdas(untrimmed)[0]
    balance = Balance(boost, float(np.log(scale)), max(float(scale * floor), least), cap)
    return balance, rows.trimmed(np.maximum(scale * untrimmed, balance.floor), cap)


def balanced(rows: Rows, logs: Floats, hardness: Floats, blind: float, least: float) -> Balance:
    """`logs` [n, 2] are held out, and `hardness` [n] is 0 for a picture that looks as if it were recorded.

    Calibration takes the largest lambda that any stratum needs. Were that the degraded one, clean pictures would
    pay for it, so pictures that look degraded get a `boost`, with a margin that grows as the clips get fewer.
    """
    noise = _NOISE / np.sqrt(rows.clip_count)
    # Where the limits are no further apart than the blind interval's ends, they are the cap.
    capped = blind < rows.factor.most - rows.factor.least
    boosts = _BOOSTS if len(rows.strata) > 1 and hardness.any() else [0.0]
    costs = {}
    for boost, share in product(boosts, _CAPS if capped else [np.inf]):
        boosted = logs + boost * hardness[:, None]
        balance, sides = _sized(rows, boosted, float(boost), share * blind, least)
        lambdas = np.log(rows.lambdas(sides))
        expected = noise * np.logaddexp.reduce(lambdas / noise)  # of the largest, given the noise
        costs[balance] = rows.priorities(_RECORDED) @ np.log(rows.widths(np.exp(expected) * sides))
        if capped:
            costs[balance] += _CAP_PRICE * np.log(share)
    return min(costs, key=costs.__getitem__)
