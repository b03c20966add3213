"""How a configuration names a factor of a generator."""

from pydantic import NonNegativeInt, model_validator

from ...runtime.bundle.factors import Name, Unit
from ...runtime.bundle.schema import Record


class FactorConfig(Record):
    """A style channel to report: `scale * style + offset`, or standard deviations if no scale is given."""

    name: Name
    layer: NonNegativeInt
    channel: NonNegativeInt
    group: Name | None = None
    scale: float | None = None
    offset: float = 0.0
    unit: Unit | None = None
    reverse: bool = False

    @model_validator(mode="after")
    def _check(self) -> "FactorConfig":
        if self.scale == 0 or (self.scale is not None and self.reverse):
            raise ValueError("scale cannot be 0, nor go with reverse: make it negative instead")
        return self
