"""The host's preprocessing as matrices, for the graph that prepares frames on the GPU."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...bundle.graphs import Profile
from ...bundle.manifest import Preprocessing
from ...errors import InputError
from ...inputs.device_frames import DeviceFrame
from ...inputs.frames import Mask, Region, crop_box
from ...inputs.layouts import Layout, channel_order, chroma_box, is_nv12, nv12_height, yuv_to_rgb
from ...inputs.resize import weights

MAX_SIDE = 8192
Box = tuple[slice, slice]
Matrix = NDArray[np.float32]


@dataclass(frozen=True)
class Geometry:
    """A square crop of `side` pixels, `channels` bytes each, in compact rows. NV12's chroma rows follow its luma."""

    side: int
    channels: int
    layout: Layout

    def shapes(self, rules: Preprocessing) -> dict[str, tuple[int, ...]]:
        """Of the graph's inputs."""
        planes, height = (2, self.side * 3 // 2) if is_nv12(self.layout) else (1, self.side)
        width, outputs = self.side * self.channels, rules.size * rules.shape[2]
        return {
            "pixels": (height, width),
            "rows": (planes, rules.size, height),
            "columns": (planes, width, outputs),
            "overlay": (2, rules.size, outputs),
        }

    def matrices(self, rules: Preprocessing) -> tuple[Matrix, Matrix]:
        """`rows` and `columns`, such that the frame is the sum over planes of rows @ pixels @ columns."""
        if is_nv12(self.layout):
            colours = yuv_to_rgb(self.layout)[0]
            planes = [(self.side, colours[:1]), (self.side // 2, colours[1:])]
        else:
            picks = (
                np.eye(self.channels)[:, channel_order(self.layout)] if self.channels > 1 else np.ones((1, 3))
            )
            planes = [(self.side, picks)]
        shapes = self.shapes(rules)
        rows, columns = np.zeros(shapes["rows"], np.float32), np.zeros(shapes["columns"], np.float32)
        for plane, (side, colours) in enumerate(planes):
            resampling = weights(side, rules.size)
            rows[plane, :, plane * self.side :][:, :side] = resampling
            columns[plane] = np.kron(
                resampling.T, np.pad(colours, ((0, 0), (0, int(rules.mask)))).astype(np.float32)
            )
        return rows, columns

    def overlay(self, rules: Preprocessing, missing: Mask | None) -> Matrix:
        """A factor and a term for each value: NV12's colour offset, and missing pixels as `pack` marks them."""
        overlay = np.zeros((2, *rules.shape), np.float32)
        overlay[0] = 1
        if is_nv12(self.layout):
            overlay[1, ..., :3] = yuv_to_rgb(self.layout)[1]
        if missing is not None:
            overlay[:, missing] = 0
            overlay[1, missing, 3] = 255
        return overlay.reshape(self.shapes(rules)["overlay"])


def locate(
    frame: DeviceFrame, layout: Layout, region: Region | None
) -> tuple[Geometry, tuple[int, int], list[Box]]:
    """The crop's geometry, the picture's height and width, and the boxes of `frame` that make up the crop."""
    planar = is_nv12(layout)
    size = (nv12_height(frame.shape) if planar else frame.shape[0], frame.shape[1])
    box = crop_box(*size, region, step=1 + planar)
    side = box[0].stop - box[0].start
    if side > MAX_SIDE:
        raise InputError(
            f"the crop is {side} px wide, over the GPU path's limit of {MAX_SIDE}: give a region"
        )
    return Geometry(side, frame.shape[2], layout), size, [box, chroma_box(box, size[0])] if planar else [box]


def profile(rules: Preprocessing) -> Profile:
    """The least, the usual and the largest shape of each input."""
    least, usual = (Geometry(side, channels, "rgb").shapes(rules) for side, channels in ((1, 1), (1080, 3)))
    largest = Geometry(MAX_SIDE, 4, "nv12").shapes(rules)
    return {name: (least[name], usual[name], largest[name]) for name in usual}
