"""A checked request to calibrate: the promise, and the rows to keep it from."""

import logging
import math
from dataclasses import dataclass, replace

from ..data.dataset import Columns, Role
from ..data.generated import MAX_ROWS, Generated
from ..data.labelled import Labelled
from ..data.ledger import Ledger
from ..data.needs import SPARE
from ..data.samples import ROWS, Purpose, Source
from ..data.sources import Locations, listed, read_dataset
from ..data.split import Split, split
from ..runtime.backends.engines import Engine
from ..runtime.bundle.folder import Bundle
from ..runtime.bundle.manifest import Manifest
from ..runtime.errors import CalibrationError, InputError
from .certify import group_labels
from .promise import PromiseChanges, changed_promise, clips_needed, needs_of

_ROWS_PER_CORRUPTION = 2000

log = logging.getLogger(__name__)


def _generated_rows(manifest: Manifest, n: int | None) -> int:
    promise = manifest.promise
    if promise.source == "data":
        return ROWS if n is None else n
    strata = len(manifest.corruptions) if promise.per_corruption else 1
    needed = strata * clips_needed(promise, manifest.names, clips=False)
    if needed > MAX_ROWS / SPARE:
        raise CalibrationError(
            f"this promise needs {needed:,} rows, near the limit of {MAX_ROWS:,}: raise alpha"
        )
    if n is not None and n < needed:
        raise CalibrationError(
            f"{n} rows are too few: this promise needs at least {needed}. Raise -n, or leave it out"
        )
    return n or max(ROWS, _ROWS_PER_CORRUPTION * strata, math.ceil(SPARE * needed))


def with_promise(manifest: Manifest, changes: PromiseChanges, with_data: bool) -> Manifest:
    """The manifest with its promise changed, or a refusal if that promise does not suit it."""
    promise = changed_promise(manifest.promise, changes, with_data)
    names = [factor.name for factor in manifest.factors]
    if unknown := {*promise.factors, *promise.factor_alphas, *promise.factor_sides} - set(names):
        raise InputError(f"no factor is named {min(unknown)!r}: there are {', '.join(names)}")
    if manifest.labelled and promise.source != "data":
        raise InputError("this bundle's factors are labels, which no generator knows: its source is data")
    if not with_data and promise.source != "generated":
        other = "" if manifest.labelled else ", or change the promise with --source generated"
        raise CalibrationError(f"this promise rests on labelled pictures: give them with --data DIR{other}")
    if with_data and promise.source == "generated":
        raise InputError("--source generated would ignore --data: use data, both or pooled")
    manifest = manifest.model_copy(update={"promise": promise})
    group_labels(manifest, promise)
    return manifest


@dataclass(frozen=True)
class Request:
    """`manifest` has the new promise. It is kept from the `split`'s rows, or `n` generated ones, or both."""

    manifest: Manifest
    split: Split
    n: int
    seed: int

    @staticmethod
    def on(manifest: Manifest, rows: Split, n: int | None = None, seed: int = 0) -> "Request":
        """For a manifest that has its promise, and rows that have their roles."""
        names_corruptions = any(row.corruption for row in rows.rows_of(Role.CALIBRATE))
        adds_corruptions = manifest.labelled and not manifest.promise.as_recorded
        if rows.rows and manifest.promise.per_corruption and not (names_corruptions or adds_corruptions):
            raise CalibrationError(
                "--per-corruption needs a `corruption` column in truth.csv: add one, or use --on-the-mix"
            )
        if rows.rows:
            log.info("Using %s", rows)
        promise = manifest.promise.model_copy(update={"unit": rows.unit, "recordings": len(rows.held_out)})
        return Request(
            manifest.model_copy(update={"promise": promise}), rows, _generated_rows(manifest, n), seed
        )

    @staticmethod
    def of(
        manifest: Manifest,
        ledger: Ledger,
        changes: PromiseChanges,
        *,
        data: Locations | None = None,
        clip_frames: int | None = None,
        n: int | None = None,
        seed: int = 0,
        own_folder: bool = False,
    ) -> "Request":
        """The bundle's promise with `changes`, kept on the labelled folders `data` if there are any.

        `own_folder` says that those are where the model was trained from.
        """
        manifest = with_promise(manifest, changes, bool(listed(data)))
        if data is None or not listed(data):
            return Request.on(manifest, Split(ledger=ledger), n, seed)
        dataset = read_dataset(
            data,
            Columns.of(manifest),
            ledger,
            clip_frames=clip_frames,
            usual_clip_frames=manifest.clip_frames,
        )
        needs = needs_of(manifest.promise, manifest.names, "calibrate", seed)
        hold_back = manifest.promise.domain_check or manifest.labelled
        needs = replace(needs, hold_back=hold_back, own_folder=own_folder)
        manifest = manifest.model_copy(update={"clip_frames": dataset.clip_frames})
        return Request.on(manifest, split(dataset, ledger, needs), n, seed)

    def applied(self, bundle: Bundle) -> Bundle:
        """`bundle` with the new promise, in memory."""
        return bundle.staged({}, promise=self.manifest.promise, clip_frames=self.manifest.clip_frames)

    def sources(self, bundle: Bundle, purpose: Purpose, engine: Engine | None = None) -> list[Source]:
        """Where a generator knows the truth, its rows help with all but calibration, whatever the promise."""
        manifest = self.manifest
        generated = Generated(self.applied(bundle), self.n, self.seed, engine=engine)
        labelled = Labelled.promised(manifest, self.split, self.seed)
        if manifest.labelled or (purpose is Purpose.CALIBRATION and manifest.promise.source == "data"):
            return [labelled]
        return [generated] if purpose is Purpose.PROBES else [generated, labelled]
