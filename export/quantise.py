"""int8 encoders. Only the backbone is quantised: the heads, which set the intervals, stay in fp32."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from ..runtime.bundle.graphs import INPUT
from ..runtime.inputs.frames import Pixels
from .trace import IR_VERSION, quiet


class _Frames(CalibrationDataReader):
    def __init__(self, frames: Pixels) -> None:
        self._batches = ({INPUT: frames[start : start + 8]} for start in range(0, len(frames), 8))

    def get_next(self) -> dict[str, Pixels]:
        return next(self._batches, {})


def _quantise_before_transposing(graph: onnx.GraphProto) -> None:
    """OpenVINO runs the first convolution in int8, three times as fast, only with its input in this order."""
    source = {name: node for node in graph.node for name in node.output}
    convolution = next(node for node in graph.node if node.op_type == "Conv")
    dequantise = source[convolution.input[0]]
    quantising = source[dequantise.input[0]]
    transpose = source[quantising.input[0]]
    quantising.input[0], transpose.input[0] = transpose.input[0], dequantise.output[0]
    convolution.input[0] = transpose.output[0]
    graph.node.remove(transpose)
    graph.node.insert(list(graph.node).index(convolution), transpose)
    del graph.value_info[:]


def quantise(encoder: onnx.ModelProto, frames: Pixels, symmetric: bool) -> onnx.ModelProto:
    """CPUs want unsigned activations. TensorRT takes only `symmetric` ones, with float biases."""
    nodes = list(encoder.graph.node)
    convolutions = [i for i, node in enumerate(nodes) if node.op_type == "Conv"]
    # The last convolution belongs to the head. Symmetric int8 would cost the pixels their last bit.
    chosen = [
        node.name
        for node in nodes[convolutions[0] + 1 if symmetric else 0 : convolutions[-1]]
        if node.op_type in ("Conv", "Add", "Relu", "MaxPool")
    ]
    # Pixels keep their exact values.
    exact = [{"scale": np.array(1, np.float32), "zero_point": np.array(0, np.uint8)}]
    overrides = {} if symmetric else {nodes[convolutions[0]].input[0]: exact}
    with tempfile.TemporaryDirectory() as folder, quiet():
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(encoder, source)
        quantize_static(
            source,
            target,
            _Frames(frames),
            per_channel=True,
            activation_type=QuantType.QInt8 if symmetric else QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            nodes_to_quantize=chosen,
            extra_options={
                "ActivationSymmetric": symmetric,
                "QuantizeBias": not symmetric,
                "TensorQuantOverrides": overrides,
            },
        )
        model = onnx.load(target)
    if not symmetric:
        _quantise_before_transposing(model.graph)
    model.ir_version = IR_VERSION
    return model
