"""A row of real data, and the roles that it may have."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.bundle.factors import Factor
from ..runtime.bundle.manifest import Manifest
from ..runtime.guarantee.intervals import Floats
from .boxes import Box

NO_VALUES = np.zeros(0, np.float32)


class Role(IntEnum):
    """What a picture is used for, from the role that does most to shape a model.

    Tuning rows fit the spreads, choose among precisions, and set the domain check's limit. Rows in a
    `GAP` do nothing: they keep training apart from what judges it.
    """

    TRAIN = 0
    TUNE = 1
    GAP = 2
    CALIBRATE = 3
    TEST = 4


class Identity(NamedTuple):
    """How a picture is recognised: by digests of its `pixels` and its `stored` bytes, and a tiny `thumbnail`."""

    pixels: int
    stored: int
    thumbnail: bytes


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """A picture, or a `frame` of a video, or a `box` in either.

    `picture` identifies the picture that the row came from. `truth` [K] is NaN where a label is missing,
    and `inputs` [S] are the encoder's side inputs. Rows of one `clip` are dependent, and a `recording`,
    which is empty if it is unknown, holds many clips. Until the rows are split, `role` is the table's.
    """

    file: Path
    picture: Identity
    truth: Floats
    clip: str
    recording: str = ""
    frame: int | None = None
    box: Box | None = None
    mask: Path | None = None
    inputs: Floats = field(default_factory=lambda: NO_VALUES)
    corruption: str = ""
    role: Role | None = None
    labelled: bool = False

    @property
    def name(self) -> str:
        return self.file.name if self.frame is None else f"frame {self.frame} of {self.file.name}"


@dataclass(frozen=True)
class Columns:
    """What to read from a table: the `factors`' labels, and the side `inputs` that a user gives.

    `boxes` says whether a box's size and place are side inputs too. None leaves that to the table.
    """

    factors: Sequence[Factor]
    inputs: Sequence[str] = ()
    boxes: bool | None = None
    needs_box: bool = False

    @staticmethod
    def of(manifest: Manifest) -> "Columns":
        inputs = [each.name for each in manifest.user_inputs]
        return Columns(manifest.reported, inputs, manifest.reads_boxes, manifest.needs_box)

    @property
    def names(self) -> list[str]:
        return [factor.name for factor in self.factors]


@dataclass(frozen=True)
class Dataset:
    """Rows in their recorded order, with their clips. `place` names them in messages.

    `extra` are unlabelled pictures from outside the tables. `clip_frames` is the length that drives
    were cut to, and `independent` is the user's word that no two pictures are frames of one scene.
    """

    place: str
    rows: Sequence[Row]
    factors: Sequence[str] = ()
    inputs: Sequence[str] = ()
    extra: Sequence[Row] = ()
    clip_frames: int | None = None
    independent: bool = False


def digest(*parts: bytes | memoryview) -> int:
    """64 bits of SHA-256."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return int.from_bytes(hashed.digest()[:8], "little")


def file_digest(file: Path) -> int:
    """`digest` of a file of any size."""
    hashed = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            hashed.update(block)
    return int.from_bytes(hashed.digest()[:8], "little")


def by_number(name: object) -> list[str | int]:
    """A sort key that puts frame9 before frame10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,18})", str(name)))]


def by_clip(rows: Sequence[Row]) -> Mapping[str, list[Row]]:
    """Each clip's rows, with the clips in the order in which they start."""
    clips: dict[str, list[Row]] = {}
    for row in rows:
        clips.setdefault(row.clip, []).append(row)
    return clips


def has_clips(rows: Sequence[Row]) -> bool:
    return len({row.clip for row in rows}) < len(rows)


def fingerprint(rows: Sequence[Row]) -> str | None:
    """Tells one labelled folder from another by its names and labels alone."""
    lines = sorted(f"{row.file.name} {row.truth.tolist()}" for row in rows)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest() if lines else None
