"""The inner loops of resize.py, which checks their arguments. Addresses and pitches are in bytes.

A pixel is a vector of four floats. Lanes past its channels hold its neighbour's, and are never used.
"""

from typing import Any

from .jit import BYTE, FLOAT, INDEX, SHORT, WORD, Value, vector
from .resize import CHUNK

_LANES = 16
_PIXEL, _FLOATS = vector(FLOAT, 4), vector(FLOAT, _LANES)


class _Axis:
    """Reads the table that `resize.Taps.table` writes."""

    def __init__(self, table: Value) -> None:
        self.size, self.block, self.blocks, self.start = ((table + 8 * i).load(INDEX) for i in range(4))
        self._taps = table + 32
        self.end = self._taps + self.size * 12

    def before(self, output: Value) -> Value:
        return (self._taps + output * 12).load(WORD).cast("zext", INDEX)

    def share(self, output: Value, which: int, lanes: int) -> Value:
        """Of an output's first or second block, in every lane."""
        return (self._taps + output * 12 + 4 + 4 * which).load(vector(FLOAT, 1)).pick([0] * lanes)


def _sum_rows(first: Value, pitch: Value, count: Value, length: Value, sums: Value) -> None:
    """Sums in 16 bits are twice as fast, and hold up to 257 rows."""
    for relation, kind, lanes in (("<=", SHORT, CHUNK), (">", WORD, _LANES)):

        def row(start: Value, index: Value, kind: Any = kind, lanes: int = lanes) -> Value:
            (start + (index + count) * pitch).prefetch()  # the next block's
            return (start + index * pitch).load(vector(BYTE, lanes)).cast("zext", vector(kind, lanes))

        with count.compare(relation, 257).then(), length.times(lanes) as chunk:
            at = chunk.at_most(length - lanes)  # the last chunk overlaps the one before
            (total,) = count.sums(vector(kind, lanes), [first + at], row)
            (sums + at * 4).store(total.cast("uitofp", vector(FLOAT, lanes)))


def _rounded(pixel: Value, order: list[int]) -> Value:
    """Adding 2 ** 23 leaves a float's nearest integer, with ties to even, in its lowest byte."""
    low_bytes = (pixel + 2.0**23).cast("bitcast", vector(BYTE, 16)).pick([4 * lane for lane in order])
    return low_bytes.cast("bitcast", WORD)


def resample(job: Value, source: Value, scratch: Value, out: Value, colours: Value, totals: Value) -> None:
    """Resize rows of `length` bytes, with pixels `step` apart, to `out`, which needs three bytes to spare.

    Without `colours` [5, 4], `keep` masks each pixel's bytes, and `swap` exchanges its first and third.
    With them, `pixel @ colours[:4] + colours[4]` is added to `totals` [h, w, 4], and `out` is that sum.
    `scratch` is zeros: 80 bytes, and four lines.
    """
    pitch, step, length, line_pitch, channels, keep, swap = ((job + 8 * i).load(INDEX) for i in range(7))
    rows = _Axis(job + 56)
    columns = _Axis(rows.end)
    # Neighbouring outputs share a block of rows, so the last even and the last odd block's sums are kept.
    sums = (scratch + 16 + 63) & -64  # aligned to a cache line
    line, blocks = sums + line_pitch * 2, sums + line_pitch * 3
    with rows.size.times() as y:
        parts = []
        for which in range(2):
            block = (rows.before(y) + which).at_most(rows.blocks - 1)
            held, kept = scratch + (block & 1) * 8, sums + (block & 1) * line_pitch
            with held.load(INDEX).compare("!=", block + 1).then():
                held.store(block + 1)
                _sum_rows(source + (rows.start + block * rows.block) * pitch, pitch, rows.block, length, kept)
            parts.append((kept, rows.share(y, which, _LANES)))
        with (length * 4).times(4 * _LANES) as at:
            above, below = ((kept + at).load(_FLOATS) * share for kept, share in parts)
            (line + at).store(above + below)

        spacing, wide = step * 4, columns.block.compare(">", 1)
        with wide.then(), columns.blocks.times(4) as group:
            four = [(group + i).at_most(columns.blocks - 1) for i in range(4)]
            firsts = [line + (columns.start + block * columns.block) * spacing for block in four]
            found = columns.block.sums(_PIXEL, firsts, lambda first, i: (first + i * spacing).load(_PIXEL))
            for block, total in zip(four, found, strict=True):
                (blocks + block * spacing).store(total)
        pixels, done = line.unless(wide, blocks), y * columns.size

        def pixel(x: Value) -> Value:
            at = pixels + columns.before(x) * spacing  # past the last block is scratch, whose share is zero
            left, right = ((at + spacing * i).load(_PIXEL) * columns.share(x, i, 4) for i in range(2))
            return left + right

        plain, mask = colours.compare("==", 0), keep.cast("trunc", WORD)
        for swapped, order in enumerate(([0, 1, 2, 3], [2, 1, 0, 3])):
            with (plain & swap.compare("==", swapped)).then(), columns.size.times() as x:
                (out + (done + x) * channels).store(_rounded(pixel(x), order) & mask)
        with colours.compare("!=", 0).then():
            *matrix, offset = ((colours + 16 * row).load(_PIXEL) for row in range(5))
            with columns.size.times() as x:
                sample, at = pixel(x), totals + (done + x) * 16
                total = at.load(_PIXEL) + offset
                for lane, colour in enumerate(matrix):
                    total += sample.pick([lane] * 4) * colour
                at.store(total)
                (out + (done + x) * channels).store(_rounded(total.at_least(0).at_most(255), [0, 1, 2, 3]))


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
