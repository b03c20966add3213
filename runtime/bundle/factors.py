"""Semantic factors: named style channels with units."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, NonNegativeInt, model_validator

from .schema import Record

Name = Annotated[str, Field(min_length=1, max_length=64, pattern=r"^\w(?:[\w .-]*\w)?$")]
Unit = Annotated[str, Field(max_length=32, pattern=r"^\P{C}*$")]
TABLE_COLUMNS = ("file", "corruption", "mask", "sequence", "original")


class Factor(Record):
    """Style `channel`, reported as `scale * style + offset`.

    `span` is its usual range, in `unit`. A `bounded` factor never leaves it, and nor do its intervals.
    """

    name: Name
    channel: NonNegativeInt
    scale: float = 1.0
    offset: float = 0.0
    unit: Unit = ""
    group: Name | None = None
    span: tuple[float, float]
    bounded: bool = False

    @model_validator(mode="after")
    def _check(self) -> "Factor":
        if self.scale == 0 or self.span[0] >= self.span[1]:
            raise ValueError(f"factor {self.name!r} needs a scale other than 0 and a rising span")
        return self

    @property
    def range(self) -> float:
        return self.span[1] - self.span[0]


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
