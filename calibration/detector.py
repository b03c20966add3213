"""Fit the out-of-domain check to an engine's summaries."""

from collections.abc import Sequence

import numpy as np

from ..runtime.guarantee.domain import Detector
from ..runtime.guarantee.intervals import Floats

_SHRINKAGE = 1e-3


def fit_detector(summaries: Floats, references: Sequence[Floats]) -> Detector:
    """Fit on `summaries` [n, G]. Each of `references` is other rows' summaries, from one data source."""
    n, width = summaries.shape
    mean = summaries.mean(0, dtype=np.float64)
    centred = summaries - mean
    variances, directions = np.linalg.eigh(centred.T @ centred / n)
    # Few rows leave the smallest variances underestimated, so they get a higher floor.
    floor = variances.mean() * _SHRINKAGE * (1 + 10 * width / n) + 1e-12
    whitening = directions / np.sqrt(np.maximum(variances, 0) + floor)
    unranked = Detector(mean, whitening, [])
    return Detector(mean, whitening, [np.array([unranked.score(row) for row in rows]) for rows in references])
