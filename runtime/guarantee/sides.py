"""Which ends of an interval a promise covers."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def endless(sides: ArrayLike) -> NDArray[np.float32]:
    """[2, ...], to add to the reach below and above the point: infinity at a one-sided bound's free end."""
    names = np.asarray(sides)
    return np.where(np.stack([names == "upper", names == "lower"]), np.float32(np.inf), np.float32(0))
