"""Reading a labelled folder: pictures, optional masks and truth.csv."""

import hashlib
import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

import numpy as np

from ..runtime.bundle.folder import Location
from ..runtime.errors import InputError
from ..runtime.guarantee.intervals import Floats
from .clips import check_independent, clip_names
from .table import Table, read_table

TRUTH = "truth.csv"
_BOX = ("box_left", "box_top", "box_width", "box_height")
log = logging.getLogger(__name__)


class Role(IntEnum):
    """What a picture is used for. Tuning rows choose among precisions, and set the domain check's limit."""

    TRAIN = 0
    TUNE = 1
    CALIBRATE = 2
    TEST = 3


_SPLITS = {
    **dict.fromkeys(("train", "training"), Role.TRAIN),
    **dict.fromkeys(("tune", "val", "valid", "validation"), Role.TUNE),
    **dict.fromkeys(("calibrate", "calibration", "cal"), Role.CALIBRATE),
    **dict.fromkeys(("test", "testing"), Role.TEST),
}


@dataclass(frozen=True, slots=True)
class Entry:
    """One row of truth.csv. `digest` is of the file's bytes, and `truth` is NaN where a label is missing."""

    file: Path
    digest: int
    mask: Path | None
    box: tuple[float, float, float, float] | None
    truth: Floats
    corruption: str
    clip: str
    role: Role | None


def file_digest(file: Path) -> int:
    """64 bits by which a picture is recognised, whatever its name or folder."""
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return int.from_bytes(digest.digest()[:8], "little")


def _files(table: Table, column: str, folder: Path) -> list[Path | None]:
    """A column of paths relative to `folder`, each of which must exist."""
    paths = [folder / cell.replace("\\", "/") if cell else None for cell in table.text(column)]
    for row, path in enumerate(paths):
        try:
            found = path.is_file() if path else column != "file"
        except OSError:
            found = False
        if not found:
            raise table.problem(row, f"there is no {column} {table.text(column)[row][:200]!r} in {folder}")
    return paths


def _truth(table: Table, limits: Mapping[str, tuple[float, float]]) -> Floats:
    truth = table.numbers(list(limits))
    for (name, (least, most)), column in zip(limits.items(), truth.T, strict=True):
        held = column.clip(least, most)
        for row in np.flatnonzero(np.abs(held - column) > 1e-5 * np.nanmax(np.abs(held), initial=0)):
            ends = " to ".join(f"{round(end, 30) + 0:g}" for end in (least, most))
            raise table.problem(int(row), f"{name} is {column[row]:g}, outside its limits of {ends}")
        column[:] = held
    return truth.astype(np.float32)


def _boxes(table: Table) -> list[tuple[float, float, float, float] | None]:
    # A column that went unrecognised as "Box Left" would silently give the whole picture.
    spelt = {
        re.sub(r"^box\W*", "box_", name.replace("_", " ")): cells for name, cells in table.columns.items()
    }
    table = replace(table, columns=spelt)
    if not table.columns.keys() >= set(_BOX):
        if table.columns.keys() & set(_BOX):
            raise InputError(
                f"{table.path} has some columns of a box: give all of {', '.join(_BOX)}, or none"
            )
        return [None] * len(table.lines)
    boxes = []
    for row, (left, top, width, height) in enumerate(table.numbers(_BOX).tolist()):
        empty = sum(map(math.isnan, (left, top, width, height)))
        if empty != 4 and (empty or min(width, height) < 1):
            raise table.problem(
                row, "a box is four numbers, in pixels, with a width and a height of 1 or more"
            )
        boxes.append(None if empty else (left, top, width, height))
    return boxes


def _roles(table: Table) -> Sequence[Role | None]:
    cells = [cell.casefold() for cell in table.text("split")]
    if not any(cells):
        return [None] * len(cells)
    for row, cell in enumerate(cells):
        if cell not in _SPLITS:
            raise table.problem(row, f"split is {cell[:40]!r}: write train, calibrate or test on every row")
    return [_SPLITS[cell] for cell in cells]


def read_folder(
    folder: Location, limits: Mapping[str, tuple[float, float]], clip_frames: int | None = None
) -> list[Entry]:
    """Read and check truth.csv, whose labels are named by `limits`. Only a few pictures are decoded.

    `clip_frames` cuts each sequence, or the whole table, into clips of so many consecutive pictures.
    """
    folder = Path(folder)
    path = next((path for path in sorted(folder.glob("*.[cC][sS][vV]")) if path.name.lower() == TRUTH), None)
    if path is None:
        raise InputError(f"{folder} has no {TRUTH}: write one with a `file` column and one for each factor")
    table = read_table(path, ["file", *limits])
    truth = _truth(table, limits)
    table = table.without(list(limits))  # a factor may be named like an optional column
    files = [file for file in _files(table, "file", folder) if file is not None]
    corruptions, roles = [cell.casefold() for cell in table.text("corruption")], _roles(table)
    clips = clip_names(table, files, roles, clip_frames)
    digests = {file: file_digest(file) for file in dict.fromkeys(files)}
    columns = files, _files(table, "mask", folder), _boxes(table), truth, corruptions, clips, roles
    entries = [Entry(file, digests[file], *rest) for file, *rest in zip(*columns, strict=True)]

    listed, splits = set(), {}
    for row, entry in enumerate(entries):
        if (entry.file, entry.box) in listed:
            raise table.problem(
                row, f"{entry.file.name} is listed twice, but rows must be independent: keep one"
            )
        listed.add((entry.file, entry.box))
        if splits.setdefault(entry.clip, entry.role) != entry.role:
            raise table.problem(
                row, "this clip is in two splits: keep each in one, or cut long drives with --clip-frames N"
            )
    if clip_frames != 1:
        loose = [entry for entry, cell in zip(entries, table.text("sequence"), strict=True) if not cell]
        check_independent(path, {entry.file: (entry.clip, entry.corruption) for entry in loose})
    return _usable(path, entries)


def _usable(path: Path, entries: list[Entry]) -> list[Entry]:
    """Without rows that have no label, and copies of other rows. A copy of a training row is no test."""
    first: dict[object, Entry] = {}
    reasons: Counter[str] = Counter()
    for entry in sorted(entries, key=lambda entry: entry.role or 0):
        if np.isnan(entry.truth).all():
            reasons["have no label"] += 1
        elif (
            first.setdefault((entry.digest, entry.mask, entry.box, entry.truth.tobytes()), entry) is not entry
        ):
            reasons["are exact copies of others"] += 1
    if not first:
        raise InputError(f"{path} has no label in any row")
    for reason, count in reasons.items():
        log.info("Left out %s rows of %s that %s", f"{count:,}", path, reason)
    kept = set(map(id, first.values()))
    return [entry for entry in entries if id(entry) in kept]


def fingerprint(entries: Sequence[Entry]) -> str | None:
    """Tells one labelled folder from another, since a promise is about pictures like its own."""
    rows = sorted(f"{entry.file.name} {entry.truth.tolist()}" for entry in entries)
    return hashlib.sha256("\n".join(rows).encode()).hexdigest() if rows else None
