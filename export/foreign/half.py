"""An fp16 encoder for GPUs, from an fp32 one. Types are in the graph, since TensorRT builds it strongly typed."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ...runtime.bundle.graphs import INPUT, OUTPUT
from ...runtime.errors import EngineError
from ...runtime.inputs.frames import Pixels
from ..editing import Editor, open_session, run_rows

_FOLLOWERS = {
    "Relu",
    "LeakyRelu",
    "Clip",
    "Sigmoid",
    "HardSigmoid",
    "HardSwish",
    "Add",
    "Mul",
    "Concat",
    "MaxPool",
}
_LARGEST = np.finfo(np.float16).max / 4  # leaves room for frames that were not seen


def _ends(value: onnx.ValueInfoProto) -> tuple[int, list[int | str]]:
    kind = value.type.tensor_type
    return kind.elem_type, [axis.dim_param or axis.dim_value for axis in kind.shape.dim]


def _check_range(encoder: onnx.ModelProto, tensors: set[str], frames: Pixels) -> None:
    """ONNX Runtime's CPU provider widens fp16 nodes, which would hide an overflow, so look in fp32."""
    editor = Editor(encoder, "range")
    editor.keep(encoder.graph.node)
    peaks = [editor.add("ReduceMax", editor.add("Abs", name), keepdims=0) for name in sorted(tensors)]
    peak = editor.add("Unsqueeze", editor.add("Max", *peaks), [0])
    model = editor.finish({INPUT: _ends(encoder.graph.input[0])}, {peak: (TensorProto.FLOAT, [1])})
    if not run_rows(open_session(model), frames, 1)[0].max() < _LARGEST:
        raise EngineError("its weights or activations are too large for fp16")


def in_fp16(encoder: onnx.ModelProto, frames: Pixels) -> onnx.ModelProto:
    """Convolutions and what lies between them. The heads, which set the intervals, stay in fp32."""
    weights = {tensor.name: tensor for tensor in encoder.graph.initializer}
    convolutions = [i for i, node in enumerate(encoder.graph.node) if node.op_type == "Conv"]
    if len(convolutions) < 2:
        raise EngineError("it has no convolutional backbone")
    editor, halves, narrowed = Editor(encoder, "half"), dict[str, str](), set[str]()

    def half(name: str) -> str | np.ndarray:
        narrowed.update([name] if name else [])
        if name in weights:
            return numpy_helper.to_array(weights[name]).clip(-2 * _LARGEST, 2 * _LARGEST).astype(np.float16)
        if name and name not in halves:
            halves[name] = editor.add("Cast", name, to=TensorProto.FLOAT16)
        return halves.get(name, "")

    for i, node in enumerate(encoder.graph.node):
        follows = node.op_type in _FOLLOWERS and len(node.output) == 1 and halves.keys() & set(node.input)
        if i < convolutions[-1] and (node.op_type == "Conv" or follows):
            settings = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            output = halves[node.output[0]] = editor.add(node.op_type, *map(half, node.input), **settings)
            editor.add(
                "Cast", output, to=TensorProto.FLOAT, out=node.output[0]
            )  # dropped if nothing reads it
            narrowed.add(node.output[0])
        else:
            editor.keep([node])
    _check_range(encoder, narrowed, frames)
    return editor.finish({INPUT: _ends(encoder.graph.input[0])}, {OUTPUT: _ends(encoder.graph.output[0])})
