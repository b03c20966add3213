"""The one resize that training, calibration and serving share.

Each axis, rows first, is averaged over whole blocks of pixels and then interpolated linearly over the
remaining ratio, which is under two. All is in float32, and rounded once, with ties to even. `taps` is
the definition, from which the host's kernel, the GPU's graph and a frozen model all work.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..worker import Worker
from .jobs import CHUNK, OFFSET_ROW, ORDERS, Axis, Crop, Job, packed, scratch_bytes

Pixels = NDArray[np.uint8]
Size = int | tuple[int, int]
"""(height, width), or the side of a square."""
Box = tuple[slice, slice]
"""Rows and columns."""
Matrix = NDArray[np.float32]

_WORTH_SHARING = 1 << 20
"""Bytes. Fewer are read by one core in about the time that a second takes to wake."""


@dataclass(frozen=True)
class Taps:
    """One axis. Block j is the sum of `block` pixels from `start + block * j`, and there are `blocks`.

    Output i is block `before[i]` times `shares[0, i]`, plus block `after[i]` times `shares[1, i]`.
    """

    block: int
    start: int
    blocks: int
    before: NDArray[np.int32]
    after: NDArray[np.int32]
    shares: NDArray[np.float32]

    @cached_property
    def record(self) -> bytes:
        """As the kernel reads them. The addresses in it are valid for as long as these taps live."""
        arrays = self.before, self.after, *self.shares
        return packed(Axis(self.block, self.start, self.blocks, *map(_address, arrays)))


@lru_cache(maxsize=2048)  # a detector's boxes come in many sizes
def taps(length: int, size: int) -> Taps:
    block = max(length // size, 1)
    blocks = length // block
    start = (length - blocks * block) // 2
    centres = ((np.arange(size) + 0.5) * (length / size) - start) / block - 0.5
    centres = centres.clip(0, blocks - 1)
    before = centres.astype(np.int32)
    mix = (centres - before).astype(np.float32)
    shares = np.divide([1 - mix, mix], block, dtype=np.float32)
    return Taps(block, start, blocks, before, np.minimum(before + 1, blocks - 1), shares)


def weights(length: int, size: int) -> NDArray[np.float32]:
    """[size, length]: one axis as a matrix."""
    axis = taps(length, size)
    matrix = np.zeros((size, length), np.float32)
    for blocks, shares in zip((axis.before, axis.after), axis.shares, strict=True):
        pixels = axis.start + axis.block * blocks[:, None] + np.arange(axis.block)
        matrix[np.arange(size)[:, None], pixels] += shares[:, None]
    return matrix


class Kernels(NamedTuple):
    resample: Callable[[bytes, int, int, int, int, int], None]
    widen: Callable[[int, int, int], None]


@cache
def compiled() -> Kernels:
    """Compiling takes some tens of milliseconds, which `load` spends so that no frame does."""
    from . import jit, kernels

    return Kernels(*jit.compile_kernels(kernels.resample, kernels.widen))


def _address(own: NDArray[Any]) -> int:
    """Three times as quick as `own.ctypes.data`, for a writable and contiguous array."""
    return ctypes.addressof(ctypes.c_char.from_buffer(own))  # pyright: ignore[reportArgumentType]


class Samples(NamedTuple):
    """A plane of a picture, uint8 [rows, columns, up to 4]. A sample covers `step` (down, across) pixels.

    `colours` is a `colour_table`. Without one, the plane is the whole picture, and keeps its channels.
    """

    values: Pixels
    step: tuple[int, int] = (1, 1)
    colours: Matrix | None = None

    def within(self, box: Box) -> Pixels:
        """The samples of a box of pixels."""
        rows, columns = box
        down, across = self.step
        return self.values[
            rows.start // down : rows.stop // down, columns.start // across : columns.stop // across
        ]


def colour_table(colours: Matrix, offset: Matrix | float = 0) -> Matrix:
    """`sample @ colours + offset`, as the kernel reads it. Of a picture's planes, only the first adds its offset."""
    table = np.zeros((OFFSET_ROW + 1, 4), np.float32)
    table[: len(colours), : colours.shape[1]] = colours
    table[OFFSET_ROW, : colours.shape[1]] = offset
    return table


def is_readable(plane: Samples) -> bool:
    """Whether a `Plan` can read it where it lies."""
    values = plane.values
    if values.dtype.type is not np.uint8 or values.shape[2] > 4:
        raise ValueError(f"cannot resize {values.dtype} {values.shape}")
    _, width, channels = values.shape
    _, step, channel_step = values.strides
    return channels <= step <= 4 and (channels == 1 or channel_step == 1) and (width - 1) * step >= CHUNK


def _copied(plane: Samples, box: Box) -> Samples:
    """A box of a plane, at the left of a new one that the kernel can read."""
    part = plane.within(box)
    height, width, channels = part.shape
    values = np.zeros((height, max(width, CHUNK + 1), channels), np.uint8)
    values[:, :width] = part
    return plane._replace(values=values)


class Plan:
    """How to make a frame of `size` from each box: the sum of its resized planes, with channels in `order`.

    It holds where the planes lie from the first one's address, so it serves every buffer that is laid out alike.
    """

    def __init__(
        self, planes: Sequence[Samples], boxes: Sequence[Box], size: tuple[int, int], order: tuple[int, ...]
    ) -> None:
        self._shape = len(boxes), *size, len(order)
        if not all(self._shape):
            raise ValueError(f"cannot resize {len(boxes)} boxes to {size}")
        self._pointed_to: list[object] = []  # kept alive, since the records hold their addresses
        self._longest = 0
        self._bytes_read = 0
        self.address = planes[0].values.ctypes.data
        records = [packed(Job(len(boxes), len(planes), *size, ORDERS.index(order)))]
        for plane in planes:
            records += self._crops(plane, boxes, size)
        self._records = b"".join(records)
        self._scratch_bytes = scratch_bytes(size[1], self._longest)

    def _crops(self, plane: Samples, boxes: Sequence[Box], size: tuple[int, int]) -> Iterator[bytes]:
        values = plane.values
        height, width, channels = values.shape
        pitch, step, _ = values.strides
        down, across = plane.step
        offset = values.ctypes.data - self.address
        row_length = (width - 1) * step + channels
        colours = 0 if plane.colours is None else _address(plane.colours)
        self._pointed_to.append(plane.colours)
        for rows, columns in boxes:
            top = rows.start // down
            bottom = rows.stop // down
            left = columns.start // across
            right = columns.stop // across
            if not (0 <= top < bottom <= height and 0 <= left < right <= width):
                raise ValueError(f"rows {top}:{bottom} and columns {left}:{right} are not in {values.shape}")
            vertical = taps(bottom - top, size[0])
            horizontal = taps(right - left, size[1])
            self._pointed_to += vertical, horizontal
            length = max((right - left - 1) * step + channels, CHUNK)
            # A narrow box at the right edge is read from further left.
            skip = max(left * step + length - row_length, 0)
            start = offset + top * pitch + left * step - skip
            self._longest = max(self._longest, length)
            self._bytes_read += (bottom - top) * length
            yield (
                packed(Crop(start, pitch, length, skip, step, channels, colours))
                + vertical.record
                + horizontal.record
            )

    def run(self, address: int, worker: Worker | None = None) -> Pixels:
        """New frames [boxes, *size, channels], from the planes of which the first lies at `address`."""
        out = np.empty(self._shape, np.uint8)
        claimed = ctypes.c_int64()

        def work(helping: int) -> None:
            scratch = np.empty(self._scratch_bytes, np.uint8)
            compiled().resample(
                self._records, address, _address(out), _address(scratch), ctypes.addressof(claimed), helping
            )

        if worker is None or self._bytes_read < _WORTH_SHARING:
            work(0)
        else:
            worker.both(lambda: work(0), lambda: work(1))
        return out


def resample(
    planes: Sequence[Samples],
    boxes: Sequence[Box],
    size: tuple[int, int],
    order: tuple[int, ...],
    worker: Worker | None = None,
) -> Pixels:
    """Make a `Plan` and run it, for planes with any strides."""
    if all(map(is_readable, planes)):
        plan = Plan(planes, boxes, size, order)
        return plan.run(plan.address, worker)
    frames = []
    for rows, columns in boxes:
        copies = [_copied(plane, (rows, columns)) for plane in planes]
        moved = slice(0, rows.stop - rows.start), slice(0, columns.stop - columns.start)
        plan = Plan(copies, [moved], size, order)
        frames.append(plan.run(plan.address, worker))
    return np.concatenate(frames)


def resize(pixels: Pixels, size: Size) -> Pixels:
    """uint8 [H, W, C] to `size`, for up to four channels. A picture of that size is returned as it is."""
    size = size if isinstance(size, tuple) else (size, size)
    height, width, channels = pixels.shape
    if (height, width) == size:
        return pixels
    return resample([Samples(pixels)], [(slice(0, height), slice(0, width))], size, tuple(range(channels)))[0]


def copy_rgb(pixels: Pixels, out: Pixels) -> Pixels:
    """Contiguous [..., 3] into contiguous [..., 3 or 4], which is returned. A fourth channel comes out zero."""
    if out.shape[-1] == 4 and pixels.size >= CHUNK:
        compiled().widen(pixels.ctypes.data, pixels.size // 3, _address(out))
    else:
        out[..., :3] = pixels
        out[..., 3:] = 0
    return out
