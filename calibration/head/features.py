"""What the spreads are regressed on, and how far each feature's weight is expected to move."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from ...runtime.guarantee.intervals import Floats
from .ridge import ridge, unit_scales
from .rows import Rows

KNOTS = (0, 0.25, 0.5, 0.75)
"""The quantiles of the points at which the spreads may bend."""
OWN_FEATURES = len(KNOTS) + 3
"""A factor's own come first: the bends, the network's two sides, and the hardness. Then come the shared ones."""

_TAILS = 1.15  # 1 for normal errors. Real ones have heavier tails.
_CLEAN = 0.8  # of the recorded pictures get no hardness
_BEND = 1.0  # the expected change in a side's logarithm, for a deviation of the point
_LEAST_TO_BEND = 30  # clips. Fewer leave many points beyond their own, where a slope would run wild.
_LOOK = 0.25  # and for one of the first principal component
_COMPONENTS = 48
_FAINTEST = 1e-3  # of the first component's variance. In fainter ones int8's rounding would dominate.
_PSEUDO_ROWS = 5  # of the usual error, added to each kind of corruption


def principal_directions(activations: Floats) -> Floats:
    """[channels, a few]: the leading principal directions, scaled so that the first has unit variance."""
    deviations = activations.std(0)
    scales = 1 / (deviations + 0.1 * deviations.mean() + 1e-30)
    centred = (activations - activations.mean(0)) * scales
    variances, directions = np.linalg.eigh(centred.T @ centred / len(centred))
    leading = directions[:, variances > _FAINTEST * variances[-1]][:, ::-1][:, :_COMPONENTS]
    return scales[:, None] * leading / np.sqrt(max(variances[-1], 1e-30))


def fit_hardness(
    rows: Rows, corruption: NDArray[np.str_], components: Floats
) -> tuple[Floats, float, Floats]:
    """Weights, bias and held-out values of how much a picture's look says that its error has grown, in logarithms.

    The target is the mean for the row's kind of corruption, which is far less noisy than the row's own error.
    """
    errors = np.abs(rows.truth - rows.point)
    usual = rows.shares[0] @ errors + 1e-30
    kinds = np.unique(np.where(rows.strata[0], "", corruption), return_inverse=True)[1]
    growth = np.log((np.bincount(kinds, errors / usual) + _PSEUDO_ROWS) / (np.bincount(kinds) + _PSEUDO_ROWS))
    fit = ridge(components, growth[kinds], rows.clips, np.ones(components.shape[1]))
    clean = float(np.quantile(fit.held_out[rows.strata[0]], _CLEAN))
    return fit.weights, fit.bias - clean, np.maximum(fit.held_out - clean, 0)


def priors_and_directions(rows: Rows, components: int, terms: Floats) -> tuple[Floats, Floats]:
    """For `fit_shape`: the prior weights of the features [P, F, 2], and the ways in which they may move [D, F, 2]."""
    own = len(KNOTS)
    bends = np.repeat(_BEND * unit_scales(rows.point[:, None]), own)
    if rows.clip_count < _LEAST_TO_BEND:
        bends[:] = 0
    # How far each feature may move both sides together, and apart.
    together = np.r_[bends, 0, 0, 2, np.full(components, _LOOK), 0.1 * unit_scales(terms)]
    apart = np.r_[bends, 0, 0, 0.5, np.full(components, _LOOK), 0.05 * unit_scales(terms)]
    same = np.zeros((len(together), 2))
    same[own : own + 2] = np.eye(2)
    directions = [
        np.diag(together)[together > 0, :, None] * [1, 1],
        np.diag(apart)[apart > 0, :, None] * [-1, 1],
        [same, 0.5 * same[:, ::-1]],
    ]
    # Mean width is least when sides go as the errors' scale to the power 1 - 1 / z ** 2, where z is the normal
    # quantile that they reach. Where labels tie, the network's own spreads do better as they are.
    powers = np.array([max(1 - _TAILS / ndtri(rows.missed / 2) ** 2, 0.5), 1])
    priors = np.multiply.outer(powers, same)
    if rows.factor.widening == "log":  # the point's size is part of that scale
        priors[:, 0] = powers[:, None] - 1
    return priors, np.concatenate(directions)
