"""The one resize that training, calibration and serving share.

Each axis, rows first, is averaged over whole blocks of pixels and then interpolated linearly over the
remaining ratio, which is under two. All is in float32, and rounded once, with ties to even. `taps` is
the definition, from which the host's kernel, the GPU's graph and a frozen model all work.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jobs import CHUNK, OFFSET_ROW, ORDERS, OVERRUN, Axis, Crop, Job, scratch_bytes

Pixels = NDArray[np.uint8]
Size = int | tuple[int, int]
"""(height, width), or the side of a square."""
Box = tuple[slice, slice]
"""Rows and columns."""
Matrix = NDArray[np.float32]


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
    def _record(self) -> NDArray[np.int64]:
        arrays = self.before, self.after, *self.shares
        return np.array(Axis(self.block, self.start, self.blocks, *map(_address, arrays)), np.int64)

    @cached_property
    def address(self) -> int:
        """Of these taps as the kernel reads them. It is valid for as long as they live."""
        return _address(self._record)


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
    resample: Callable[[bytes], None]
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


def colour_table(colours: Matrix, offset: Matrix | float = 0) -> Matrix:
    """`sample @ colours + offset`, as the kernel reads it. Of a picture's planes, only the first adds its offset."""
    table = np.zeros((OFFSET_ROW + 1, 4), np.float32)
    table[: len(colours), : colours.shape[1]] = colours
    table[OFFSET_ROW, : colours.shape[1]] = offset
    return table


def _is_readable(values: Pixels) -> bool:
    """Whether the kernel can read them where they lie."""
    _, width, channels = values.shape
    _, step, channel_step = values.strides
    return channels <= step <= 4 and (channels == 1 or channel_step == 1) and (width - 1) * step >= CHUNK


def _copied(plane: Samples, box: Box) -> Samples:
    """A box of a plane, at the left of a new one that the kernel can read."""
    rows, columns = box
    down, across = plane.step
    part = plane.values[
        rows.start // down : rows.stop // down, columns.start // across : columns.stop // across
    ]
    height, width, channels = part.shape
    values = np.zeros((height, max(width, CHUNK + 1), channels), np.uint8)
    values[:, :width] = part
    return plane._replace(values=values)


def _crops(plane: Samples, boxes: Sequence[Box], size: tuple[int, int], alive: list[Taps]) -> list[Crop]:
    """They point to taps, which `alive` holds, since another thread may push them out of their cache."""
    values = plane.values
    height, width, channels = values.shape
    pitch, step, _ = values.strides
    down, across = plane.step
    source = values.ctypes.data
    row_length = (width - 1) * step + channels
    colours = 0 if plane.colours is None else _address(plane.colours)
    crops = []
    for rows, columns in boxes:
        top, bottom = rows.start // down, rows.stop // down
        left, right = columns.start // across, columns.stop // across
        if not (0 <= top < bottom <= height and 0 <= left < right <= width):
            raise ValueError(
                f"cannot resize rows {top}:{bottom} and columns {left}:{right} of {values.shape}"
            )
        vertical = taps(bottom - top, size[0])
        horizontal = taps(right - left, size[1])
        alive += vertical, horizontal
        length = max((right - left - 1) * step + channels, CHUNK)
        skip = max(
            left * step + length - row_length, 0
        )  # a narrow box at the right edge is read from further left
        start = source + top * pitch + left * step - skip
        crops.append(
            Crop(start, pitch, length, skip, step, channels, vertical.address, horizontal.address, colours)
        )
    return crops


def resample(
    planes: Sequence[Samples], boxes: Sequence[Box], size: tuple[int, int], order: tuple[int, ...]
) -> Pixels:
    """New frames [boxes, *size, channels], each the sum of a box's resized planes. `order` is one of `ORDERS`."""
    height, width = size
    for plane in planes:
        values = plane.values
        if values.dtype.type is not np.uint8 or values.shape[2] > 4 or not (boxes and height and width):
            raise ValueError(f"cannot resize {len(boxes)} boxes of {values.dtype} {values.shape} to {size}")
        if not _is_readable(values):
            frames = []
            for box in boxes:
                moved = slice(0, box[0].stop - box[0].start), slice(0, box[1].stop - box[1].start)
                frames.append(resample([_copied(each, box) for each in planes], [moved], size, order))
            return np.concatenate(frames)

    alive: list[Taps] = []
    crops = [crop for plane in planes for crop in _crops(plane, boxes, size, alive)]
    out = np.empty(len(boxes) * height * width * len(order) + OVERRUN, np.uint8)
    scratch = np.empty(scratch_bytes(width, max(crop.length for crop in crops)), np.uint8)
    job = Job(len(boxes), len(planes), height, width, ORDERS.index(order), _address(out), _address(scratch))
    compiled().resample(struct.pack(f"{len(job) + len(crops) * len(Crop._fields)}q", *job, *chain(*crops)))
    return np.ndarray((len(boxes), height, width, len(order)), np.uint8, out)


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
