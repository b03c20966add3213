"""Ridge regression, with its penalty chosen on clips that are left out."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime.guarantee.intervals import Floats

_PENALTIES = (10.0, 1.0, 0.1, 0.01, 0.001, 0.0001)  # per row, for columns of unit variance


class Ridge(NamedTuple):
    """Predicts `design @ weights + bias`. `held_out` [n] is each row's prediction by a fit without its clip."""

    weights: Floats
    bias: float
    held_out: Floats


def folds(clips: NDArray[Any], count: int) -> Iterator[NDArray[np.bool_]]:
    """Up to `count` disjoint masks of rows, each of whole clips."""
    numbers = np.unique(clips, return_inverse=True)[1] % count
    return (numbers == fold for fold in np.unique(numbers))


def unit_scales(columns: Floats) -> Floats:
    """What gives each column unit variance, or 0 for one that is constant apart from rounding."""
    deviations = columns.std(0)
    varies = deviations > 1e-5 * np.abs(columns).max(0)
    return np.divide(1, deviations, out=np.zeros_like(deviations), where=varies)


def ridge(design: Floats, target: Floats, clips: NDArray[Any], scales: Floats | None = None) -> Ridge:
    """Fit `target` [n] from `design` [n, d], whose columns are standardised unless their `scales` are given."""
    design = design.astype(float)
    scales = unit_scales(design) if scales is None else scales
    centre = design.mean(0)
    mean = float(target.mean(dtype=float))
    x = (design - centre) * scales
    y = target - mean
    gram = x.T @ x
    moment = x.T @ y
    penalties = len(x) * np.multiply.outer(_PENALTIES, np.eye(x.shape[1]))
    held_out = np.empty((len(_PENALTIES), len(x)))
    for held in folds(clips, 10):
        others = gram - x[held].T @ x[held] + penalties
        held_out[:, held] = np.linalg.inv(others) @ (moment - x[held].T @ y[held]) @ x[held].T
    best = np.square(held_out - y).mean(1).argmin()
    weights = np.linalg.solve(gram + penalties[best], moment) * scales
    return Ridge(weights, float(mean - centre @ weights), held_out[best] + mean)
