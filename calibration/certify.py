"""The lambda that keeps a bundle's promise on an engine's outputs."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.bundle.factors import grouped
from ..runtime.bundle.manifest import Manifest
from ..runtime.bundle.promise import Promise
from ..runtime.errors import InputError
from ..runtime.guarantee.intervals import Floats, on_scale
from .promise import clips_needed
from .risk.control import GROUPS, Calibration, krcps, rcps
from .risk.critical import Observations
from .scoring.observe import Observed

_LONG_RECORDING = 4  # times the fewest clips that can certify. With fewer, a bound is mostly caution
_MARGIN_FOR_FEW_RECORDINGS = 1.05
"""A few recordings say little of how the next will differ. Where labels are tied, lambda also rests just past
a tie, and a slight change then misses it."""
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
    parts = []
    if promise.source != "pooled" and len(np.unique(rows.view)) > 1:
        parts.append(rows.view)
    if promise.per_corruption:
        parts.append(rows.corruption)
    names = [" ".join(dict.fromkeys(labels)) for labels in zip(*parts, strict=True)]
    return np.array(names or [""] * len(rows), str)


def _arrays(manifest: Manifest, rows: Observed) -> tuple[Floats, Floats, Floats, Floats]:
    """The truth, point, lower and upper quantiles, on the scale where lambda acts."""
    logs = np.array([factor.widening == "log" for factor in manifest.reported])
    lower, point, upper = on_scale(rows.quantiles, logs)
    truth = np.where(logs & (rows.truth <= 0), _NEVER_COVERED, on_scale(rows.truth, logs))
    return truth, point, lower, upper


def _controlled(manifest: Manifest, promise: Promise, rows: Observed) -> Calibration:
    names = strata(promise, rows)
    # Two views of one picture are independent rows of two strata, unless K-RCPS may set one aside.
    distinct = set(
        zip(rows.clip.tolist(), names if promise.method == "rcps" else [""] * len(rows), strict=True)
    )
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
    if promise.method == "rcps":
        alphas = [promise.alpha_of(name) for name in manifest.names]
        return rcps(*_arrays(manifest, rows), alphas, promise.delta, control=promise.control, **options)
    return krcps(
        *_arrays(manifest, rows),
        promise.alpha,
        promise.delta,
        k=promise.k or GROUPS,
        groups=group_labels(manifest, promise),
        allocation=promise.allocation,
        **options,
    )


def _least_shift(excess: Floats, clips: NDArray[np.intp], alpha: float) -> float:
    """The least shift of 0 or more that leaves at most `alpha` of `excess` [n, k] above it, with each clip
    counting once. NaN is a missing label."""
    known = ~np.isnan(excess)
    if not known.any():
        return 0.0
    owners = np.broadcast_to(clips[:, None], known.shape)[known]
    weights = 1 / np.bincount(owners)[owners]
    order = np.argsort(-excess[known])
    allowed = np.searchsorted(weights[order].cumsum(), alpha * weights.sum(), "right")
    return max(float(excess[known][order][allowed]), 0.0)


def _measured(manifest: Manifest, promise: Promise, rows: Observed, lam: Floats) -> Floats:
    """`lam` [K], raised until the risk that is measured on `rows` is within the promise."""
    sides = [promise.sides_of(name) for name in manifest.names]
    units = np.ones(len(lam), np.float32)
    if promise.scaling == "additive":
        units[:] = [factor.widened_range for factor in manifest.reported]
    data = Observations.of(*_arrays(manifest, rows), known=rows.known, sides=sides)
    excess = data.critical(np.arange(len(rows)), promise.scaling, units) - lam / units
    if promise.control == "factor":
        alphas = map(promise.alpha_of, manifest.names)
        shift = [_least_shift(excess[:, [k]], rows.clip, alpha) for k, alpha in enumerate(alphas)]
    else:
        shift = _least_shift(excess, rows.clip, promise.alpha)
    return lam + np.multiply(shift, units)


def _on_recording(manifest: Manifest, promise: Promise, rows: Observed, lam: Floats) -> Floats:
    """`lam`, raised to hold on one recording: with the promise's confidence, or as measured if it is short."""
    names = strata(promise, rows)
    parts = [rows[names == name] for name in np.unique(names)]
    fewest = min(len(np.unique(part.clip[known])) for part in parts for known in part.known.T)
    if promise.method == "rcps" and fewest >= _LONG_RECORDING * clips_needed(
        promise, manifest.names, clips=True
    ):
        return np.maximum(lam, _controlled(manifest, promise, rows).lam)
    for part in parts:
        lam = _measured(manifest, promise, part, lam)
    return lam


def certify(
    manifest: Manifest, promise: Promise, rows: Observed, held_out: Sequence[str] = ()
) -> Calibration:
    """`held_out` names the recordings that the model learnt nothing from. If they are the promise's unit,
    they alone calibrate. Otherwise lambda holds on all the rows, and on each of those recordings too."""
    if held_out and promise.unit == "recording":
        rows = rows[np.isin(rows.recording, held_out)]
        return _controlled(manifest, promise, rows.by_recording())
    calibration = _controlled(manifest, promise, rows)
    lam = np.full(len(manifest.names), calibration.lam)
    for name in held_out:
        own = rows.recording == name
        if own.any() and not own.all():
            lam = _on_recording(manifest, promise, rows[own], lam)
    if held_out and promise.scaling == "multiplicative":
        lam = lam * _MARGIN_FOR_FEW_RECORDINGS
    # A larger lambda keeps every promise that a smaller one does.
    return replace(calibration, lam=lam if np.ndim(calibration.lam) else float(lam.max()))
