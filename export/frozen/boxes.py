"""A detector's boxes as ONNX nodes: `fit_box` and `box_shares`, and the resize of each box."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto, helper

from ...runtime.inputs.frames import fit_box
from ...runtime.inputs.layouts import Plane
from ...runtime.inputs.resize import taps
from ..editing import Editor
from .calibration import all_of
from .resize import Camera, Resizer, first_row


class Cut(NamedTuple):
    """Boxes in whole pixels of the frame. `firsts` and `lengths` are float32 [n, 2], across and then down."""

    firsts: str
    lengths: str
    valid: str


class _Axis(NamedTuple):
    """`Taps` for each box. `first` (the pixel where its blocks start), `block` and `blocks` are int32 [n, 1].

    `places` are int32 [n, size] and `shares` [n, size, 1], for the blocks before and after each output.
    """

    first: str
    block: str
    blocks: str
    places: list[str]
    shares: list[str]
    largest_block: int


def _counted(editor: Editor, condition: str) -> str:
    return editor.add("Cast", condition, to=TensorProto.FLOAT)


def _edges(editor: Editor, starts: str, lengths: str) -> tuple[str, str]:
    """floor(start + 0.5) and floor(start + length + 0.5).

    The runtime adds in float64, which engines lack. Here whole parts and fractions stay apart, and nothing that
    decides a pixel is rounded.
    """
    add = editor.add
    wholes = [add("Round", each) for each in (starts, lengths)]
    parts = [add("Sub", each, whole) for each, whole in zip((starts, lengths), wholes, strict=True)]
    first = add("Add", wholes[0], _counted(editor, add("GreaterOrEqual", parts[0], 0.5)))
    larger = add("Max", *parts)
    smaller = add("Min", *parts)
    up = _counted(editor, add("GreaterOrEqual", smaller, add("Sub", 0.5, larger)))
    down = _counted(editor, add("Less", larger, add("Sub", -0.5, smaller)))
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


def _fitted(resizer: Resizer, cut: Cut, camera: Camera) -> tuple[str, str]:
    """The `firsts` and `lengths` of the part of each box that the encoder reads."""
    add = resizer.editor.add
    rules = resizer.rules
    step = np.array(camera.picture.step[::-1], np.float32)

    def on_grid(x: str) -> str:
        return add("Mul", add("Floor", add("Mul", x, 1 / step)), step)

    kept = cut.lengths
    if rules.fit == "crop":
        across, down = (add("Gather", add("Cast", kept, to=TensorProto.INT32), [i], axis=1) for i in (0, 1))
        widths = np.rint(np.arange(camera.height + 1) * rules.width / rules.height)
        heights = np.rint(np.arange(camera.width + 1) * rules.height / rules.width)
        kept = add(
            "Min", kept, add("Concat", add("Gather", widths, down), add("Gather", heights, across), axis=1)
        )
    kept = add("Max", on_grid(kept), step)
    margins = add("Floor", add("Mul", add("Relu", add("Sub", cut.lengths, kept)), 0.5))
    return on_grid(add("Add", cut.firsts, margins)), kept


class _Tables:
    """`taps` for every length that a box can have. They are looked up, as engines do not all divide exactly."""

    def __init__(self, editor: Editor, sizes: Sequence[int], longest: Sequence[int]) -> None:
        self._editor = editor
        self._sizes = sizes
        self._longest = longest
        self._tables: dict[int, list[str]] = {}
        for size in set(sizes):
            most = max(length for each, length in zip(sizes, longest, strict=True) if each == size)
            rows = [taps(max(length, 1), size) for length in range(most + 1)]
            columns = (
                np.array([(row.start, row.block, row.blocks) for row in rows], np.int32),
                np.array([(row.before, row.after) for row in rows], np.int32),
                np.array([row.shares[..., None] for row in rows]),
            )
            self._tables[size] = [editor.add("Identity", column) for column in columns]

    def axis(self, firsts: str, lengths: str, place: int, step: int) -> _Axis:
        """Across for `place` 0 and down for 1, in a plane whose samples each cover `step` pixels."""
        add = self._editor.add
        size = self._sizes[place]
        first, length = (
            add("Cast", add("Mul", add("Gather", each, place, axis=1), 1 / step), to=TensorProto.INT32)
            for each in (firsts, lengths)
        )
        numbers, places, shares = (add("Gather", table, length) for table in self._tables[size])
        start, block, blocks = (add("Gather", numbers, [i], axis=1) for i in range(3))
        return _Axis(
            add("Add", add("Unsqueeze", first, [1]), start),
            block,
            blocks,
            [add("Gather", places, i, axis=1) for i in range(2)],
            [add("Gather", shares, i, axis=1) for i in range(2)],
            taps(self._longest[place] // step, size).block,
        )


def _one_box(resizer: Resizer, outer: Editor, image: str, plane: Plane, down: _Axis, across: _Axis) -> str:
    """In a loop's body: one plane of box number `box`, of which only its own bytes are read."""
    add = resizer.editor.add
    height, width, _ = resizer.rules.shape
    channels = np.int32(plane.shape[2])
    left = outer.add("Mul", across.first, channels)
    length = outer.add("Mul", outer.add("Mul", across.blocks, across.block), channels)
    bottom = outer.add("Add", down.first, outer.add("Mul", down.blocks, down.block))
    ones = outer.add("Min", down.block, np.int32(1))

    def own(tensors: Sequence[str]) -> list[str]:
        return [add("Gather", tensor, "box") for tensor in tensors]

    def integers(*columns: str) -> str:
        joined = outer.add("Cast", outer.add("Concat", *columns, axis=1), to=TensorProto.INT64)
        return add("Gather", joined, "box")

    corners = integers(down.first, left), integers(bottom, outer.add("Add", left, length))
    x = add("Cast", add("Slice", resizer.plane_rows(image, plane), *corners, [1, 2]), to=TensorProto.FLOAT)
    x = add("ReduceSum", add("Reshape", x, integers(ones, down.blocks, down.block, length)), [2], keepdims=0)
    x = resizer.transposed(resizer.interpolated(x, own(down.places), own(down.shares)), height)
    column = outer.add("Mul", ones, channels * np.int32(height))
    x = resizer.added(add("Reshape", x, integers(ones, across.blocks, across.block, column)))
    x = resizer.interpolated(x, own(across.places), own(across.shares))
    return add("Reshape", x, [1, width, channels * height])


def _looped(resizer: Resizer, image: str, camera: Camera, axes: Sequence[tuple[_Axis, _Axis]]) -> str:
    outer = resizer.editor
    count = outer.add("Gather", outer.add("Shape", axes[0][0].first), 0)
    image = outer.add("Identity", image)  # a name that stays, whatever the graph's input is called
    body = Editor(helper.make_model(GraphProto(), opset_imports=[helper.make_opsetid("", 18)]), "loop")
    inner = replace(resizer, editor=body)
    planes = zip(camera.picture.planes, axes, strict=True)
    frame = inner.encoder_frames(
        [_one_box(inner, outer, image, plane, *pair) for plane, pair in planes], camera
    )
    inputs = {"box": (TensorProto.INT64, []), "more": (TensorProto.BOOL, [])}
    outputs = {
        body.add("Identity", "more"): (TensorProto.BOOL, []),
        body.add("Squeeze", frame, [0]): (TensorProto.UINT8, resizer.rules.shape),
    }
    return outer.add("Loop", count, True, body=body.finish(inputs, outputs).graph)


def _gathered(resizer: Resizer, lines: str, axis: _Axis) -> str:
    """[lines, length] -> [n, size, length]. Each block is read as the largest would be, so no shape varies."""
    add = resizer.editor.add
    last = add("Sub", axis.block, np.int32(1))
    sums = []
    for places in axis.places:
        starts = add("Add", axis.first, add("Mul", places, axis.block))
        total = add("Gather", lines, starts)
        for offset in np.arange(1, axis.largest_block, dtype=np.int32):
            line = add("Gather", lines, add("Add", starts, add("Min", last, offset)))
            inside = add("Unsqueeze", _counted(resizer.editor, add("Less", offset, axis.block)), [2])
            total = add("Add", total, add("Mul", line, inside))
        sums.append(total)
    return resizer.mixed(sums, axis.shares)


def _all_at_once(resizer: Resizer, image: str, plane: Plane, down: _Axis, across: _Axis) -> str:
    """Work in proportion to the frame for each box, but with no loop, as a GPU needs."""
    add = resizer.editor.add
    height = resizer.rules.height
    _, width, channels = plane.shape
    x = resizer.transposed(
        _gathered(resizer, add("Squeeze", resizer.plane_rows(image, plane), [0]), down), height
    )
    count = add("Cast", add("Gather", add("Shape", x), 0), to=TensorProto.INT32)
    boxes = add("Unsqueeze", add("Range", np.int32(0), count, np.int32(1)), [1])
    first = add("Add", across.first, add("Mul", boxes, np.int32(width)))
    return _gathered(resizer, add("Reshape", x, [-1, channels * height]), across._replace(first=first))


def box_frames(resizer: Resizer, image: str, cut: Cut, camera: Camera) -> str:
    """The encoder's frame for each box of one `image`."""
    editor = resizer.editor
    rules = resizer.rules
    picture = camera.picture
    firsts, lengths = _fitted(resizer, cut, camera)
    largest = fit_box(rules, camera.height, camera.width, step=picture.step)
    tables = _Tables(editor, (rules.width, rules.height), [side.stop - side.start for side in largest[::-1]])
    axes = []
    for plane in picture.planes:
        down = tables.axis(firsts, lengths, 1, plane.step[0])
        down = down._replace(first=editor.add("Add", down.first, np.int32(first_row(plane))))
        axes.append((down, tables.axis(firsts, lengths, 0, plane.step[1])))
    if resizer.target != "portable":
        return _looped(resizer, image, camera, axes)
    planes = zip(picture.planes, axes, strict=True)
    return resizer.encoder_frames(
        [_all_at_once(resizer, image, plane, *pair) for plane, pair in planes], camera
    )
