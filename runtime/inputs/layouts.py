"""Camera pixel layouts, as planes and colour arithmetic that the host and the GPU share."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, get_args

import numpy as np

from ..errors import InputError
from .resize import Box as Box
from .resize import Matrix, colour_table

# fmt: off
Layout = Literal[
    "rgb", "bgr", "rgba", "bgra",
    "nv12", "nv12-709", "nv12-full", "nv12-709-full",
    "nv21", "nv21-709", "nv21-full", "nv21-709-full",
    "i420", "i420-709", "i420-full", "i420-709-full",
    "yuyv", "yuyv-709", "yuyv-full", "yuyv-709-full",
    "uyvy", "uyvy-709", "uyvy-full", "uyvy-709-full",
]
# fmt: on
LAYOUTS: tuple[Layout, ...] = get_args(Layout)


@dataclass(frozen=True, eq=False)
class Plane:
    """uint8 samples of `shape` [rows, columns, channels], from byte `start` of a compact buffer.

    A sample covers `step` (down, across) pixels, and adds `sample @ colours` to their red, green and blue.
    """

    start: int
    shape: tuple[int, int, int]
    step: tuple[int, int]
    colours: Matrix


@dataclass(frozen=True, eq=False)
class Picture:
    """What a buffer holds. A pixel's RGB is `offset` plus each plane's part. Crops lie on a grid of `step`."""

    height: int
    width: int
    planes: tuple[Plane, ...]
    offset: Matrix
    step: tuple[int, int]

    @cached_property
    def tables(self) -> list[Matrix]:
        return [colour_table(plane.colours, self.offset) for plane in self.planes]


def is_yuv(layout: Layout) -> bool:
    if layout not in LAYOUTS:
        raise InputError(
            f"unknown layout {layout!r}: use rgb, bgr, rgba or bgra; or nv12, nv21, i420, yuyv or uyvy, "
            "followed by -709 for BT.709 and then -full for full range"
        )
    return layout[:3] not in ("rgb", "bgr")


def yuv_to_rgb(layout: Layout) -> tuple[Matrix, Matrix]:
    """`matrix` and `offset` such that rgb = yuv @ matrix + offset."""
    # The shares of red and blue in luma, from ITU-R BT.709 and BT.601.
    red, blue = (0.2126, 0.0722) if "-709" in layout else (0.299, 0.114)
    green = 1 - red - blue
    u = 2 * (1 - blue)
    v = 2 * (1 - red)
    matrix = np.array([[1, 1, 1], [0, -u * blue / green, u], [v, -v * red / green, 0]])
    black, luma, chroma = (0, 255, 255) if layout.endswith("-full") else (16, 219, 224)
    matrix *= 255 / np.array([[luma], [chroma], [chroma]])
    return matrix.astype(np.float32), (-np.array([black, 128, 128]) @ matrix).astype(np.float32)


def _rgb(layout: Layout, shape: tuple[int, ...]) -> Picture:
    height, width, channels = (*shape, 1)[:3]
    if len(shape) > 3 or channels not in (1, 3, 4):
        raise InputError(f"a frame of layout {layout} is [H, W, 3], [H, W, 4] or [H, W], not {list(shape)}")
    colours = np.ones((1, 3)) if channels == 1 else np.eye(channels)[:, channel_order(layout)]
    plane = Plane(0, (height, width, channels), (1, 1), colours.astype(np.float32))
    return Picture(height, width, (plane,), np.zeros(3, np.float32), (1, 1))


@lru_cache(maxsize=64)
def describe(layout: Layout, shape: tuple[int, ...]) -> Picture:
    """The picture in a uint8 array of this `shape`. A fourth byte of an RGB pixel is padding."""
    if not is_yuv(layout):
        return _rgb(layout, shape)
    family = layout[:4]
    matrix, offset = yuv_to_rgb(layout)
    rows = dict(zip("yuv", matrix, strict=True))

    def plane(start: int, step: tuple[int, int], samples: str) -> Plane:
        colours = np.array([rows.get(sample, (0, 0, 0)) for sample in samples], np.float32)
        return Plane(start, (height // step[0], width // step[1], len(samples)), step, colours)

    if family in ("yuyv", "uyvy"):
        if shape[2:] not in ((), (1,), (2,)) or len(shape) < 2 or shape[1] * (*shape, 1)[2] % 4:
            raise InputError(f"a {family} frame is [H, W, 2] or [H, W * 2] with W even, not {list(shape)}")
        height = shape[0]
        width = shape[1] * (*shape, 1)[2] // 2
        luma, chroma = ("y-", "-u-v") if family == "yuyv" else ("-y", "u-v-")
        return Picture(height, width, (plane(0, (1, 1), luma), plane(0, (1, 2), chroma)), offset, (1, 2))
    if shape[2:] not in ((), (1,)) or len(shape) < 2 or shape[0] % 3 or shape[1] % 2:
        raise InputError(f"an {family.upper()} frame is [H * 3 / 2, W] with H and W even, not {list(shape)}")
    height = shape[0] // 3 * 2
    width = shape[1]
    area = height * width
    if family == "i420":
        chromas = plane(area, (2, 2), "u"), plane(area + area // 4, (2, 2), "v")
    else:
        chromas = (plane(area, (2, 2), "uv" if family == "nv12" else "vu"),)
    return Picture(height, width, (plane(0, (1, 1), "y"), *chromas), offset, (2, 2))


def buffer_shape(layout: Layout, width: int, height: int) -> tuple[int, ...]:
    """Of the array that holds a picture of this size."""
    if min(width, height) < 1:
        raise InputError(f"a frame cannot be {width}x{height}")
    if not is_yuv(layout):
        return height, width, len(layout)
    rows, columns = (height, 2 * width) if layout[:4] in ("yuyv", "uyvy") else (height * 3 // 2, width)
    picture = describe(layout, (rows, columns))
    if picture.height != height:
        raise InputError(f"a frame of layout {layout} has an even height, not {height}")
    return rows, columns


def channel_order(layout: Layout) -> slice:
    """Picks red, green and blue from a pixel."""
    return slice(2, None, -1) if layout.startswith("bgr") else slice(3)
