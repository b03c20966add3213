"""Risk and width of intervals on observed rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...runtime.bundle.manifest import Manifest
from ...runtime.bundle.promise import Promise
from ...runtime.guarantee.intervals import Floats, Widener
from ..certify import certify
from ..risk.confidence import risk_bounds
from .observe import Observed


@dataclass(frozen=True)
class Score:
    """`risk` is the share of missed values, with its standard `error` over `n` independent rows or clips.

    `upper` bounds it with 95% confidence. Each clip counts once in it. `frame_risk` counts every frame
    alike instead: it is `misses` among the `values` of so many `frames`. `width` is the mean width as a
    share of each factor's range, which for a one-sided bound is its distance from the point. `*_before`
    is without calibration.
    """

    n: int
    risk: float
    error: float
    upper: float
    width: float
    risk_before: float
    width_before: float
    frames: int
    values: int
    misses: int
    frame_risk: float


def clip_means(values: NDArray[np.generic], known: NDArray[np.bool_], clips: NDArray[np.intp]) -> Floats:
    """[n, K] -> the mean of each clip's known values, for the clips that have any."""
    totals, counts = (np.bincount(clips, part.sum(1)) for part in (np.where(known, values, 0), known))
    return totals[counts > 0] / counts[counts > 0]


def missed(rows: Observed, ends: Sequence[Floats]) -> NDArray[np.bool_]:
    """[n, K], false where a label is missing."""
    return (rows.truth < ends[0]) | (rows.truth > ends[1])


def is_binary(rows: Observed, factors: slice) -> bool:
    """Whether each clip's loss is one value's, and so 0 or 1."""
    return rows.truth[:, factors].shape[1] == 1 and len(np.unique(rows.clip)) == len(rows)


def score(manifest: Manifest, rows: Observed, widen: Widener, factors: slice = slice(None)) -> Score | None:
    """None if these rows have no label for these factors."""
    known, point = rows.known[:, factors], rows.quantiles[1]
    if not known.any():
        return None
    ranges = np.array([factor.range for factor in manifest.reported])

    def measure(lower: Floats, upper: Floats) -> tuple[NDArray[np.bool_], Floats, float]:
        misses = missed(rows, (lower, upper))[:, factors]
        widths = np.where(widen.free[1], point, upper) - np.where(widen.free[0], point, lower)
        width = clip_means((widths / ranges)[:, factors], known, rows.clip).mean()
        return misses, clip_means(misses, known, rows.clip), float(width)

    misses, losses, width = measure(*widen(rows.quantiles))
    _, before, width_before = measure(*widen.within_limits(rows.quantiles[0], rows.quantiles[2]))
    return Score(
        n=len(losses),
        risk=float(losses.mean()),
        error=float(losses.std() / np.sqrt(len(losses))),
        upper=risk_bounds(losses, is_binary(rows, factors))[1],
        width=width,
        risk_before=float(before.mean()),
        width_before=width_before,
        frames=int(known.any(1).sum()),
        values=int(known.sum()),
        misses=int(misses.sum()),
        frame_risk=float(misses.sum() / known.sum()),
    )


def random_splits(
    manifest: Manifest, promise: Promise, rows: Observed, count: int = 100, seed: int = 0
) -> list[Score]:
    """Calibrate `promise` on half of the clips and score the other half, `count` times."""
    rng, clips, scores = np.random.default_rng(seed), np.unique(rows.clip), []
    for _ in range(count):
        calibrating = np.isin(rows.clip, rng.permutation(clips)[: len(clips) // 2])
        lam = np.asarray(certify(manifest, promise, rows[calibrating]).lam).tolist()
        scores.append(score(manifest, rows[~calibrating], Widener(lam, promise, manifest.reported)))
    return [found for found in scores if found]
