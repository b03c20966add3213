"""A request to calibrate: the promise, its rows, and the lambda that keeps it on them."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from pydantic import ValidationError

from ..runtime.bundle.factors import grouped
from ..runtime.bundle.folder import Location
from ..runtime.bundle.manifest import Manifest
from ..runtime.bundle.promise import Promise
from ..runtime.bundle.schema import main_problem
from ..runtime.errors import CalibrationError, InputError
from .data.folder import Entry, read_folder
from .risk.bounds import rows_needed
from .risk.control import GROUPS, Calibration, krcps, rcps
from .scoring.observe import Observed

_HELD_BACK = 0.25  # of a folder's sequences, for the domain check
_LEAST_HELD_BACK = 20


def _group_labels(manifest: Manifest, promise: Promise) -> list[int] | None:
    """K-RCPS groups: the promise's, else the bundle's unless a k is given, else None to find them."""
    if not promise.groups and (promise.k or not any(factor.group for factor in manifest.factors)):
        return None
    known = {name: [i] for i, name in enumerate(manifest.names)} | grouped(manifest.factors)
    labels = [-1] * len(manifest.factors)  # factors left unnamed form one more group
    for number, names in enumerate(promise.groups or [(name,) for name in grouped(manifest.factors)]):
        for name in names:
            if name not in known or any(labels[i] >= 0 for i in known[name]):
                raise InputError(
                    f"{name!r} is unknown, or in two groups: the factors are {', '.join(manifest.names)}"
                )
            for i in known[name]:
                labels[i] = number
    return labels


def certify(manifest: Manifest, promise: Promise, rows: Observed) -> Calibration:
    """Find the lambda that keeps `promise` on these rows."""
    strata = [rows.source] if promise.source == "both" else []
    strata += [rows.corruption] if promise.per_corruption else []
    lower, point, upper = rows.quantiles
    options: dict[str, Any] = {
        "bound": promise.bound,
        "scaling": promise.scaling,
        "sequences": rows.unit if len(np.unique(rows.unit)) < len(rows) else None,
        "strata": [" ".join(labels) for labels in zip(*strata, strict=True)] if strata else None,
        "units": [factor.range for factor in manifest.factors],
    }
    arrays = rows.truth, point, lower, upper, promise.alpha, promise.delta
    if promise.method == "rcps":
        return rcps(*arrays, control=promise.control, **options)
    return krcps(
        *arrays,
        k=promise.k or GROUPS,
        groups=_group_labels(manifest, promise),
        allocation=promise.allocation,
        **options,
    )


@dataclass(frozen=True)
class Request:
    """A checked request: the promise to keep, and the rows to keep it from."""

    promise: Promise
    entries: list[Entry]
    n: int
    seed: int

    @staticmethod
    def of(
        manifest: Manifest, data: Location | None, n: int, seed: int, changes: dict[str, Any]
    ) -> "Request":
        """The bundle's promise, with `changes`. Giving `data` to a generated-only promise moves it to that data."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if data is not None and manifest.promise.source == "generated":
            changes.setdefault("source", "data")
        if (
            changes.keys() & {"k", "groups", "allocation"}
            and changes.setdefault("method", "krcps") != "krcps"
        ):
            raise InputError("k, groups and allocation belong to K-RCPS: use method krcps, or leave them out")
        if changes.keys() & {"k", "groups"}:  # either replaces the other
            changes = {"k": None, "groups": ()} | changes
        try:
            promise = Promise.model_validate(manifest.promise.model_dump() | changes)
        except ValidationError as error:
            raise CalibrationError(main_problem(error)) from error
        if data is None and promise.source != "generated":
            raise CalibrationError(
                "this promise rests on labelled pictures: give them with --data DIR, "
                "or change the promise with --source generated"
            )
        if data is not None and promise.source == "generated":
            raise InputError("--source generated would ignore --data: use data, both or pooled")
        _group_labels(manifest, promise)
        needed = rows_needed(
            promise.alpha,
            promise.delta,
            promise.bound,
            control=promise.control,
            factors=len(manifest.factors),
        )
        if promise.source != "data" and n < needed:
            raise CalibrationError(f"{n} rows are too few: this promise needs at least {needed}. Raise -n")
        return Request(promise, [] if data is None else read_folder(data, manifest), n, seed)

    def split_entries(self) -> tuple[list[Entry], list[Entry], list[Entry]]:
        """Detector, tuning and calibration entries. A sequence is never divided."""
        if not self.entries or not self.promise.domain_check:
            return [], [], self.entries
        clips: dict[object, list[Entry]] = {}
        for entry in self.entries:
            clips.setdefault(entry.sequence or entry.file, []).append(entry)
        units = list(clips.values())
        np.random.default_rng(self.seed).shuffle(units)
        held = min(max(int(_HELD_BACK * len(units)), _LEAST_HELD_BACK), 3000)
        needed = held + rows_needed(self.promise.alpha, self.promise.delta, self.promise.bound)
        if len(units) < needed:
            raise CalibrationError(
                f"{len(units)} labelled rows or sequences are too few: this promise needs at least {needed}, "
                f"of which {held} fit the domain check. Add some, or use --no-domain-check"
            )
        first, second, rest = units[: held // 2], units[held // 2 : held], units[held:]
        return list(chain(*first)), list(chain(*second)), list(chain(*rest))
