"""int8 encoders. Only the backbone is quantised: the heads, which set the intervals, stay in fp32."""

import tempfile
from pathlib import Path

import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from ..runtime.frames import Pixels
from ..runtime.graphs import INPUT
from .trace import IR_VERSION, quiet


class _Frames(CalibrationDataReader):
    def __init__(self, frames: Pixels) -> None:
        self._batches = ({INPUT: frames[start : start + 8]} for start in range(0, len(frames), 8))

    def get_next(self) -> dict[str, Pixels]:
        return next(self._batches, {})


def quantise(encoder: onnx.ModelProto, frames: Pixels, symmetric: bool) -> onnx.ModelProto:
    """CPUs want unsigned activations. TensorRT takes only `symmetric` ones, with float biases."""
    nodes = list(encoder.graph.node)
    convolutions = [i for i, node in enumerate(nodes) if node.op_type == "Conv"]
    # The last convolution belongs to the head. Symmetric int8 would cost the pixels their last bit.
    backbone = nodes[convolutions[0] + symmetric : convolutions[-1]]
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
            nodes_to_quantize=[
                node.name for node in backbone if node.op_type in ("Conv", "Add", "Relu", "MaxPool")
            ],
            extra_options={"ActivationSymmetric": symmetric, "QuantizeBias": not symmetric},
        )
        model = onnx.load(target)
    model.ir_version = IR_VERSION
    return model
