"""Which pixels a detector's boxes cover, as ONNX nodes: `box_shares` and `fit_box`."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ...runtime.bundle.manifest import Preprocessing
from ..editing import Editor
from .calibration import all_of
from .resize import Camera


class Cut(NamedTuple):
    """Boxes in whole pixels of the frame. `firsts` and `lengths` are float32 [n, 2], across and then down."""

    firsts: str
    lengths: str
    valid: str


def counted(editor: Editor, condition: str) -> str:
    """1.0 where it holds, and 0.0 elsewhere."""
    return editor.add("Cast", condition, to=TensorProto.FLOAT)


def _edges(editor: Editor, starts: str, lengths: str) -> tuple[str, str]:
    """floor(start + 0.5) and floor(start + length + 0.5).

    The runtime adds in float64, which engines lack. Here whole parts and fractions stay apart, and nothing that
    decides a pixel is rounded.
    """
    add = editor.add
    wholes = [add("Round", each) for each in (starts, lengths)]
    parts = [add("Sub", each, whole) for each, whole in zip((starts, lengths), wholes, strict=True)]
    first = add("Add", wholes[0], counted(editor, add("GreaterOrEqual", parts[0], 0.5)))
    larger = add("Max", *parts)
    smaller = add("Min", *parts)
    up = counted(editor, add("GreaterOrEqual", smaller, add("Sub", 0.5, larger)))
    down = counted(editor, add("Less", larger, add("Sub", -0.5, smaller)))
    return first, add("Add", add("Add", *wholes), add("Sub", up, down))


def cut_boxes(editor: Editor, boxes: str, camera: Camera) -> Cut:
    """A box that `predict_regions` would refuse is not `valid` [n], and stands for the frame's first pixel."""
    add = editor.add
    limits = np.array([camera.width, camera.height], np.float32)
    starts, lengths = (add("Gather", boxes, places, axis=1) for places in ([0, 1], [2, 3]))
    # Each is a `Less`, which is false for NaN.
    ordered = (0.0, lengths), (lengths, np.inf), (add("Neg", lengths), starts), (starts, limits)
    valid = all_of(editor, [add("Less", *pair) for pair in ordered])
    usable = add("Unsqueeze", valid, [1])
    first, end = _edges(editor, add("Where", usable, starts, 0.0), add("Where", usable, lengths, 1.0))
    first = add("Min", add("Max", first, 0.0), limits - 1)
    length = add("Max", add("Sub", add("Min", end, limits), first), 1.0)
    return Cut(first, length, valid)


def shares_of(editor: Editor, cut: Cut, camera: Camera) -> str:
    limits = np.array([camera.width, camera.height] * 2, np.float32)
    return editor.add("Div", editor.add("Concat", cut.firsts, cut.lengths, axis=1), limits)


def fitted(editor: Editor, rules: Preprocessing, cut: Cut, camera: Camera) -> tuple[str, str]:
    """The `firsts` and `lengths` of the part of each box that the encoder reads."""
    add = editor.add
    step = np.array(camera.picture.step[::-1], np.float32)

    def on_grid(x: str) -> str:
        return add("Mul", add("Floor", add("Mul", x, 1 / step)), step)

    kept = cut.lengths
    if rules.fit == "crop":
        across, down = (add("Gather", add("Cast", kept, to=TensorProto.INT32), [i], axis=1) for i in (0, 1))
        widths = np.rint(np.arange(camera.height + 1) * rules.width / rules.height)
        heights = np.rint(np.arange(camera.width + 1) * rules.height / rules.width)
        most = add("Concat", add("Gather", widths, down), add("Gather", heights, across), axis=1)
        kept = add("Min", kept, most)
    kept = add("Max", on_grid(kept), step)
    margins = add("Floor", add("Mul", add("Relu", add("Sub", cut.lengths, kept)), 0.5))
    return on_grid(add("Add", cut.firsts, margins)), kept
