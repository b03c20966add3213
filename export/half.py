"""An fp16 encoder for GPUs, from an fp32 one. Types are in the graph, since TensorRT builds it strongly typed."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ..runtime.errors import EngineError
from .editing import Editor, Examples, attributes_of, ends_of, open_session, run_rows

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


def _check_range(encoder: onnx.ModelProto, tensors: set[str], examples: Examples) -> None:
    """ONNX Runtime's CPU provider widens fp16 nodes, which would hide an overflow, so look in fp32."""
    editor = Editor(encoder, "range")
    editor.keep(encoder.graph.node)
    peaks = [editor.add("ReduceMax", editor.add("Abs", name), keepdims=0) for name in sorted(tensors)]
    peak = editor.add("Unsqueeze", editor.add("Max", *peaks), [0])
    model = editor.finish(ends_of(encoder.graph.input), {peak: (TensorProto.FLOAT, [1])})
    if not run_rows(open_session(model), examples, 1)[0].max() < _LARGEST:
        raise EngineError("its weights or activations are too large for fp16")


def in_fp16(encoder: onnx.ModelProto, examples: Examples) -> onnx.ModelProto:
    """Convolutions and what lies between them. The heads, which set the intervals, stay in fp32."""
    weights = {tensor.name: tensor for tensor in encoder.graph.initializer}
    convolutions = [i for i, node in enumerate(encoder.graph.node) if node.op_type == "Conv"]
    if len(convolutions) < 2:
        raise EngineError("it has no convolutional backbone")
    editor = Editor(encoder, "half")
    halves: dict[str, str] = {}
    narrowed: set[str] = set()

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
            output = editor.add(node.op_type, *map(half, node.input), **attributes_of(node))
            halves[node.output[0]] = output
            # The cast is dropped if nothing reads it.
            editor.add("Cast", output, to=TensorProto.FLOAT, out=node.output[0])
            narrowed.add(node.output[0])
        else:
            editor.keep([node])
    _check_range(encoder, narrowed, examples)
    return editor.finish(ends_of(encoder.graph.input), ends_of(encoder.graph.output))
