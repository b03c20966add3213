"""Fit the domain check's penalty to the summaries of made-up outliers.

A distance alone needs hundreds of clips to place its limit, and finds a blank frame close to a blurred one.
Learning from outliers mends both.
"""

from collections.abc import Mapping

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import expit

from ..runtime.guarantee.domain import LEVEL, Detector, Penalty
from ..runtime.guarantee.intervals import Floats
from .outliers import ALWAYS, SHAPES

_MOST_FAMILIAR = 2000
_RIDGE = 0.03
_LEAST_ONSET = 1.0  # in logits
_DEVIATIONS = 3.3  # one held-out logit in 2,000 would pass this, if they were normal
_RADIUS = 0.75  # of a ball, as a share of the way to the nearest familiar row
_SAME = 1.0  # in standard deviations: a familiar row so near a ball's centre is itself blank, or noise
_DEPTH = 8  # a ball's term at its centre, in limits
_MOST_SAME = 0.1  # of held-out rows: those that are blank, or noise, themselves
_MOST_NEAR = 0.02  # of the others: those that the balls may take in


def _logistic(familiar: Floats, outliers: Floats, ridge: float) -> tuple[Floats, float]:
    """The weights and bias of a logistic regression in which both classes weigh the same."""
    rows = np.concatenate([familiar, outliers], dtype=np.float64)
    counts = np.array([len(familiar), len(outliers)])
    signs = np.repeat([1, -1], counts)
    shares = np.repeat(0.5 / counts, counts)

    def loss(values: Floats) -> tuple[float, Floats]:
        weights = values[:-1]
        errors = signs * (rows @ weights + values[-1])
        slopes = shares * signs * expit(errors)
        value = shares @ np.logaddexp(0, errors) + ridge / 2 * weights @ weights
        return float(value), np.append(slopes @ rows + ridge * weights, slopes.sum())

    found = minimize(loss, np.zeros(rows.shape[1] + 1), jac=True, method="L-BFGS-B", tol=1e-6).x
    return found[:-1], found[-1]


def _plane(detector: Detector, familiar: Floats, held_out: Floats, outliers: Floats, kind: str) -> Penalty:
    """A term that rises by the limit for each logit past an onset, which held-out rows hardly ever reach."""
    deviation = familiar.std(0)
    scale = 1 / (deviation + 0.1 * deviation.mean() + 1e-12)
    ridge = _RIDGE
    if kind in SHAPES:
        # One column holds a box's shape. The others would learn the look of a strip, which no real object has.
        shifts = np.abs(outliers.mean(0) - detector.mean) * scale
        scale = np.where(shifts == shifts.max(), scale, 0)
        ridge /= len(scale)
    weights, bias = _logistic((familiar - detector.mean) * scale, (outliers - detector.mean) * scale, ridge)
    weights = weights * scale
    logits = (held_out - detector.mean) @ weights + bias
    onset = max(_LEAST_ONSET, logits.mean() + _DEVIATIONS * logits.std(), np.quantile(logits, 0.998))
    on_white = np.linalg.solve(detector.whitening, weights)
    return Penalty(detector.limit * on_white[:, None], detector.limit * np.array([bias - onset]), np.zeros(1))


def _radii(centres: Floats, familiar: Floats, held_out: Floats) -> Floats:
    """For each centre, how far its ball may reach without taking in familiar rows. All three are whitened."""
    distances = cdist(familiar, centres)
    unlike = distances.min(1) > _SAME
    if unlike.any():
        radii = _RADIUS * distances[unlike].min(0)
        reaches = (cdist(held_out, centres) / radii).min(1, initial=1)  # in radii
        same = reaches < 0.05
        if same.mean() <= _MOST_SAME and (share := np.quantile(reaches[~same], _MOST_NEAR)) > 0.4:
            return share * radii
    # The user's own frames are of this kind, as when a model measures a flat colour. Only far centres keep a ball.
    gap = np.quantile(cdist(held_out, familiar).min(1), 1 - LEVEL)
    return _RADIUS * np.maximum(distances.min(0) - gap, 0)


def _balls(detector: Detector, familiar: Floats, held_out: Floats, outliers: Floats) -> Penalty:
    """A ball around each of `outliers` that `detector` does not already flag by a wide margin.

    A classifier would also claim the unseen ground around them, such as a barer floor on a later drive.
    """
    centres = detector.whitened(outliers[detector.score(outliers) < 2 * detector.limit]).astype(np.float64)
    if not len(centres):
        return Penalty(centres.T, np.zeros(0), np.zeros(0))
    radii = _radii(centres, detector.whitened(familiar), detector.whitened(held_out))
    well_inside = cdist(centres, centres) < radii / 2
    kept = np.zeros(len(centres), bool)
    for i in np.argsort(-radii):
        kept[i] = radii[i] > _SAME / 10 and not well_inside[i, kept].any()
    centres = centres[kept]
    depth = _DEPTH * detector.limit
    curvature = depth / radii[kept] ** 2
    return Penalty(2 * centres.T * curvature, depth - np.square(centres).sum(1) * curvature, curvature)


def _joined(terms: list[Penalty]) -> Penalty:
    return Penalty(*map(np.hstack, zip(*terms, strict=True)))


def fit_penalty(
    plain: Detector, familiar: Floats, held_out: Floats, outliers: Mapping[str, Floats]
) -> Penalty:
    """For a detector that has none, from the summaries of `familiar` rows and of `outliers` by kind."""
    familiar = familiar[np.random.default_rng(0).permutation(len(familiar))[:_MOST_FAMILIAR]]
    planes = [
        _plane(plain, familiar, held_out, rows, kind) for kind, rows in outliers.items() if kind not in ALWAYS
    ]
    with_planes = Detector(plain.mean, plain.whitening, [np.array([plain.limit])], _joined(planes))
    return _joined(planes + [_balls(with_planes, familiar, held_out, outliers[kind]) for kind in ALWAYS])
