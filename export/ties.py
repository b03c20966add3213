"""int8 that gives the same numbers on x86 and ARM.

ONNX Runtime adds two quantised tensors in fixed point on NEON and in floats on AVX2 (`qladd.cpp` in its MLAS).
A sum that lies near the middle of two output levels then rounds differently, and later layers magnify that.
So the scales around each sum become odd multiples of one unit. A sum is then a whole number of units and a level
is an odd number N of them, so every sum is at least 1 / 2N of a level away from a tie.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

_MOST_UNITS = 1024
"""In a scale. Either kernel's error, at its worst over 8-bit inputs, is then under half the distance to a tie."""

_SEE_THROUGH = ("Relu", "Clip", "MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")
"""ONNX Runtime moves quantisation across these before it fuses a sum."""


class _Graph:
    """Finds the quantisation around a tensor, and reads and replaces constants."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = graph.node
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}

    def dequantiser(self, tensor: str) -> onnx.NodeProto | None:
        node = self._producers.get(tensor)
        if node is not None and node.op_type in _SEE_THROUGH:
            return self.dequantiser(node.input[0])
        return node if node is not None and node.op_type == "DequantizeLinear" else None

    def quantisers(self, tensor: str) -> Iterator[onnx.NodeProto]:
        for node in self.nodes:
            if node.op_type == "QuantizeLinear" and node.input[0] == tensor:
                yield node
            elif node.op_type in _SEE_THROUGH and node.input[0] == tensor:
                yield from self.quantisers(node.output[0])

    def read(self, name: str) -> NDArray[np.float64]:
        return numpy_helper.to_array(self._constants[name]).astype(np.float64)

    def write(self, name: str, value: NDArray[np.float64]) -> None:
        kind = onnx.helper.tensor_dtype_to_np_dtype(self._constants[name].data_type)
        self._constants[name].CopyFrom(numpy_helper.from_array(np.asarray(value, kind), name))


def _joined_scales(graph: _Graph) -> list[set[str]]:
    """The scales that quantised sums link, such as all those along one stage's shortcut."""
    groups: list[set[str]] = []
    for node in graph.nodes:
        if node.op_type != "Add":
            continue
        ends = [*map(graph.dequantiser, node.input), *graph.quantisers(node.output[0])]
        if len(ends) < 3 or None in ends:
            continue
        scales = {end.input[1] for end in ends if end is not None}
        linked = [group for group in groups if group & scales]
        groups = [group for group in groups if group not in linked]
        groups.append(scales.union(*linked))
    return groups


def _rescale(graph: _Graph, name: str, scale: float) -> None:
    """Change an activation's scale. An int32 bias counts in its convolution's input scale times the weights'."""
    growth = scale / graph.read(name)
    graph.write(name, np.full_like(growth, scale))
    for node in graph.nodes:
        if node.op_type != "Conv" or len(node.input) < 3:
            continue
        source, weights, bias = map(graph.dequantiser, node.input)
        if source and weights and bias and source.input[1] == name:
            graph.write(bias.input[0], np.rint(graph.read(bias.input[0]) / growth))
            graph.write(bias.input[1], scale * graph.read(weights.input[1]))


def avoid_ties(model: onnx.ModelProto) -> None:
    """Coarsen, in place, each scale around a quantised sum by at most 0.4% of the largest that it is linked to."""
    graph = _Graph(model.graph)
    for names in _joined_scales(graph):
        scales = {name: graph.read(name).item() for name in sorted(names)}
        # A power of two, so that its multiples are exact in float32.
        unit = 2.0 ** math.ceil(math.log2(max(scales.values()) / (_MOST_UNITS - 1)))
        for name, scale in scales.items():
            _rescale(graph, name, unit * (math.ceil(scale / unit) | 1))
