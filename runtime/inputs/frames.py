"""The geometry and byte layout of the frame that the encoder reads."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import Preprocessing
from ..errors import InputError
from .layouts import Box
from .resize import resample

Pixels = NDArray[np.uint8]
Mask = NDArray[np.bool_]
Region = Sequence[float] | NDArray[Any]
"""Left, top, width and height, in pixels."""

_COLOUR, _MISSING = np.array(0x00FFFFFF, "<u4"), np.array(0xFF000000, "<u4")


def _covered(start: float, length: float, limit: int) -> tuple[int, int]:
    """The first pixel and the number of pixels of a stretch of one axis, cut to the picture."""
    first = min(max(math.floor(start + 0.5), 0), limit - 1)
    return first, max(min(math.floor(start + length + 0.5), limit) - first, 1)


def _centred(first: int, length: int, kept: int, step: int) -> slice:
    kept = max(kept // step, 1) * step
    first = (first + max(length - kept, 0) // 2) // step * step
    return slice(first, first + kept)


def fit_box(
    rules: Preprocessing,
    height: int,
    width: int,
    region: Region | None = None,
    step: tuple[int, int] = (1, 1),
) -> Box:
    """The rows and columns of a picture that the encoder reads, on a grid of `step` (down, across).

    A `region`'s edges go to the nearest whole pixel, and it is cut to the picture before it is fitted.
    """
    left, top, across, down = 0, 0, width, height
    if region is not None:
        try:
            x, y, w, h = map(float, () if isinstance(region, str | bytes) else region)
        except (TypeError, ValueError):
            raise InputError(f"a region is four numbers (left, top, width, height), not {region!r}") from None
        if not (w > 0 and h > 0 and -w < x < width and -h < y < height and math.isfinite(w + h)):
            raise InputError(
                f"the region ({x:g}, {y:g}, {w:g}, {h:g}), as (left, top, width, height), "
                f"has no part inside {width}x{height}"
            )
        (left, across), (top, down) = _covered(x, w, width), _covered(y, h, height)
    rows, columns = down, across
    if rules.fit == "crop":
        rows = min(down, round(across * rules.height / rules.width))
        columns = min(across, round(down * rules.width / rules.height))
    return _centred(top, down, rows, step[0]), _centred(left, across, columns, step[1])


def crop_box(height: int, width: int, region: Region | None, step: int = 1) -> Box:
    return fit_box(Preprocessing(width=1, height=1, mask=False), height, width, region, (step, step))


def fit_mask(mask: Mask, shape: tuple[int, ...], box: Box, size: tuple[int, int]) -> Mask:
    """Crop and resize the mask of a picture of this `shape`."""
    if mask.shape != shape[:2]:
        raise InputError(
            f"the mask is {mask.shape[1]}x{mask.shape[0]} but the image is {shape[1]}x{shape[0]}: "
            "give a mask of the image's size"
        )
    mask = mask[box]
    # A pixel to which a missing one contributes is missing, so that what they hold cannot matter.
    return mask if mask.shape == size else resample(mask.view(np.uint8)[..., None], size)[..., 0] > 0


def pack(pixels: Pixels, mask: Mask | None, frame: Pixels) -> None:
    """Fill `frame`, [H, W, 3] or [H, W, 4]. Missing pixels are black, and 255 in the fourth channel."""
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
