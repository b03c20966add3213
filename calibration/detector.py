"""Fit the out-of-domain check to an engine's features."""

from collections.abc import Sequence

import numpy as np

from ..runtime.domain import Detector
from ..runtime.intervals import Floats

_SHRINKAGE = 1e-4
_DIRECTIONS = 128


def fit_detector(features: Floats, references: Sequence[Floats]) -> Detector:
    """Fit on `features` [n, F]. Each of `references` is other rows' features, from one data source."""
    mean = features.mean(0, dtype=np.float64)
    centred = features - mean
    variances, directions = np.linalg.eigh(centred.T @ centred / len(features))
    # Few rows leave the smallest variances underestimated, so they get more shrinkage.
    floor = variances.mean() * (_SHRINKAGE + 0.01 * max(features.shape[1] / len(features) - 0.25, 0)) + 1e-12
    whitening = directions / np.sqrt(np.maximum(variances, 0) + floor)
    # A fixed sketch of the whitened space keeps distances, and bounds the cost of a frame.
    if whitening.shape[1] > _DIRECTIONS:
        whitening = whitening[:, np.linspace(0, whitening.shape[1] - 1, _DIRECTIONS).round().astype(int)]
    unranked = Detector(mean, whitening, [])
    return Detector(mean, whitening, [np.array([unranked.score(row) for row in rows]) for rows in references])
