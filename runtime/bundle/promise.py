"""What a bundle promises about its intervals."""

from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from .factors import Name
from .schema import Record

Bound = Literal["wsr", "hb", "hoeffding", "crc"]
Scaling = Literal["multiplicative", "additive"]
Control = Literal["average", "factor"]
Allocation = Literal["direct", "convex"]
Source = Literal["generated", "data", "both", "pooled"]
Sides = Literal["both", "lower", "upper"]
RiskUnit = Literal["frame", "clip", "recording"]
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
    covered, unless the promise is only about pictures `as_recorded`. `unit` says what counts once in the
    risk, and `recordings` how many of those that calibrated were kept wholly out of training.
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
    as_recorded: bool = False
    unit: RiskUnit = "frame"
    recordings: NonNegativeInt = 0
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
        if self.as_recorded and self.source != "data":
            raise ValueError("--as-recorded is a promise about labelled pictures alone: give --data DIR")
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
        return f"{claim} ({'; '.join(exceptions)})" if exceptions else claim

    def _conditions(self) -> str:
        if self.as_recorded:
            return (
                "at every corruption that the labels name"
                if self.per_corruption
                else "with no added degradation"
            )
        mix = (
            "at every calibrated corruption"
            if self.per_corruption
            else "on the calibrated mix of corruptions"
        )
        if self.camera:
            mix += " under camera variation"
            if left_out := [part for part in CAMERA if part not in self.camera]:
                mix += f" (except {', '.join(left_out)})"
        return mix

    def _reach(self) -> str:
        """Whether the promise covers a new recording."""
        if self.unit == "recording":
            return (
                "It covers a new recording (a drive, day or site) like those that calibrated it, on average "
                "over such recordings: each counts once, whatever its length."
            )
        if self.recordings:
            which = f"each of {self.recordings} recordings" if self.recordings > 1 else "one recording"
            return (
                f"It does not cover a new recording (a drive, day or site), but it held on {which} that "
                "training never saw, which is some evidence that it will."
            )
        return "It does not cover a new recording, such as another drive, day or site."

    def __str__(self) -> str:
        certainty = (
            "In expectation over the calibration data (not with high probability)"
            if self.bound == "crc"
            else f"With probability at least {_percent(1 - self.delta)} over the calibration data"
        )
        inputs = "in-domain inputs" if self.domain_check else "inputs"
        text = (
            f"{certainty}, {self._claim()}, {self._conditions()}, for {inputs} like {_SOURCES[self.source]}."
        )
        if self.source in ("data", "both") and self.camera and not self.as_recorded:
            text += " It also holds for the labelled pictures as they were recorded."
        if self.unit == "clip":
            text += " The unit is a clip: each counts once, whatever its length."
        if self.source != "generated":
            text += f" {self._reach()}"
        return text
