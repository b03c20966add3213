"""The head of an encoder that learnt from labels, trained or wrapped: spreads fitted on rows that it never saw.

A network's own spreads are those of its training errors. The head keeps their order, and takes their size from the
tuning rows. It only makes intervals narrow: the guarantee comes from calibration, on other rows.
"""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from ...data.samples import RECORDED
from ...runtime.bundle.factors import Factor
from ...runtime.bundle.manifest import Manifest
from ...runtime.bundle.promise import Promise
from ...runtime.guarantee.intervals import Floats
from ..scoring.observe import Observed
from .balance import balanced
from .features import KNOTS, OWN_FEATURES, fit_hardness, principal_directions, priors_and_directions
from .points import Correction, corrected
from .rows import Rows, scaled
from .spreads import fit_shape
from .terms import Terms

_SPREAD_COMPONENTS = 16
_BLIND_TAIL = 0.6  # of the share that the head aims to miss, which is a little under alpha
_OWN_FLOOR = 0.02  # of the network's mean side: below this, rounding decides the logarithm
_FLAT = 0.01  # sides whose logarithms vary less than this differ only by rounding
_BEYOND = 0.5  # how far a side's logarithm may go past those of the tuning rows
_LEAST_SIDE = 0.002  # of the blind width, for a model with no error on the tuning rows


class Training(NamedTuple):
    """Rows that the model learnt from: `truth` [m, K], side `inputs` [m, S] and `clips` [m]."""

    truth: Floats
    inputs: Floats
    clips: NDArray[np.intp]


@dataclass(frozen=True)
class FactorHead:
    """All is on the scale of `factor.widening`, except `cap`, which is in the factor's unit.

    Logarithms of the two sides are `features @ weights + bias`, kept within `limits` [2, 2]. The features are
    how far the point is past each of the `knots`; the logarithms of the network's own sides, raised to `own_floor`
    first; the hardness, `maximum(activations @ hardness_weights + hardness_bias, 0)`; the activations; and the
    side inputs' terms. `score` is the mean logarithm of width on clips that were left out.
    """

    factor: Factor
    correction: Correction | None
    knots: Floats
    own_floor: float
    hardness_weights: Floats
    hardness_bias: float
    weights: Floats
    bias: Floats
    limits: Floats
    cap: float
    score: float


@dataclass(frozen=True)
class Head:
    terms: Terms
    factors: list[FactorHead]


def _missed(promise: Promise, name: str, clips: int) -> float:
    """About the share that both ends together may miss on so many calibration clips, if these are to pass."""
    alpha = promise.alpha_of(name)
    # Half of delta, since the bounds ask for a little more than this exact test would.
    misses = np.searchsorted(bdtr(np.arange(clips + 1), clips, alpha), promise.delta / 2)
    passing = alpha if promise.bound == "crc" else float(misses) / clips
    ends = 1 if promise.sides_of(name) == "both" else 2
    return min(ends * max(passing, alpha / 3), 0.8)


@dataclass(frozen=True)
class _Fit:
    """What the factors share. `basis` [activations, C] gives the principal components."""

    manifest: Manifest
    tuning: Observed
    labels: Floats
    training: Training | None
    calibration_clips: int
    terms: Terms
    basis: Floats

    def _rows(self, factor: Factor, k: int, tuning: Observed) -> Rows:
        recorded = tuning.view == RECORDED
        kinds = tuning.corruption if self.manifest.promise.per_corruption else tuning.view
        strata = [recorded, *(~recorded & (kinds == kind) for kind in np.unique(kinds[~recorded]))]
        point = tuning.ends[:, 1, k].astype(float).clip(factor.least, factor.most)
        truth = tuning.truth[:, k].astype(float)
        missed = _missed(self.manifest.promise, factor.name, self.calibration_clips)
        return Rows(factor, scaled(factor, truth), scaled(factor, point), tuning.clip, strata, missed)

    def _corrected(self, rows: Rows, k: int, terms: Floats) -> tuple[Correction | None, Rows]:
        if self.training is None or not terms.size:
            return None, rows
        factor = rows.factor
        known = ~np.isnan(self.training.truth[:, k])
        truth = scaled(factor, self.training.truth[known, k])
        found = corrected(
            rows, terms, self.terms(self.training.inputs[known]), truth, self.training.clips[known]
        )
        if found is None:
            return None, rows
        correction, point = found
        limits = scaled(factor, np.array([factor.least, factor.most]))
        return correction, replace(rows, point=point.clip(*limits))

    def factor(self, factor: Factor, k: int) -> FactorHead:
        tuning = self.tuning[self.tuning.known[:, k]]
        terms = self.terms(tuning.inputs)
        correction, rows = self._corrected(self._rows(factor, k, tuning), k, terms)
        tail = _BLIND_TAIL * rows.missed
        ends = np.nanquantile(self.labels[:, k], [tail, 1 - tail])
        if ends[0] == ends[1]:  # nearly every label is the same
            ends = np.array(factor.span)
        rounding = 4 * np.spacing(np.abs(scaled(factor, np.array(factor.span))).max().astype(np.float32))
        least = float(max(_LEAST_SIDE * np.ptp(scaled(factor, ends)), rounding))

        own = np.diff(scaled(factor, tuning.ends[:, :, k].astype(float)))
        own_floor = max(_OWN_FLOOR * float(own.mean()), least / 10)
        own = np.log(np.maximum(own, own_floor))
        informed = bool(np.ptp(own, axis=0).max() > _FLAT)
        components = tuning.summaries @ self.basis
        hardness_weights, hardness_bias, hardness = fit_hardness(rows, tuning.corruption, components)
        leading = self.basis[:, :_SPREAD_COMPONENTS]
        knots = np.quantile(rows.point, KNOTS)
        bends = np.maximum(rows.point[:, None] - knots, 0)
        features = [bends, own, hardness, tuning.summaries @ leading, terms]
        priors, directions = priors_and_directions(rows, leading.shape[1], terms)
        shape = fit_shape(rows, np.column_stack(features), priors, directions, least, informed)
        balance = balanced(rows, shape.held_out, hardness, float(np.ptp(ends)), least)

        first, on_components, on_terms = np.split(shape.weights, np.cumsum([OWN_FEATURES, leading.shape[1]]))
        first[-1] += balance.boost
        logs = shape.held_out + balance.boost * hardness[:, None] + balance.shift
        return FactorHead(
            factor=factor,
            correction=correction,
            knots=knots,
            own_floor=own_floor,
            hardness_weights=self.basis @ hardness_weights,
            hardness_bias=hardness_bias,
            weights=np.vstack([first, leading @ on_components, on_terms]),
            bias=shape.bias + balance.shift,
            limits=np.maximum([logs.min(0) - _BEYOND, logs.max(0) + _BEYOND], np.log(balance.floor)),
            cap=balance.cap,
            score=shape.score,
        )


def _unchanged(factor: Factor, activations: int, terms: int) -> FactorHead:
    """The network's own spreads, for a factor that has no label to tune on."""
    weights = np.eye(OWN_FEATURES + activations + terms, 2, -len(KNOTS))
    return FactorHead(
        factor=factor,
        correction=None,
        knots=np.zeros(len(KNOTS)),
        own_floor=_LEAST_SIDE * factor.range,
        hardness_weights=np.zeros(activations),
        hardness_bias=0.0,
        weights=weights,
        bias=np.zeros(2),
        limits=np.array([[-80.0, -80.0], [80, 80]]),
        cap=np.inf,
        score=np.inf,
    )


def fit_head(
    manifest: Manifest,
    tuning: Observed,
    labels: Floats,
    calibration_clips: int,
    training: Training | None = None,
) -> Head:
    """`tuning` has the network's outputs, with any activations that may help as its `summaries`.

    `labels` [m, K] are those of the training and tuning rows, and set the blind width. With `training`, side inputs
    may correct the points.
    """
    terms = Terms.of(manifest.inputs)
    basis = principal_directions(tuning.summaries.astype(float))
    fit = _Fit(manifest, tuning, labels, training, calibration_clips, terms, basis)
    counts = tuning.known[tuning.view == RECORDED].sum(0)
    places = {name: k for k, name in enumerate(manifest.names) if counts[k]}
    heads = []
    for factor in manifest.factors:
        if factor.name not in places:
            heads.append(_unchanged(factor, len(basis), len(terms.floor)))
            continue
        k = places[factor.name]
        positive = min(factor.span[0], np.nanmin(labels[:, k])) > 0
        scales = ("log", "linear") if positive else ("linear",)
        options = [fit.factor(factor.model_copy(update={"widening": scale}), k) for scale in scales]
        heads.append(min(options, key=attrgetter("score")))
    return Head(terms, heads)
