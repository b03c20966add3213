"""Calibrated quantiles from the samples of a stochastic restorer (Teneggi et al. 2023)."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ...runtime.errors import CalibrationError
from ...runtime.guarantee.intervals import Floats
from .arrays import numeric
from .bounds import check_levels


def sample_quantiles(samples: ArrayLike, alpha: float = 0.1, axis: int = 1) -> tuple[Floats, Floats, Floats]:
    """Point (the median), lower and upper, from m samples along `axis` of [n, m, ...].

    Each interval covers the restorer's next sample with probability at least 1 - `alpha`. That says
    nothing yet about the truth: pass the result on to `rcps` or `krcps`.
    """
    check_levels(alpha, 0.5, "wsr")
    array = numeric("samples", samples)
    if not -array.ndim <= axis < array.ndim:
        raise CalibrationError(f"samples has shape {array.shape}, with no axis {axis} to hold the m samples")
    array = np.moveaxis(array, axis, -1)
    m = array.shape[-1]
    rank = math.floor((m + 1) * alpha / 2 + 1e-9)  # the upper rank is m + 1 less this
    if rank < 1:
        needed = math.ceil(2 / alpha - 1 - 1e-9)
        raise CalibrationError(
            f"{m} samples are too few for alpha={alpha}: draw at least {needed}, or raise alpha"
        )
    out = np.empty((4, *array.shape[:-1]), np.result_type(np.float32, array))
    rows = np.atleast_2d(array)
    targets = out if array.ndim > 1 else out[:, None]
    step = max((1 << 20) // max(math.prod(rows.shape[1:]), 1), 1)
    for start in range(0, len(rows), step):
        ordered = np.array(rows[start : start + step], order="C")
        if not np.isfinite(ordered).all():
            raise CalibrationError("samples holds NaN or infinity: mend the restorer's output")
        ordered.sort()
        targets[:, start : start + step] = np.moveaxis(
            ordered[..., [(m - 1) // 2, m // 2, rank - 1, m - rank]], -1, 0
        )
    return (out[0] + out[1]) / 2, out[2], out[3]
