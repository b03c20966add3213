"""Datasets from what users have: labelled folders, and unlabelled pictures or videos."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from ..runtime.bundle.factors import BOX
from ..runtime.bundle.folder import Location
from ..runtime.errors import InputError
from ..runtime.inputs.images import find_images
from ..runtime.inputs.video import is_video
from .clips import video_clip_frames, without_copies
from .dataset import Columns, Dataset, Row, by_number
from .folder import read_folder
from .frames import frame_rate
from .ledger import Ledger
from .pictures import inspect_files, inspect_video

Locations = Location | Sequence[Location]
"""One path, or several."""


def listed(locations: Locations | None) -> list[Path]:
    if locations is None:
        return []
    if isinstance(locations, str | PathLike):
        return [Path(locations)]
    return list(map(Path, locations))


def _check_clip_frames(clip_frames: int | None) -> None:
    if clip_frames is not None and clip_frames < 1:
        raise InputError("--clip-frames must be 1 or more")


def _unlabelled_rows(path: Path, factors: int, clip_frames: int | None, ledger: Ledger) -> list[Row]:
    """A video's frames, or a folder's pictures by name and then its videos' frames."""
    if not path.is_dir() and not (path.is_file() and is_video(path)):
        raise InputError(f"{path} must be a folder of pictures, or a video")
    videos = [path]
    files = []
    if path.is_dir():
        videos = sorted(file for file in path.rglob("*") if is_video(file) and not file.name.startswith("."))
        try:
            files = sorted(find_images([path], recursive=True), key=by_number)
        except InputError:
            if not videos:
                raise
    unknown = np.full(factors, np.nan, np.float32)
    rows = [
        Row(file, picture.identity, unknown, f"{path}: cut {i // (clip_frames or 1)}")
        for i, (file, picture) in enumerate(inspect_files(files, ledger).items())
    ]
    for video in videos:
        frames = inspect_video(video, ledger)
        length = clip_frames if clip_frames and clip_frames > 1 else video_clip_frames(frame_rate(frames))
        rows += [
            Row(video, frame.picture.identity, unknown, f"{video}: cut {i // length}", frame=i)
            for i, frame in enumerate(frames)
            if not frame.damaged
        ]
    return rows


def read_photos(folder: Path, ledger: Ledger, clip_frames: int | None = None) -> Dataset:
    """A folder of pictures that need no labels, in order of name, and in clips of `clip_frames`."""
    _check_clip_frames(clip_frames)
    if not folder.is_dir():
        raise InputError(f"{folder} must be a folder of pictures")
    files = sorted(find_images([folder], recursive=True), key=by_number)
    rows = [
        Row(file, picture.identity, np.zeros(0, np.float32), f"clip {i // (clip_frames or 1)}")
        for i, (file, picture) in enumerate(inspect_files(files, ledger).items())
    ]
    rows = without_copies(rows, str(folder))
    return Dataset(str(folder), rows, clip_frames=clip_frames, independent=clip_frames == 1)


def read_dataset(
    folders: Locations,
    columns: Columns,
    ledger: Ledger,
    *,
    clip_frames: int | None = None,
    usual_clip_frames: int | None = None,
    unlabelled: Locations | None = None,
) -> Dataset:
    """The rows of labelled `folders`, and the pictures of `unlabelled` folders or videos.

    `clip_frames` cuts each drive into clips of so many consecutive pictures. Without it, the cuts are
    `usual_clip_frames` long, as a model's earlier ones were.
    """
    _check_clip_frames(clip_frames)
    paths = listed(folders)
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("a labelled folder is given twice: give each once")
    place = ", ".join(map(str, paths))
    length = clip_frames or usual_clip_frames
    rows: list[Row] = []
    for path in paths:
        rows += read_folder(path, f"{path}: " if len(paths) > 1 else "", columns, length, ledger)
    if not any(row.labelled for row in rows):
        raise InputError(f"the truth.csv of {place} has no label in any row")
    boxes = any(row.box for row in rows) if columns.boxes is None else columns.boxes
    first_input = 0 if boxes else len(BOX)
    rows = [replace(row, picture=ledger.recognised(row), inputs=row.inputs[first_input:]) for row in rows]
    inputs = [*BOX, *columns.inputs][first_input:]
    if inputs and listed(unlabelled):
        raise InputError(
            f"--unlabelled pictures have no {', '.join(inputs)}: list them in truth.csv with those, and no label"
        )
    extra = [
        row
        for path in listed(unlabelled)
        for row in _unlabelled_rows(path, len(columns.factors), length, ledger)
    ]
    return Dataset(place, without_copies(rows, place), columns.names, inputs, extra, length, clip_frames == 1)
