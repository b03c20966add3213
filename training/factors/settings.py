"""How a configuration names a factor of a generator."""

from pydantic import NonNegativeInt, model_validator

from ...runtime.bundle.factors import Name, Unit
from ...runtime.bundle.schema import Record


class FactorConfig(Record):
    """A style `channel` of a `layer`, or a file that holds a `direction` in w.

    It is reported as `scale * value + offset`, or in standard deviations if no scale is given.
    """

    name: Name
    layer: NonNegativeInt | None = None
    channel: NonNegativeInt | None = None
    direction: str | None = None
    component: NonNegativeInt | None = None
    w_layers: tuple[NonNegativeInt, NonNegativeInt] | None = None
    group: Name | None = None
    scale: float | None = None
    offset: float = 0.0
    unit: Unit | None = None
    reverse: bool = False

    @model_validator(mode="after")
    def _check(self) -> "FactorConfig":
        if [self.layer, self.channel].count(None) != (0 if self.direction is None else 2):
            raise ValueError("give either layer and channel, or direction")
        if self.direction is None and (self.component is not None or self.w_layers is not None):
            raise ValueError("component and w_layers go with a direction")
        if self.scale == 0 or (self.scale is not None and self.reverse):
            raise ValueError("scale cannot be 0, nor go with reverse: make it negative instead")
        return self

    @property
    def source(self) -> tuple[object, ...]:
        """Two factors with the same source are one and the same."""
        return self.layer, self.channel, self.direction, self.component, self.w_layers
