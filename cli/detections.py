"""What to predict in each picture or video frame: a table of boxes and side inputs, matched to the files."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..data.boxes import read_boxes
from ..data.paths import ABSOLUTE, folded
from ..data.table import Table, read_table
from ..runtime.errors import InputError
from ..runtime.inputs.video import is_video
from .results import ByFrame, Detection

log = logging.getLogger(__name__)


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in folded(path).split("/") if part not in ("", "."))


def _files(table: Table, files: Sequence[Path]) -> list[Path | None]:
    """Each row's file, or None if it is not among `files`.

    A name is a path from the table's folder, or else the ending of one of theirs. An absolute path that leads
    nowhere is from another machine, and goes by its longest ending that does.
    """
    if "file" not in table.columns:
        if len(files) > 1:
            raise InputError(f"{table.path} has no column named file, so give one video or picture with it")
        return [files[0]] * len(table.lines)
    exact = {os.path.realpath(file): file for file in files}
    endings: dict[tuple[str, ...], set[Path]] = defaultdict(set)
    for file in files:
        parts = _parts(file.absolute().as_posix())
        for start in range(len(parts)):
            endings[parts[start:]].add(file)

    def find(row: int, cell: str) -> tuple[Path | None, int]:
        """The file, and how many of the name's last parts it has. That is 0 unless some were left off."""
        if not cell or "\0" in cell:
            raise table.problem(row, "this row names no file")
        text = cell.replace("\\", "/")
        path = os.path.realpath(table.path.parent / text)
        if path in exact:
            return exact[path], 0
        parts = _parts(text)
        foreign = ABSOLUTE.match(text) and not os.path.exists(path)  # noqa: PTH110 (Path raises on a long name)
        for start in range(len(parts) if foreign else 1):
            matches = endings.get(parts[start:], set())
            if len(matches) > 1:
                raise table.problem(
                    row, f"{cell[:200]!r} could be any of {len(matches)} files: give its folder"
                )
            if matches:
                return next(iter(matches)), len(parts) - start if foreign else 0
        return None, 0

    found: dict[str, tuple[Path | None, int]] = {}
    longest: dict[Path | None, int] = defaultdict(int)
    for row, cell in enumerate(table.text("file")):
        if cell not in found:
            file, length = found[cell] = find(row, cell)
            longest[file] = max(longest[file], length)
    # With only right/1.png among the files, /old/left/1.png must give way to /old/right/1.png.
    matched = map(found.__getitem__, table.text("file"))
    return [file if length in (0, longest[file]) else None for file, length in matched]


def _frames(table: Table, files: Sequence[Path | None]) -> list[int]:
    videos = {file for file in set(files) if file is not None and is_video(file)}
    if not videos and "file" in table.columns:
        return [0] * len(files)
    frames = []
    for row, (file, number) in enumerate(zip(files, table.numbers(["frame"])[:, 0].tolist(), strict=True)):
        if file in videos and not (number.is_integer() and number >= 0):
            raise table.problem(row, "a row of a video needs its `frame`, a whole number that counts from 0")
        if file not in videos and "file" not in table.columns and number > 0:
            raise table.problem(row, f"there is no frame {number:g} in {file}, which is one picture")
        frames.append(int(number) if file in videos else 0)
    return frames


def read_detections(path: Path, files: Sequence[Path], inputs: Sequence[str]) -> dict[Path, ByFrame]:
    """The rows for each of `files` that has any. `inputs` are the columns of side inputs."""
    whole = read_table(path, inputs)
    values = whole.side_inputs(inputs)
    boxes = read_boxes(whole.without(inputs))  # they may be named like parts of a box
    matched = _files(whole, files)
    frames = _frames(whole, matched)
    found: dict[Path, ByFrame] = {}
    for file, frame, box, row, line in zip(matched, frames, boxes, values.tolist(), whole.lines, strict=True):
        if file is not None:
            detection = Detection(box, dict(zip(inputs, row, strict=True)), line)
            found.setdefault(file, {}).setdefault(frame, []).append(detection)
    if None in matched:
        first = matched.index(None)
        name = whole.text("file")[first][:200]
        if not found:
            raise whole.problem(
                first, f"{name!r} is not among the inputs, and neither is any other row's file"
            )
        log.warning(
            "Left out %d rows of %s whose files are not among the inputs, such as %r",
            matched.count(None),
            path,
            name,
        )
    whole.report_unread()
    return found
