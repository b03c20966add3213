"""A checked request to calibrate: the promise, and the rows to keep it from. Nothing slow happens here."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ValidationError

from ..data.degrade.camera import camera_without
from ..data.folder import Entry, Role
from ..data.generated import MAX_ROWS, Generated
from ..data.labelled import Labelled, read_labels
from ..data.samples import ROWS, Purpose, Source
from ..data.split import Ledger, describe_split, ledger_of, split_for_calibration
from ..runtime.backends.engines import Engine
from ..runtime.bundle.folder import Bundle, Location
from ..runtime.bundle.manifest import Manifest
from ..runtime.bundle.promise import Promise
from ..runtime.bundle.schema import main_problem
from ..runtime.errors import CalibrationError, InputError
from .certify import group_labels
from .risk.bounds import rows_needed

_ROWS_PER_CORRUPTION = 2000
_SPARE = 1.3  # the domain check flags a few rows, and may find them all in one corruption
log = logging.getLogger(__name__)


def changed_promise(promise: Promise, changes: Mapping[str, Any], with_data: bool) -> Promise:
    """What is not named stays, unless a change rules it out. `alpha` and `sides` may be mappings by
    factor, and `without` names parts of the camera variation to leave out."""
    changes = {name: value for name, value in changes.items() if value is not None}
    for name, by_factor in (("alpha", "factor_alphas"), ("sides", "factor_sides")):
        if isinstance(changes.get(name), Mapping):
            changes[by_factor] = changes.pop(name)
        elif name in changes:
            changes.setdefault(by_factor, {})
    changes["camera"] = camera_without(changes.get("camera", promise.camera), changes.pop("without", ()))
    if with_data and promise.source == "generated":  # a promise about other pictures, and their corruptions
        changes = {"source": "data", "per_corruption": False} | changes
    if changes.keys() & {"k", "groups", "allocation"} and changes.setdefault("method", "krcps") != "krcps":
        raise InputError("k, groups and allocation belong to K-RCPS: use method krcps, or leave them out")
    if changes.keys() & {"k", "groups"}:  # either replaces the other
        changes = {"k": None, "groups": ()} | changes
    if changes.get("factor_alphas"):
        changes.setdefault("control", "factor")
    if changes.get("method") == "krcps":
        changes.setdefault("control", "average")
    if "control" in changes:
        changes = ({"method": "rcps"} if changes["control"] == "factor" else {"factor_alphas": {}}) | changes
    try:
        return Promise.model_validate(promise.model_dump() | changes)
    except ValidationError as error:
        raise CalibrationError(main_problem(error)) from error


def clips_needed(promise: Promise, names: Sequence[str], clips: bool) -> int:
    """The fewest independent rows, or `clips`, that certify the promise in one stratum."""
    alpha = min(map(promise.alpha_of, names))
    return rows_needed(
        alpha, promise.delta, promise.bound, control=promise.control, factors=len(names), sequences=clips
    )


def has_clips(entries: Sequence[Entry]) -> bool:
    return len({entry.clip for entry in entries}) < len(entries)


def labelled_clips(entries: Sequence[Entry], role: Role, names: Sequence[str]) -> dict[str, int]:
    """For each factor, how many clips of a role have its label."""
    rows = [entry for entry in entries if entry.role is role]
    known = ~np.isnan(np.array([entry.truth for entry in rows]).reshape(-1, len(names)))
    clips = np.array([entry.clip for entry in rows])
    return {name: len(set(clips[column].tolist())) for name, column in zip(names, known.T, strict=True)}


def _generated_rows(manifest: Manifest, n: int | None) -> int:
    promise = manifest.promise
    strata = len(manifest.corruptions) if promise.per_corruption else 1
    needed = strata * clips_needed(promise, manifest.names, clips=False)
    if promise.source == "data":
        return ROWS if n is None else n
    if needed > MAX_ROWS / _SPARE:
        raise CalibrationError(
            f"this promise needs {needed:,} rows, near the limit of {MAX_ROWS:,}: raise alpha"
        )
    if n is not None and n < needed:
        raise CalibrationError(
            f"{n} rows are too few: this promise needs at least {needed}. Raise -n, or leave it out"
        )
    return n or max(ROWS, _ROWS_PER_CORRUPTION * strata, math.ceil(_SPARE * needed))


def _check_entries(manifest: Manifest, entries: Sequence[Entry]) -> None:
    promise, clips = manifest.promise, has_clips(entries)
    if promise.per_corruption and not manifest.labelled and not any(entry.corruption for entry in entries):
        raise CalibrationError(
            "--per-corruption needs a `corruption` column in truth.csv: add one, or use --on-the-mix"
        )
    counts = labelled_clips(entries, Role.CALIBRATE, manifest.names)
    name = (min if promise.control == "factor" else max)(counts, key=counts.__getitem__)
    needed = 1 if promise.source == "pooled" else clips_needed(promise, manifest.names, clips)
    if counts[name] < needed:
        others = Counter(role for role, _ in {(entry.role, entry.clip) for entry in entries})
        held = others[Role.TRAIN] + others[Role.TUNE] + others[Role.TEST]
        raise CalibrationError(
            f"{counts[name]} {'clips' if clips else 'rows'} with a label for {name} are too few to calibrate: this "
            f"promise needs at least {needed}, besides the {held} that train, fit the domain check or test. "
            f"Add some{', cut long drives with --clip-frames N' * clips}, or raise alpha"
        )


@dataclass(frozen=True)
class Request:
    """`manifest` has the new promise, `entries` their roles, and `ledger` those roles among all earlier ones."""

    manifest: Manifest
    entries: list[Entry]
    ledger: Ledger
    n: int
    seed: int

    @staticmethod
    def of(
        manifest: Manifest,
        data: Location | None,
        n: int | None,
        seed: int,
        changes: Mapping[str, Any],
        ledger: Ledger | None = None,
    ) -> "Request":
        """The bundle's promise with `changes`, which may also hold `clip_frames`.

        Giving `data` to a promise about generated pictures moves it to that data.
        """
        changes, ledger = dict(changes), ledger or {}
        clip_frames = changes.pop("clip_frames", None)
        promise = changed_promise(manifest.promise, changes, data is not None)
        names = [factor.name for factor in manifest.factors]
        if unknown := {*promise.factors, *promise.factor_alphas, *promise.factor_sides} - set(names):
            raise InputError(f"no factor is named {min(unknown)!r}: there are {', '.join(names)}")
        if manifest.labelled and promise.source != "data":
            raise InputError("this bundle's factors are labels, which no generator knows: its source is data")
        if data is None and promise.source != "generated":
            other = "" if manifest.labelled else ", or change the promise with --source generated"
            raise CalibrationError(
                f"this promise rests on labelled pictures: give them with --data DIR{other}"
            )
        if data is not None and promise.source == "generated":
            raise InputError("--source generated would ignore --data: use data, both or pooled")
        clip_frames = manifest.clip_frames if clip_frames is None else clip_frames
        manifest = manifest.model_copy(update={"promise": promise, "clip_frames": clip_frames})
        group_labels(manifest, promise)
        n, entries = _generated_rows(manifest, n), []
        if data is not None:
            hold_back = promise.domain_check or manifest.labelled
            entries = split_for_calibration(read_labels(data, manifest), ledger, hold_back, seed)
            _check_entries(manifest, entries)
            log.info("Using %s", describe_split(entries))
        promise = promise.model_copy(update={"unit": "clip" if has_clips(entries) else "frame"})
        return Request(
            manifest.model_copy(update={"promise": promise}),
            entries,
            {**ledger, **ledger_of(entries)},
            n,
            seed,
        )

    def applied(self, bundle: Bundle) -> Bundle:
        """`bundle` with the new promise, in memory."""
        return bundle.staged({}, promise=self.manifest.promise, clip_frames=self.manifest.clip_frames)

    def sources(self, bundle: Bundle, purpose: Purpose, engine: Engine | None = None) -> list[Source]:
        """Where a generator knows the truth, its rows help with all but calibration, whatever the promise."""
        manifest = self.manifest
        generated = Generated(self.applied(bundle), self.n, self.seed, engine=engine)
        labelled = Labelled.promised(manifest, self.entries, self.seed)
        if manifest.labelled or (purpose is Purpose.CALIBRATION and manifest.promise.source == "data"):
            return [labelled]
        return [generated] if purpose is Purpose.PROBES else [generated, labelled]
