"""Camera pixel layouts, and the colour arithmetic that the host and the GPU share."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError

Layout = Literal["rgb", "bgr", "rgba", "bgra", "nv12", "nv12-709"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)

# The shares of red and blue in luma, from ITU-R BT.601 and BT.709.
_LUMA = {"nv12": (0.299, 0.114), "nv12-709": (0.2126, 0.0722)}


def is_nv12(layout: Layout) -> bool:
    if layout not in LAYOUTS:
        raise InputError(f"unknown layout {layout!r}: use one of {', '.join(LAYOUTS)}")
    return layout in _LUMA


def channel_order(layout: Layout) -> slice:
    """Picks red, green and blue from a pixel. A fourth byte is padding."""
    return slice(2, None, -1) if layout.startswith("bgr") else slice(3)


def nv12_height(shape: tuple[int, ...]) -> int:
    """The picture's height, for a buffer of a luma plane above an interleaved chroma plane."""
    if shape[2:] not in ((), (1,)) or shape[0] % 3 or shape[1] % 2:
        raise InputError(f"an NV12 frame is [H * 3 / 2, W] with H and W even, not {list(shape)}")
    return shape[0] // 3 * 2


def chroma_box(box: tuple[slice, slice], height: int) -> tuple[slice, slice]:
    """Where the chroma of a luma `box` lies in an NV12 buffer."""
    return slice(height + box[0].start // 2, height + box[0].stop // 2), box[1]


def yuv_to_rgb(layout: Layout) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """`matrix` and `offset` such that rgb = yuv @ matrix + offset, for limited-range video."""
    red, blue = _LUMA[layout]
    green = 1 - red - blue
    u, v = 2 * (1 - blue), 2 * (1 - red)
    matrix = np.array([[1, 1, 1], [0, -u * blue / green, u], [v, -v * red / green, 0]])
    matrix *= 255 / np.array([[219], [224], [224]])
    return matrix.astype(np.float32), (-np.array([16, 128, 128]) @ matrix).astype(np.float32)
