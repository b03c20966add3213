"""The one resize that training, calibration and serving share.

Each axis, rows first, is averaged over whole blocks of pixels and then interpolated linearly over the
remaining ratio, which is under two. All is in float32, and rounded once, with ties to even. `taps` is
the definition, from which the host's kernel, the GPU's graph and a frozen model all work.
"""

import ctypes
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
        first, second = self.shares.view(np.int32)
        return head.tobytes() + np.stack([self.before, first, self.after, second], 1).tobytes()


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


def _address(own: NDArray[Any]) -> int:
    """Three times as quick as `own.ctypes.data`, for a writable and contiguous array."""
    return ctypes.addressof(ctypes.c_char.from_buffer(own))  # pyright: ignore[reportArgumentType]


def _blank(size: tuple[int, int], channels: int, spare: int = 3) -> Pixels:
    """The kernel writes each pixel as four bytes, so the last one needs room."""
    return np.ndarray((*size, channels), np.uint8, np.empty(size[0] * size[1] * channels + spare, np.uint8))


def _run(
    pixels: Pixels, out: Pixels, keep: int, swap: bool, colours: bytes | None = None, totals: int = 0
) -> None:
    height, width, channels = pixels.shape
    if pixels.dtype != np.uint8 or not 0 < channels <= 4 or not pixels.size or not out.size:
        raise ValueError(f"cannot resize {pixels.dtype} {pixels.shape} to {out.shape}")
    pitch, step, channel_step = pixels.strides
    length = (width - 1) * step + channels
    if not channels <= step <= 4 or (channels > 1 and channel_step != 1) or length < CHUNK:
        # A short row is read on into the next ones, so the last needs room.
        compact = _blank((height, width), channels, spare=CHUNK)
        compact[...] = pixels
        pixels, pitch, step, length = compact, width * channels, channels, max(width * channels, CHUNK)
    line = (length // CHUNK + 2) * CHUNK
    scratch = np.zeros(20 + 4 * line, np.float32)
    tables = taps(height, out.shape[0]).table, taps(width, out.shape[1]).table
    source = pixels.ctypes.data, pitch, step, length
    target = _address(out), out.shape[2], keep, swap, colours, totals
    compiled()[0](*source, *tables, _address(scratch), 4 * line, *target)


def _pair(size: Size) -> tuple[int, int]:
    return size if isinstance(size, tuple) else (size, size)


def resize(pixels: Pixels, size: Size) -> Pixels:
    """uint8 [H, W, C] to `size`, for up to four channels. A picture of that size is returned as it is."""
    if pixels.shape[:2] == _pair(size):
        return pixels
    out = _blank(_pair(size), pixels.shape[2])
    _run(pixels, out, 0xFFFFFFFF, False)
    return out


def resize_rgb(pixels: Pixels, shape: tuple[int, int, int], bgr: bool) -> Pixels:
    """[H, W, 3 or 4] -> a new RGB frame of `shape`. A fourth channel is ignored, and comes out zero."""
    if pixels.shape == (*shape[:2], 3) and not bgr and pixels.flags.c_contiguous and pixels.size >= CHUNK:
        if shape[2] == 3:
            return pixels.copy()
        out = np.empty(shape, np.uint8)
        compiled()[1](pixels.ctypes.data, shape[0] * shape[1], _address(out))
        return out
    if pixels.strides[2] == -1:  # `frame[..., ::-1]`, the usual way to turn OpenCV's frames into RGB
        pixels, bgr = pixels[..., 2::-1], not bgr
    out = _blank(shape[:2], shape[2])
    _run(pixels, out, 0x00FFFFFF, bgr)
    return out


def blend(planes: Sequence[tuple[Pixels, NDArray[np.float32]]], shape: tuple[int, int, int]) -> Pixels:
    """A new frame of `shape`: the sum of resized planes, each through its `colour_table`."""
    out, totals = _blank(shape[:2], shape[2]), np.zeros((*shape[:2], 4), np.float32)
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
