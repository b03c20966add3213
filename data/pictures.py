"""Decoding the pictures and video frames behind rows: to recognise them, and to feed an encoder."""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.backends.engines import usable_cpus
from ..runtime.bundle.manifest import Preprocessing
from ..runtime.errors import InputError
from ..runtime.inputs.frames import Pixels
from ..runtime.inputs.images import read_image
from ..runtime.inputs.layouts import Layout, describe
from ..runtime.inputs.prefetch import prefetch
from ..runtime.inputs.preprocess import prepare, prepare_regions
from ..runtime.inputs.video import read_video
from ..runtime.progress import track
from .dataset import Identity, Row, digest, file_digest
from .ledger import THUMBNAIL_SIDE, Ledger
from .samples import RECORDED, Sample

_THUMBNAIL = Preprocessing(width=THUMBNAIL_SIDE, height=THUMBNAIL_SIDE, mask=False, fit="stretch")
_FILES_AT_ONCE = 8  # handing a small picture to a thread costs as much as decoding it


class Picture(NamedTuple):
    """`size` is the height and width, or None for a known file that was not decoded."""

    identity: Identity
    size: tuple[int, int] | None


class Frame(NamedTuple):
    picture: Picture
    time: float
    damaged: bool


def _picture(pixels: Pixels, layout: Layout, stored: int) -> Picture:
    held = describe(layout, pixels.shape)
    content = digest(repr(pixels.shape).encode(), np.ascontiguousarray(pixels).data)
    thumbnail = prepare(_THUMBNAIL, pixels, layout=layout).tobytes()
    return Picture(Identity(content, stored, thumbnail), (held.height, held.width))


def inspect_files(files: Sequence[Path], ledger: Ledger, sized: Collection[Path] = ()) -> dict[Path, Picture]:
    """Each picture's identity. Those that the `ledger` knows are decoded only if they must be `sized`."""

    def inspect(file: Path) -> Picture:
        try:
            stored = file_digest(file)
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from error
        known = ledger.identity_of(stored)
        if known is not None and file not in sized:
            return Picture(known, None)
        picture = _picture(read_image(file)[0], "rgb", stored)
        return Picture(known or picture.identity, picture.size)

    parts = (files[start : start + _FILES_AT_ONCE] for start in range(0, len(files), _FILES_AT_ONCE))
    inspected = prefetch(
        parts, lambda part: list(map(inspect, part)), 8, usable_cpus(), in_pool=lambda _: True
    )
    with closing(inspected):
        pictures = track((picture for part in inspected for picture in part), "Reading pictures", len(files))
        return dict(zip(files, pictures, strict=True))


def inspect_video(file: Path, ledger: Ledger) -> list[Frame]:
    """Every frame's identity. Its stored bytes are the video's, with the frame's number."""
    frames = []
    video = file_digest(file)
    with closing(read_video(file)) as decoded:
        for frame in track(decoded, f"Reading {file.name}", None):
            stored = digest(f"{video} {frame.number}".encode())
            picture = _picture(*frame.buffer(), stored)
            identity = ledger.identity_of(stored) or picture.identity
            frames.append(Frame(Picture(identity, picture.size), frame.time, frame.damaged))
    return frames


def picture_size(row: Row) -> tuple[int, int]:
    """The height and width of a row's picture, or of its video's first frame."""
    if row.frame is None:
        height, width, _ = read_image(row.file)[0].shape
        return height, width
    with closing(read_video(row.file)) as frames:
        height, width, _ = next(frames).rgb().shape
    return height, width


class _Job(NamedTuple):
    """Rows that share one decoding, and the file or the video's frame that they show."""

    rows: list[Row]
    image: Path | Pixels
    layout: Layout = "rgb"


def _video_jobs(runs: Sequence[list[Row]]) -> Iterator[_Job]:
    """Frames are read in order, so the video is started again only where the rows go back."""
    done = 0
    while done < len(runs):
        start = done
        with closing(read_video(runs[0][0].file)) as frames:
            for frame in frames:
                while done < len(runs) and runs[done][0].frame == frame.number:
                    yield _Job(runs[done], *frame.buffer())
                    done += 1
                if done == len(runs) or (runs[done][0].frame or 0) < frame.number:
                    break
        if done == start:
            raise InputError(f"there is no {runs[done][0].name} any more: was the video changed meanwhile?")


def _jobs(rows: Sequence[Row]) -> Iterator[_Job]:
    for file, same_file in groupby(rows, lambda row: row.file):
        runs = [list(run) for _, run in groupby(same_file, lambda row: (row.frame, row.mask))]
        if runs[0][0].frame is None:
            yield from (_Job(run, file) for run in runs)
        else:
            yield from _video_jobs(runs)


def load_rows(rows: Sequence[Row], rules: Preprocessing) -> Generator[Sample, None, None]:
    """Decode pictures exactly as serving would, in order. Neighbouring boxes share one decoding.

    A video is quick to read only if its rows are in order, as a `Split`'s and `shuffled`'s are.
    """

    def load(job: _Job) -> list[Sample]:
        first = job.rows[0]
        try:
            frames = list(
                prepare_regions(rules, job.image, [row.box for row in job.rows], first.mask, job.layout)
            )
        except InputError as error:
            raise InputError(
                str(error) if str(first.file) in str(error) else f"{first.file}: {error}"
            ) from error
        return [
            Sample(
                frame, row.truth, row.corruption or RECORDED, RECORDED, row.clip, row.recording, row.inputs
            )
            for frame, row in zip(frames, job.rows, strict=True)
        ]

    with closing(prefetch(_jobs(rows), load, 16, usable_cpus(), in_pool=lambda _: True)) as loaded:
        for samples in loaded:
            yield from samples


def shuffled(rows: Sequence[Row], rng: np.random.Generator) -> list[Row]:
    """The files in a random order, with each one's frames and boxes kept together."""
    files = [list(same_file) for _, same_file in groupby(rows, lambda row: row.file)]
    return [row for i in rng.permutation(len(files)) for row in files[i]]
