"""Which pictures depend on each other. A clip counts once in every statistic, and is never divided."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ..runtime.bundle.manifest import Preprocessing
from ..runtime.errors import InputError
from ..runtime.inputs.preprocess import prepare
from .table import Table

_PAIRS, _LEAST_FILES = 32, 16
_ALIKE = 0.5
"""Neighbours that differ by less than this share of what strangers do are frames of a video."""

_THUMBNAIL = Preprocessing(width=32, height=32, mask=True, fit="stretch")


def clip_names(
    table: Table, files: Sequence[Path], splits: Sequence[object], clip_frames: int | None
) -> list[str]:
    """Each row's clip: its sequence, a cut of that, or else its file, whose boxes go together."""
    if clip_frames is not None and clip_frames < 1:
        raise InputError("--clip-frames must be 1 or more")
    sequences = [" ".join(cell.casefold().split()) for cell in table.text("sequence")]
    counts = Counter(sequences)
    for row, (before, cell) in enumerate(zip(sequences, sequences[1:], strict=False), 1):
        if before and not cell and counts[before] == 1:
            raise table.problem(
                row, "sequence is empty under a filled cell, as merged cells are saved: fill it on every row"
            )
    places: Counter[object] = Counter()
    clips: dict[Path, tuple[str, str]] = {}
    for row, (file, sequence, split) in enumerate(zip(files, sequences, splits, strict=True)):
        if file not in clips:
            clip = f"sequence {sequence}" if sequence else f"file {len(clips)}"
            if clip_frames:
                clip = f"cut {places[sequence, split] // clip_frames} of {split} {sequence}"
                places[sequence, split] += 1
            clips[file] = sequence, clip
        elif clips[file][0] != sequence:
            raise table.problem(row, f"{file.name} is in two sequences: give all of its boxes the same one")
    return [clips[file][1] for file in files]


def by_number(file: Path) -> list[str | int]:
    """A sort key that puts frame9 before frame10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,18})", str(file)))]


def check_independent(place: Path, pictures: Mapping[Path, tuple[str, str]]) -> None:
    """Refuse plainly consecutive frames that are not in one clip, whether by row or by name.

    `pictures` gives each file's clip, and its corruption: pictures that share one look alike anyway.
    """
    if len(pictures) < _LEAST_FILES:
        return
    rng, kinds = np.random.default_rng(0), defaultdict(list)
    for file, (_, corruption) in pictures.items():
        kinds[corruption].append(file)

    @cache
    def thumbnail(file: Path) -> np.ndarray:
        return prepare(_THUMBNAIL, file).astype(np.int16)

    def difference(first: Path, second: Path) -> float:
        return float(np.abs(thumbnail(first) - thumbnail(second)).mean())

    for order in dict.fromkeys((tuple(pictures), tuple(sorted(pictures, key=by_number)))):
        apart = [(a, b) for a, b in zip(order, order[1:], strict=False) if pictures[a][0] != pictures[b][0]]
        if 2 * len(apart) <= len(order):
            continue
        pairs = [apart[i] for i in rng.permutation(len(apart))[:_PAIRS]]
        strangers = [(a, (kind := kinds[pictures[b][1]])[rng.integers(len(kind))]) for a, b in pairs]
        near, far = (np.median([difference(*pair) for pair in each]) for each in (pairs, strangers))
        if near < _ALIKE * far:
            raise InputError(
                f"{place} holds consecutive frames of a video, such as {pairs[0][0].name} and "
                f"{pairs[0][1].name}, which cannot count as independent. Name each clip in a `sequence` column, "
                "or list the frames in order and give --clip-frames N, with N frames lasting a few seconds. "
                "If they really are independent, give --clip-frames 1"
            )
