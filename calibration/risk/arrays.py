"""Users' arrays, tensors and per-coordinate options, as checked NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...runtime.errors import CalibrationError

Rows = NDArray[np.intp]

_EXACT_INTEGERS = 2**53  # float64 holds every integer up to this


def _untracked(values: Any) -> Any:
    """A torch tensor, or a list of them, in a form that NumPy can read. Anything else is unchanged."""
    if isinstance(values, list | tuple):
        return list(map(_untracked, values)) if values and hasattr(values[0], "detach") else values
    if not hasattr(values, "detach"):
        return values
    tensor = values.detach().cpu()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _array(name: str, values: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(_untracked(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise CalibrationError(f"{name} is not a rectangular array ({error})") from error


def _is_missing(value: Any) -> bool:
    """None, NaN, NaT or pandas' NA, alone or in a tuple of a MultiIndex."""
    if isinstance(value, tuple):
        return any(map(_is_missing, value))
    same = value == value  # NA gives NA, which is neither true nor false
    return value is None or not isinstance(same, bool | np.bool_) or not same


def _missing(array: NDArray[Any]) -> NDArray[np.bool_]:
    return np.vectorize(_is_missing, otypes=[bool])(array) if array.dtype == object else array != array


def numeric(name: str, values: ArrayLike) -> NDArray[Any]:
    array = _array(name, values)
    if array.dtype == object:  # as a table with pandas' nullable types becomes
        missing = _missing(array)
        present = _array(name, array[~missing].tolist())
        if present.dtype != object and present.ndim == 1:
            present = numeric(name, present)
            if not missing.any():
                return present.reshape(array.shape)
            array = np.full(array.shape, np.nan)
            array[~missing] = present
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # JAX's and TensorFlow's bfloat16
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise CalibrationError(f"{name} holds {array.dtype}: give real numbers")
    if np.ma.is_masked(values):
        raise CalibrationError(f"{name} has masked values: fill them, and mark missing truth with known=")
    wide = array.dtype.kind in "iu" and array.itemsize == 8
    if wide and max(int(array.max(initial=0)), -int(array.min(initial=0))) > _EXACT_INTEGERS:
        raise CalibrationError(
            f"{name} has integers beyond 2**53, which floating point would round: "
            "subtract one offset, such as the earliest time, from every array"
        )
    return array


def numbered(name: str, labels: ArrayLike, shape: tuple[int, ...]) -> tuple[NDArray[Any], Rows]:
    """The distinct labels, and each item's place among them."""
    array = _array(name, labels)
    if array.shape != shape:
        raise CalibrationError(f"{name} has shape {array.shape}: give one label each, in shape {shape}")
    missing = _missing(array)
    if np.ma.isMaskedArray(labels):
        missing |= np.ma.getmaskarray(labels)
    if missing.any():
        raise CalibrationError(f"{name} has no label at position {missing.argmax()}: give one label each")
    if array.dtype == object:
        array = np.array([str(label) for label in array.flat])
    distinct, numbers = np.unique(array, return_inverse=True)
    return distinct, numbers.reshape(-1)


def per_coordinate(name: str, values: ArrayLike, shape: tuple[int, ...]) -> NDArray[Any]:
    """[d], from one value for all coordinates or an array shaped like a row."""
    array = _array(name, values)
    if array.shape not in ((), shape):
        raise CalibrationError(
            f"{name} has shape {array.shape}: give one value, or one for each coordinate in shape {shape}"
        )
    return np.broadcast_to(array, shape).reshape(-1)
