"""The one resize that training, calibration and serving share.

Each axis is averaged over whole blocks of pixels, then interpolated linearly over the remaining
ratio, which is under two. It is linear and separable, so a GPU graph can do the same.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray


@lru_cache(maxsize=32)
def _taps(
    length: int, size: int
) -> tuple[int, slice, NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    """Block length, the pixels that blocks cover, and each output's two blocks and their mix."""
    block = max(length // size, 1)
    blocks = length // block
    start = (length - blocks * block) // 2
    centres = ((np.arange(size) + 0.5) * (length / size) - start) / block - 0.5
    centres = centres.clip(0, blocks - 1)
    before = centres.astype(np.intp)
    after = np.minimum(before + 1, blocks - 1)
    mix = (centres - before).astype(np.float32)
    return block, slice(start, start + blocks * block), before, after, mix[:, None, None]


def resample_rows(pixels: NDArray[np.uint8] | NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """[rows, columns, channels] -> float32 [size, columns, channels]."""
    block, covered, before, after, mix = _taps(len(pixels), size)
    rows = pixels
    if block > 1:
        # Summing a large frame in 16 bits is several times faster than in floats.
        exact = np.uint16 if pixels.dtype == np.uint8 and block <= 257 else np.float32
        rows = pixels[covered].reshape(-1, block, *pixels.shape[1:]).sum(1, dtype=exact)
    out: NDArray[Any] = rows[before] * ((1 - mix) / np.float32(block))
    if mix.any():
        out += rows[after] * (mix / np.float32(block))
    return out


def weights(length: int, size: int) -> NDArray[np.float32]:
    """[size, length]: `resample_rows` as a matrix."""
    block, covered, before, after, mix = _taps(length, size)
    matrix = np.zeros((size, length), np.float32)
    for blocks, share in ((before, 1 - mix), (after, mix)):
        pixels = covered.start + block * blocks[:, None] + np.arange(block)
        matrix[np.arange(size)[:, None], pixels] += share[:, 0] / block
    return matrix


def _turn(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Swap rows and columns, moving each pixel as one item."""
    rows, columns, channels = pixels.shape
    items = np.ascontiguousarray(pixels).view(f"V{4 * channels}")[..., 0]
    return np.ascontiguousarray(items.T).view(np.float32).reshape(columns, rows, channels)


def resample(pixels: NDArray[np.uint8], size: int | tuple[int, int]) -> NDArray[np.float32]:
    """[H, W, C] -> float32 [height, width, C], not yet rounded."""
    height, width = size if isinstance(size, tuple) else (size, size)
    return _turn(resample_rows(_turn(resample_rows(pixels, height)), width))


def resize(pixels: NDArray[np.uint8], size: int | tuple[int, int]) -> NDArray[np.uint8]:
    """uint8 [H, W, C] to `size`: (height, width), or a square's side. One of that size is returned as it is."""
    if pixels.shape[:2] == (size if isinstance(size, tuple) else (size, size)):
        return pixels
    resized = resample(pixels, size)
    return np.rint(resized, out=resized).astype(np.uint8)
