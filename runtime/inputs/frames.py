"""The geometry and byte layout of the frame that the encoder reads."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import Preprocessing
from ..errors import InputError
from .layouts import Box
from .resize import Pixels as Pixels
from .resize import Samples, colour_table, resample

Mask = NDArray[np.bool_]
Region = Sequence[float] | NDArray[Any]
"""Left, top, width and height, in pixels."""

_MISSING = np.array(0xFF000000, "<u4")
_ANY_SHARE = colour_table(np.array([[1e37]], np.float32))


def listed_regions(boxes: Any) -> list[Region]:
    """[n, 4] boxes from a list, an array or a tensor, as Python's own numbers."""
    try:
        array = np.array(boxes.tolist() if hasattr(boxes, "tolist") else list(boxes), np.float64)
    except (TypeError, ValueError):
        array = np.zeros(1)
    if array.shape != (0,) and array.shape[1:] != (4,):
        raise InputError(
            "boxes are [n, 4], a row of (left, top, width, height) for each: give even one in a list"
        )
    return array.tolist()


def _covered(start: float, length: float, limit: int) -> tuple[int, int]:
    """The first pixel and the number of pixels of a stretch of one axis, cut to the picture."""
    first = math.floor(start + 0.5)
    end = math.floor(start + length + 0.5)
    if not 0 <= first < end <= limit:
        first = min(max(first, 0), limit - 1)
        end = max(min(end, limit), first + 1)
    return first, end - first


def box_shares(region: Region | None, height: int, width: int) -> tuple[float, float, float, float]:
    """The left, top, width and height of a region that `fit_box` accepts, as shares of the picture.

    Its edges go to the nearest whole pixel, and it is cut to the picture. None is the whole picture.
    """
    if region is None:
        return 0.0, 0.0, 1.0, 1.0
    left, across = _covered(float(region[0]), float(region[2]), width)
    top, down = _covered(float(region[1]), float(region[3]), height)
    return left / width, top / height, across / width, down / height


def _centred(first: int, length: int, kept: int, step: int) -> slice:
    kept = (kept // step or 1) * step
    if length > kept:
        first += (length - kept) // 2
    first -= first % step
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
    if region is None:
        left = top = 0
        across = width
        down = height
    else:
        try:
            x, y, w, h = map(float, () if isinstance(region, str | bytes) else region)
        except (TypeError, ValueError):
            raise InputError(f"a region is four numbers (left, top, width, height), not {region!r}") from None
        if not (w > 0 and h > 0 and -w < x < width and -h < y < height and math.isfinite(w + h)):
            raise InputError(
                f"the region ({x:g}, {y:g}, {w:g}, {h:g}), as (left, top, width, height), "
                f"has no part inside {width}x{height}"
            )
        left, across = _covered(x, w, width)
        top, down = _covered(y, h, height)
    rows = down
    columns = across
    if rules.fit == "crop":
        rows = min(down, round(across * rules.height / rules.width))
        columns = min(across, round(down * rules.width / rules.height))
    return _centred(top, down, rows, step[0]), _centred(left, across, columns, step[1])


def fit_mask(mask: Mask, shape: tuple[int, ...], box: Box, size: tuple[int, int]) -> Mask:
    """Crop and resize the mask of a picture of this `shape`."""
    if mask.shape != shape[:2]:
        raise InputError(
            f"the mask is {mask.shape[1]}x{mask.shape[0]} but the image is {shape[1]}x{shape[0]}: "
            "give a mask of the image's size"
        )
    if mask[box].shape == size:
        return mask[box]
    # A pixel to which a missing one contributes is missing, so that what they hold cannot matter.
    plane = Samples(mask.view(np.uint8)[..., None], colours=_ANY_SHARE)
    return resample([plane], [box], size, (0,))[0, ..., 0] > 0


def mark_missing(frame: Pixels, missing: Mask) -> None:
    """In a frame [H, W, 4], missing pixels are black, and 255 in the fourth channel."""
    np.copyto(frame.view("<u4")[..., 0], _MISSING, where=missing)
