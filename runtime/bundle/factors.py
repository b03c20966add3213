"""Semantic factors: style channels, directions among the styles, and a user's own labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, model_validator

from .schema import Record

Name = Annotated[str, Field(min_length=1, max_length=64, pattern=r"^\w(?:[\w .-]*\w)?$")]
Unit = Annotated[str, Field(max_length=32, pattern=r"^\P{C}*$")]
TABLE_COLUMNS = ("file", "corruption", "mask", "sequence", "original")
BOX = ("box_left", "box_top", "box_width", "box_height")
"""A box's columns in truth.csv, in pixels, and its side inputs, as shares of the frame."""
_LEAST_BOX_MARGIN = 0.05


class Direction(Record):
    """`move` is the change in each style for one unit of the factor. `read` is each style's weight in
    the factor's value. A label has none, since its truth does not come from the styles."""

    move: tuple[float, ...]
    read: tuple[float, ...] = ()


class Factor(Record):
    """A channel's value is `scale * style + offset`, and a direction's is `read @ styles + offset`.

    `span` is the range that the model knows, in `unit`. `limits` are physical ones, which no true
    value can pass: intervals are cut there, and nowhere else. With `widening` "log", the encoder's
    quantiles are positive, and lambda acts on their logarithms.
    """

    name: Name
    unit: Unit = ""
    group: Name | None = None
    span: tuple[float, float]
    limits: tuple[float | None, float | None] = (None, None)
    channel: NonNegativeInt | None = None
    direction: Annotated[Direction | None, Field(repr=False)] = None
    scale: float = 1.0
    offset: float = 0.0
    widening: Literal["linear", "log"] = "linear"

    @model_validator(mode="after")
    def _check(self) -> "Factor":
        if self.scale == 0 or self.span[0] >= self.span[1]:
            raise ValueError(f"factor {self.name!r} needs a scale other than 0 and a rising span")
        if self.least > self.span[0] or self.most < self.span[1]:
            raise ValueError(f"factor {self.name!r} has values outside its limits")
        if self.channel is not None and self.direction is not None:
            raise ValueError(f"factor {self.name!r} cannot be both a channel and a direction")
        if self.widening == "log" and self.span[0] <= 0:
            raise ValueError(f"factor {self.name!r} is widened on a log scale, so its span must be positive")
        return self

    @property
    def kind(self) -> Literal["channel", "direction", "label"]:
        if self.channel is not None:
            return "channel"
        return "direction" if self.direction and self.direction.read else "label"

    @property
    def range(self) -> float:
        return self.span[1] - self.span[0]

    @property
    def widened_range(self) -> float:
        """The range, on the scale where lambda acts."""
        return math.log(self.span[1] / self.span[0]) if self.widening == "log" else self.range

    @property
    def least(self) -> float:
        return -math.inf if self.limits[0] is None else self.limits[0]

    @property
    def most(self) -> float:
        return math.inf if self.limits[1] is None else self.limits[1]

    def fits(self, styles: int) -> bool:
        """Whether it suits a generator of so many styles. 0 stands for no generator."""
        if self.direction is not None:
            return len(self.direction.move) == styles and len(self.direction.read) in (0, styles)
        return styles == 0 if self.channel is None else self.channel < styles


class SideInput(Record):
    """A number that the encoder reads beside the picture. `span` is its range in the training rows."""

    name: Name
    span: tuple[float, float]

    @property
    def allowed(self) -> tuple[float, float]:
        """A row beyond this is out of domain."""
        low, high = self.span
        margin = (high - low) / 2
        if self.name in BOX:
            margin = max(margin, _LEAST_BOX_MARGIN)
        return low - margin, high + margin


@dataclass(frozen=True)
class Axes:
    """K factors as linear maps of D styles, in which a channel is a one-hot direction.

    `read` and `move` are [K, D], and the others [K]. A label's row of `read` is zero.
    """

    read: NDArray[np.float32]
    move: NDArray[np.float32]
    offset: NDArray[np.float32]
    least: NDArray[np.float32]
    most: NDArray[np.float32]

    @staticmethod
    def of(factors: Sequence[Factor], styles: int) -> "Axes":
        read, move = np.zeros((2, len(factors), styles), np.float32)
        for i, factor in enumerate(factors):
            if factor.channel is not None:
                read[i, factor.channel] = factor.scale
                move[i, factor.channel] = 1 / factor.scale
            elif factor.direction is not None:
                read[i] = factor.direction.read or 0
                move[i] = factor.direction.move
        numbers = np.array([(f.offset, f.least, f.most) for f in factors], np.float32)
        return Axes(read, move, *numbers.reshape(-1, 3).T)

    def values(self, styles: NDArray[np.float32]) -> NDArray[np.float32]:
        """[..., D] -> [..., K], in each factor's unit."""
        return (styles @ self.read.T + self.offset).clip(self.least, self.most)


def check_names(names: Sequence[str], groups: Sequence[str | None]) -> None:
    """Factors, groups and the other columns of truth.csv are looked up in one namespace."""
    seen: set[str] = set(TABLE_COLUMNS)
    for name in (*names, *{group for group in groups if group}):
        if name.casefold() in seen:
            raise ValueError(
                f"the name {name!r} is taken by another factor, a group or a column of truth.csv"
            )
        seen.add(name.casefold())


def grouped(factors: Sequence[Factor]) -> dict[str, list[int]]:
    """The factors' indices by group. A factor with no group stands alone under its own name."""
    groups: dict[str, list[int]] = {}
    for i, factor in enumerate(factors):
        groups.setdefault(factor.group or factor.name, []).append(i)
    return groups
