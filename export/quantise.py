"""int8 encoders. Only the backbone is quantised: the heads, which set the intervals, stay in fp32."""

import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from ..runtime.bundle.graphs import INPUT
from ..runtime.errors import EngineError
from .editing import Examples
from .floats import with_portable_floats
from .int8.activations import Activation, observe_maps
from .int8.kernels import Kernels
from .quiet import quiet
from .ties import avoid_ties

_ACTIVATIONS = ("Relu", "Clip")
_EXAMPLES = 128


class _Frames(CalibrationDataReader):
    def __init__(self, examples: Examples) -> None:
        self._batches = examples.batches(8)

    def get_next(self) -> dict[str, np.ndarray]:
        return next(self._batches, {})


def _producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def _backbone(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The convolutions over feature maps, and the activations, pooling and residual adds among them.

    A convolution of pooled features belongs to a head, and so does the last one if it is 1x1.
    """
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {
        value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in graph.value_info
    }
    maps = {name for name, shape in shapes.items() if len(shape) == 4 and math.prod(shape[2:]) != 1}
    maps -= weights.keys()
    convolutions = [
        node
        for node in model.graph.node
        if node.op_type == "Conv" and node.input[0] in maps and node.input[1] in weights
    ]
    if convolutions and math.prod(weights[convolutions[-1].input[1]].dims[2:]) == 1:
        convolutions.pop()
    convolved = {node.output[0] for node in convolutions}
    inside: set[str] = set()
    for node in model.graph.node:
        kind = node.op_type
        joins = kind in ("Add", "Concat") and inside.issuperset(node.input)
        follows = kind in (*_ACTIVATIONS, "MaxPool") and node.input[0] in inside
        if joins or follows or node.output[0] in convolved:
            inside.add(node.output[0])
    return [node for node in model.graph.node if node.output[0] in inside]


def _holds_pixels(graph: onnx.GraphProto, tensor: str) -> bool:
    """Whether a tensor is the input's own values, with no normalisation in between."""
    producers = _producers(graph)
    while tensor in producers and producers[tensor].op_type in ("Cast", "Transpose"):
        tensor = producers[tensor].input[0]
    return tensor == INPUT


def _quantise_before_transposing(graph: onnx.GraphProto, stem: str) -> None:
    """OpenVINO runs the first convolution in int8, three times as fast, only with its input in this order."""
    producers = _producers(graph)
    convolution = next(node for node in graph.node if node.name == stem)
    dequantise = producers[convolution.input[0]]
    quantising = producers[dequantise.input[0]]
    transpose = producers[quantising.input[0]]
    readers = [node for node in graph.node if {transpose.output[0], dequantise.output[0]} & set(node.input)]
    if transpose.op_type == "Transpose" and len(readers) == 2:
        quantising.input[0] = transpose.input[0]
        transpose.input[0] = dequantise.output[0]
        convolution.input[0] = transpose.output[0]
        graph.node.remove(transpose)
        graph.node.insert(list(graph.node).index(convolution), transpose)


def _leave_fusions_whole(graph: onnx.GraphProto) -> None:
    """Drop the Q/DQ pairs before an activation, and on the main branch of a residual add.

    TensorRT fuses convolution, add and ReLU into one int8 kernel only if the shortcut alone is quantised
    (https://github.com/NVIDIA/TensorRT/issues/3270).
    """
    producers = _producers(graph)
    depth = defaultdict[str, int](int)
    for node in graph.node:
        depth[node.output[0]] = max((depth[name] for name in node.input), default=0) + (
            node.op_type == "Conv"
        )
    for node in graph.node:
        if node.op_type in (*_ACTIVATIONS, "Add"):
            place = int(node.op_type == "Add" and depth[node.input[1]] > depth[node.input[0]])
            dequantise = producers.get(node.input[place])
            if dequantise and dequantise.op_type == "DequantizeLinear":
                tensor = producers[dequantise.input[0]].input[0]
                if producers[tensor].op_type in ("Conv", "Add"):
                    node.input[place] = tensor


def _ranges(
    graph: onnx.GraphProto, chosen: Sequence[str], maps: Mapping[str, Activation], symmetric: bool
) -> dict[str, list[dict[str, Any]]]:
    """For what the `chosen` nodes write, in the form of the quantiser's overrides."""
    producers = _producers(graph)
    readers = Counter(name for node in graph.node for name in node.input)
    sources = {name: name for name in chosen}
    for node in map(producers.__getitem__, chosen):
        if node.op_type in _ACTIVATIONS and readers[node.input[0]] == 1:  # the two are fused
            sources[node.input[0]] = node.output[0]
    ranges = {}
    for name, source in sources.items():
        if producers[name].op_type != "MaxPool":  # which shares its input's range
            least, most = maps[source].best_range(symmetric)
            ranges[name] = [{"rmin": np.float32(least), "rmax": np.float32(most)}]
    return ranges


def _quantised(
    kernels: Kernels, backbone: Sequence[str], examples: Examples, symmetric: bool
) -> onnx.ModelProto:
    """`backbone` has the outputs of the nodes to run in int8. `examples` set the ranges of what those read."""
    # A symmetric stem would cost the pixels their last bit.
    chosen = backbone[1:] if symmetric else backbone
    encoder = kernels.model(chosen, 127 if symmetric else 64)
    producers = _producers(encoder.graph)
    stem = producers[backbone[0]]
    overrides = _ranges(encoder.graph, chosen, kernels.maps, symmetric)
    if not symmetric and _holds_pixels(encoder.graph, stem.input[0]):
        overrides[stem.input[0]] = [{"scale": np.array(1, np.float32), "zero_point": np.array(0, np.uint8)}]
    with tempfile.TemporaryDirectory() as folder, quiet():
        source = Path(folder, "fp32.onnx")
        target = Path(folder, "int8.onnx")
        onnx.save(encoder, source)
        quantize_static(
            source,
            target,
            _Frames(examples),
            per_channel=True,
            # Without VNNI, x86 adds two products in 16 bits. With 7-bit weights that sum cannot saturate,
            # so one calibration holds on CPUs with and without it.
            reduce_range=not symmetric,
            activation_type=QuantType.QInt8 if symmetric else QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            nodes_to_quantize=[producers[name].name for name in chosen],
            extra_options={
                "ActivationSymmetric": symmetric,
                "QuantizeBias": not symmetric,
                "TensorQuantOverrides": overrides,
            },
        )
        model = onnx.load(target)
    if symmetric:
        _leave_fusions_whole(model.graph)
    else:
        _quantise_before_transposing(model.graph, stem.name)
        avoid_ties(model)
        model = with_portable_floats(model)
    del model.graph.value_info[:]
    # Extracting the whole graph leaves out the nodes and constants that nothing reads any more.
    model = onnx.utils.Extractor(model).extract_model(
        [value.name for value in model.graph.input], [value.name for value in model.graph.output]
    )
    model.ir_version = encoder.ir_version
    return model


def quantise(encoder: onnx.ModelProto, examples: Examples) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """For CPUs, which want unsigned activations, and for TensorRT, which takes only symmetric ones.

    `encoder` is an fp32 graph whose nodes have names of their own, and `examples` set the activations' ranges.
    """
    backbone = _backbone(encoder)
    if len(backbone) < 2:
        raise EngineError("this network has no convolutional backbone to run in int8")
    outputs = [node.output[0] for node in backbone]
    names = list(dict.fromkeys([*(node.input[0] for node in backbone), *outputs]))
    kernels = Kernels(encoder, set(outputs), observe_maps(encoder, names, examples.some(_EXAMPLES)))
    kernels.equalise()
    few = examples.some(_EXAMPLES // 4)
    return _quantised(kernels, outputs, few, symmetric=False), _quantised(
        kernels, outputs, few, symmetric=True
    )
