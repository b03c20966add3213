"""The settings of an optimisation, and of the stage that makes a generator."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from ...runtime.bundle.schema import Record

Share = Annotated[float, Field(ge=0, le=1)]
SOURCES = {"checkpoint", "images", "scene"}


class Schedule(Record):
    """With `decay`, the rate warms up, and falls to zero over that last share of the steps. Else it is flat."""

    steps: PositiveInt = 10_000
    batch: PositiveInt = 32
    optimizer: Literal["ranger", "muon", "soap", "adam"] = "ranger"
    rate: PositiveFloat = 0.001
    decay: Share = 0.0


class GeneratorConfig(Schedule):
    """One source: a `checkpoint` to read, a folder of `images` to learn from, or a built-in `scene` to fit."""

    checkpoint: str | None = None
    images: str | None = None
    scene: Literal["road", "clevr"] | None = None
    optimizer: Literal["ranger", "muon", "soap", "adam"] = "adam"
    rate: PositiveFloat = 0.0025
    channels: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=9)] = (128, 128, 128, 64, 32)
    latent: PositiveInt = 64
    mapping_layers: PositiveInt = 2
    r1: NonNegativeFloat = 0.5
    path_length: NonNegativeFloat = 2.0
    fit: Literal["crop", "stretch"] = "crop"
    mirror: bool = False
    augment: bool = True
    average: PositiveInt = 30_000
    compile: bool = True

    @model_validator(mode="after")
    def _check(self) -> "GeneratorConfig":
        if sum(getattr(self, source) is not None for source in SOURCES) != 1:
            raise ValueError("give exactly one of checkpoint (or --generator FILE), images and scene")
        return self
