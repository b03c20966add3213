"""Widths in each factor's unit, beside that of an interval that ignores the picture."""

from collections.abc import Sequence

import numpy as np

from ..runtime.bundle.manifest import Manifest, Widths
from ..runtime.guarantee.intervals import Floats, Widener
from .scoring.observe import Observed
from .scoring.scores import interval_widths

_NO_BETTER = 0.95  # of the blind width
_WORTH_SAYING = 1.02


def _weights(rows: Observed) -> Floats:
    """[n, K]: each clip's labels of a factor share a weight of one."""
    counts = np.stack([np.bincount(rows.clip, known) for known in rows.known.T], 1)
    return rows.known / np.maximum(counts[rows.clip], 1)


def mean_widths(rows: Observed, widen: Widener) -> Floats:
    """[K], with each clip counting once, and 0 for a factor with no label. A one-sided bound's width is its
    distance from the point."""
    widths = interval_widths(widen, rows.quantiles[1], widen(rows.quantiles))
    weights = _weights(rows)
    return (widths * weights).sum(0) / np.maximum(weights.sum(0), 1)


def blind_widths(manifest: Manifest, rows: Observed) -> Floats:
    """[K]: the width of the one interval that holds all but alpha of these rows' labels, around their median."""
    widths = np.zeros(len(manifest.names))
    for k, (name, weights) in enumerate(zip(manifest.names, _weights(rows).T, strict=True)):
        known = rows.known[:, k]
        if known.any():
            alpha = manifest.promise.alpha_of(name)
            levels = {"both": [alpha / 2, 1 - alpha / 2], "lower": [alpha, 0.5], "upper": [0.5, 1 - alpha]}
            order = np.argsort(rows.truth[known, k])
            shares = weights[known][order].cumsum() / weights.sum()
            places = np.searchsorted(shares[:-1], levels[manifest.promise.sides_of(name)])
            widths[k] = abs(np.diff(rows.truth[known, k][order][places]).item())
    return widths


def measure_widths(
    manifest: Manifest, rows: Observed, lam: Floats | float, recorded_lam: Floats | float
) -> Widths:
    """Of the served `lam`, and of the one that would serve the `rows` as they were recorded."""
    served, as_recorded = (
        mean_widths(rows, Widener(np.asarray(each).tolist(), manifest.promise, manifest.reported))
        for each in (lam, recorded_lam)
    )
    blind = blind_widths(manifest, rows)
    return Widths(served=served.tolist(), as_recorded=as_recorded.tolist(), blind=blind.tolist())


def no_better_remarks(names: Sequence[str], widths: Sequence[float], blind: Sequence[float]) -> list[str]:
    """A sentence about the factors whose intervals are as wide as knowing nothing, if there are any."""
    useless = [
        name
        for name, own, other in zip(names, widths, blind, strict=True)
        if own > 0 and own >= _NO_BETTER * other
    ]
    if not useless:
        return []
    return [
        f"The intervals for {', '.join(useless)} are no better than one that ignores the picture. More labelled "
        "rows, unlabelled pictures, or side inputs may narrow them."
    ]


def mix_remarks(manifest: Manifest, widths: Widths) -> list[str]:
    """A sentence about what the promise on the degraded mix costs the pictures as they were recorded."""
    if manifest.promise.as_recorded or manifest.promise.source != "data":
        return []
    pairs = zip(manifest.names, widths.served, widths.as_recorded, strict=True)
    costs = [
        f"{name} by {served / alone - 1:.0%}"
        for name, served, alone in pairs
        if served > _WORTH_SAYING * alone > 0
    ]
    if not costs:
        return ["Covering the degraded mix too costs these pictures under 2% in width."]
    return [
        f"Covering the degraded mix too widens {', '.join(costs)}. --as-recorded drops that part of the promise."
    ]
