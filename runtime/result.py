"""What `predict` returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .errors import InputError
from .guarantee.intervals import Floats
from .inputs.frames import Pixels


class Interval(NamedTuple):
    lower: float
    point: float
    upper: float


class UnknownFactorError(InputError, KeyError):
    """No factor or group has this name."""

    __str__ = Exception.__str__  # KeyError would quote the message


@dataclass(frozen=True, eq=False, slots=True)
class Result:
    """Intervals for K factors: `lower`, `point` and `upper` are float32 [K], in each factor's unit.

    The guarantee covers only results that are `in_domain`. `p_value` is small for an unusual input,
    and None if the bundle has no domain check. `frame` is what the encoder saw, unless it stayed on
    the GPU. No array is shared with the model or with the input.
    """

    names: tuple[str, ...]
    lower: Floats
    point: Floats
    upper: Floats
    in_domain: bool
    p_value: float | None
    features: Floats = field(repr=False)
    frame: Pixels | None = field(repr=False)

    def __getitem__(self, name: str) -> Interval:
        if name not in self.names:
            raise UnknownFactorError(f"no factor is named {name!r}: there are {', '.join(self.names)}")
        i = self.names.index(name)
        return Interval(float(self.lower[i]), float(self.point[i]), float(self.upper[i]))

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        rows = zip(self.names, self.lower.tolist(), self.point.tolist(), self.upper.tolist(), strict=True)
        factors = {
            name: {"lower": lower, "point": point, "upper": upper} for name, lower, point, upper in rows
        }
        return {"factors": factors, "in_domain": self.in_domain, "p_value": self.p_value}
