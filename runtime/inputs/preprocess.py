"""From whatever the user holds to the encoder's frame. Serving and calibration both come through here."""

import numpy as np

from ..bundle.manifest import Preprocessing
from ..errors import InputError
from .frames import Mask, Pixels, Region, fit_box, fit_mask, pack
from .images import ImageLike, check_layout, read_image, read_mask
from .layouts import Box, Layout, Picture, channel_order, describe, is_yuv
from .resize import resample, resize


def _from_yuv(buffer: Pixels, picture: Picture, box: Box, size: tuple[int, int]) -> Pixels:
    """Planes are resized first, so only the small picture is converted."""
    rgb, flat = picture.offset, buffer.reshape(-1)
    for plane in picture.planes:
        samples = flat[plane.start :][: np.prod(plane.shape)].reshape(plane.shape)
        rgb = rgb + resample(samples[plane.within(box)], size) @ plane.colours
    return np.rint(rgb).clip(0, 255).astype(np.uint8)


def missing_pixels(rules: Preprocessing, masks: list[Mask], shape: tuple[int, ...], box: Box) -> Mask | None:
    """The union of full-size `masks` at the encoder's size, or None if nothing is missing."""
    missing = np.logical_or.reduce([fit_mask(mask, shape, box, rules.shape[:2]) for mask in masks])
    if not missing.any():
        return None
    if not rules.mask:
        raise InputError("pixels are masked or transparent, but this model was trained without masks")
    return missing


def prepare(
    rules: Preprocessing,
    image: ImageLike,
    mask: ImageLike | None = None,
    layout: Layout = "rgb",
    region: Region | None = None,
) -> Pixels:
    """A new uint8 frame of `rules.shape`."""
    size, transparent = rules.shape[:2], None
    if layout != "rgb" and not isinstance(image, np.ndarray):
        raise InputError(f"layout={layout!r} describes an array: files and PIL images know their own")
    if is_yuv(layout) and isinstance(image, np.ndarray):
        picture = describe(layout, image.shape)
        shape = picture.height, picture.width
        check_layout(shape, image.dtype)
        box = fit_box(rules, *shape, region, picture.step)
        pixels = _from_yuv(image, picture, box, size)
    else:
        pixels, transparent = read_image(image, max(size) if mask is None and region is None else None)
        shape = pixels.shape
        box = fit_box(rules, shape[0], shape[1], region)
        pixels = resize(pixels[box], size)[..., channel_order(layout)]
    masks = [] if mask is None else [read_mask(mask)]
    masks += [] if transparent is None else [transparent]
    frame = np.empty(rules.shape, np.uint8)
    pack(pixels, missing_pixels(rules, masks, shape, box) if masks else None, frame)
    return frame
