"""Quantiles for a model that gives only points: a small quantile regression on what the model already computes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from ...runtime.guarantee.intervals import Floats
from ..editing import Editor

_MISSED = 0.1  # the share that the raw quantiles aim to miss; calibration then scales them to any alpha
_COMPONENTS, _FOLDS = 8, 5
_FAINTEST = 0.01
_KNOTS = (0, 0.1, 0.3, 0.5, 0.7, 0.9)
_PENALTIES = (np.inf, 0.03, 0.003)  # the first leaves one constant for each side
_LEAST_GAIN = 0.98


@dataclass(frozen=True)
class Spreads:
    """Distances below and above K points, `exp(inputs @ weights + bias)` [n, 2K], kept within `limits` [2, 2K].

    The inputs are how far each point is past each of its `knots` [J, K], and then the activations.
    `gains` [K] is each factor's cross-validated width over that of constant spreads: 1 where those are kept.
    """

    knots: Floats
    weights: Floats
    bias: Floats
    limits: Floats
    gains: Floats

    def nodes(self, editor: Editor, point: str, activations: Sequence[str]) -> str:
        points = editor.add("Concat", *[point] * len(self.knots), axis=1)
        hinges = editor.add("Relu", editor.add("Sub", points, self.knots.ravel()))
        inputs = editor.add("Concat", hinges, *activations, axis=1)
        logarithm = editor.add("Clip", editor.add("Gemm", inputs, self.weights, self.bias), -60.0, 60.0)
        return editor.add(
            "Min", editor.add("Max", editor.add("Exp", logarithm), self.limits[0]), self.limits[1]
        )


def _components(activations: Floats) -> Floats:
    """[channels, a few]: the leading principal directions, less faint ones, in which int8's rounding would dominate."""
    centred = activations - activations.mean(0, dtype=np.float64)
    variances, directions = np.linalg.eigh(centred.T @ centred)
    return directions[:, variances > _FAINTEST * variances[-1]][:, -_COMPONENTS:]


def _fit_side(design: Floats, excess: Floats, penalty: float) -> Floats:
    """Coefficients that minimise the pinball loss of `exp(design @ coefficients)`. The last column is ones."""
    level, start = 1 - _MISSED / 2, np.zeros(design.shape[1])
    start[-1] = np.log(max(np.quantile(excess, level), 0.01))
    if np.isinf(penalty):
        return start

    def loss(coefficients: Floats) -> tuple[float, Floats]:
        spread = np.exp((design @ coefficients).clip(-20, 20))
        slope, moved = (excess < spread) - level, np.append(coefficients[:-1], 0)
        gradient = design.T @ (slope * spread) / len(excess) + 2 * penalty * moved
        return float(np.mean(slope * (spread - excess)) + penalty * moved @ moved), gradient

    return minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 50}).x


def _fit(design: Floats, errors: Floats, penalty: float) -> Floats:
    """[columns, 2], for below and above. `errors` are truth less point."""
    return np.stack([_fit_side(design, sign * errors, penalty) for sign in (-1, 1)], 1)


def _held_out_width(design: Floats, errors: Floats, folds: NDArray[np.intp], penalty: float) -> float:
    """The mean width on rows that the fit did not see, once it is scaled to miss the same share."""
    sides = np.empty((len(errors), 2))
    for fold in np.unique(folds):
        held = folds == fold
        sides[held] = np.exp((design[held] @ _fit(design[~held], errors[~held], penalty)).clip(-20, 20))
    needed = np.maximum(-errors / sides[:, 0], errors / sides[:, 1])
    return max(float(np.quantile(needed, 1 - _MISSED) * sides.sum(1).mean()), 1e-30)


def fit_spreads(
    points: Floats,
    truth: Floats,
    activations: Sequence[Floats],
    clips: NDArray[np.intp],
    wanted: Sequence[bool],
) -> Spreads:
    """`points` and `truth` are [n, K], with NaN for a missing label. Factors that are not `wanted` get zeros.

    Spreads vary with the picture only where that gives narrower intervals on `clips` [n] that were left out.
    """
    count, knots = points.shape[1], np.quantile(points, _KNOTS, axis=0)
    inputs = np.hstack([np.maximum(np.tile(points, len(knots)) - knots.ravel(), 0), *activations])
    places = np.cumsum([knots.size, *(part.shape[1] for part in activations)])
    shared = [
        np.pad(_components(part), ((start, places[-1] - start - part.shape[1]), (0, 0)))
        for start, part in zip(places, activations, strict=False)
    ]
    weights, bias, limits = np.zeros((places[-1], 2, count)), np.zeros((2, count)), np.zeros((2, 2, count))
    gains = np.ones(count)
    for k in np.flatnonzero(wanted):
        known = ~np.isnan(truth[:, k])
        own = np.eye(places[-1], knots.size)[:, k::count]
        basis = np.hstack([own, *shared])  # from the inputs to the few columns that are regressed on
        columns = inputs[known] @ basis
        centre, deviation = columns.mean(0), columns.std(0)
        deviation[deviation <= 1e-4 * np.abs(columns).max(0)] = np.inf  # a constant, apart from rounding
        design = np.column_stack([(columns - centre) / deviation, np.ones(len(columns))])
        errors = (truth[known, k] - points[known, k]).astype(float)
        unit = max(float(np.abs(errors).mean()), 1e-20)
        folds = np.unique(clips[known], return_inverse=True)[1] % _FOLDS
        penalty = np.inf
        if folds.max() == _FOLDS - 1:
            widths = np.array([_held_out_width(design, errors / unit, folds, p) for p in _PENALTIES])
            if widths.min() < _LEAST_GAIN * widths[0]:
                penalty, gains[k] = _PENALTIES[widths.argmin()], widths.min() / widths[0]
        fitted = _fit(design, errors / unit, penalty)
        slopes = fitted[:-1] / deviation[:, None]
        weights[..., k], bias[:, k] = basis @ slopes, fitted[-1] - centre @ slopes + np.log(unit)
        limits[..., k] = unit * np.exp(np.quantile(design @ fitted, [0.01, 0.99], axis=0))
    return Spreads(knots, weights.reshape(-1, 2 * count), bias.ravel(), limits.reshape(2, -1), gains)
