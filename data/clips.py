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


def table_clips(
    table: Table, place: str, shown: Sequence[Shown], roles: Sequence[Role | None], clip_frames: int | None
) -> list[tuple[str, str]]:
    """Each row's recording and clip. `place` keeps apart the names that only this table uses.

    A clip is a cut of a drive, or a sequence, or else one picture with all its boxes. A cut ends early
    where the table's split changes.
    """
    sequences = _names(table, "sequence")
    recordings = _names(table, "recording")
    if clip_frames == 1 and any(sequences):
        log.info("The clips of %s are its sequences, whatever --clip-frames 1 says", table.path)
    cutting = clip_frames is not None and clip_frames > 1
    cuts: dict[str, tuple[Role | None, int, int]] = {}  # each drive's latest split, cut and frames in it
    found: dict[tuple[Path, int | None], tuple[str, str]] = {}
    firsts: dict[tuple[Path, int | None], int] = {}
    for row, picture in enumerate(shown):
        key = picture.file, picture.frame
        first = firsts.setdefault(key, row)
        if (sequences[first], recordings[first]) != (sequences[row], recordings[row]):
            raise table.problem(
                row, f"{picture.file.name} is in two sequences: give all of its boxes the same one"
            )
        if first < row:
            continue
        recording = recordings[row]
        sequence = sequences[row]
        if picture.frame is not None and (cutting or not sequence):
            video = str(picture.file)
            recording = recording or (f"{place}{sequence}" if sequence else video)
            length = clip_frames or video_clip_frames(picture.rate)
            clip = f"{video}: {recording}: {sequence}: {roles[row]}: cut {picture.frame // length}"
        elif cutting:
            recording = recording or (f"{place}{sequence}" if sequence else str(table.path.parent))
            drive = f"{place}{recording}: {sequence}"
            role, number, count = cuts.get(drive, (roles[row], 0, 0))
            if count == clip_frames or role != roles[row]:
                number += 1
                count = 0
            cuts[drive] = roles[row], number, count + 1
            clip = f"{drive}: cut {number}"
        elif sequence:
            clip = f"{place}{recording}: sequence {sequence}"
        else:
            clip = f"{place}picture {row}"
        found[key] = recording, clip
    return [found[picture.file, picture.frame] for picture in shown]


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
