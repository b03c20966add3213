"""Critical lambdas: for each row and coordinate, the least lambda whose interval covers the truth."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...runtime.bundle.promise import Scaling, Sides
from ...runtime.errors import CalibrationError
from ...runtime.guarantee.intervals import FLOOR, Floats, half_widths
from ...runtime.guarantee.sides import endless
from .arrays import Rows, numeric, per_coordinate
from .bounds import check_choice

ROUNDING = 4 * float(np.finfo(np.float32).eps)
"""A relative margin that outweighs the roundings between a critical lambda and a served end."""

_CHUNK = 1 << 16  # values at a time: temporaries stay in the cache, and memory maps are read in pieces
_NAMES = ("truth", "point", "lower", "upper")


def guarded(point: Floats, lower: Floats, upper: Floats, free: NDArray[np.bool_]) -> tuple[Floats, Floats]:
    """The two quantiles, with the point in place of those at `free` [2, ...] ends, which may hold anything."""
    if not free.any():
        return lower, upper
    return np.where(free[0], point, lower), np.where(free[1], point, upper)


@dataclass(frozen=True)
class Observations:
    """Truth and uncalibrated quantiles, each [n, ...]. They are read in pieces and never copied whole.

    `known` [n, ...] is false where the truth is missing, or None if none is. `sides` is [d].
    """

    truth: NDArray[Any]
    point: NDArray[Any]
    lower: NDArray[Any]
    upper: NDArray[Any]
    known: NDArray[np.bool_] | None
    sides: NDArray[np.str_]

    @staticmethod
    def of(*given: ArrayLike, known: ArrayLike | None, sides: ArrayLike) -> "Observations":
        arrays = [numeric(*named) for named in zip(_NAMES, given, strict=True)]
        truth, point, lower, upper = arrays
        if len({array.shape for array in arrays}) > 1 or not truth.ndim or 0 in truth.shape[1:]:
            found = ", ".join(f"{name} {array.shape}" for name, array in zip(_NAMES, arrays, strict=True))
            raise CalibrationError(f"the four arrays must share one shape [n, ...], not {found}")
        flags = None if known is None else numeric("known", known)
        if flags is not None and (flags.shape != truth.shape or flags.dtype != bool):
            raise CalibrationError(
                f"known is {flags.dtype} {flags.shape}: give booleans in truth's shape, {truth.shape}"
            )
        names = per_coordinate("sides", np.asarray(sides, str), truth.shape[1:])
        for name in np.unique(np.asarray(sides, str)).tolist():
            check_choice("sides", name, Sides)
        return Observations(
            truth, point, lower, upper, None if flags is None or flags.all() else flags, names
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """One row's."""
        return self.truth.shape[1:]

    @property
    def arrays(self) -> tuple[NDArray[Any], ...]:
        return self.truth, self.point, self.lower, self.upper

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(np.float32, *self.arrays)

    @cached_property
    def free(self) -> NDArray[np.bool_]:
        """[2, d]: the lower and upper ends that one-sided bounds leave infinite."""
        return endless(self.sides) > 0

    def known_in(self, rows: Rows) -> NDArray[np.bool_]:
        """[len(rows), d]"""
        shape = len(rows), math.prod(self.shape)
        return np.broadcast_to(True, shape) if self.known is None else self.known[rows].reshape(shape)

    def pieces(self, rows: Rows) -> Iterator[tuple[slice, list[Floats]]]:
        """Places in `rows`, with their truth, point, lower and upper, [m, d] each. Missing truth is NaN."""
        step = max(_CHUNK // math.prod(self.shape), 1)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            truth, point, *ends = (
                array[some].reshape(len(some), -1).astype(self.dtype, copy=False) for array in self.arrays
            )
            missing = None if self.known is None else ~self.known_in(some)
            if missing is not None:
                truth[missing] = 0
            parts = [truth, point, *guarded(point, ends[0], ends[1], self.free)]
            for name, part in zip(_NAMES, parts, strict=True):
                if not np.isfinite(part).all():
                    row = some[~np.isfinite(part).all(1)].min()
                    advice = (
                        "mark missing labels with known=" if name == "truth" else "mend or drop such rows"
                    )
                    raise CalibrationError(f"{name} has NaN or infinity in row {row}: {advice}")
            if missing is not None:
                truth[missing] = np.nan
            yield slice(start, start + step), parts

    def pick(self, rows: Rows, columns: Rows) -> list[Floats]:
        """Truth, point, lower and upper at pairs of a row and a flat coordinate. Missing truth is NaN."""
        index = (rows, *np.unravel_index(columns, self.shape)) if self.shape else rows
        truth, point, lower, upper = (array[index].astype(self.dtype) for array in self.arrays)
        if self.known is not None:
            truth[~self.known[index]] = np.nan
        return [truth, point, *guarded(point, lower, upper, self.free[:, columns])]

    def critical(self, rows: Rows, scaling: Scaling, units: Floats) -> NDArray[np.float32]:
        """[len(rows), d], rounded up, and NaN where the truth is missing.

        Additive lambdas are in multiples of `units` [d].
        """
        critical = np.empty((len(rows), len(units)), np.float32)
        one_sided = self.free.any()
        widest = np.full(len(units), FLOOR, self.dtype)
        largest = np.finfo(self.dtype).max  # an overflow must not become NaN, which means missing
        # A free end is a side of infinite width, which covers at any lambda.
        boundless = endless(self.sides)[:, None] if one_sided else None
        for place, (truth, point, lower, upper) in self.pieces(rows):
            with np.errstate(over="ignore"):
                error = np.clip((truth - point) * (1 + ROUNDING), -largest, largest)
                halves = half_widths(point, lower, upper)
                if boundless is not None:
                    np.maximum(widest, halves.max((0, 1)), out=widest)
                    halves += boundless
                if scaling == "multiplicative":
                    ratio = np.maximum(error / halves[1], -error / halves[0])
                    # A ratio too small for float32 must not count as covered by a lambda of zero.
                    np.add(ratio, np.finfo(np.float32).tiny * (ratio > 0), out=critical[place])
                else:
                    side = np.where(error < 0, halves[0], halves[1])
                    np.divide(np.abs(error) - side, units, out=critical[place])
        if one_sided and scaling == "additive":
            # At this lambda every bound has shrunk to its point, so no lower one is of use.
            np.maximum(critical, (-widest / units).astype(np.float32), out=critical)
        return critical
