"""The host's crop and resize, as inputs for the graph that does them on the GPU.

That graph is `boxes.onnx`, which `semint.export.ingest_graph` writes and explains.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...bundle.graphs import BATCH, BATCHES, Profile, Shape
from ...bundle.manifest import Preprocessing
from ...errors import InputError
from ...inputs.device_frames import RawFrame, Regions
from ...inputs.frames import Mask, fit_box
from ...inputs.images import ImageLike, read_mask
from ...inputs.layouts import Layout, Picture, describe
from ...inputs.preprocess import missing_pixels
from ...inputs.resize import taps

GRAPH = Path(__file__).with_name("boxes.onnx")
TOTAL = "total"
AXES = {"pixels": ("rows", "columns", "channels"), "carried": ("boxes", "height", "width", "depth")}
"""The graph's free axes, by the inputs that set them."""
MAX_SIDE = 8192

Floats = NDArray[np.float32]

# TensorRT makes faster kernels for fixed shapes. These are the canvas of a 1080p camera: RGB, and NV12's two planes.
_FULL_HD = (1088, 1920, 3), (1088, 1920, 1), (544, 960, 2)
_MISSING = (-1e4, -1e4, -1e4, 255)  # black once clipped, whatever the planes add


@dataclass(frozen=True)
class Crops:
    """The boxes to read from a frame. `part` is the (top, left, bottom, right) that holds them all.

    `edges` [n, 1, 4] are each box's first and last row and column within that part. With a mask, each box
    has its `missing` pixels.
    """

    frame: RawFrame
    picture: Picture
    part: tuple[int, int, int, int]
    edges: NDArray[np.intp]
    missing: list[Mask | None] | None


def locate(
    rules: Preprocessing, frame: RawFrame, mask: ImageLike | None, layout: Layout, regions: Regions
) -> Crops:
    picture = describe(layout, frame.shape)
    size = picture.height, picture.width
    boxes = [fit_box(rules, *size, region, picture.step) for region in regions]
    top = min(rows.start for rows, _ in boxes)
    left = min(columns.start for _, columns in boxes)
    bottom = max(rows.stop for rows, _ in boxes)
    right = max(columns.stop for _, columns in boxes)
    if (span := max(bottom - top, right - left)) > MAX_SIDE:
        raise InputError(f"the crop spans {span} px, over the GPU path's limit of {MAX_SIDE}: give a region")
    masks = None if mask is None else [read_mask(mask)]
    missing = None if masks is None else [missing_pixels(rules, masks, size, box) for box in boxes]
    edges = [(r.start - top, r.stop - top - 1, c.start - left, c.stop - left - 1) for r, c in boxes]
    return Crops(frame, picture, (top, left, bottom, right), np.array(edges, np.intp)[:, None], missing)


def shapes(rules: Preprocessing, boxes: int, plane: Shape) -> dict[str, Shape]:
    """Of the graph's inputs, for a plane [rows, columns, channels]."""
    return {
        "pixels": plane,
        "row_places": plane[:1],
        "column_places": plane[1:2],
        "row_runs": (plane[0], rules.height, 4),
        "column_runs": (plane[1], rules.width, 4),
        "edges": (boxes, 1, 4),
        "colours": (plane[2], rules.shape[2]),
        "carried": (boxes, *rules.shape),
    }


def box_counts(batch: int) -> tuple[int, ...]:
    """How many boxes at once to resize for an encoder's batch.

    Padding costs the encoder little but the resize its full price, so the largest batch can be half filled.
    """
    return (batch // 2, batch) if batch == BATCH else (batch,)


def profiles(rules: Preprocessing) -> list[Profile]:
    """The least, the usual and the largest shape of each input. The first profile that fits is used."""
    limits = [(plane, plane, plane) for plane in _FULL_HD] + [
        ((1, 1, 1), _FULL_HD[0], (MAX_SIDE, MAX_SIDE, 4))
    ]
    found = []
    for boxes in sorted({count for batch in BATCHES for count in box_counts(batch)}):
        for planes in limits:
            least, usual, largest = (shapes(rules, boxes, plane) for plane in planes)
            found.append({name: (least[name], usual[name], largest[name]) for name in usual})
    return found


@lru_cache(maxsize=8)
def runs(longest: int, size: int) -> Floats:
    """The resize of every length from 1 to `longest` to `size`, as [longest, size, 4].

    Each output pixel sums two runs of source pixels that lie side by side. Its numbers are the place
    between them, their length, and the weight of a pixel in each.
    """
    table = np.empty((longest, size, 4), np.float32)
    for length, row in enumerate(table, 1):
        axis = taps(length, size)
        row[:, 0] = axis.start + (axis.before + 1) * axis.block - 0.5
        row[:, 1] = axis.block
        row[:, 2:] = axis.shares.T
    return table


def base(rules: Preprocessing, picture: Picture, missing: Sequence[Mask | None]) -> Floats:
    """What the first plane's colours are added to, for each box: the layout's offset, and the mask."""
    values = np.zeros((len(missing), *rules.shape), np.float32)
    values[..., :3] = picture.offset
    for box, mask in zip(values, missing, strict=True):
        if mask is not None:
            box[mask] = _MISSING
    return values
