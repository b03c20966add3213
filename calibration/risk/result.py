"""A certified lambda: applying it to new quantiles, and keeping it in a file."""

import io
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...runtime.bundle.promise import Bound, Control, Scaling, Sides
from ...runtime.errors import CalibrationError
from ...runtime.guarantee.intervals import Floats, half_widths, reach
from ...runtime.guarantee.sides import endless
from .arrays import Rows, numeric, per_coordinate
from .bounds import check_choice, checked_alphas
from .critical import guarded

_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Calibration:
    """A certified `lam`. It, `alpha` and `sides` are each one value, or an array shaped like one row.

    `n` counts the independent rows or sequences that certify it, and `seed` is their shuffle's.
    K-RCPS also gives each coordinate's group in `groups`.
    """

    lam: float | NDArray[np.float64]
    scaling: Scaling
    alpha: float | NDArray[np.float64]
    delta: float
    bound: Bound
    n: int
    seed: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    groups: Rows | None = None
    sides: Sides | NDArray[np.str_] = "both"
    control: Control = "average"

    def apply(self, point: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> tuple[Floats, Floats]:
        """The calibrated lower and upper ends, for one row or for [n, ...]. A free end is infinite."""
        arrays = [numeric(*named) for named in (("point", point), ("lower", lower), ("upper", upper))]
        shapes = [array.shape for array in arrays]
        if len(set(shapes)) > 1 or shapes[0][max(len(shapes[0]) - len(self.shape), 0) :] != self.shape:
            raise CalibrationError(
                f"point, lower and upper must share a shape ending in {self.shape}, not {shapes}"
            )
        dtype = np.result_type(self.dtype, *arrays)
        centre, low, high = (array.astype(dtype, copy=False) for array in arrays)
        boundless = endless(self.sides)
        ends = guarded(centre, low, high, boundless > 0)
        if not all(np.isfinite(array).all() for array in (centre, *ends)):
            raise CalibrationError("the quantiles hold NaN or infinity: no interval can be certified there")
        sides = reach(half_widths(centre, *ends), np.asarray(self.lam, dtype), self.scaling)
        sides[0] += boundless[0]
        sides[1] += boundless[1]
        return centre - sides[0], centre + sides[1]

    def save(self, path: str | PathLike[str]) -> None:
        """Write a NumPy .npz archive of plain arrays, at exactly `path`."""
        # A seed may be too large for any NumPy integer.
        fields = vars(self) | {"dtype": self.dtype.name, "seed": str(self.seed), "format": _FORMAT}
        file = io.BytesIO()
        np.savez_compressed(file, **{name: value for name, value in fields.items() if value is not None})
        Path(path).write_bytes(file.getvalue())

    @staticmethod
    def load(path: str | PathLike[str]) -> "Calibration":
        """Read what `save` wrote. Nothing in the file is unpickled."""
        data = Path(path).read_bytes()
        try:
            arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
            fields: dict[str, Any] = {name: a if a.ndim else a.item() for name, a in arrays.items()}
            if (found := fields.pop("format")) != _FORMAT:
                raise CalibrationError(f"it has format {found}, and this version reads {_FORMAT}")
            fields |= {
                "shape": tuple(int(side) for side in fields["shape"]),
                "dtype": np.dtype(fields["dtype"]),
                "seed": int(fields["seed"]),
            }
            loaded = Calibration(**fields)
            loaded._check()
        except MemoryError:
            raise
        except Exception as error:  # NumPy and zipfile raise many types on damaged data
            reason = (
                error if isinstance(error, CalibrationError) else "it is damaged, or another kind of file"
            )
            raise CalibrationError(f"cannot load a calibration from {path}: {reason}") from error
        return loaded

    def _check(self) -> None:
        checked_alphas(self.alpha, self.delta, self.bound, self.control)
        check_choice("scaling", self.scaling, Scaling)
        for name in np.unique(per_coordinate("sides", self.sides, self.shape)).tolist():
            check_choice("sides", name, Sides)
        lams = per_coordinate("lam", self.lam, self.shape)
        if not np.isfinite(lams).all() or (self.scaling == "multiplicative" and lams.min() < 0):
            raise CalibrationError("its lambda is negative or not finite")
