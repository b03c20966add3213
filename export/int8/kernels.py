"""A network whose convolutions' weights can be rescaled and rounded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ...runtime.guarantee.intervals import Floats
from ..editing import Editor, attributes_of, ends_of, open_session
from .activations import Activation

_SCALE_FREE = ("Relu", "MaxPool", "Add")  # scaling a channel of their inputs scales their output's alike
_FAINTEST = 0.03  # of a map's peak. A channel that was nearly silent here must not be magnified without end.
_DENSE_POWER = 0.75  # evening out a dense convolution's input makes its weights uneven, so stop short


def _whole(weight: Floats) -> Floats:
    """Round [O, I, h, w] so that each h x w window keeps its sum, by sending the closest calls the other way.

    Neighbouring pixels are alike, so an edge filter whose sum is off would pick up the picture's brightness.
    """
    windows = weight.reshape(*weight.shape[:2], -1)
    nearest = np.rint(windows)
    missing = np.rint((windows - nearest).sum(2, keepdims=True))
    ranks = np.argsort(np.argsort(np.sign(missing) * (nearest - windows)))
    return (nearest + np.sign(missing) * (ranks < np.abs(missing))).reshape(weight.shape)


@dataclass
class _Kernel:
    node: onnx.NodeProto
    weight: Floats
    bias: Floats

    def scale_inputs(self, scales: Floats) -> None:
        groups = len(scales) // self.weight.shape[1]
        by_output = np.repeat(scales.reshape(groups, -1), len(self.weight) // groups, 0)
        self.weight = self.weight * by_output[:, :, None, None]


class Kernels:
    """`maps` has the activations of the `backbone`, which is the outputs of the nodes that will run in int8."""

    def __init__(
        self, model: onnx.ModelProto, backbone: Collection[str], maps: Mapping[str, Activation]
    ) -> None:
        self._model = model
        self._backbone = backbone
        self.maps = dict(maps)
        self._divided: dict[str, Floats] = {}
        self._kernels: dict[str, _Kernel] = {}
        constants = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in model.graph.node:
            names = [name for name in node.input[1:] if name]
            if node.op_type == "Conv" and node.input[0] in maps and constants.keys() >= set(names):
                weight, *bias = (numpy_helper.to_array(constants[name]) for name in names)
                self._kernels[node.output[0]] = _Kernel(
                    node, weight, bias[0] if bias else np.zeros(len(weight))
                )

    def _streams(self) -> list[set[str]]:
        """The sets of maps whose channels must be scaled together, such as all those along one shortcut."""
        streams: list[set[str]] = []
        for node in self._model.graph.node:
            if node.output[0] in self._backbone:
                joined = {node.output[0], *(node.input if node.op_type in _SCALE_FREE else ())}
                linked = [stream for stream in streams if stream & joined]
                streams = [stream for stream in streams if stream not in linked]
                streams.append(joined.union(*linked))
        return streams

    def _equalise(self, stream: set[str]) -> None:
        nodes = [node for node in self._model.graph.node if stream.intersection((*node.input, *node.output))]
        inside = [node for node in nodes if node.output[0] in self._backbone]
        readers = [kernel for kernel in self._kernels.values() if kernel.node.input[0] in stream]
        scalable = all(node.op_type in _SCALE_FREE or node.output[0] in self._kernels for node in inside)
        if not (readers and scalable and len({len(self.maps[name].most) for name in stream}) == 1):
            return
        rectified = {node.input[0] for node in inside if node.op_type == "Relu"}  # these are never rounded
        peaks = np.array([self.maps[name].peaks for name in sorted(stream - rectified or stream)])
        scales = np.maximum((peaks / (peaks.max(1, keepdims=True) + 1e-30)).max(0), _FAINTEST)
        if any(kernel.weight.shape[1] > 1 for kernel in readers):
            scales = scales**_DENSE_POWER
        for kernel in readers:
            kernel.scale_inputs(scales)
        for name in stream:
            self.maps[name] = self.maps[name].divided(scales)
            self._divided[name] = scales
            if kernel := self._kernels.get(name):
                kernel.weight = kernel.weight / scales[:, None, None, None]
                kernel.bias = kernel.bias / scales

    def equalise(self) -> None:
        """Even out each map's channels, which share one int8 range. The function is the same."""
        for stream in self._streams():
            self._equalise(stream)

    def _rounded(self, names: Collection[str], top: int) -> dict[str, _Kernel]:
        """Weights as multiples of 1 / `top` of each filter's largest, and biases that keep each output's mean."""
        editor = Editor(self._model, "shift")
        weights = {}
        for name in names:
            kernel = self._kernels[name]
            steps = np.abs(kernel.weight).max((1, 2, 3), keepdims=True) / top + 1e-30
            weights[name] = _whole(kernel.weight / steps) * steps
            mean = self.maps[kernel.node.input[0]].mean[None]
            moved = editor.add("Conv", mean, weights[name] - kernel.weight, **attributes_of(kernel.node))
            editor.add("ReduceMean", moved, [0, 2, 3], keepdims=0, out=name)
        session = open_session(editor.finish({}, dict.fromkeys(names, (TensorProto.FLOAT, None))))
        return {
            name: _Kernel(self._kernels[name].node, weights[name], self._kernels[name].bias - shift)
            for name, shift in zip(names, session.run(None, {}), strict=True)
        }

    def model(self, rounded: Collection[str], top: int) -> onnx.ModelProto:
        """In fp32, with the weights of the convolutions whose outputs are `rounded` on int8's grid."""
        names = [name for name in self._kernels if name in rounded]
        kernels = self._kernels | (self._rounded(names, top) if names else {})
        editor = Editor(self._model, "int8")
        for node in self._model.graph.node:
            if kernel := kernels.get(node.output[0]):
                settings = attributes_of(node)
                editor.add("Conv", node.input[0], kernel.weight, kernel.bias, out=node.output[0], **settings)
                continue
            if node.output[0] not in self._backbone and self._divided.keys() & set(node.input):
                node = onnx.NodeProto.FromString(node.SerializeToString())
                for i, name in enumerate(node.input):
                    if name in self._divided:
                        node.input[i] = editor.add("Mul", name, self._divided[name][:, None, None])
            editor.keep([node])
        return editor.finish(ends_of(self._model.graph.input), ends_of(self._model.graph.output))
