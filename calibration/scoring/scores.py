"""Risk and width of intervals on observed rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...runtime.bundle.manifest import Manifest
from ...runtime.bundle.promise import Promise
from ...runtime.guarantee.intervals import Floats, Widener
from ..certify import certify
from ..risk.confidence import risk_bounds
from .observe import Observed

Ends = tuple[Floats, Floats]
"""Lower and upper, [n, K] each."""


@dataclass(frozen=True)
class Score:
    """`risk` is the share of missed values, with its standard `error` over `n` independent rows or clips.

    `lower` and `upper` each bound it with 95% confidence, and `alpha` is the level to read it against. Each
    clip counts once in it. `frame_risk` counts every frame alike instead: it is `misses` among the `values`
    of so many `frames`. `width` is the mean width as a share of each factor's range. `*_before` is without
    calibration.
    """

    n: int
    risk: float
    error: float
    lower: float
    upper: float
    alpha: float
    width: float
    risk_before: float
    width_before: float
    frames: int
    values: int
    misses: int
    frame_risk: float


def rows_by(names: NDArray[np.str_]) -> dict[str, NDArray[np.intp]]:
    """The places of each name in `names` [n], with the names in the order in which they first come."""
    places: dict[str, list[int]] = {}
    for i, name in enumerate(names.tolist()):
        places.setdefault(name, []).append(i)
    return {name: np.array(found) for name, found in places.items()}


def clip_means(values: NDArray[np.generic], known: NDArray[np.bool_], clips: NDArray[np.intp]) -> Floats:
    """[n, K] -> the mean of each clip's known values, for the clips that have any."""
    totals, counts = (np.bincount(clips, part.sum(1)) for part in (np.where(known, values, 0), known))
    return totals[counts > 0] / counts[counts > 0]


def missed(rows: Observed, ends: Ends) -> NDArray[np.bool_]:
    """[n, K], false where a label is missing."""
    return (rows.truth < ends[0]) | (rows.truth > ends[1])


def interval_widths(widen: Widener, point: Floats, ends: Ends) -> Floats:
    """[n, K]. A one-sided bound's width is its distance from the point."""
    return np.where(widen.free[1], point, ends[1]) - np.where(widen.free[0], point, ends[0])


def is_binary(rows: Observed, factors: slice) -> bool:
    """Whether each clip's loss is one value's, and so 0 or 1."""
    return rows.truth[:, factors].shape[1] == 1 and len(np.unique(rows.clip)) == len(rows)


def score(manifest: Manifest, rows: Observed, widen: Widener, factors: slice = slice(None)) -> Score | None:
    """None if these rows have no label for these factors."""
    known = rows.known[:, factors]
    if not known.any():
        return None
    ranges = np.array([factor.range for factor in manifest.reported])
    alphas = np.array([manifest.promise.alpha_of(name) for name in manifest.names])

    def by_clip(values: NDArray[np.generic]) -> Floats:
        return clip_means(values[..., factors], known, rows.clip)

    def width(ends: Ends) -> float:
        return float(by_clip(interval_widths(widen, rows.quantiles[1], ends) / ranges).mean())

    served = widen(rows.quantiles)
    before = widen.within_limits(rows.quantiles[0], rows.quantiles[2])
    misses = missed(rows, served)
    losses = by_clip(misses)
    lower, upper = risk_bounds(losses, is_binary(rows, factors))
    count = int(misses[:, factors].sum())
    return Score(
        n=len(losses),
        risk=float(losses.mean()),
        error=float(losses.std() / np.sqrt(len(losses))),
        lower=lower,
        upper=upper,
        alpha=round(float(by_clip(alphas).mean()), 12),
        width=width(served),
        risk_before=float(by_clip(missed(rows, before)).mean()),
        width_before=width(before),
        frames=int(known.any(1).sum()),
        values=int(known.sum()),
        misses=count,
        frame_risk=count / int(known.sum()),
    )


def random_splits(
    manifest: Manifest, promise: Promise, rows: Observed, count: int = 100, seed: int = 0
) -> list[Score]:
    """Calibrate `promise` on half of the clips and score the other half, `count` times."""
    rng = np.random.default_rng(seed)
    clips = np.unique(rows.clip)
    scores = []
    for _ in range(count):
        calibrating = np.isin(rows.clip, rng.permutation(clips)[: len(clips) // 2])
        lam = np.asarray(certify(manifest, promise, rows[calibrating]).lam).tolist()
        scores.append(score(manifest, rows[~calibrating], Widener(lam, promise, manifest.reported)))
    return [found for found in scores if found]
