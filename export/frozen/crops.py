"""The resize of each box in a frame, as ONNX nodes: in a loop for a CPU, and all at once for a GPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto, helper

from ...runtime.inputs.frames import fit_box
from ...runtime.inputs.layouts import Plane
from ...runtime.inputs.resize import taps
from ..editing import Editor
from .boxes import Cut, counted, fitted
from .resize import Camera, Resizer, first_row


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
    resized = [_one_box(inner, outer, image, plane, *pair) for plane, pair in planes]
    frame = inner.encoder_frames(resized, camera)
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
            inside = add("Unsqueeze", counted(resizer.editor, add("Less", offset, axis.block)), [2])
            total = add("Add", total, add("Mul", line, inside))
        sums.append(total)
    return resizer.mixed(sums, axis.shares)


def _all_at_once(resizer: Resizer, image: str, plane: Plane, down: _Axis, across: _Axis) -> str:
    """Work in proportion to the frame for each box, but with no loop, as a GPU needs."""
    add = resizer.editor.add
    height = resizer.rules.height
    _, width, channels = plane.shape
    rows = add("Squeeze", resizer.plane_rows(image, plane), [0])
    x = resizer.transposed(_gathered(resizer, rows, down), height)
    count = add("Cast", add("Gather", add("Shape", x), 0), to=TensorProto.INT32)
    boxes = add("Unsqueeze", add("Range", np.int32(0), count, np.int32(1)), [1])
    first = add("Add", across.first, add("Mul", boxes, np.int32(width)))
    return _gathered(resizer, add("Reshape", x, [-1, channels * height]), across._replace(first=first))


def box_frames(resizer: Resizer, image: str, cut: Cut, camera: Camera) -> str:
    """The encoder's frame for each box of one `image`."""
    editor = resizer.editor
    rules = resizer.rules
    picture = camera.picture
    firsts, lengths = fitted(editor, rules, cut, camera)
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
    resized = [_all_at_once(resizer, image, plane, *pair) for plane, pair in planes]
    return resizer.encoder_frames(resized, camera)
