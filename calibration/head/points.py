"""Let side inputs correct a point, such as a box's size the distance that a model read from its crop."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime.guarantee.intervals import Floats
from .ridge import ridge
from .rows import Rows

_LEAST_CLIPS = 5
_WORTHWHILE = 0.95  # of the error that is left


class Correction(NamedTuple):
    """On the factor's scale, the point becomes `gain * point + terms @ weights + bias`."""

    gain: float
    weights: Floats
    bias: float


def corrected(
    rows: Rows, terms: Floats, train_terms: Floats, train_truth: Floats, train_clips: NDArray[np.intp]
) -> tuple[Correction, Floats] | None:
    """The correction and its held-out points [n], or None unless it clearly lowers the error.

    Training rows fit a ridge on the side inputs alone, since the model may know them by heart. Tuning rows then
    weigh that ridge against the model.
    """
    if min(rows.clip_count, len(np.unique(train_clips))) < _LEAST_CLIPS:
        return None
    alone = ridge(train_terms, train_truth, train_clips)
    errors = rows.truth - rows.point
    gaps = terms @ alone.weights + alone.bias - rows.point
    blend = ridge(np.column_stack([gaps, rows.point]), errors, rows.clips)
    shares = rows.shares[0]
    if not shares @ np.abs(errors - blend.held_out) < _WORTHWHILE * shares @ np.abs(
        errors - np.median(errors)
    ):
        return None
    trust, slope = blend.weights
    correction = Correction(1 - trust + slope, trust * alone.weights, trust * alone.bias + blend.bias)
    return correction, rows.point + blend.held_out
