"""What `predict` and `predict_regions` do around the encoder, as one ONNX graph."""

import copy

import numpy as np
import onnx
from onnx import TensorProto

from ...runtime.bundle.graphs import INPUT, OUTPUT, SIDE_INPUT
from ...runtime.bundle.manifest import Manifest
from ...runtime.guarantee.calibrated import Calibrated
from ...runtime.inputs.frames import box_shares
from ..editing import Editor, Shape
from .boxes import cut_boxes, shares_of
from .calibration import all_of, allowed, familiar, finite, intervals
from .crops import box_frames
from .resize import Camera, Resizer, whole_frames
from .sums import Target

IMAGE = "image"
BOXES = "boxes"
INPUTS = "inputs"
ENDS = ("lower", "point", "upper")


def _signature(manifest: Manifest, camera: Camera) -> tuple[dict[str, tuple[int, Shape]], ...]:
    """The inputs and the outputs, in order."""
    inputs: dict[str, tuple[int, Shape]] = {
        IMAGE: (TensorProto.UINT8, [1 if camera.boxes else "batch", *camera.shape])
    }
    if camera.boxes:
        inputs[BOXES] = TensorProto.FLOAT, ["batch", 4]
    if manifest.user_inputs:
        inputs[INPUTS] = TensorProto.FLOAT, ["batch", len(manifest.user_inputs)]
    per_factor = ["batch", len(manifest.names)]
    outputs: dict[str, tuple[int, Shape]] = dict.fromkeys(ENDS, (TensorProto.FLOAT, per_factor))
    outputs["in_domain"] = TensorProto.BOOL, ["batch"]
    outputs |= dict.fromkeys(("lower_open", "upper_open"), (TensorProto.BOOL, per_factor))
    return inputs, outputs


def _at_least_one(editor: Editor, rows: str, columns: int) -> str:
    """A detector may find nothing, and engines fail on an empty batch. So that runs as one row of zeros."""
    count = editor.add("Max", editor.add("Shape", rows, end=1), [1])
    return editor.add("Slice", editor.add("Concat", rows, np.zeros((1, columns)), axis=0), [0], count, [0])


def _feed_encoder(resizer: Resizer, manifest: Manifest, camera: Camera) -> list[str]:
    """Add the nodes that give the encoder its inputs. Returns bool [n] tensors: whether the host's were usable."""
    editor = resizer.editor
    add = editor.add
    usable: list[str] = []
    side_inputs: list[str] = []
    # TensorRT takes uint8 only straight into a Cast. The encoder's own Cast always receives floats.
    image = add("Cast", IMAGE, to=TensorProto.FLOAT) if resizer.target == "portable" else IMAGE
    if camera.boxes:
        cut = cut_boxes(editor, _at_least_one(editor, BOXES, 4), camera)
        usable.append(cut.valid)
        frames = box_frames(resizer, image, cut, camera)
        shares = shares_of(editor, cut, camera)
    else:
        frames = whole_frames(resizer, image, camera)
        shape = add("Concat", add("Shape", frames, end=1), [4], axis=0)
        shares = add("Expand", box_shares(None, camera.height, camera.width), shape)
    add("Identity", frames, out=f"encoder/{INPUT}")
    if manifest.reads_boxes:
        side_inputs.append(shares)
    if manifest.user_inputs:
        given = _at_least_one(editor, INPUTS, len(manifest.user_inputs)) if camera.boxes else INPUTS
        is_number = finite(editor, given)
        usable.append(all_of(editor, [is_number]))
        side_inputs.append(add("Where", is_number, given, [each.span[0] for each in manifest.user_inputs]))
    if side_inputs:
        add("Concat", *side_inputs, axis=1, out=f"encoder/{SIDE_INPUT}")
    return usable


def frozen_graph(
    encoder: onnx.ModelProto,
    manifest: Manifest,
    calibrated: Calibrated,
    camera: Camera,
    *,
    target: Target,
    exact: bool,
    tolerance: float,
) -> onnx.ModelProto:
    """Each end is padded by `tolerance` of the width. With `exact`, every pixel is the runtime's own."""
    encoder = onnx.compose.add_prefix(encoder, "encoder/")
    editor = Editor(encoder, "frozen")
    checks = _feed_encoder(Resizer(editor, target, manifest.preprocessing, exact), manifest, camera)
    editor.keep(encoder.graph.node)
    found = intervals(editor, f"encoder/{OUTPUT}", calibrated, tolerance)
    found["in_domain"] = familiar(editor, f"encoder/{OUTPUT}", calibrated)
    if manifest.inputs:
        checks.append(allowed(editor, f"encoder/{SIDE_INPUT}", calibrated))
    for check in checks:
        found["in_domain"] = editor.add("And", found["in_domain"], check)
    for name, tensor in found.items():
        if camera.boxes:
            editor.add("Slice", tensor, [0], editor.add("Shape", BOXES, end=1), [0], out=name)
        else:
            editor.add("Identity", tensor, out=name)
    return editor.finish(*_signature(manifest, camera))


def packed(frozen: onnx.ModelProto) -> onnx.ModelProto:
    """The same nodes as a backend runs them, for the probes.

    `boxes` and `inputs` come side by side as its side input, and its output is [1, 3K + 1].
    """
    editor = Editor(frozen, "packed")
    image, *others = (
        (value.name, [axis.dim_value or 1 for axis in value.type.tensor_type.shape.dim])
        for value in frozen.graph.input
    )
    inputs = {INPUT: (TensorProto.UINT8, image[1])}
    renamed = {IMAGE: INPUT}
    columns = 0
    for name, (_, width) in others:
        renamed[name] = editor.columns(SIDE_INPUT, columns, columns + width)
        columns += width
        inputs[SIDE_INPUT] = TensorProto.FLOAT, [1, columns]
    for node in map(copy.deepcopy, frozen.graph.node):
        node.input[:] = [renamed.get(name, name) for name in node.input]
        editor.keep([node])
    in_domain = editor.add("Unsqueeze", editor.add("Cast", "in_domain", to=TensorProto.FLOAT), [1])
    row = editor.add("Concat", *ENDS, in_domain, axis=1)
    shape = [1, 3 * frozen.graph.output[0].type.tensor_type.shape.dim[1].dim_value + 1]
    editor.add("Reshape", row, shape, out=OUTPUT)
    return editor.finish(inputs, {OUTPUT: (TensorProto.FLOAT, shape)})
