"""From whatever the user holds to the encoder's frame. Serving, calibration and training come through here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ..bundle.manifest import Preprocessing
from ..errors import InputError
from ..worker import Worker
from .frames import Mask, Pixels, Region, fit_box, fit_mask, mark_missing
from .images import ImageLike, check_layout, read_image, read_mask
from .jobs import ZERO
from .layouts import Box, Layout, Picture, describe, is_yuv
from .resize import Plan, Samples, copy_rgb, is_readable, resample

_AT_ONCE = 4
"""How many regions are resized in one step. Their frames share an allocation."""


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


def planes_of(buffer: Pixels, layout: Layout) -> tuple[list[Samples], tuple[int, ...]]:
    """Views of a buffer's planes, and where red, green and blue are in their sum."""
    picture = describe(layout, buffer.shape)
    if len(picture.planes) == 1 and picture.planes[0].shape[2] > 1:
        bgr = layout.startswith("bgr")
        if buffer.strides[2] == -1:  # `frame[..., ::-1]`, the usual way to turn OpenCV's frames into RGB
            buffer = buffer[..., 2::-1]
            bgr = not bgr
        return [Samples(buffer)], (2, 1, 0) if bgr else (0, 1, 2)
    if layout.startswith("i420") and not buffer.flags.c_contiguous:
        raise InputError(
            "an I420 frame must be contiguous, since each row of its buffer holds two of chroma: "
            "give the whole padded buffer, with region=(0, 0, width, height)"
        )
    # Planes are resized first, so that only the small picture's colours are converted.
    planes = []
    row = buffer.size // len(buffer)
    for plane, table in zip(picture.planes, picture.tables, strict=True):
        rows, columns, channels = plane.shape
        if columns * channels == row:  # whole rows, which a camera may have padded
            values = buffer[plane.start // row : plane.start // row + rows]
        else:
            values = buffer.reshape(-1)[plane.start : plane.start + math.prod(plane.shape)]
        planes.append(Samples(values.reshape(plane.shape), plane.step, table))
    return planes, (0, 1, 2)


@dataclass(slots=True)
class Regions:
    """Checked boxes in one decoded picture, whose upright `size` is (height, width). Iterating gives their frames."""

    rules: Preprocessing
    size: tuple[int, int]
    boxes: list[Box]
    planes: list[Samples]
    order: tuple[int, ...]
    masks: list[Mask]

    def __len__(self) -> int:
        return len(self.boxes)

    def __iter__(self) -> Iterator[Pixels]:
        for start in range(0, len(self.boxes), _AT_ONCE):
            yield from self.frames(start, start + _AT_ONCE)

    def after(self, count: int) -> "Regions":
        """Without the first `count` boxes."""
        return replace(self, boxes=self.boxes[count:]) if count else self

    def frames(self, start: int, stop: int, worker: Worker | None = None) -> Pixels:
        """New frames for these boxes, in one array."""
        boxes = self.boxes[start:stop]
        frames = resample(self.planes, boxes, (self.rules.height, self.rules.width), self.order, worker)
        if self.masks:
            for frame, box in zip(frames, boxes, strict=True):
                missing = missing_pixels(self.rules, self.masks, self.size, box)
                if missing is not None:
                    mark_missing(frame, missing)
        return frames


def prepare_regions(
    rules: Preprocessing,
    image: ImageLike,
    regions: Sequence[Region | None],
    mask: ImageLike | None = None,
    layout: Layout = "rgb",
) -> Regions:
    """Decode `image` once, and check each of `regions`. A reduced JPEG's `size` is the reduced one."""
    # A reduced JPEG has the same edges only if all of it, or its centred square, is read.
    whole = mask is None and len(regions) == 1 and regions[0] is None
    reducible = whole and (rules.fit == "stretch" or rules.height == rules.width)
    buffer, picture, transparent = _read(image, layout, max(rules.height, rules.width) if reducible else None)
    masks = [] if mask is None else [read_mask(mask)]
    if transparent is not None:
        masks.append(transparent)
    boxes = [fit_box(rules, picture.height, picture.width, region, picture.step) for region in regions]
    planes, order = planes_of(buffer, layout)
    if rules.mask:
        order += (ZERO,)
    return Regions(rules, (picture.height, picture.width), boxes, planes, order, masks)


@lru_cache(maxsize=64)
def _camera_plan(
    height: int,
    width: int,
    mask: bool,
    fit: Any,
    layout: Layout,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
) -> Plan | None:
    """For the whole of a contiguous array. A camera repeats one, so it is checked and planned once."""
    rules = Preprocessing(width=width, height=height, mask=mask, fit=fit)
    whole = prepare_regions(rules, np.empty(shape, dtype), (None,), None, layout)
    if not all(map(is_readable, whole.planes)):
        return None
    return Plan(whole.planes, whole.boxes, (height, width), whole.order)


def prepare(
    rules: Preprocessing,
    image: ImageLike,
    mask: ImageLike | None = None,
    layout: Layout = "rgb",
    region: Region | None = None,
    worker: Worker | None = None,
) -> Pixels:
    """A new uint8 frame of `rules.shape`."""
    if mask is None and region is None and type(image) is np.ndarray and image.flags.c_contiguous:
        plan = _camera_plan(
            rules.height, rules.width, rules.mask, rules.fit, layout, image.shape, image.dtype
        )
        if layout == "rgb" and image.shape == (rules.height, rules.width, 3):
            return copy_rgb(image, np.empty(rules.shape, np.uint8))
        if plan is not None:
            return plan.run(image.ctypes.data, worker)[0]
    return prepare_regions(rules, image, (region,), mask, layout).frames(0, 1, worker)[0]
