"""The records that resize.py writes and kernels.py reads. Each field is 64 bits, and offsets are in bytes."""

import struct
from typing import Any, NamedTuple

Field = Any
"""An integer where a record is written, and a `jit.Value` where it is read."""

FIELD_BYTES = 8
CACHE_LINE = 64
CHUNK = 64
"""How many bytes of a row the kernel reads at once."""
ROWS = 4
"""How many rows of a frame it makes at once. A sample is then a vector of so many floats."""
SAMPLE_BYTES = 4 * ROWS
PIXEL_BYTES = 4 * SAMPLE_BYTES

ZERO = 4
ORDERS = ((0,), (0, 1), (0, 1, 2), (2, 1, 0), (0, 1, 2, 3), (0, 1, 2, ZERO), (2, 1, 0, ZERO))
"""Where a frame's channels may come from."""
OFFSET_ROW = 4
"""Of a `colour_table`, after a row for each channel."""


class Axis(NamedTuple):
    """`resize.Taps`, with the addresses of its arrays."""

    block: Field
    start: Field
    blocks: Field
    before: Field
    after: Field
    before_shares: Field
    after_shares: Field


class Crop(NamedTuple):
    """One box of one plane: `length` bytes of each row from `start`, at least a chunk, and the first `skip` unused.

    Rows are `pitch` apart, and pixels `step`. An `Axis` for the rows follows, and one for the columns.
    `colours` is the address of a `colour_table`, or 0 to keep the channels as they are.
    """

    start: Field
    pitch: Field
    length: Field
    skip: Field
    step: Field
    channels: Field
    colours: Field


class Job(NamedTuple):
    """`count` frames, with channels in `ORDERS[order]`. Each is the sum of `planes` crops.

    The `Crop`s follow this record, each with its two axes: all those of the first plane, and then those of the next.
    """

    count: Field
    planes: Field
    height: Field
    width: Field
    order: Field


def packed(record: Axis | Crop | Job) -> bytes:
    return struct.pack(f"{len(record)}q", *record)


def record_bytes(kind: type[Axis | Crop | Job]) -> int:
    return FIELD_BYTES * len(kind._fields)


class Scratch(NamedTuple):
    """Where four rows lie at each stage. `line` holds a crop's samples, `blocks` their sums across,
    `pixels` one plane at the frame's width, and `totals` the colours of all planes."""

    blocks: Field
    pixels: Field
    totals: Field
    line: Field

    @staticmethod
    def at(start: Field, width: Field) -> "Scratch":
        row = (width + 4) * PIXEL_BYTES  # pixels are taken four at a time
        blocks = (start + (CACHE_LINE - 1)) & -CACHE_LINE
        pixels = blocks + row * 2  # there are under two blocks for each pixel
        return Scratch(blocks, pixels, pixels + row, pixels + row * 2)


def scratch_bytes(width: int, length: int) -> int:
    """For frames of this `width`, and crops of up to this `length`."""
    return CACHE_LINE + Scratch.at(0, width).line + length * SAMPLE_BYTES + PIXEL_BYTES
