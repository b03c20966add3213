"""Bring a model to one opset, and mend what onnx's converter gets wrong on the way."""

import contextlib

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from ..editing import Editor, attributes_of, ends_of, shapes_of

OPSET = 18
_NEWEST = 20  # that TensorRT 10.1 lists


def opset_of(model: onnx.ModelProto) -> int:
    return next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))


def _drop_attributes(node: onnx.NodeProto, *names: str) -> None:
    kept = [attribute for attribute in node.attribute if attribute.name not in names]
    del node.attribute[:]
    node.attribute.extend(kept)


def _is_per_activation(node: onnx.NodeProto) -> bool:
    return node.op_type == "BatchNormalization" and attributes_of(node).get("spatial") == 0


def without_spatial_zero(model: onnx.ModelProto) -> onnx.ModelProto:
    """Rewrite each batch norm of opset 7 or 8 that has `spatial=0`, which no later opset can express.

    Its statistics are for each activation, [C, H, W]. MXNet also wrote the attribute on ordinary ones, [C].
    """
    if not any(map(_is_per_activation, model.graph.node)):
        return model
    shapes = shapes_of(model) | {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    editor = Editor(model, "norm")
    for node in model.graph.node:
        if _is_per_activation(node) and len(shapes[node.input[1]]) > 1:
            x, scale, bias, mean, variance = node.input
            epsilon = attributes_of(node).get("epsilon", 1e-5)
            gain = editor.add("Div", scale, editor.add("Sqrt", editor.add("Add", variance, epsilon)))
            editor.add("Add", editor.add("Mul", editor.add("Sub", x, mean), gain), bias, out=node.output[0])
        else:
            if _is_per_activation(node):
                _drop_attributes(node, "spatial")
            editor.keep([node])
    rewritten = editor.finish(ends_of(model.graph.input), ends_of(model.graph.output))
    rewritten.ir_version = model.ir_version
    return rewritten


def converted(model: onnx.ModelProto) -> onnx.ModelProto:
    """At `OPSET`, unless it has a newer operator. The nodes that are added later suit any opset from there on."""
    opset = opset_of(model)
    if opset <= OPSET:
        return version_converter.convert_version(model, OPSET)
    for target in range(OPSET, min(opset, _NEWEST + 1)):
        with contextlib.suppress(RuntimeError):
            return version_converter.convert_version(model, target)
    return model


def keep_old_resizing(model: onnx.ModelProto) -> None:
    """Say in place how Upsample and opset 10's Resize sampled, since the defaults changed in opset 11.

    They round down when they enlarge and up when they shrink: `NearestMode::SIMPLE` in ONNX Runtime.
    """
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Resize":
            scales = constants.get(node.input[2])
            shrinks = scales is not None and np.any(numpy_helper.to_array(scales) < 1)
            _drop_attributes(node, "coordinate_transformation_mode", "nearest_mode")
            node.attribute.append(helper.make_attribute("coordinate_transformation_mode", "asymmetric"))
            node.attribute.append(helper.make_attribute("nearest_mode", "ceil" if shrinks else "floor"))
