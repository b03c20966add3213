"""The inner loops of resize.py, which checks their arguments.

A frame is made four rows at a time. Once those are interpolated, they are interleaved, so that a sample is four
floats, one from each row, and a pixel is up to four samples. Work along a row then fills a vector however few
channels there are. Lanes past a pixel's channels hold anything, and are never used.
"""

from typing import Any, TypeVar

from .jit import BYTE, FLOAT, INDEX, SHORT, WORD, Value, vector
from .jobs import (
    CACHE_LINE,
    CHUNK,
    FIELD_BYTES,
    OFFSET_ROW,
    ORDERS,
    PIXEL_BYTES,
    ROWS,
    SAMPLE_BYTES,
    ZERO,
    Axis,
    Crop,
    Job,
    Scratch,
    record_bytes,
)

Record = TypeVar("Record", Axis, Crop, Job)

_LANES = 16
_FLOATS = vector(FLOAT, _LANES)
_SPAN = 2 * ROWS
"""The most blocks that four rows read, since neighbouring rows are under two blocks apart."""
_SUMS_BYTES = 4 * CHUNK
"""One block's sums for a chunk, as floats."""
_SHORT_ROWS = 257
"""The most rows whose sum fits in 16 bits, in which adding is twice as fast."""
_LEAD = 512
"""How many bytes ahead each row is prefetched, running on into the next strip's rows."""
_SHARE = 6
"""A thread claims about a sixth of the strips that are free."""
_LEFT = 2
"""The strips that a helping thread leaves, so that it finishes first and the caller need not sleep."""


def _read(kind: type[Record], address: Value) -> Record:
    return kind(*((address + FIELD_BYTES * i).load(INDEX) for i in range(len(kind._fields))))


def _index(array: Value, i: Value) -> Value:
    return (array + i * 4).load(WORD).cast("zext", INDEX)


def _spread(array: Value, i: Value | int, lanes: int) -> Value:
    """One float of an array, in every lane."""
    return (array + i * 4).load(vector(FLOAT, 1)).pick([0] * lanes)


def _interleaved(rows: list[Value]) -> list[Value]:
    """Four rows' vectors, as four vectors of whole samples."""
    half = _LANES // 2
    for _ in range(2):
        rows = [
            rows[i].pick([start + lane // 2 + lane % 2 * _LANES for lane in range(_LANES)], rows[i + 2])
            for i in range(2)
            for start in (0, half)
        ]
    return rows


def _resize_down(
    job: Job, scratch: Scratch, crop: Crop, axis: Axis, top: Value, sums: Value, direction: Value
) -> None:
    """Four rows from `top`, at the crop's own width, to `scratch.line`. A chunk's `sums` never leave the cache."""
    ys = [(top + row).at_most(job.height - 1) for row in range(ROWS)]
    first = _index(axis.before, ys[0])
    blocks = _index(axis.after, ys[-1]) - first + 1
    block_pitch = axis.block * crop.pitch
    source = crop.start + axis.start * crop.pitch + first * block_pitch
    next_strip = (blocks - 1) * block_pitch * direction
    # A row that starts within a cache line runs into one more.
    cached_length = (crop.length + (2 * CACHE_LINE - 1)) & -CACHE_LINE
    lead = cached_length.at_most(_LEAD)
    sides = (axis.before, axis.before_shares), (axis.after, axis.after_shares)
    taps = [
        [
            (sums + (_index(block, y) - first) * _SUMS_BYTES, _spread(shares, y, _LANES))
            for block, shares in sides
        ]
        for y in ys
    ]

    def sum_blocks(start: Value, ahead: Value, out: Value, kind: Any, lanes: int) -> None:
        def row(address: Value) -> Value:
            (address + ahead).prefetch()
            return address.load(vector(BYTE, lanes)).cast("zext", vector(kind, lanes))

        with blocks.times() as block:
            (total,) = axis.block.sums(vector(kind, lanes), [start + block * block_pitch], crop.pitch, row)
            (out + block * _SUMS_BYTES).store(total.cast("uitofp", vector(FLOAT, lanes)))

    with crop.length.times(CHUNK) as chunk:
        at = chunk.at_most(crop.length - CHUNK)  # the last chunk overlaps the one before
        ahead = lead.unless((at + lead).compare(">=", cached_length), next_strip + lead - cached_length)
        with axis.block.compare("<=", _SHORT_ROWS).then():
            sum_blocks(source + at, ahead, sums, SHORT, CHUNK)
        with axis.block.compare(">", _SHORT_ROWS).then(), at.constant(CHUNK).times(_LANES) as part:
            sum_blocks(source + at + part, ahead, sums + part * 4, WORD, _LANES)
        with at.constant(CHUNK).times(_LANES) as part:
            rows = []
            for row_taps in taps:
                above, below = ((block + part * 4).load(_FLOATS) * share for block, share in row_taps)
                rows.append(above + below)
            for i, samples in enumerate(_interleaved(rows)):
                (scratch.line + (at + part) * SAMPLE_BYTES + i * PIXEL_BYTES).store(samples)


def _resize_across(job: Job, scratch: Scratch, crop: Crop, axis: Axis, lanes: int) -> None:
    """`scratch.line` to `scratch.pixels`, for pixels of so many floats."""
    pixel = vector(FLOAT, lanes)
    spacing = crop.step * SAMPLE_BYTES
    line = scratch.line + crop.skip * SAMPLE_BYTES + axis.start * spacing
    summed = axis.block.compare(">", 1)
    with summed.then(), axis.blocks.times(4) as first:
        # Four blocks at once, so that no addition waits for the last.
        four = [(first + i).at_most(axis.blocks - 1) for i in range(4)]
        starts = [line + block * (axis.block * spacing) for block in four]
        totals = axis.block.sums(pixel, starts, spacing, lambda address: address.load(pixel))
        for i, total in enumerate(totals):
            (scratch.blocks + (first + i) * (4 * lanes)).store(total)
    blocks = line.unless(summed, scratch.blocks)
    spacing = spacing.unless(summed, 4 * lanes)
    with job.width.times() as x:
        left = (blocks + _index(axis.before, x) * spacing).load(pixel) * _spread(axis.before_shares, x, lanes)
        right = (blocks + _index(axis.after, x) * spacing).load(pixel) * _spread(axis.after_shares, x, lanes)
        (scratch.pixels + x * PIXEL_BYTES).store(left + right)


def _add_colours(job: Job, scratch: Scratch, crop: Crop, is_first: Value) -> None:
    """Add `scratch.pixels @ colours` to `scratch.totals`, which the first plane starts at its offset."""

    def colour(row: Value) -> Value:
        return (crop.colours + row * 16).load(vector(FLOAT, 4)).pick([lane // ROWS for lane in range(_LANES)])

    offset = colour(is_first.constant(OFFSET_ROW))
    with is_first.then(), job.width.times() as x:
        (scratch.totals + x * PIXEL_BYTES).store(offset)
    with crop.channels.times() as channel:
        weights = colour(channel)
        with job.width.times() as x:
            sample = (scratch.pixels + x * PIXEL_BYTES + channel * SAMPLE_BYTES).load(vector(FLOAT, ROWS))
            total = scratch.totals + x * PIXEL_BYTES
            total.store(total.load(_FLOATS) + sample.pick([*range(ROWS)] * 4) * weights)


def _write_rows(job: Job, scratch: Scratch, pixels: Value, frames: Value, first: Value, count: Value) -> None:
    """Round `pixels` to `count` rows of bytes, four pixels at a time, through `scratch.blocks`."""
    # Four pixels of four rows are 64 bytes: by row, then by channel, then by pixel.
    with job.width.times(4) as x:
        words = []
        for i in range(4):
            value = (pixels + (x + i) * PIXEL_BYTES).load(_FLOATS).at_least(0).at_most(255)
            # Adding 2 ** 23 leaves a float's nearest integer, with ties to even, in its lowest byte.
            words.append(((value + 2.0**23).cast("bitcast", vector(WORD, _LANES)) & 255) << 8 * i)
        by_row = [channel * ROWS + row for row in range(ROWS) for channel in range(4)]
        (scratch.blocks + x * 16).store((words[0] | words[1] | words[2] | words[3]).pick(by_row))
    whole = job.width & -4
    for number, order in enumerate(ORDERS):
        by_pixel = [16 if channel == ZERO else 4 * channel + i for i in range(4) for channel in order]
        with job.order.compare("==", number).then(), count.times() as row:
            out = frames + (first + row) * job.width * len(order)
            with job.width.times(4) as x:
                four = (scratch.blocks + x * 16 + row * 16).load(vector(BYTE, 16)).pick(by_pixel)
                # The last few pixels go through scratch, so as not to run into another thread's row.
                (out + x * len(order)).unless(x.compare("==", whole), scratch.line).store(four)
            with whole.compare("<", job.width).then(), ((job.width - whole) * len(order)).times() as byte:
                (out + whole * len(order) + byte).store((scratch.line + byte).load(BYTE))


def _claim(claimed: Value, strips: Value, helping: Value) -> Value:
    """How many more strips are this thread's. If none are, the kernel returns."""
    free = strips - claimed.increase(0)
    free.compare("<=", helping * _LEFT).stop_here()
    wanted = free // _SHARE + 1  # few claims, since each moves a cache line between cores
    granted = wanted.at_most(strips - claimed.increase(wanted))
    granted.compare("<=", 0).stop_here()
    return granted


def resample(
    records: Value, source: Value, out: Value, memory: Value, claimed: Value, helping: Value
) -> None:
    """Do the `Job` in `records`, in strips of four rows. Its crops start from `source`, and `memory` is scratch.

    Two threads may share a job, and count the strips that they take at `claimed`, from zero. For one of them
    `helping` is 1, and it works back from the last strip until the two nearly meet.
    """
    sums = records.reserve(_SPAN * _SUMS_BYTES)
    owned = records.reserve(FIELD_BYTES)  # how many strips this thread has claimed
    owned.store(records.constant(0))
    job = _read(Job, records)
    crops = records + record_bytes(Job)
    coloured = _read(Crop, crops).colours.compare("!=", 0)
    scratch = Scratch.at(memory, job.width)
    backwards = helping.compare("!=", 0)
    direction = helping.constant(1).unless(backwards, -1)
    in_frame = (job.height + (ROWS - 1)) // ROWS
    strips = job.count * in_frame
    with strips.times() as done:
        with done.compare("==", owned.load(INDEX)).then():
            owned.store(done + _claim(claimed, strips, helping))
        strip = done.unless(backwards, strips - done - 1)
        frame = strip // in_frame
        top = (strip - frame * in_frame) * ROWS
        with job.planes.times() as plane:
            at = crops + (plane * job.count + frame) * (record_bytes(Crop) + 2 * record_bytes(Axis))
            crop = _read(Crop, at)
            rows, columns = (_read(Axis, at + record_bytes(Crop) + i * record_bytes(Axis)) for i in range(2))
            _resize_down(job, scratch, crop._replace(start=source + crop.start), rows, top, sums, direction)
            for relation, channels, lanes in (("==", 1, ROWS), ("==", 2, 2 * ROWS), (">", 2, 4 * ROWS)):
                with crop.channels.compare(relation, channels).then():
                    _resize_across(job, scratch, crop, columns, lanes)
            with coloured.then():
                _add_colours(job, scratch, crop, plane.compare("==", 0))
        pixels = scratch.pixels.unless(coloured, scratch.totals)
        _write_rows(job, scratch, pixels, out, frame * job.height + top, (job.height - top).at_most(ROWS))


def widen(source: Value, count: Value, out: Value) -> None:
    """Copy `count` pixels of three bytes to pixels of four, whose last is zero."""
    with count.times(16) as chunk:
        at = chunk.at_most(count - 16)
        for group, first in enumerate((0, 12, 24, 32)):  # each read of 16 bytes stays within these 48
            order = [
                12 * group - first + 3 * pixel + byte if byte < 3 else 16
                for pixel in range(4)
                for byte in range(4)
            ]
            (out + at * 4 + 16 * group).store((source + at * 3 + first).load(vector(BYTE, 16)).pick(order))
