"""What a bundle promises about its intervals."""

from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveInt, model_validator

from .factors import Name
from .schema import Record

Bound = Literal["wsr", "hb", "hoeffding", "crc"]
Scaling = Literal["multiplicative", "additive"]
Control = Literal["average", "factor"]
Allocation = Literal["direct", "convex"]
Source = Literal["generated", "data", "both", "pooled"]
Sides = Literal["both", "lower", "upper"]
Level = Annotated[float, Field(gt=0, lt=1)]
CameraPart = Literal[
    "exposure",
    "gamma",
    "colour",
    "haze",
    "blur",
    "pose",
    "resampling",
    "noise",
    "compression",
    "quantisation",
    "occluders",
]
CAMERA: tuple[CameraPart, ...] = get_args(CameraPart)

_SOURCES = {
    "generated": "the bundle's generated pictures",
    "data": "the labelled pictures it was calibrated on",
    "both": "the generated pictures, and separately for those like the labelled ones",
    "pooled": "the pooled mix of generated and labelled pictures (not either kind alone)",
}


def _percent(share: float) -> str:
    return f"{100 * share:.10g}%"


class Promise(Record):
    """`alpha` is the risk level, and `delta` the chance that calibration failed to secure it.

    `factor_alphas` and `factor_sides` override `alpha` and `sides` by name. If there are `factors`,
    only those are calibrated and reported. `camera` lists the kinds of camera variation that are
    covered, and `unit` says what counts once in the risk.
    """

    method: Literal["rcps", "krcps"] = "rcps"
    bound: Bound = "wsr"
    scaling: Scaling = "multiplicative"
    alpha: Level = 0.1
    delta: Level = 0.1
    sides: Sides = "both"
    factors: tuple[Name, ...] = ()
    factor_alphas: dict[Name, Level] = Field(default_factory=dict)
    factor_sides: dict[Name, Sides] = Field(default_factory=dict)
    control: Control = "average"
    per_corruption: bool = False
    camera: tuple[CameraPart, ...] = ()
    source: Source = "generated"
    unit: Literal["frame", "clip"] = "frame"
    k: PositiveInt | None = None
    groups: tuple[tuple[str, ...], ...] = ()
    allocation: Allocation = "direct"
    domain_check: bool = True

    @model_validator(mode="after")
    def _check(self) -> "Promise":
        if self.method == "krcps" and self.control == "factor":
            raise ValueError("per-factor control already gives each factor its own lambda: use method rcps")
        if self.factor_alphas and self.control != "factor":
            raise ValueError("an alpha for each factor needs per-factor control")
        return self

    def alpha_of(self, name: str) -> float:
        return self.factor_alphas.get(name, self.alpha)

    def sides_of(self, name: str) -> Sides:
        return self.factor_sides.get(name, self.sides)

    def _claim(self) -> str:
        noun = "interval" if self.sides == "both" else f"{self.sides} bound"
        claim = (
            f"every factor's own {noun} misses its true value at most {_percent(self.alpha)} of the time"
            if self.control == "factor"
            else f"{noun}s miss at most {_percent(self.alpha)} of the true values, averaged over factors"
        )
        exceptions = [f"{_percent(alpha)} for {name}" for name, alpha in self.factor_alphas.items()]
        exceptions += [
            f"{name} has {'both ends' if sides == 'both' else f'only its {sides} end'}"
            for name, sides in self.factor_sides.items()
        ]
        return claim + f" ({'; '.join(exceptions)})" * bool(exceptions)

    def __str__(self) -> str:
        certainty = (
            "In expectation over the calibration data (not with high probability)"
            if self.bound == "crc"
            else f"With probability at least {_percent(1 - self.delta)} over the calibration data"
        )
        mix = (
            "at every calibrated corruption"
            if self.per_corruption
            else "on the calibrated mix of corruptions"
        )
        if self.camera:
            left_out = [part for part in CAMERA if part not in self.camera]
            mix += " under camera variation" + f" (except {', '.join(left_out)})" * bool(left_out)
        inputs = "in-domain inputs" if self.domain_check else "inputs"
        text = f"{certainty}, {self._claim()}, {mix}, for {inputs} like {_SOURCES[self.source]}."
        if self.source in ("data", "both") and self.camera:
            text += " It also holds for the labelled pictures as they were recorded."
        if self.unit == "clip":
            text += " The unit is a clip: each counts once, whatever its length."
        return text
