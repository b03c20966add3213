"""What `predict` returns."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .bundle.factors import Factor
from .errors import InputError
from .guarantee.intervals import Floats
from .inputs.frames import Pixels


class _Ends(NamedTuple):
    lower: float
    point: float
    upper: float


class Interval(_Ends):
    """`(lower, point, upper)`. An open end reaches the edge of the range that the model knows, so a
    true value beyond that range would look the same: it is no bound."""

    lower_open: bool = False
    upper_open: bool = False

    @staticmethod
    def of(factor: Factor, lower: float, point: float, upper: float) -> "Interval":
        interval = Interval(lower, point, upper)
        low, high = factor.span
        interval.lower_open = factor.least < low and lower <= float(np.float32(low))
        interval.upper_open = factor.most > high and upper >= float(np.float32(high))
        return interval


def format_interval(factor: Factor, interval: Interval) -> tuple[str, str, str]:
    """The three numbers to about a thousandth of the factor's range. The ends are rounded outward."""
    digits = max(0, math.ceil(2.5 - math.log10(factor.range)))
    step = 10**digits
    slack = 1e-3  # float32's own error must not add a digit
    rounded = (
        np.floor(interval.lower * step + slack),
        np.rint(interval.point * step),
        np.ceil(interval.upper * step - slack),
    )
    lower, point, upper = (f"{value / step + 0:.{digits}f}" for value in rounded)
    if interval.lower_open and math.isfinite(interval.lower):
        lower += " (open)"
    if interval.upper_open and math.isfinite(interval.upper):
        upper += " (open)"
    return lower, point, upper


def describe_interval(factor: Factor, interval: Interval) -> str:
    """Such as "distance: 8.13 m (7.77 to 8.57)" or "distance: 8.13 m (at least 7.85)"."""
    lower, point, upper = format_interval(factor, interval)
    ends = f"{lower} to {upper}"
    if math.isinf(interval.lower) != math.isinf(interval.upper):
        ends = f"at most {upper}" if math.isinf(interval.lower) else f"at least {lower}"
    return f"{factor.name}: {f'{point} {factor.unit}'.rstrip()} ({ends})"


class UnknownFactorError(InputError, KeyError):
    """No factor or group has this name."""

    __str__ = Exception.__str__  # KeyError would quote the message


@dataclass(eq=False, repr=False, slots=True)  # not frozen, which would add a microsecond to every frame
class Result:
    """Intervals for K factors: `lower`, `point` and `upper` are float32 [K], in each factor's unit.

    The guarantee covers only results that are `in_domain`. `p_value` is small for an unusual input,
    and None if the bundle has no domain check. `frame` is what the encoder saw, unless it stayed on
    the GPU, and `inputs` [S] are the side inputs that it read, if any. No array is shared with the model
    or with the caller's.
    """

    factors: tuple[Factor, ...]
    lower: Floats
    point: Floats
    upper: Floats
    in_domain: bool
    p_value: float | None
    features: Floats
    frame: Pixels | None
    inputs: Floats | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(factor.name for factor in self.factors)

    def intervals(self) -> list[Interval]:
        return list(
            map(Interval.of, self.factors, self.lower.tolist(), self.point.tolist(), self.upper.tolist())
        )

    def __getitem__(self, name: str) -> Interval:
        for i, factor in enumerate(self.factors):
            if factor.name == name:
                return Interval.of(factor, self.lower.item(i), self.point.item(i), self.upper.item(i))
        raise UnknownFactorError(f"no factor is named {name!r}: there are {', '.join(self.names)}")

    def __repr__(self) -> str:
        lines = list(map(describe_interval, self.factors, self.intervals()))
        return "\n".join(lines if self.in_domain else ["OUT OF DOMAIN: no guarantee applies", *lines])

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON, which has no infinity: a one-sided bound's free end is None."""
        factors = {}
        for name, interval in zip(self.names, self.intervals(), strict=True):
            factors[name] = {k: v if math.isfinite(v) else None for k, v in interval._asdict().items()}
            factors[name] |= {key: True for key, is_open in vars(interval).items() if is_open}
        return {"factors": factors, "in_domain": self.in_domain, "p_value": self.p_value}
