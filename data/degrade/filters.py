"""Resampling and lossy compression of pictures [n, 3, H, W], as matrices that multiply rows and columns."""

import io
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...runtime.inputs.layouts import yuv_to_rgb
from ...runtime.inputs.resize import weights
from .draws import Array, Draws

Matrix = NDArray[np.float32]

_KERNELS = (
    Image.Resampling.BOX,
    Image.Resampling.BILINEAR,
    Image.Resampling.BICUBIC,
    Image.Resampling.LANCZOS,
)
_MACROBLOCK = 16


@lru_cache(maxsize=64)
def ramp(length: int) -> Matrix:
    return np.arange(length, dtype=np.float32)


def filtered(pictures: Array, down: Array, across: Array) -> Array:
    """`down` is [..., new H, H], and `across` [..., new W, W]."""
    return down @ pictures @ across.swapaxes(-1, -2)


@lru_cache(maxsize=128)
def _resizers(length: int, size: int) -> Matrix:
    """[kernels, 1, size, length]: semint's own resize, and then the kernels that other software uses."""
    identity = Image.fromarray(np.eye(length, dtype=np.float32))
    # Skipping most pixels would be a far harder corruption than the one that is named.
    kernels = (*_KERNELS, Image.Resampling.NEAREST if length <= 4 * size else Image.Resampling.BOX)
    others = [np.asarray(identity.resize((length, size), kernel)) for kernel in kernels]
    return np.stack([weights(length, size), *others])[:, None]


def rescaled(pictures: Array, ratio: float, draws: Draws, any_kernel: bool) -> Array:
    """Shrink by `ratio`, and enlarge again."""
    full = tuple(pictures.shape[2:])
    small = tuple(max(int(length / ratio), 1) for length in full)
    for before, after in ((full, small), (small, full)):
        down, across = (draws.table(_resizers, *lengths) for lengths in zip(before, after, strict=True))
        kernel = draws.integers(len(down), len(pictures)) if any_kernel else 0
        pictures = filtered(pictures, down[kernel], across[kernel])
    return pictures


@lru_cache(maxsize=64)
def _cosines(length: int, block: int, subsampling: int, inverse: bool) -> Matrix:
    """One axis of a block DCT. It pads to whole macroblocks and subsamples, and its inverse undoes both."""
    padded = -(-length // _MACROBLOCK) * _MACROBLOCK
    frequency, place = np.ogrid[:block, :block]
    basis = np.cos(np.pi * frequency * (place + 0.5) / block) * np.sqrt((1 + (frequency > 0)) / block)
    transform = np.kron(np.eye(padded // subsampling // block), basis)
    if inverse:
        return (weights(padded // subsampling, padded)[:length] @ transform.T).astype(np.float32)
    pad = np.eye(length)[np.minimum(np.arange(padded), length - 1)]
    return (transform @ weights(padded, padded // subsampling) @ pad).astype(np.float32)


def _transformed(
    planes: Array, size: tuple[int, int], block: int, chroma: bool, inverse: bool, draws: Draws
) -> Array:
    return filtered(planes, *(draws.table(_cosines, length, block, 1 + chroma, inverse) for length in size))


@lru_cache(maxsize=2)
def _colours(to_rgb: bool) -> Matrix:
    """JPEG's YCbCr, which is full-range BT.601."""
    matrix = yuv_to_rgb("nv12-full")[0].T
    return np.array(matrix if to_rgb else np.linalg.inv(matrix), np.float32)


def recoloured(pictures: Array, matrix: Array) -> Array:
    """`matrix` is [3, 3], or [n, 3, 3]."""
    return (matrix @ pictures.reshape(len(pictures), 3, -1)).reshape(pictures.shape)


@lru_cache(maxsize=64)
def _jpeg_steps(chroma: bool, height: int, width: int) -> Matrix:
    """The standard quantisation table, which is that of quality 50, repeated for every block."""
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG", quality=50)
    table = vars(Image.open(file))["quantization"][int(chroma)]
    return np.tile(np.array(table, np.float32).reshape(8, 8), (height // 8, width // 8))


def jpeg(pictures: Array, quality: Array, draws: Draws) -> Array:
    """Baseline JPEG with 4:2:0 chroma. `quality` is [n, 1, 1, 1], on libjpeg's scale."""
    xp = draws.xp
    size = tuple(pictures.shape[2:])
    percent = xp.where(quality < 50, xp.floor(5000 / quality), 200 - 2 * quality)
    planes = recoloured(pictures.clip(0, 255) - 128, draws.table(_colours, False))
    for chroma, part in ((False, slice(1)), (True, slice(1, 3))):
        coefficients = _transformed(planes[:, part], size, 8, chroma, False, draws)
        steps = draws.table(_jpeg_steps, chroma, *coefficients.shape[2:])
        steps = xp.floor(steps * percent / 100 + 0.5).clip(1, 255)
        planes[:, part] = _transformed(xp.round(coefficients / steps) * steps, size, 8, chroma, True, draws)
    return recoloured(planes, draws.table(_colours, True)) + 128


def video(pictures: Array, block: int, draws: Draws) -> Array:
    """The losses of H.264 and its kin, at a quantiser of 20 to 42: a smooth prediction that is a little
    off, and a residual whose small coefficients are dropped. It is a likeness, not a codec."""
    xp = draws.xp
    n = len(pictures)
    size = tuple(pictures.shape[2:])
    step = 2 ** ((42 - 22 * draws.uniform(0, 1, n, 1, 1, 1) ** 2 - 4) / 6)
    planes = recoloured(pictures.clip(0, 255) - 128, draws.table(_colours, False))
    grid = [max(length // _MACROBLOCK, 1) for length in size]
    enlarge = (draws.table(weights, cells, length) for cells, length in zip(grid, size, strict=True))
    drift = filtered((draws.normal(n, 3, *grid) + draws.normal(n, 3, 1, 1) / 2) * step / 24, *enlarge)
    prediction = rescaled(planes, 8, draws, any_kernel=False) + drift
    planes = planes - prediction
    for chroma, part in ((False, slice(1)), (True, slice(1, 3))):
        levels = _transformed(planes[:, part], size, block, chroma, False, draws) / step
        levels = xp.sign(levels) * xp.floor(abs(levels) + 0.36)
        planes[:, part] = _transformed(levels * step, size, block, chroma, True, draws)
    return recoloured(planes + prediction, draws.table(_colours, True)) + 128
