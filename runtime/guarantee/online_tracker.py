"""One factor's misses so far, and how much they widen its next interval. docs/online.md proves the bound."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from ..bundle.factors import Factor
from ..bundle.promise import Sides
from .intervals import LEAST_POSITIVE, MOST_LOGARITHM

# The bound rests on these two alone: a debt of CEILING + CEILING_PER_LAG * lag covers every value.
CEILING = 300
CEILING_PER_LAG = 3

# These set only the cost in width. Late labels and long runs of misses both make the debt a noisier
# signal, so both slow the response to it.
_PATIENCE_PER_LAG = 2
_PATIENCE_PER_RUN = 16
_CREDIT_PER_RUN = 30
_LONGEST_RUN = 30
_JUMP = 90  # so many misses in a row are no noise, and the response to them quickens
_JUMP_MEMORY = 10
_MEMORY = 100  # the means of lags, runs and sides are over about so many recent values
_LEAST_SIDE = 0.1  # each end's share of the widening
_LEAST_WIDTH = 0.01  # of the factor's range: ties can leave an interval with no width to multiply

_LARGEST = float(np.finfo(np.float32).max)

_Count = Annotated[int, Field(ge=0, lt=1 << 63)]
_Distance = Annotated[float, Field(ge=0)]


@dataclass(slots=True)
class Tally:
    """All that is remembered of one factor's labels.

    `debt` is the misses beyond alpha's share, and is negative while there is credit. A label's lag is the
    number of others that were counted while its result waited for it.
    """

    labels: _Count = 0
    misses: _Count = 0
    debt: float = 0.0
    longest_lag: _Count = 0
    mean_lag: _Distance = 0.0
    run: _Count = 0  # consecutive misses, up to now
    mean_run: Annotated[float, Field(ge=1, le=_LONGEST_RUN)] = 1.0
    share_above: Annotated[float, Field(ge=0, le=1)] = 0.5  # of recent misses
    below_span: _Distance = 0.0  # how far any label has passed the range that the model knows
    above_span: _Distance = 0.0


def _float32(value: float) -> float:
    return float(np.float32(value))


class Tracker:
    """Quantile tracking (Angelopoulos, Candes and Tibshirani 2023), with a rate that follows the labels.

    `growth` is the share of an interval's width that is added to it. A label lies from `least` to `most`.
    """

    def __init__(self, factor: Factor, alpha: float, sides: Sides, tally: Tally) -> None:
        self.factor = factor
        self.alpha = alpha
        self.tally = tally
        # A label that is at a limit may have been rounded to float32 on its way here.
        self.least = max(min(factor.least, _float32(factor.least)), -_LARGEST)
        self.most = min(max(factor.most, _float32(factor.most)), _LARGEST)
        self._span = factor.span
        self._sides = sides
        self._log = factor.widening == "log"
        self._least_width = _LEAST_WIDTH * factor.widened_range
        self._set_growth()
        self._set_reach()

    @property
    def bound(self) -> float:
        """The most misses that any sequence of so many labels, as late as these were, could have caused."""
        tally = self.tally
        return self.alpha * tally.labels + CEILING + (CEILING_PER_LAG + 1) * tally.longest_lag + 1

    def _set_growth(self) -> None:
        tally = self.tally
        if tally.debt <= 0:
            self.growth = 0.0
            return
        room = 1 - tally.debt / (CEILING + CEILING_PER_LAG * tally.mean_lag)
        patience = _PATIENCE_PER_LAG * tally.mean_lag + _PATIENCE_PER_RUN * tally.mean_run
        self.growth = math.expm1(tally.debt / patience) / room if room > 0 else math.inf

    def _set_reach(self) -> None:
        """Width where no label has come near would catch nothing. The margin keeps ahead of a drift."""
        low, high = self._span
        self._lowest = max(low - 2 * self.tally.below_span, self.factor.least, -_LARGEST)
        self._highest = min(high + 2 * self.tally.above_span, self.factor.most, _LARGEST)

    def widened(self, lower: float, point: float, upper: float) -> tuple[float, float]:
        """The ends to serve in place of the bundle's, which they contain."""
        if self.growth == math.inf:
            return self.factor.least, self.factor.most
        start = point if self._sides == "upper" else lower
        end = point if self._sides == "lower" else upper
        if self._log:
            start = math.log(max(start, LEAST_POSITIVE))
            end = math.log(max(end, LEAST_POSITIVE))
        added = self.growth * max(end - start, self._least_width)
        above = added * (_LEAST_SIDE + (1 - 2 * _LEAST_SIDE) * self.tally.share_above)
        start -= added - above
        end += above
        if self._log:
            start = math.exp(min(start, MOST_LOGARITHM))
            end = math.exp(min(end, MOST_LOGARITHM))
        return min(lower, max(start, self._lowest)), max(upper, min(end, self._highest))

    def count(self, truth: float, lower: float, upper: float, labels_then: int) -> None:
        """Score the ends that were served when `labels_then` labels had been counted."""
        tally = self.tally
        lag = tally.labels - labels_then
        tally.labels += 1
        tally.mean_lag += (lag - tally.mean_lag) / (tally.labels if tally.labels < _MEMORY else _MEMORY)
        if lag > tally.longest_lag:
            tally.longest_lag = lag
        # Calibration compares in float32, so a label that ties with an end is covered here too.
        if lower <= truth <= upper or lower <= _float32(truth) <= upper:
            tally.run = 0
            tally.debt = max(tally.debt - self.alpha, -_CREDIT_PER_RUN * tally.mean_run)
        else:
            self._count_miss(truth > upper)
        if not self._span[0] <= truth <= self._span[1]:
            tally.below_span = max(tally.below_span, self._span[0] - truth)
            tally.above_span = max(tally.above_span, truth - self._span[1])
            self._set_reach()
        self._set_growth()

    def _count_miss(self, above: bool) -> None:
        tally = self.tally
        tally.misses += 1
        tally.debt += 1 - self.alpha
        tally.run += 1
        if tally.run > _JUMP and tally.debt > 0:
            tally.mean_run += (1 - tally.mean_run) / _JUMP_MEMORY
        else:
            tally.mean_run += (min(tally.run, _LONGEST_RUN) - tally.mean_run) / min(tally.misses, _MEMORY)
        tally.share_above += (above - tally.share_above) / _MEMORY
