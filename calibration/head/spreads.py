"""How one factor's spreads vary from row to row: a small penalised regression of their logarithms."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, softmax

from ...runtime.guarantee.intervals import Floats
from .ridge import folds
from .rows import Rows

_PENALTIES = (1e4, 100.0, 15.0, 2.0, 0.3)  # for all the rows together. The first fits only the biases.
_BIAS_PENALTIES = (1e-3, 1.0)  # of the common size, and of the difference between the sides
_FOLDS = 5
_SOFTNESS = 0.1  # of the loss's corner, in logarithms
_PAST_LIMITS = 0.2  # what width costs where a limit cuts it off: enough to keep it finite
_MISSED = 0.1  # the loss aims at this share, since few rows say little of a thinner tail
_NOISE = 0.1  # over the root of the clips: a difference in the logarithm of width that means little
_TRUST = 5.0  # how many times that a fit must gain over a network's own spreads


class Shape(NamedTuple):
    """Logarithms of the sides are `features @ weights + bias`, [n, 2].

    `held_out` has them for each row from a fit without its clip, and `score` is their mean logarithm of width.
    """

    weights: Floats
    bias: Floats
    held_out: Floats
    score: float


def _score(rows: Rows, logs: Floats, least: float) -> float:
    """The mean logarithm of width, with each stratum at its own lambda. Recorded pictures count most."""
    sides = np.maximum(np.exp(logs.clip(-60, 60)), least)
    widths = np.log([rows.widths(lam * sides)[i] for i, lam in enumerate(rows.lambdas(sides))])
    return float(rows.priorities(0.75) @ widths)


class _Problem:
    """Minimise `side + price * 2 * (sqrt(excess) - sqrt(side))+` for both sides, in units of the usual side.

    Pinball loss would miss equally often on every row. This misses in proportion to the root of the side, so it
    moves width from hard rows, where it buys little, to easy ones. That is nearer the least mean width.
    """

    def __init__(self, rows: Rows, start: Floats, design: Floats) -> None:
        self._shares = rows.priorities(0.6) @ rows.shares
        unit = self._shares @ np.minimum(np.exp(start), rows.room()).mean(1) + 1e-30
        self._start = start - np.log(unit)
        self._excess = np.log(np.maximum(rows.excess / unit, 1e-9))
        self._room = rows.room() / unit
        self._design = design  # [n, 2, coefficients]
        # Rows of one clip are worth more than one row, and less than their number.
        self._count = np.sqrt(rows.clip_count * rows.strata[0].sum())

    def solve(self, used: NDArray[np.bool_], penalty: float) -> Floats:
        size = self._design.shape[2]
        design = self._design[used].reshape(-1, size)
        start, excess, room = (part[used].ravel() for part in (self._start, self._excess, self._room))
        shares = np.repeat(self._shares[used] / self._shares[used].sum(), 2)
        penalties = np.r_[np.full(size - 2, penalty), _BIAS_PENALTIES] / self._count
        steps = 1 / np.sqrt(1 + penalties)  # evens out the curvature
        price = 2 / _MISSED

        def loss(position: Floats) -> tuple[float, Floats]:
            coefficients = position * steps
            logs = (start + design @ coefficients).clip(-12, 12)
            side = np.exp(logs)
            root = np.sqrt(side)
            beyond = (excess - logs) / _SOFTNESS
            far_root = root * np.exp(_SOFTNESS * np.logaddexp(0, beyond) / 2)
            free = (1 - _PAST_LIMITS) * (side > room)
            losses = side - free * (side - np.minimum(side, room)) + 2 * price * (far_root - root)
            slopes = side * (1 - free) + price * (far_root * expit(-beyond) - root)
            gradient = design.T @ (shares * slopes) + 2 * penalties * coefficients
            return float(shares @ losses + penalties @ coefficients**2), gradient * steps

        return steps * minimize(loss, np.zeros(size), jac=True, method="L-BFGS-B", options={"maxiter": 40}).x


def _votes(rows: Rows, candidates: Iterable[Floats], least: float, lead: float) -> Floats:
    """Weights for an average of the candidates, of which the first starts with a `lead`.

    With few clips, picking the best would mostly pick noise.
    """
    merits = np.array([-_score(rows, logs, least) for logs in candidates]) * np.sqrt(rows.clip_count) / _NOISE
    merits[0] += lead
    return softmax(merits)


def _bias(rows: Rows, logs: Floats, least: float) -> float:
    """What brings these logarithms of sides to the size of the errors."""
    sides = np.exp(logs)
    return float(np.log(max(rows.lambdas(sides)[0], least / sides.mean())))


def fit_shape(
    rows: Rows, features: Floats, priors: Floats, directions: Floats, least: float, informed: bool
) -> Shape:
    """`features` are [n, F]. The weights start among `priors` [P, F, 2], and may move along `directions` [D, F, 2].

    Each direction is as long as the move that one expects along it. Fits under several penalties are averaged with
    the start, by how narrow they are on clips left out. An `informed` start, from spreads that the network learnt,
    is seldom bettered by a few hundred rows.
    """
    sized = [logs + _bias(rows, logs, least) for logs in features @ priors]
    prior = np.tensordot(_votes(rows, sized, least, lead=1), priors, 1)
    bias = np.full(2, _bias(rows, features @ prior, least))
    start = features @ prior + bias
    if rows.clip_count < _FOLDS:
        return Shape(prior, bias, start, _score(rows, start, least))

    centre = rows.shares[0] @ features
    biases = np.array([[1.0, -1.0], [1.0, 1.0]])  # [side, coefficient]
    moves = np.tensordot(features - centre, directions, (1, 1)).swapaxes(1, 2)
    design = np.concatenate([moves, np.broadcast_to(biases, (len(features), 2, 2))], 2)
    problem = _Problem(rows, start, design)
    held_out = np.array([start] * (1 + len(_PENALTIES)))
    fits = np.zeros((len(held_out), design.shape[2]))
    for held in folds(rows.clips, _FOLDS):
        for i, penalty in enumerate(_PENALTIES, 1):
            coefficients = problem.solve(~held, penalty)
            held_out[i, held] += design[held] @ coefficients
            fits[i] += coefficients / _FOLDS
    votes = _votes(rows, held_out, least, lead=_TRUST if informed else 1)
    coefficients = votes @ fits
    moved = np.tensordot(coefficients[:-2], directions, 1)
    logs = np.tensordot(votes, held_out, 1)
    bias += biases @ coefficients[-2:] - centre @ moved
    return Shape(prior + moved, bias, logs, _score(rows, logs, least))
