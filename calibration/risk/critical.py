"""Critical lambdas: for each row and coordinate, the least lambda whose interval covers the truth."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...runtime.bundle.promise import Scaling
from ...runtime.errors import CalibrationError
from ...runtime.guarantee.intervals import Floats, half_widths

Rows = NDArray[np.intp]

ROUNDING = 4 * float(np.finfo(np.float32).eps)
"""A relative margin that outweighs the roundings between a critical lambda and a served end."""

_CHUNK = 1 << 16  # values at a time: temporaries stay in the cache, and memory maps are read in pieces


def numeric(name: str, values: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise CalibrationError(f"{name} is not a rectangular array: give one of shape [n, ...]") from error
    if array.dtype.kind not in "biuf":
        raise CalibrationError(f"{name} holds {array.dtype}: give real numbers")
    if np.ma.is_masked(values):
        raise CalibrationError(f"{name} has masked values: drop those rows, or fill them")
    return array


@dataclass(frozen=True)
class Observations:
    """Truth and uncalibrated quantiles, each [n, ...]. They are read in pieces and never copied whole."""

    truth: NDArray[Any]
    point: NDArray[Any]
    lower: NDArray[Any]
    upper: NDArray[Any]

    @staticmethod
    def of(truth: ArrayLike, point: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> "Observations":
        named = {"truth": truth, "point": point, "lower": lower, "upper": upper}
        arrays = {name: numeric(name, values) for name, values in named.items()}
        shapes = {array.shape for array in arrays.values()}
        if len(shapes) > 1 or () in shapes or 0 in arrays["truth"].shape[1:]:
            found = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
            raise CalibrationError(f"the four arrays must share one shape [n, ...], not {found}")
        return Observations(**arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        """One row's."""
        return self.truth.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(np.float32, *vars(self).values())

    def take(self, rows: Rows) -> list[Floats]:
        """Truth, point, lower and upper of some rows, [len(rows), d] each."""
        taken = []
        for name, array in vars(self).items():
            part = array[rows].reshape(len(rows), -1).astype(self.dtype, copy=False)
            if not np.isfinite(part).all():
                row = rows[~np.isfinite(part).all(1)].min()
                raise CalibrationError(f"{name} has NaN or infinity in row {row}: mend or drop such rows")
            taken.append(part)
        return taken

    def pick(self, rows: Rows, columns: Rows) -> list[Floats]:
        """Truth, point, lower and upper at pairs of a row and a flat coordinate."""
        index = (rows, *np.unravel_index(columns, self.shape)) if self.shape else rows
        return [array[index].astype(self.dtype) for array in vars(self).values()]

    def critical(self, rows: Rows, scaling: Scaling, units: Floats) -> NDArray[np.float32]:
        """[len(rows), d], rounded up. Additive lambdas are in multiples of `units` [d]."""
        width = math.prod(self.shape)
        critical = np.empty((len(rows), width), np.float32)
        step = max(_CHUNK // width, 1)
        for start in range(0, len(rows), step):
            truth, point, lower, upper = self.take(rows[start : start + step])
            with np.errstate(over="ignore"):
                error = (truth - point) * (1 + ROUNDING)
                below, above = half_widths(point, lower, upper)
                if scaling == "multiplicative":
                    np.maximum(error / above, -error / below, out=critical[start : start + step])
                else:
                    side = np.where(error < 0, below, above)
                    np.divide(np.abs(error) - side, units, out=critical[start : start + step])
        return critical
