"""The check that rows which count as independent are not consecutive frames of a video."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..runtime.bundle.manifest import Preprocessing
from ..runtime.errors import InputError
from .dataset import Row, by_number
from .pictures import load_rows

_PAIRS = 64
_LEAST_PICTURES = 16
_ALIKE = 0.5
"""Neighbours that differ by less than this share of what strangers do are frames of a video."""
_MOST_EXPOSED = 1 / 3
"""Of a clip's frames, on average. Only its first and last may have their neighbours in other clips."""
_THUMBNAIL = Preprocessing(width=32, height=32, mask=True, fit="stretch")


def _orders(rows: Sequence[Row]) -> Iterator[list[int]]:
    """As listed, by path, and by name alone, since frames are often sorted into a folder for each split."""
    orders = [list(range(len(rows)))]
    names = [by_number(row.file.name) for row in rows]
    folders = [str(row.file.parent) for row in rows]
    orders.append(sorted(orders[0], key=lambda i: (folders[i], names[i], rows[i].frame or 0)))
    orders.append(sorted(orders[0], key=lambda i: (rows[i].recording, names[i], rows[i].frame or 0)))
    orders.append(sorted(orders[0], key=lambda i: (names[i], rows[i].frame or 0)))
    for i, order in enumerate(orders):
        if order not in orders[:i]:
            yield order


def _exposed(rows: Sequence[Row], order: Sequence[int], judged: Sequence[bool]) -> dict[int, list[int]]:
    """For each judged picture, those of its two neighbours that are in other clips."""
    exposed = defaultdict(list)
    for first, second in zip(order, order[1:], strict=False):
        if rows[first].clip != rows[second].clip:
            if judged[first]:
                exposed[first].append(second)
            if judged[second]:
                exposed[second].append(first)
    return exposed


def _differences(rows: Sequence[Row], pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    wanted = sorted({i for pair in pairs for i in pair})
    loaded = load_rows([replace(rows[i], box=None) for i in wanted], _THUMBNAIL)
    thumbnails = {i: sample.frame.astype(np.int16) for i, sample in zip(wanted, loaded, strict=True)}
    return np.array([np.abs(thumbnails[first] - thumbnails[second]).mean() for first, second in pairs])


def check_independent(place: str, rows: Sequence[Row], judged_clips: set[str]) -> None:
    """Refuse if the pictures of `judged_clips`, which calibrate or test, mostly follow on from other clips'."""
    rows = list({(row.file, row.frame): row for row in rows}.values())
    if len(rows) < _LEAST_PICTURES or not judged_clips:
        return
    rng = np.random.default_rng(0)
    sizes = Counter(row.clip for row in rows)
    judged = [row.clip in judged_clips for row in rows]
    kinds = defaultdict(list)  # pictures that share a corruption look alike anyway
    for i, row in enumerate(rows):
        kinds[row.corruption].append(i)
    for order in _orders(rows):
        exposed = _exposed(rows, order, judged)
        weights = np.array([1 / sizes[rows[i].clip] for i in exposed])
        share = weights.sum() / len(judged_clips)
        if share <= _MOST_EXPOSED:
            continue
        chosen = rng.choice(list(exposed), _PAIRS, p=weights / weights.sum()).tolist()
        pairs = [(i, exposed[i][rng.integers(len(exposed[i]))]) for i in chosen]
        strangers = [(i, _one_of(kinds[rows[other].corruption], rng)) for i, other in pairs]
        near, far = _differences(rows, pairs + strangers).reshape(2, -1)
        limit = _ALIKE * np.median(far)
        by_chance = np.mean(far < limit)
        if share * (np.mean(near < limit) - by_chance) / (1 - by_chance) > _MOST_EXPOSED:
            first, second = (rows[i] for i in pairs[int(near.argmin())])
            raise InputError(_refusal(place, first, second))


def _one_of(choices: Sequence[int], rng: np.random.Generator) -> int:
    return choices[int(rng.integers(len(choices)))]


def _refusal(place: str, first: Row, second: Row) -> str:
    return (
        f"{place} holds consecutive frames of a video in different clips, such as {first.name} and {second.name}, "
        "which cannot count as independent. Name each clip in a `sequence` column, or list the frames in order "
        "and give --clip-frames N, with N frames lasting a few seconds. A `split` must keep such runs of frames "
        "together, not divide them at random. If the pictures really are independent, give --clip-frames 1"
    )
