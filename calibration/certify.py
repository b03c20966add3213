"""The lambda that keeps a bundle's promise on an engine's outputs."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.bundle.factors import grouped
from ..runtime.bundle.manifest import Manifest
from ..runtime.bundle.promise import Promise
from ..runtime.errors import InputError
from ..runtime.guarantee.intervals import on_scale
from .risk.control import GROUPS, Calibration, krcps, rcps
from .scoring.observe import Observed

_NEVER_COVERED = -1e15  # stands for the logarithm of a true value that is not positive


def group_labels(manifest: Manifest, promise: Promise) -> list[int] | None:
    """K-RCPS groups: the promise's, else the bundle's unless a k is given, else None to find them."""
    factors = manifest.reported
    if not promise.groups and (promise.k or not any(factor.group for factor in factors)):
        return None
    known = {name: [i] for i, name in enumerate(manifest.names)} | grouped(factors)
    labels = [-1] * len(factors)  # factors left unnamed form one more group
    for number, names in enumerate(promise.groups or [(name,) for name in grouped(factors)]):
        for name in names:
            if name not in known or any(labels[i] >= 0 for i in known[name]):
                raise InputError(
                    f"{name!r} is unknown, or in two groups: the factors are {', '.join(manifest.names)}"
                )
            for i in known[name]:
                labels[i] = number
    return labels


def strata(promise: Promise, rows: Observed) -> NDArray[np.str_]:
    """[n]: a name for each set of rows on which the promise holds by itself. It is empty if there is one set."""
    views = promise.source != "pooled" and len(np.unique(rows.view)) > 1
    parts = [rows.view] * views + [rows.corruption] * promise.per_corruption
    names = [" ".join(dict.fromkeys(labels)) for labels in zip(*parts, strict=True)]
    return np.array(names or [""] * len(rows), str)


def certify(manifest: Manifest, promise: Promise, rows: Observed) -> Calibration:
    names = strata(promise, rows)
    # Two views of one picture are independent rows of two strata, unless K-RCPS may set one aside.
    distinct = set(
        zip(rows.clip.tolist(), names if promise.method == "rcps" else [""] * len(rows), strict=True)
    )
    logs = np.array([factor.widening == "log" for factor in manifest.reported])
    lower, point, upper = on_scale(rows.quantiles, logs)
    truth = np.where(logs & (rows.truth <= 0), _NEVER_COVERED, on_scale(rows.truth, logs))
    options: dict[str, Any] = {
        "bound": promise.bound,
        "scaling": promise.scaling,
        "sides": [promise.sides_of(name) for name in manifest.names],
        "known": None if rows.known.all() else rows.known,
        "sequences": rows.clip if len(distinct) < len(rows) else None,
        "strata": names if names.size and names[0] else None,
        "units": [factor.widened_range for factor in manifest.reported],
        "names": manifest.names,
        "seed": zlib.crc32(rows.truth.tobytes()),  # so that engines that agree get lambdas that agree
    }
    arrays = truth, point, lower, upper
    if promise.method == "rcps":
        alphas = [promise.alpha_of(name) for name in manifest.names]
        return rcps(*arrays, alphas, promise.delta, control=promise.control, **options)
    return krcps(
        *arrays,
        promise.alpha,
        promise.delta,
        k=promise.k or GROUPS,
        groups=group_labels(manifest, promise),
        allocation=promise.allocation,
        **options,
    )
