"""The float layers between int8 ones, rewritten to give the same numbers on x86 and ARM.

A last bit that differs there tips the next rounding, and later layers magnify that. It has two causes in ONNX
Runtime. ARM fuses a node's multiplication and addition, so those become two nodes. And each CPU adds up a
squeeze-and-excitation gate in an order of its own, so that is done in float64, which OpenVINO reads as float32.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from .editing import Editor, attributes_of, ends_of, shapes_of

Constants = Mapping[str, TensorProto]


def _before_rounding(graph: onnx.GraphProto) -> set[str]:
    """The tensors on which some quantisation depends."""
    found: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == "QuantizeLinear" or found.intersection(node.output):
            found.update(node.input)
    return found


def _hard_sigmoid(editor: Editor, x: str, alpha: float = 0.2, beta: float = 0.5) -> str:
    """In the form that OpenVINO joins up again."""
    moved = editor.add("Add", x, beta / alpha)
    return editor.add("Mul", editor.add("Clip", moved, 0.0, 1 / alpha), alpha)


def _normalised(editor: Editor, node: onnx.NodeProto, constants: Constants) -> str:
    gain, bias, mean, variance = (numpy_helper.to_array(constants[n])[:, None, None] for n in node.input[1:])
    gain = gain / np.sqrt(variance + np.float32(attributes_of(node).get("epsilon", 1e-5)))
    return editor.add("Add", editor.add("Mul", node.input[0], gain), bias - mean * gain)


def _in_float64(editor: Editor, kind: str, operands: Sequence[str | NDArray[Any]], **attributes: Any) -> str:
    wide = [editor.add("Cast", each, to=TensorProto.DOUBLE) for each in operands]
    return editor.add("Cast", editor.add(kind, *wide, **attributes), to=TensorProto.FLOAT)


def _mean(editor: Editor, x: str, *axes: str | list[int], **attributes: Any) -> str:
    mean = editor.add("ReduceMean", editor.add("Cast", x, to=TensorProto.DOUBLE), *axes, **attributes)
    return editor.add("Cast", mean, to=TensorProto.FLOAT)


def _rewritten(editor: Editor, node: onnx.NodeProto, shape: list[int], constants: Constants) -> str | None:
    """The new nodes' output, or None to keep the node. `shape` is its first input's."""
    kind = node.op_type
    x, *others = filter(None, node.input)
    if kind == "HardSigmoid":
        return _hard_sigmoid(editor, x, **attributes_of(node))
    if kind == "HardSwish":
        return editor.add("Mul", x, _hard_sigmoid(editor, x, 1 / 6))
    if kind == "BatchNormalization" and len(shape) == 4 and constants.keys() >= set(others):
        return _normalised(editor, node, constants)
    if kind == "GlobalAveragePool" and len(shape) == 4:
        return _mean(editor, x, [2, 3])
    if kind == "ReduceMean":
        return _mean(editor, x, *others, **attributes_of(node))
    if kind in ("Gemm", "MatMul") and len(shape) == 2:
        return _in_float64(editor, kind, [x, *others], **attributes_of(node))
    kernel = constants.get(others[0]) if kind == "Conv" else None
    if kernel is not None and shape[2:] == [1, 1] and kernel.dims[1:] == shape[1:]:
        # ONNX Runtime has no convolution in float64, and this one is of a single pixel.
        matrix = numpy_helper.to_array(kernel)[:, :, 0, 0]
        product = _in_float64(editor, "Gemm", [editor.add("Flatten", x), matrix, *others[1:]], transB=1)
        return editor.add("Unsqueeze", product, [2, 3])
    return None


def with_portable_floats(model: onnx.ModelProto) -> onnx.ModelProto:
    """A quantised `model` with those layers rewritten. What follows the last rounding stays as it is."""
    graph = model.graph
    shapes = shapes_of(model)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    feeding = _before_rounding(graph)
    editor = Editor(model, "floats")
    for node in graph.node:
        is_between = node.input and node.output[0] in feeding
        if is_between and _rewritten(editor, node, shapes.get(node.input[0], []), constants):
            editor.rename_last(node.output[0])
        else:
            editor.keep([node])
    return editor.finish(ends_of(graph.input), ends_of(graph.output))
