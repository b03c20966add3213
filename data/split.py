"""`split`: the only code that gives a row its role, or refuses a leak."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import groupby

import numpy as np

from ..runtime.bundle.promise import RiskUnit
from ..runtime.errors import InputError
from .dataset import Dataset, Role, Row, by_clip, file_digest, has_clips
from .ledger import Ledger
from .needs import Needs, check_enough
from .neighbours import check_independent
from .roles import assign_roles
from .shares import Clip, are_consecutive, between_training, by_recording

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """The labelled `rows`, each with its role, and the `unlabelled` ones that a teacher may teach on.

    `ledger` holds these roles among all earlier ones. `held_out` names the recordings that calibrate,
    and that the model learnt nothing from. `inputs` names each row's side inputs.
    """

    rows: Sequence[Row] = ()
    unlabelled: Sequence[Row] = ()
    ledger: Ledger = field(default_factory=Ledger)
    unit: RiskUnit = "frame"
    held_out: tuple[str, ...] = ()
    inputs: Sequence[str] = ()

    def rows_of(self, *roles: Role) -> list[Row]:
        return [row for row in self.rows if row.role in roles]

    @cached_property
    def digest(self) -> str | None:
        """Of the content, labels, clips and roles. Neither paths nor the order of rows matter."""
        mask_digest = cache(file_digest)
        rows = sorted([*self.rows, *self.unlabelled], key=lambda row: (row.picture.pixels, row.box or ()))
        numbers: dict[object, int] = {}
        hashed = hashlib.sha256()
        for row in rows:
            clip = numbers.setdefault(row.clip, len(numbers))
            recording = numbers.setdefault(("recording", row.recording), len(numbers))
            mask = row.mask and mask_digest(row.mask)
            role = row.role and row.role.value
            hashed.update(
                ascii((row.picture.pixels, row.box, mask, row.corruption, clip, recording, role)).encode()
            )
            hashed.update(np.nan_to_num(row.truth, nan=np.inf).tobytes() + row.inputs.tobytes())
        return hashed.hexdigest() if rows else None

    def __str__(self) -> str:
        """Such as "17,010 rows in 494 clips to train, 1,564 rows in 43 clips to tune, ..."."""
        rows = Counter(row.role for row in self.rows)
        clips = Counter(role for role, _ in {(row.role, row.clip) for row in self.rows})
        parts = []
        for role in Role:
            if rows[role]:
                counted = (
                    f"{rows[role]:,} rows"
                    if rows == clips
                    else f"{rows[role]:,} rows in {clips[role]:,} clips"
                )
                parts.append(f"{counted} {'left as gaps' if role is Role.GAP else f'to {role.name.lower()}'}")
        if self.unlabelled:
            parts.append(f"{len(self.unlabelled):,} unlabelled rows to teach on")
        text = ", ".join(parts)
        if 0 < len(self.held_out) <= 5:
            return f"{text}. Kept wholly out of training: {', '.join(self.held_out)}"
        if self.held_out:
            return f"{text}. {len(self.held_out)} recordings are kept wholly out of training"
        return text


def _first_role(given: Role | None, known: Role | None, needs: Needs) -> tuple[Role, bool]:
    """A clip's role by the table and the ledger, and whether that is still open."""
    if needs.use == "evaluate":
        return (Role.TEST if known is None else known), False
    if known is not None:
        # A table may move a clip between the two roles that do not shape a model, and nowhere else.
        swapped = given is not None and min(given, known) >= Role.CALIBRATE
        return (given if given is not None and swapped else known), False
    usual = Role.TRAIN if needs.trains else Role.CALIBRATE
    role = usual if given is None else given
    return role, role is usual


def _clips(dataset: Dataset, ledger: Ledger, needs: Needs) -> list[Clip]:
    clips = []
    overruled = 0
    for name, rows in by_clip(dataset.rows).items():
        known = min((role for row in rows if (role := ledger.role_of(row)) is not None), default=None)
        given = rows[0].role
        role, is_open = _first_role(given, known, needs)
        if given is not None and given >= Role.CALIBRATE > role:
            overruled += len(rows)
        labels = np.isfinite([row.truth for row in rows]).sum(0) > 0
        pictures = len({(row.file, row.frame) for row in rows})
        clips.append(Clip(name, rows[0].recording, pictures, labels, role, known is None, is_open))
    if overruled:
        log.info(
            "%s rows marked to calibrate or test have trained or tuned the model, so they do neither",
            f"{overruled:,}",
        )
    return clips


def _follow_neighbours(clips: Sequence[Clip], needs: Needs, trained: set[str]) -> None:
    """An unlabelled clip of a labelled recording trains only if it lies among clips that do."""
    for name, recording in by_recording(clips).items():
        roles = [clip.role if needs.counts(clip) or not clip.open else None for clip in recording]
        if not name or all(role is None for role in roles):
            continue
        safe = between_training(roles) if are_consecutive(recording) else [name in trained] * len(roles)
        for clip, role, is_safe in zip(recording, roles, safe, strict=True):
            if role is None and not is_safe:
                clip.role = Role.GAP


def _teachable(dataset: Dataset, rows: Sequence[Row], ledger: Ledger) -> list[Row]:
    """The extra pictures that are new, and that do not lie among frames which are held out."""
    roles = {row.picture.pixels: row.role for row in rows}
    in_clips = len({row.clip for row in rows}) < len({(row.file, row.frame) for row in rows})
    kept = []
    for _, group in groupby(dataset.extra, lambda row: row.file.parent if row.frame is None else row.file):
        run = list(group)
        known = [roles.get(row.picture.pixels, ledger.role_of(row)) for row in run]
        safe = [role in (None, Role.TRAIN) for role in known]
        if in_clips or run[0].frame is not None:
            safe = between_training(known)
        held_clips = {
            row.clip for row, role in zip(run, known, strict=True) if role not in (None, Role.TRAIN)
        }
        kept += [
            row for row, is_safe in zip(run, safe, strict=True) if is_safe and row.clip not in held_clips
        ]
    new = {
        row.picture.pixels: replace(row, role=Role.TRAIN) for row in kept if row.picture.pixels not in roles
    }
    if left_out := len(dataset.extra) - len(new):
        log.info(
            "Left out %s unlabelled pictures that are copies, or lie among held-out frames", f"{left_out:,}"
        )
    return list(new.values())


def _held_out(rows: Sequence[Row], ledger: Ledger) -> tuple[str, ...]:
    familiar = {row.recording for row in rows if ledger.is_familiar(row)}
    calibrating = dict.fromkeys(row.recording for row in rows if row.role is Role.CALIBRATE and row.labelled)
    return tuple(
        name for name in calibrating if name and name not in familiar and not ledger.knows_recording(name)
    )


def _labelled_recordings(clips: Sequence[Clip], held_out: Sequence[str]) -> int:
    """How many of those that are held out calibrate the factor that has fewest."""
    recordings = by_recording([clip for clip in clips if clip.role is Role.CALIBRATE])
    labels = [np.any([clip.labels for clip in recordings[name]], 0) for name in held_out]
    return int(np.sum(labels, 0).min()) if labels else 0


def _judged_clips(dataset: Dataset, rows: Sequence[Row], ledger: Ledger, needs: Needs) -> set[str]:
    """Those whose independence is checked. The user's word for it holds for the pictures that it was given for."""
    if dataset.independent and not has_clips(list({(row.file, row.frame): row for row in rows}.values())):
        return set()
    judged = [
        row
        for row in rows
        if row.role in (Role.CALIBRATE, Role.TEST) and (row.labelled or not dataset.factors)
    ]
    if dataset.clip_frames == 1:
        judged = [row for row in judged if ledger.role_of(row) is None]
    if needs.use == "calibrate":
        judged = [row for row in judged if row.role is Role.CALIBRATE]
    return {row.clip for row in judged}


def _check_seen_rows_are_known(
    dataset: Dataset, given: set[Role | None], ledger: Ledger, needs: Needs
) -> None:
    if needs.use == "wrap" and None in given and not needs.unseen:
        raise InputError(
            f"{dataset.place} has no `split` column, so it may hold rows that the model trained on, whose errors are "
            "too small. Mark those as `train` in such a column, or give --unseen if it trained on none of them"
        )
    if not needs.own_folder or not ledger.missing_from(dataset.rows):
        return
    if any(row.labelled and ledger.role_of(row) is None for row in dataset.rows):
        raise InputError(
            f"pictures in {dataset.place} have been changed or replaced since training, so those that it saw "
            "cannot be told from new ones: restore them, or train again"
        )


def split(dataset: Dataset, ledger: Ledger, needs: Needs) -> Split:
    """Give each clip one role, or refuse rows that would leak or are too few.

    A clip keeps the role that the `ledger` remembers for any of its pictures. Otherwise the table's
    `split` decides, and what that leaves open is shared out as `needs` ask.
    """
    clips = _clips(dataset, ledger, needs)
    counted = [clip for clip in clips if needs.counts(clip)]
    given = {row.role for row in dataset.rows}
    _check_seen_rows_are_known(dataset, given, ledger, needs)
    in_clips = has_clips([row for row in dataset.rows if row.labelled or not dataset.factors])
    assign_roles(counted, given, in_clips, needs)
    _follow_neighbours(clips, needs, {clip.recording for clip in counted if clip.role is Role.TRAIN})
    roles = {clip.name: clip.role for clip in clips}
    rows = [replace(row, role=roles[row.clip]) for row in dataset.rows]
    extra = _teachable(dataset, rows, ledger)
    check_independent(dataset.place, [*rows, *extra], _judged_clips(dataset, rows, ledger, needs))
    check_enough(dataset, counted, in_clips, needs)

    labelled = [row for row in rows if row.labelled or not dataset.factors]
    unlabelled = []
    if needs.use == "train":
        unlabelled = [row for row in rows if not row.labelled and row.role is Role.TRAIN]
    if left_out := len(rows) - len(labelled) - len(unlabelled):
        log.info("Left out %s rows of %s that have no label", f"{left_out:,}", dataset.place)
    if needs.use != "evaluate":
        ledger = ledger.with_rows([*rows, *extra] if needs.trains else labelled, needs.learns)
    held_out = _held_out(rows, ledger)
    unit: RiskUnit = "clip" if in_clips else "frame"
    if _labelled_recordings(counted, held_out) >= needs.recordings > 0:
        unit = "recording"
    return Split(labelled, [*unlabelled, *extra], ledger, unit, held_out, dataset.inputs)
