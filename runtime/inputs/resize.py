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
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Size = int | tuple[int, int]
"""(height, width), or the side of a square."""

CHUNK = 64
"""How many bytes of a row the kernel reads at once."""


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
    def table(self) -> bytes:
        """As the kernel reads it."""
        head = np.array([len(self.before), self.block, self.blocks, self.start], np.int64)
        return head.tobytes() + np.stack([self.before, *self.shares.view(np.int32)], 1).tobytes()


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
    axis, matrix = taps(length, size), np.zeros((size, length), np.float32)
    for blocks, shares in zip((axis.before, axis.after), axis.shares, strict=True):
        pixels = axis.start + axis.block * blocks[:, None] + np.arange(axis.block)
        matrix[np.arange(size)[:, None], pixels] += shares[:, None]
    return matrix


@cache
def compiled() -> list[Callable[..., None]]:
    """The kernels. Compiling takes some tens of milliseconds, which `load` spends so that no frame does."""
    from . import jit, kernels

    return jit.compile_kernels(kernels.resample, kernels.widen)


def _address(own: NDArray[Any] | bytearray) -> int:
    """Three times as quick as `own.ctypes.data`, for a writable and contiguous array."""
    return ctypes.addressof(ctypes.c_char.from_buffer(own))  # pyright: ignore[reportArgumentType]


def _blank(shape: tuple[int, ...], spare: int = 3) -> Pixels:
    """The kernel writes each pixel as four bytes, so the last one needs room."""
    return np.ndarray(shape, np.uint8, np.empty(shape[0] * shape[1] * shape[2] + spare, np.uint8))


@lru_cache(maxsize=64)
def _job(
    shape: tuple[int, ...], pitch: int, step: int, out: tuple[int, ...], keep: int, swap: bool
) -> tuple[bytes, int]:
    """What the kernel needs besides addresses, and the bytes of its scratch. A camera repeats one job."""
    height, width, channels = shape
    if not (channels <= 4 and all(shape) and all(out)):
        raise ValueError(f"cannot resize {shape} to {out}")
    length = max((width - 1) * step + channels, CHUNK)
    line = 4 * CHUNK * (length // CHUNK + 2)
    numbers = struct.pack("7q", pitch, step, length, line, out[2], keep, swap)
    return numbers + taps(height, out[0]).table + taps(width, out[1]).table, 80 + 4 * line


def _run(
    pixels: Pixels, out: Pixels, keep: int, swap: bool, colours: bytes | None = None, totals: int = 0
) -> None:
    shape, (pitch, step, channel_step) = pixels.shape, pixels.strides
    if pixels.dtype.type is not np.uint8:
        raise ValueError(f"cannot resize {pixels.dtype} pixels")
    if not shape[2] <= step <= 4 or (shape[2] > 1 and channel_step != 1) or (shape[1] - 1) * step < CHUNK:
        # A short row is read on into the next ones, so the last needs room.
        compact = _blank(shape, spare=CHUNK)
        compact[...] = pixels
        pixels, pitch, step = compact, shape[1] * shape[2], shape[2]
    job, size = _job(shape, pitch, step, out.shape, keep, swap)
    scratch = bytearray(size)
    compiled()[0](job, pixels.ctypes.data, _address(scratch), _address(out), colours, totals)


def _pair(size: Size) -> tuple[int, int]:
    return size if isinstance(size, tuple) else (size, size)


def resize(pixels: Pixels, size: Size) -> Pixels:
    """uint8 [H, W, C] to `size`, for up to four channels. A picture of that size is returned as it is."""
    if pixels.shape[:2] == _pair(size):
        return pixels
    out = _blank((*_pair(size), pixels.shape[2]))
    _run(pixels, out, 0xFFFFFFFF, False)
    return out


def copy_rgb(pixels: Pixels, out: Pixels) -> Pixels:
    """Contiguous [..., 3] into contiguous [..., 3 or 4], which is returned. A fourth channel comes out zero."""
    if out.shape[-1] == 4 and pixels.size >= CHUNK:
        compiled()[1](pixels.ctypes.data, pixels.size // 3, _address(out))
    else:
        out[..., :3], out[..., 3:] = pixels, 0
    return out


def resize_rgb(pixels: Pixels, shape: tuple[int, int, int], bgr: bool) -> Pixels:
    """[H, W, 3 or 4] -> a new RGB frame of `shape`. A fourth channel is ignored, and comes out zero."""
    if pixels.shape == (*shape[:2], 3) and not bgr and pixels.flags.c_contiguous:
        return pixels.copy() if shape[2] == 3 else copy_rgb(pixels, np.empty(shape, np.uint8))
    if pixels.strides[2] == -1:  # `frame[..., ::-1]`, the usual way to turn OpenCV's frames into RGB
        pixels, bgr = pixels[..., 2::-1], not bgr
    out = _blank(shape)
    _run(pixels, out, 0x00FFFFFF, bgr)
    return out


def blend(planes: Sequence[tuple[Pixels, NDArray[np.float32]]], shape: tuple[int, int, int]) -> Pixels:
    """A new frame of `shape`: the sum of resized planes, each through its `colour_table`."""
    out, totals = _blank(shape), np.zeros((*shape[:2], 4), np.float32)
    for samples, colours in planes:
        _run(samples, out, 0, False, colours.tobytes(), _address(totals))
    return out


def colour_table(
    colours: NDArray[np.float32], offset: NDArray[np.float32] | float = 0
) -> NDArray[np.float32]:
    """`sample @ colours + offset`, as the kernel reads it."""
    table = np.zeros((5, 4), np.float32)
    table[: len(colours), : colours.shape[1]] = colours
    table[4, : colours.shape[1]] = offset
    return table
