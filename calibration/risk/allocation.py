"""K-RCPS's first step: group the coordinates, and choose a lambda per group for the least mean length.

Only the rows set aside for it are seen here. Validity comes from the second step alone.
"""

import numpy as np
from numpy.typing import NDArray

from ...runtime.bundle.promise import Allocation, Scaling
from ...runtime.guarantee.intervals import Floats, half_widths, reach
from .arrays import Rows
from .critical import Observations

_CANDIDATES = 128
_SAMPLE = 2048  # values per group, for lengths and for the convex loss
_GAMMAS = np.linspace(0.3, 0.7, 16)


def _known_mean(values: Floats, axis: int) -> NDArray[np.float64]:
    """The mean of the values that are not NaN, or 0 if there are none."""
    missing = np.isnan(values)
    if not missing.any():
        return values.mean(axis, dtype=np.float64)
    return np.nansum(values, axis, np.float64) / np.maximum((~missing).sum(axis), 1)


def loss_groups(critical: NDArray[np.float32], k: int) -> Rows:
    """[d]: up to `k` groups, cut at quantiles of each coordinate's loss and then moved to its gaps."""
    # A continuous loss, near the lambda that the coordinate needs, ranks better than its few misses.
    mean = _known_mean(critical, 0)
    loss = mean + 1.4 * _known_mean(np.abs(critical - mean.astype(np.float32)), 0)
    if k >= len(loss):
        return np.arange(len(loss))
    loss = np.clip(loss, *np.quantile(loss, (0.005, 0.995)))
    groups = np.searchsorted(np.quantile(loss, np.arange(1, k) / k), loss)
    for _ in range(16):  # Lloyd's iteration: a quantile seldom falls just between two noise levels
        groups = np.unique(groups, return_inverse=True)[1]
        centres = np.bincount(groups, loss) / np.bincount(groups)
        groups = np.searchsorted((centres[1:] + centres[:-1]) / 2, loss)
    return np.unique(groups, return_inverse=True)[1]


def _cheapest(lengths: Floats, risks: Floats, alpha: float) -> Rows:
    """A candidate for each group, from [groups, candidates], with total risk at most alpha.

    Both totals are sums over groups, so at a given price of risk each group chooses alone.
    """
    each = np.arange(len(lengths))
    scale = max(float(np.ptp(lengths)), 1e-300)
    cheap = -60.0  # log prices
    dear = 30.0
    for _ in range(40):
        middle = (cheap + dear) / 2
        chosen = (lengths + scale * np.exp(middle) * risks).argmin(1)
        if risks[each, chosen].sum() <= alpha:
            dear = middle
        else:
            cheap = middle
    return (lengths + scale * np.exp(dear) * risks).argmin(1)


def allocate(
    data: Observations,
    rows: Rows,
    critical: NDArray[np.float32],
    groups: Rows,
    units: Floats,
    alpha: float,
    scaling: Scaling,
    allocation: Allocation,
    rng: np.random.Generator,
) -> NDArray[np.float64]:
    """[groups]: the lambdas. `critical` is that of `rows`, and lengths are measured in `units` [d]."""
    count = int(groups.max()) + 1
    lams, lengths, misses = np.empty((3, count, _CANDIDATES))
    convex = np.empty((len(_GAMMAS), count, _CANDIDATES))
    # Candidate risks crowd near zero, where a little risk saves the most length.
    levels = min(8 * alpha, 1) * np.linspace(1, 0, _CANDIDATES) ** 2
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    known = ~np.isnan(critical)
    known_shares = np.bincount(groups, known.sum(0)) / known.sum()
    for group, columns in enumerate(members):
        share = len(columns) / len(groups)
        risk_share = known_shares[group]
        # A group with no label among these rows borrows the others' values.
        values = np.sort(critical[:, columns][known[:, columns]] if risk_share else critical[known])
        lams[group] = values[np.round((1 - levels) * (len(values) - 1)).astype(np.intp)]
        if allocation == "convex":  # its loss is cautious, so it needs lambdas past the critical ones
            far = values[int(0.999 * (len(values) - 1))]
            lams[group] = np.linspace(lams[group, 0], far + 2 * (far - lams[group, 0]), _CANDIDATES)
        covered = np.searchsorted(values, lams[group].astype(np.float32), "right")
        misses[group] = risk_share * (1 - covered / len(values))

        column = rng.choice(columns, _SAMPLE)
        truth, point, lower, upper = (
            part / units[column] for part in data.pick(rng.choice(rows, _SAMPLE), column)
        )
        below, above = (
            reach(half, lams[group, :, None].astype(half.dtype), scaling)
            for half in half_widths(point, lower, upper)
        )
        free = data.free[:, column]
        below = np.where(free[0], 0, below)  # a one-sided bound's length is its one reach
        above = np.where(free[1], 0, above)
        lengths[group] = share * (below + above).mean(1)
        if allocation == "convex":
            centre = point + (above - below) / 2
            truth = np.where(free[0] & (truth < centre) | free[1] & (truth > centre), centre, truth)
            ratio = 2 * np.abs(truth - centre) / np.maximum(below + above, 1e-20)
            for i, q in enumerate(_GAMMAS / (1 - _GAMMAS)):
                convex[i, group] = risk_share * _known_mean(np.maximum((1 + q) * ratio - q, 0), 1)

    each = np.arange(count)
    options = [_cheapest(lengths, risks, alpha) for risks in (convex if allocation == "convex" else [misses])]
    return lams[each, min(options, key=lambda chosen: lengths[each, chosen].sum())]
