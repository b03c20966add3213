"""Refuse graphs that TensorRT rejects, or accepts and then runs wrongly or slowly."""

from collections.abc import Iterator

import onnx
from onnx import TensorProto, numpy_helper

from ..runtime.errors import EngineError

_RANDOM = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
}
_DATA_DEPENDENT = {"If", "Loop", "Scan", "NonZero", "Unique", "Compress", "NonMaxSuppression"}
_HALF_OR_FULL = (TensorProto.FLOAT, TensorProto.FLOAT16)


def _problems(model: onnx.ModelProto, for_tensorrt: bool) -> Iterator[str]:
    if not 8 <= model.ir_version <= 10:
        yield f"IR version {model.ir_version}, where older runtimes need 8 to 10"
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx") and not 17 <= opset.version <= 20:
            yield f"opset {opset.version}, where TensorRT 10.3 needs 17 to 20"
    for node in model.graph.node:
        if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type):
            yield f"the custom operator {node.op_type}"
    try:
        graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    except onnx.shape_inference.InferenceError as error:
        yield f"mismatched types or shapes ({' '.join(str(error).split())})"
        return
    weights = {tensor.name: tensor for tensor in graph.initializer}
    types = {
        value.name: value.type.tensor_type.elem_type
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    types |= {name: tensor.data_type for name, tensor in weights.items()}
    if for_tensorrt and TensorProto.DOUBLE in types.values():
        yield "a float64 tensor"
    inputs = {value.name for value in graph.input}
    outputs = {value.name for value in graph.output}
    constant = set(weights)
    for node in graph.node:
        kind = node.op_type
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if kind in _RANDOM:
            yield f"the random node {kind}"
        elif kind in _DATA_DEPENDENT:
            yield f"{kind}, whose control flow or shape cannot be captured in a CUDA graph"
        elif kind in ("Conv", "ConvTranspose") and node.input[1] not in constant:
            yield f"a computed kernel in a {kind}"
        elif kind == "Resize" and "antialias" in attributes and attributes["antialias"].i:
            yield "an antialiased Resize"
        elif kind == "Resize" and "mode" in attributes and attributes["mode"].s == b"cubic":
            yield "a cubic Resize"
        elif kind in ("Constant", "Cast", "DequantizeLinear") and constant.issuperset(node.input):
            constant.update(node.output)
        if not for_tensorrt:
            continue
        if kind in ("QuantizeLinear", "DequantizeLinear"):
            zero = weights.get(node.input[2]) if len(node.input) > 2 else None
            if zero is None or zero.data_type != TensorProto.INT8 or numpy_helper.to_array(zero).any():
                yield "quantisation that is not symmetric int8"
        elif (
            any(types.get(name) == TensorProto.UINT8 for name in (*node.input, *node.output))
            and kind != "Shape"
        ):
            entering = node.input[0] in inputs and types.get(node.output[0]) in _HALF_OR_FULL
            leaving = node.output[0] in outputs and types.get(node.input[0]) in _HALF_OR_FULL
            if kind != "Cast" or not (entering or leaving):
                yield f"uint8 in {kind}, where only a cast to or from floats at the graph's edge may have it"


def lint(name: str, model: onnx.ModelProto, for_tensorrt: bool = True) -> None:
    """The CPU's int8 encoder is the one graph that is not `for_tensorrt`."""
    if problems := list(dict.fromkeys(_problems(model, for_tensorrt))):
        raise EngineError(f"{name} cannot be deployed. It has {'; '.join(problems)}")
