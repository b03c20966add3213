"""What a bundle promises about its intervals."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt, model_validator

from .schema import Record

Bound = Literal["wsr", "hb", "hoeffding", "crc"]
Scaling = Literal["multiplicative", "additive"]
Control = Literal["average", "factor"]
Allocation = Literal["direct", "convex"]
Source = Literal["generated", "data", "both", "pooled"]
Level = Annotated[float, Field(gt=0, lt=1)]

_SOURCES = {
    "generated": "the bundle's generated pictures",
    "data": "the labelled pictures it was calibrated on",
    "both": "the generated pictures, and separately for those like the labelled ones",
    "pooled": "the pooled mix of generated and labelled pictures (not either kind alone)",
}


class Promise(Record):
    """`alpha` is the risk level, and `delta` the chance that calibration failed to secure it."""

    method: Literal["rcps", "krcps"] = "rcps"
    bound: Bound = "wsr"
    scaling: Scaling = "multiplicative"
    alpha: Level = 0.1
    delta: Level = 0.1
    control: Control = "average"
    per_corruption: bool = False
    source: Source = "generated"
    k: PositiveInt | None = None
    groups: tuple[tuple[str, ...], ...] = ()
    allocation: Allocation = "direct"
    domain_check: bool = True

    @model_validator(mode="after")
    def _check(self) -> "Promise":
        if self.method == "krcps" and self.control == "factor":
            raise ValueError("per-factor control already gives each factor its own lambda: use method rcps")
        return self

    def __str__(self) -> str:
        certainty = (
            "In expectation over the calibration data (not with high probability)"
            if self.bound == "crc"
            else f"With probability at least {100 * (1 - self.delta):.10g}% over the calibration data"
        )
        claim = (
            f"every factor's own interval misses its true value at most {100 * self.alpha:.10g}% of the time"
            if self.control == "factor"
            else f"intervals miss at most {100 * self.alpha:.10g}% of the true values, averaged over factors"
        )
        mix = (
            "at every calibrated corruption"
            if self.per_corruption
            else "on the calibrated mix of corruptions"
        )
        inputs = "in-domain inputs" if self.domain_check else "inputs"
        return f"{certainty}, {claim}, {mix}, for {inputs} like {_SOURCES[self.source]}."
