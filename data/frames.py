"""Which picture each row of a table shows: a file, or a frame of a video that `frame` or `time` picks."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.errors import InputError
from ..runtime.inputs.video import is_video
from .ledger import Ledger
from .paths import find_files
from .pictures import Frame, Picture, inspect_files, inspect_video
from .table import Table


class Shown(NamedTuple):
    """For a video: the `frame`, its frames a second, and how many seconds the row's time is `off` that frame's."""

    file: Path
    picture: Picture
    frame: int | None = None
    rate: float = 0.0
    off: float = 0.0
    damaged: bool = False


def table_files(table: Table, folder: Path) -> list[Path]:
    """The `file` column. A table with none is about the folder's one video."""
    if "file" in table.columns:
        return [file for file in find_files(table, "file", folder) if file is not None]
    videos = [path for path in folder.iterdir() if is_video(path) and not path.name.startswith(".")]
    if len(videos) != 1:
        raise InputError(f"{table.path} has no column named file: add one with each row's picture or video")
    return videos * len(table.lines)


def frame_rate(frames: Sequence[Frame]) -> float:
    return (len(frames) - 1) / frames[-1].time if frames[-1].time > 0 else 1.0


def _picked(table: Table, row: int, file: Path, frames: Sequence[Frame], number: float) -> int:
    if not (number.is_integer() and 0 <= number < len(frames)):
        raise table.problem(
            row,
            f"there is no frame {number:g} in {file.name}, whose frames count from 0 to {len(frames) - 1}",
        )
    return int(number)


def _video_rows(
    table: Table, rows: Sequence[int], places: np.ndarray, file: Path, frames: Sequence[Frame]
) -> list[Shown]:
    """`places` [rows of the table, 2] holds each one's frame number or else its time."""
    times = np.array([frame.time for frame in frames])
    boundaries = (times[1:] + times[:-1]) / 2
    rate = frame_rate(frames)
    shown = []
    for row in rows:
        number, time = places[row].tolist()
        off = 0.0
        if not np.isnan(number):
            index = _picked(table, row, file, frames, number)
        elif np.isnan(time):
            raise table.problem(
                row, f"{file.name} is a video: pick a frame with a `frame` or a `time` column"
            )
        elif not -1 / rate <= time <= times[-1] + 1 / rate:
            raise table.problem(
                row,
                f"time is {time:g}, but {file.name} runs from 0 to {times[-1]:.3f}: give seconds from its start",
            )
        else:
            index = int(np.searchsorted(boundaries, time))
            off = abs(time - times[index])
        shown.append(Shown(file, frames[index].picture, index, rate, off, frames[index].damaged))
    return shown


def read_shown(table: Table, files: Sequence[Path], ledger: Ledger, sized: Collection[Path]) -> list[Shown]:
    """Every picture is decoded, or known to the `ledger`, so a damaged one is found before any training."""
    distinct = dict.fromkeys(files)
    videos: dict[Path, list[int]] = {file: [] for file in distinct if is_video(file)}
    pictures = inspect_files([file for file in distinct if file not in videos], ledger, sized)
    shown = {}
    for row, file in enumerate(files):
        if file in videos:
            videos[file].append(row)
        else:
            shown[row] = Shown(file, pictures[file])
    if videos:
        places = np.full((len(files), 2), np.nan)
        places[:, :1] = table.numbers(["frame"])
        if any(np.isnan(places[rows, 0]).any() for rows in videos.values()):
            places[:, 1:] = table.numbers(["time"])
        for file, rows in videos.items():
            frames = inspect_video(file, ledger)
            shown.update(zip(rows, _video_rows(table, rows, places, file, frames), strict=True))
    return [shown[row] for row in range(len(files))]
