"""From whatever the user holds to the encoder's frame. Serving and calibration both come through here."""

import numpy as np

from ..bundle.manifest import Preprocessing
from ..errors import InputError
from .frames import Mask, Pixels, Region, crop_box, fit_mask, pack
from .images import ImageLike, check_layout, read_image, read_mask
from .layouts import Layout, channel_order, chroma_box, is_nv12, nv12_height, yuv_to_rgb
from .resize import resample, resize


def _from_nv12(buffer: Pixels, box: tuple[slice, slice], layout: Layout, size: int) -> Pixels:
    """Planes are resized first, so only the small picture is converted."""
    luma, chroma = buffer[box], buffer[chroma_box(box, nv12_height(buffer.shape))]
    side = len(luma)
    planes = [luma.reshape(side, side, 1), chroma.reshape(side // 2, side // 2, 2)]
    matrix, offset = yuv_to_rgb(layout)
    rgb = np.concatenate([resample(plane, size) for plane in planes], axis=2) @ matrix + offset
    return np.rint(rgb).clip(0, 255).astype(np.uint8)


def missing_pixels(
    rules: Preprocessing, masks: list[Mask], shape: tuple[int, ...], box: tuple[slice, slice]
) -> Mask | None:
    """The union of full-size `masks` at the encoder's size, or None if nothing is missing."""
    missing = np.logical_or.reduce([fit_mask(mask, shape, box, rules.size) for mask in masks])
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
    size, transparent = rules.size, None
    if layout != "rgb" and not isinstance(image, np.ndarray):
        raise InputError(f"layout={layout!r} describes an array: files and PIL images know their own")
    if is_nv12(layout) and isinstance(image, np.ndarray):
        check_layout(image.shape, image.dtype)
        shape = (nv12_height(image.shape), image.shape[1])
        box = crop_box(*shape, region, step=2)
        pixels = _from_nv12(image, box, layout, size)
    else:
        pixels, transparent = read_image(image, size if mask is None and region is None else None)
        shape = pixels.shape
        box = crop_box(shape[0], shape[1], region)
        pixels = resize(pixels[box], size)[..., channel_order(layout)]
    masks = [] if mask is None else [read_mask(mask)]
    masks += [] if transparent is None else [transparent]
    frame = np.empty(rules.shape, np.uint8)
    pack(pixels, missing_pixels(rules, masks, shape, box) if masks else None, frame)
    return frame
