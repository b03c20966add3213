"""A labelled folder's truth.csv as rows."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..runtime.bundle.factors import BOX, Factor
from ..runtime.bundle.manifest import Preprocessing
from ..runtime.errors import InputError
from ..runtime.guarantee.intervals import Floats
from ..runtime.inputs.frames import box_shares, fit_box
from .boxes import Box, read_boxes
from .clips import table_clips
from .dataset import Columns, Identity, Role, Row
from .frames import Shown, read_shown, table_files
from .ledger import Ledger
from .paths import find_files
from .table import Table, read_table

TRUTH = "truth.csv"
ORIGINAL_ID = "original_id"
"""The column that identifies the photo from which a row's picture was made."""

_SPLITS = {
    **dict.fromkeys(("train", "training"), Role.TRAIN),
    **dict.fromkeys(("tune", "val", "valid", "validation", "dev"), Role.TUNE),
    **dict.fromkeys(("calibrate", "calibration", "calib", "cal"), Role.CALIBRATE),
    **dict.fromkeys(("test", "testing"), Role.TEST),
}
_ANY_SIZE = Preprocessing(width=1, height=1, mask=False, fit="stretch")

log = logging.getLogger(__name__)


def original_id(picture: Identity) -> str:
    """Text that no spreadsheet takes for a number."""
    return f"id-{picture.pixels:016x}-{picture.stored:016x}"


def _truth(table: Table, factors: Sequence[Factor]) -> Floats:
    truth = table.numbers([factor.name for factor in factors])
    for factor, column in zip(factors, truth.T, strict=True):
        held = column.clip(factor.least, factor.most)
        for row in np.flatnonzero(np.abs(held - column) > 1e-5 * np.nanmax(np.abs(held), initial=0)):
            ends = " to ".join(f"{round(end, 30) + 0:g}" for end in (factor.least, factor.most))
            raise table.problem(int(row), f"{factor.name} is {column[row]:g}, outside its limits of {ends}")
        column[:] = held
    return truth.astype(np.float32)


def _roles(table: Table) -> Sequence[Role | None]:
    cells = [cell.casefold() for cell in table.text("split")]
    if not any(cells):
        return [None] * len(cells)
    for row, cell in enumerate(cells):
        if cell not in _SPLITS:
            raise table.problem(
                row, f"split is {cell[:40]!r}: write train, val, calibrate or test on every row"
            )
    return [_SPLITS[cell] for cell in cells]


def _identities(table: Table, shown: Sequence[Shown], ledger: Ledger) -> list[Identity]:
    """A picture that was made from a photo stands for that photo."""
    table.text("original")  # its path, which is there for the user
    identities = []
    for row, (picture, cell) in enumerate(zip(shown, table.text(ORIGINAL_ID), strict=True)):
        identity = picture.picture.identity
        if match := re.fullmatch(r"id-([0-9a-f]{16})-([0-9a-f]{16})", cell.lower()):
            stored = int(match[2], 16)
            identity = ledger.identity_of(stored) or Identity(int(match[1], 16), stored, identity.thumbnail)
        elif cell:
            raise table.problem(row, f"{ORIGINAL_ID} is {cell[:40]!r}, which `semint invert` did not write")
        identities.append(identity)
    return identities


def _box_shares(table: Table, boxes: Sequence[Box | None], shown: Sequence[Shown]) -> Floats:
    """[rows, 4]. Each box must have a part inside its picture."""
    shares = np.empty((len(boxes), len(BOX)), np.float32)
    for row, (box, picture) in enumerate(zip(boxes, shown, strict=True)):
        height, width = picture.picture.size or (1, 1)
        try:
            if box is not None:
                fit_box(_ANY_SIZE, height, width, box)
        except InputError as error:
            raise table.problem(row, str(error)) from error
        shares[row] = box_shares(box, height, width)
    return shares


def _usable(table: Table, rows: Sequence[Row], shown: Sequence[Shown]) -> list[Row]:
    """Without damaged frames. Of several times that fall on one frame, the nearest stays."""
    nearest: dict[object, int] = {}
    roles: dict[str, Role | None] = {}
    reasons: Counter[str] = Counter()
    for i, (row, picture) in enumerate(zip(rows, shown, strict=True)):
        if roles.setdefault(row.clip, row.role) != row.role:
            raise table.problem(
                i, "this clip is in two splits: keep each in one, or cut long drives with --clip-frames N"
            )
        key = row.file, row.frame, row.box
        if picture.damaged:
            reasons["are on damaged frames of a video"] += 1
        elif (other := nearest.setdefault(key, i)) != i:
            if not (picture.off or shown[other].off):
                raise table.problem(i, f"{row.name} is listed twice, but rows must be independent: keep one")
            reasons["fall on a frame that has a label nearer in time"] += 1
            if picture.off < shown[other].off:
                nearest[key] = i
    for reason, count in reasons.items():
        log.info("Left out %s rows of %s that %s", f"{count:,}", table.path, reason)
    # A video can only be read from its start, so its rows go in the order of its frames.
    starts: dict[Path, int] = {}
    for i, row in enumerate(rows):
        starts.setdefault(row.file, i)
    order = sorted(nearest.values(), key=lambda i: (starts[rows[i].file], rows[i].frame or 0, i))
    return [rows[i] for i in order]


def _truth_file(folder: Path) -> Path:
    for path in sorted(folder.glob("*.[cC][sS][vV]")):
        if path.name.lower() == TRUTH:
            return path
    raise InputError(f"{folder} has no {TRUTH}: write one with a `file` column and one for each factor")


def read_folder(
    folder: Path, place: str, columns: Columns, clip_frames: int | None, ledger: Ledger
) -> list[Row]:
    """Read and check truth.csv. Each row's side inputs start with its box's four, whether it has one or not.

    `place` keeps this folder's clips apart from those of others.
    """
    whole = read_table(_truth_file(folder), [*columns.names, *columns.inputs])
    truth = _truth(whole, columns.factors)
    inputs = whole.side_inputs(columns.inputs).astype(np.float32)
    table = whole.without([*columns.names, *columns.inputs])  # they may be named like optional columns
    files = table_files(table, folder)
    masks = find_files(table, "mask", folder)
    roles = _roles(table)
    boxes = read_boxes(table)
    if columns.needs_box and None in boxes:
        raise table.problem(
            boxes.index(None), f"this bundle learnt from boxes, so give one as {', '.join(BOX)}"
        )
    shown = read_shown(whole, files, ledger, {file for file, box in zip(files, boxes, strict=True) if box})
    inputs = np.hstack([_box_shares(table, boxes, shown), inputs])
    identities = _identities(table, shown, ledger)
    clips = table_clips(table, place, shown, roles, clip_frames)
    corruptions = table.text("corruption")
    labelled = (np.isfinite(truth).sum(1) > 0).tolist()
    rows = [
        Row(
            file=picture.file,
            picture=identities[i],
            truth=truth[i],
            recording=clips[i][0],
            clip=clips[i][1],
            frame=picture.frame,
            box=boxes[i],
            mask=masks[i],
            inputs=inputs[i],
            corruption=corruptions[i].casefold(),
            role=roles[i],
            labelled=labelled[i],
        )
        for i, picture in enumerate(shown)
    ]
    table.report_unread()
    return _usable(table, rows, shown)
