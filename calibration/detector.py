"""Fit the out-of-domain check to an engine's summaries."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..runtime.guarantee.domain import LEVEL, Detector, limit_rank
from ..runtime.guarantee.intervals import Floats
from .penalty import fit_penalty

_SHRINKAGE = 1e-3
_CHUNK = 4096  # rows at a time, so that a whole training set is never copied in float64
ENOUGH_CLIPS = 300  # from here on, ranks alone resolve the flagging level and keep the drift monitor quiet
_STORED = 1999  # scores that describe a smaller reference: its least p-value is then 1 / 2000
_CAUTION = 1.5  # standard errors added to a small reference's p-values, above the flagging level


def _whitened(summaries: Floats) -> Detector:
    n, width = summaries.shape
    mean = summaries.mean(0, dtype=np.float64)
    covariance = np.zeros((width, width))
    for start in range(0, n, _CHUNK):
        centred = summaries[start : start + _CHUNK] - mean
        covariance += centred.T @ centred / n
    variances, directions = np.linalg.eigh(covariance)
    # Few rows leave the smallest variances underestimated, so they get a higher floor.
    floor = variances.mean() * _SHRINKAGE * (1 + 10 * width / n) + 1e-12
    return Detector(mean, directions / np.sqrt(np.maximum(variances, 0) + floor), [])


def reference_scores(scores: Floats, clips: ArrayLike | None) -> NDArray[np.float64]:
    """The scores among which a new frame's is ranked, from held-out frames' `scores` and `clips`, [n] each.

    Every clip has the same weight, shared among its frames. For K clips, keeping the largest score of
    each 1 / K of that weight gives hierarchical conformal p-values (Lee, Barber and Willett 2023).
    """
    ids = np.arange(len(scores)) if clips is None else np.asarray(clips)
    _, numbers, sizes = np.unique(ids, return_inverse=True, return_counts=True)
    order = np.argsort(-scores)
    count = len(sizes)
    scores = scores[order].astype(np.float64)
    weights = 1 / sizes[numbers][order]
    above = weights.cumsum()  # in clips: the weight of this score and all larger ones

    def below(weight: ArrayLike) -> NDArray[np.float64]:
        """The largest score that is left once the top `weight` clips' worth is taken away."""
        return scores[np.searchsorted(above[:-1], np.add(weight, 1e-7))]

    if count >= ENOUGH_CLIPS:
        return below(np.arange(count))

    # A few clips may all be easy ones by chance. Each p-value would then be too small, which the drift
    # monitor would add up to an alarm. So the score stored for p is that of a smaller share.
    p = np.arange(2, _STORED + 2) / (_STORED + 1)
    share = np.maximum(p - _CAUTION * np.sqrt(p * (1 - p) / count), np.minimum(p, LEVEL))
    rank = share * (count + 1)
    # A lone row stands for its whole slice. Of a long clip's slice, the middle is steadier than the top.
    ranked = below(np.maximum(rank, 1) - max(count / len(scores), 0.5))

    # Ranks give no share below 1 / (K + 1). Past that, take the top clips' excesses over a threshold as
    # exponential: a new one then exceeds x with chance (1 + x / their sum) ** -top, whatever their scale.
    top = max(min(count // 2, 10), count // 10, 1)
    threshold = below(top)
    excess = weights @ np.maximum(scores - threshold, 0)
    tail = threshold + excess * ((rank / (top + 1)) ** (-1 / top) - 1)
    return np.where(rank < 1, np.maximum(tail, ranked), ranked)


def fit_detector(
    summaries: Floats,
    references: Sequence[tuple[Floats, ArrayLike | None]],
    outliers: Mapping[str, Floats] | None = None,
) -> Detector:
    """Fit on `summaries` [n, G], which may be the training rows, and on those of `outliers` by kind.

    Each of `references` is one data source's held-out summaries [m, G] and their clip ids [m], or None
    for independent rows. A clip counts once, whatever its length.
    """

    def ranked(detector: Detector) -> list[Floats]:
        return [
            reference_scores(detector.score(rows), clips).astype(np.float32) for rows, clips in references
        ]

    unranked = _whitened(summaries)
    plain = Detector(unranked.mean, unranked.whitening, ranked(unranked))
    if not outliers:
        return plain
    held_out = np.concatenate([rows for rows, _ in references])
    penalty = fit_penalty(plain, summaries, held_out, outliers)
    stored = ranked(Detector(plain.mean, plain.whitening, [], penalty))
    # A few held-out frames may be all but blank. They keep their ranks, but must not lift the limit over blank ones.
    for scores in stored:  # largest first
        unflagged = scores[limit_rank(len(scores)) - 1 :]
        np.minimum(unflagged, plain.limit, out=unflagged)
    return Detector(plain.mean, plain.whitening, stored, penalty)
