"""From whatever the user holds to the encoder's frame. Serving, calibration and training come through here."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..bundle.manifest import Preprocessing
from ..errors import InputError
from .frames import Mask, Pixels, Region, fit_box, fit_mask, mark_missing
from .images import ImageLike, check_layout, read_image, read_mask
from .layouts import Box, Layout, Picture, describe, is_yuv
from .resize import blend, resize_rgb


def missing_pixels(rules: Preprocessing, masks: list[Mask], shape: tuple[int, ...], box: Box) -> Mask | None:
    """The union of full-size `masks` at the encoder's size, or None if nothing is missing."""
    missing = np.logical_or.reduce([fit_mask(mask, shape, box, rules.shape[:2]) for mask in masks])
    if not missing.any():
        return None
    if not rules.mask:
        raise InputError("pixels are masked or transparent, but this model was trained without masks")
    return missing


def _read(image: ImageLike, layout: Layout, least: int | None) -> tuple[Pixels, Picture, Mask | None]:
    """The buffer, what it holds, and its transparent pixels. A JPEG may be decoded to as few as `least` a side."""
    if not isinstance(image, np.ndarray):
        if layout != "rgb":
            raise InputError(f"layout={layout!r} describes an array: files and PIL images know their own")
        pixels, transparent = read_image(image, least)
        return pixels, describe(layout, pixels.shape), transparent
    check_layout(image.shape[:2] if is_yuv(layout) else image.shape, image.dtype)
    return image, describe(layout, image.shape), None


def _resized(
    buffer: Pixels, picture: Picture, layout: Layout, box: Box, shape: tuple[int, int, int]
) -> Pixels:
    if len(picture.planes) == 1 and picture.planes[0].shape[2] > 1:
        return resize_rgb(buffer[box], shape, layout.startswith("bgr"))
    # Planes are resized first, so that only the small picture's colours are converted.
    planes, row = [], buffer.size // len(buffer)
    for plane, table in zip(picture.planes, picture.tables, strict=True):
        if math.prod(plane.shape[1:]) == row:  # whole rows, which a camera may have padded
            samples = buffer[plane.start // row :][: plane.shape[0]]
        else:
            samples = buffer.reshape(-1)[plane.start :][: math.prod(plane.shape)]
        planes.append((samples.reshape(plane.shape)[plane.within(box)], table))
    return blend(planes, shape)


def prepare_regions(
    rules: Preprocessing,
    image: ImageLike,
    regions: Sequence[Region | None],
    mask: ImageLike | None = None,
    layout: Layout = "rgb",
) -> Iterator[Pixels]:
    """A new frame for each of `regions`, from one decoding. All are checked before the first is made."""
    shape = rules.shape
    # A reduced JPEG has the same edges only if all of it, or its centred square, is read.
    whole = mask is None and len(regions) == 1 and regions[0] is None
    reducible = whole and (rules.fit == "stretch" or shape[0] == shape[1])
    buffer, picture, transparent = _read(image, layout, max(shape[:2]) if reducible else None)
    masks = [] if mask is None else [read_mask(mask)]
    masks += [] if transparent is None else [transparent]
    size = picture.height, picture.width
    for box in [fit_box(rules, *size, region, picture.step) for region in regions]:
        frame = _resized(buffer, picture, layout, box, shape)
        if masks and (missing := missing_pixels(rules, masks, size, box)) is not None:
            mark_missing(frame, missing)
        yield frame


@lru_cache(maxsize=64)
def _camera_box(
    height: int, width: int, fit: Any, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Box | None:
    """The crop of a colour array. Remembering it and its checks halves the Python around a small frame."""
    check_layout(shape, dtype)
    rules = Preprocessing(width=width, height=height, mask=False, fit=fit)
    return fit_box(rules, shape[0], shape[1]) if shape[2:] in ((3,), (4,)) else None


def prepare(
    rules: Preprocessing,
    image: ImageLike,
    mask: ImageLike | None = None,
    layout: Layout = "rgb",
    region: Region | None = None,
) -> Pixels:
    """A new uint8 frame of `rules.shape`."""
    if mask is None and region is None and layout in ("rgb", "bgr") and type(image) is np.ndarray:
        box = _camera_box(rules.height, rules.width, rules.fit, image.shape, image.dtype)
        if box is not None:
            return resize_rgb(image[box], rules.shape, layout == "bgr")
    (frame,) = prepare_regions(rules, image, (region,), mask, layout)
    return frame
