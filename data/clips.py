"""Which pictures depend on each other. A clip counts once in every statistic, and is never divided."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .dataset import Role, Row
from .frames import Shown
from .table import Table, plain_name

CLIP_SECONDS = 2
"""The length of a video's clips, unless one is given."""

_MOST_CLIPS = 4
"""A picture in more clips than this is a filler, such as a black frame, and says nothing of their scenes."""

log = logging.getLogger(__name__)


def video_clip_frames(rate: float) -> int:
    return max(round(CLIP_SECONDS * rate), 1)


def _names(table: Table, column: str) -> list[str]:
    cells = [plain_name(cell).rstrip(".") for cell in table.text(column)]
    counts = Counter(cells)
    for row, (before, cell) in enumerate(zip(cells, cells[1:], strict=False), 1):
        if before and not cell and counts[before] == 1:
            raise table.problem(
                row, f"{column} is empty under a filled cell, as merged cells are saved: fill it on every row"
            )
    return cells


class _Cutter:
    """Cuts each drive's pictures into runs of one length. A run ends early where the table's split changes."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._latest: dict[
            str, tuple[Role | None, int, int]
        ] = {}  # each drive's split, cut and pictures in it

    def next_clip(self, drive: str, role: Role | None) -> str:
        last_role, number, count = self._latest.get(drive, (role, 0, 0))
        if count == self._length or role != last_role:
            number += 1
            count = 0
        self._latest[drive] = role, number, count + 1
        return f"{drive}: cut {number}"


def table_clips(
    table: Table, place: str, shown: Sequence[Shown], roles: Sequence[Role | None], clip_frames: int | None
) -> list[tuple[str, str]]:
    """Each row's recording and clip. `place` keeps this table's clips apart from those of others.

    A clip is a cut of a drive, or a sequence, or else one picture with all its boxes.
    """
    names = list(zip(_names(table, "recording"), _names(table, "sequence"), strict=True))
    if clip_frames == 1 and any(sequence for _, sequence in names):
        log.info("The clips of %s are its sequences, whatever --clip-frames 1 says", table.path)
    length = None if clip_frames == 1 else clip_frames
    cutter = _Cutter(length or 1)
    firsts: dict[tuple[Path, int | None], int] = {}
    found: list[tuple[str, str]] = []
    for row, picture in enumerate(shown):
        recording, sequence = names[row]
        drive = f"{place}{recording}: {sequence}"
        first = firsts.setdefault((picture.file, picture.frame), row)
        if names[first] != names[row]:
            raise table.problem(
                row, f"{picture.file.name} is in two sequences: give all of its boxes the same one"
            )
        if first < row:
            found.append(found[first])
        elif picture.frame is not None and (length or not sequence):
            cut = picture.frame // (length or video_clip_frames(picture.rate))
            clip = f"{drive}: {picture.file}: {roles[row]}: cut {cut}"
            found.append((recording or sequence or str(picture.file), clip))
        elif length:
            found.append(
                (recording or sequence or str(table.path.parent), cutter.next_clip(drive, roles[row]))
            )
        elif sequence:
            found.append((recording, drive))
        else:
            found.append((recording, f"{place}picture {row}"))
    return found


def _joined(rows: Sequence[Row], clips_of: dict[int, dict[str, None]]) -> list[Row]:
    """Clips that share a picture become one, with the role that does most to shape a model."""
    firsts: dict[str, Row] = {}
    for row in rows:
        firsts.setdefault(row.clip, row)
    numbers = {clip: i for i, clip in enumerate(firsts)}
    links = np.array(
        [(numbers[next(iter(clips))], numbers[clip]) for clips in clips_of.values() for clip in clips]
    )
    graph = coo_array((np.ones(len(links)), links.T), (len(numbers), len(numbers)))
    groups = connected_components(graph, directed=False)[1].tolist()
    leaders: dict[int, Row] = {}
    for group, first in sorted(zip(groups, firsts.values(), strict=True), key=lambda pair: _rank(pair[1])):
        leaders.setdefault(group, first)
    joined = []
    moved = 0
    for row in rows:
        leader = leaders[groups[numbers[row.clip]]]
        if leader.clip != row.clip:
            moved += leader.role != row.role
            row = replace(row, clip=leader.clip, recording=leader.recording, role=leader.role)
        joined.append(row)
    log.info("Joined %s clips to others with which they share a picture", f"{len(numbers) - len(leaders):,}")
    if moved:
        log.warning("%s rows share a picture with rows of an earlier split, and have joined it", f"{moved:,}")
    return joined


def _rank(row: Row) -> int:
    return len(Role) if row.role is None else row.role


def without_copies(rows: Sequence[Row], place: str) -> list[Row]:
    """The rows, with each picture in one clip alone, and no row repeated. A copy of a training row is no test."""
    by_role = sorted(range(len(rows)), key=lambda i: (not rows[i].labelled, _rank(rows[i])))
    clips_of: dict[int, dict[str, None]] = {}
    for i in by_role:
        clips_of.setdefault(rows[i].picture.pixels, {})[rows[i].clip] = None
    shared = {pixels: clips for pixels, clips in clips_of.items() if 1 < len(clips) <= _MOST_CLIPS}
    if shared:
        rows = _joined(rows, shared)
    seen: set[object] = set()
    kept = []
    reasons: Counter[str] = Counter()
    for i in by_role:
        row = rows[i]
        clips = clips_of[row.picture.pixels]
        content = (
            row.picture.pixels,
            row.mask,
            row.box,
            row.corruption,
            row.truth.tobytes(),
            row.inputs.tobytes(),
        )
        if content in seen:
            reasons["are exact copies of others"] += 1
        elif len(clips) > _MOST_CLIPS and row.clip != next(iter(clips)):
            reasons["repeat a picture that is in many clips"] += 1
        else:
            seen.add(content)
            kept.append(i)
    for reason, count in reasons.items():
        log.info("Left out %s rows of %s that %s", f"{count:,}", place, reason)
    return [rows[i] for i in sorted(kept)]
