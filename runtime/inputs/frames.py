"""The geometry and byte layout of the frame that the encoder reads."""

import operator

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .resize import resample

Pixels = NDArray[np.uint8]
Mask = NDArray[np.bool_]
Region = tuple[int, int, int, int]

_COLOUR, _MISSING = np.array(0x00FFFFFF, "<u4"), np.array(0xFF000000, "<u4")


def crop_box(height: int, width: int, region: Region | None, step: int = 1) -> tuple[slice, slice]:
    """Rows and columns of the largest centred square of a picture or of its `region`, on a grid of `step`."""
    try:
        left, top, across, down = (0, 0, width, height) if region is None else map(operator.index, region)
    except (TypeError, ValueError):
        raise InputError(f"a region is four integers (left, top, width, height), not {region!r}") from None
    side = min(across, down) // step * step
    if side < 1 or not (0 <= left <= width - across and 0 <= top <= height - down):
        raise InputError(f"the region {region} (left, top, width, height) is not inside {width}x{height}")
    left, top = (left + (across - side) // 2) // step * step, (top + (down - side) // 2) // step * step
    return slice(top, top + side), slice(left, left + side)


def fit_mask(mask: Mask, shape: tuple[int, ...], box: tuple[slice, slice], size: int) -> Mask:
    """Crop and resize the mask of a picture of this `shape`."""
    if mask.shape != shape[:2]:
        raise InputError(
            f"the mask is {mask.shape[1]}x{mask.shape[0]} but the image is {shape[1]}x{shape[0]}: "
            "give a mask of the image's size"
        )
    mask = mask[box]
    # A pixel to which a missing one contributes is missing, so that what they hold cannot matter.
    return mask if len(mask) == size else resample(mask.view(np.uint8)[..., None], size)[..., 0] > 0


def pack(pixels: Pixels, mask: Mask | None, frame: Pixels) -> None:
    """Fill `frame`, [S, S, 3] or [S, S, 4]. Missing pixels are black, and 255 in the fourth channel."""
    if frame.shape[2] == 3:
        frame[...] = pixels
        return
    words = frame.view("<u4").reshape(-1)
    # Reading overlapping 4-byte words is ten times faster than NumPy's copy of 3-byte pixels.
    flat = np.ascontiguousarray(pixels).reshape(-1)
    words[:-1] = np.ndarray(len(words) - 1, "<u4", flat, strides=3)
    frame[-1, -1, :3] = flat[-3:]
    words &= _COLOUR
    if mask is not None:
        np.copyto(words, _MISSING, where=mask.reshape(-1))
