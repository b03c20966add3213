"""Put a user's network between a bundle's input and output: bytes in, and quantiles and a summary out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from ...runtime.bundle.factors import BOX, SideInput
from ...runtime.bundle.graphs import INPUT, OUTPUT, SIDE_INPUT
from ...runtime.errors import InputError
from ..editing import Editor, Ends, Examples, Shape, open_session, refusing, run_rows
from .interface import ImageInput, Normalisation, SecondInput
from .original import Original
from .reading import read_model, standardised

_SUMMARY_CHANNELS = 128  # of each of two layers. The domain check's time grows with the square.
_HEAD_CHANNELS = 512


def middle_columns(columns: Sequence[Sequence[int]]) -> list[list[int]]:
    """[2, K]: the places whose mean is each point. They differ only where a model gives just two quantiles."""
    return [[own[(len(own) - 1) // 2] for own in columns], [own[len(own) // 2] for own in columns]]


class _Activation(NamedTuple):
    name: str
    rank: int
    axis: int  # of the channels
    channels: int
    height: int  # 0 unless it is a convolution's map

    def halves(self, editor: Editor, count: int) -> str:
        """[n, 2 * count]: the first channels' means over the top half and over the bottom, which tell up from down."""
        middle = self.height // 2
        parts = [
            editor.add("Slice", self.name, [0, start], [count, stop], [1, 2])
            for start, stop in ((0, middle), (middle, self.height))
        ]
        return editor.add("Concat", *(editor.add("ReduceMean", x, [2, 3], keepdims=0) for x in parts), axis=1)

    def pooled(self, editor: Editor, start: int, stop: int) -> tuple[str, int]:
        """The means over the picture of those channels from `start` to `stop` that exist, and their number."""
        axes = [axis for axis in range(1, self.rank) if axis != self.axis]
        means = editor.add("ReduceMean", self.name, axes, keepdims=0) if axes else self.name
        return editor.columns(means, start, stop), min(self.channels, stop) - start


@dataclass(frozen=True)
class Network:
    """A user's model: as it came, `standardised`, and how to feed it. `inputs` are the bundle's side inputs."""

    original: Original
    model: onnx.ModelProto
    normalisation: Normalisation
    inputs: Sequence[SideInput] = ()

    @staticmethod
    def open(
        path: Path,
        pixels: str | None,
        *,
        channels: str = "rgb",
        mean: Sequence[float] = (0,),
        std: Sequence[float] = (1,),
        layout: str | None = None,
        size: tuple[int, int] | None = None,
        input_names: Sequence[str] = (),
    ) -> "Network":
        model = read_model(path)
        with refusing(f"cannot convert {path}"):
            image = ImageInput.of(model, layout, size)
            normalisation = Normalisation.of(image, pixels, channels, mean, std)
            original = Original.of(model, image, SecondInput.of(model, input_names))
            return Network(original, standardised(model, image.shape), normalisation)

    @property
    def image(self) -> ImageInput:
        return self.original.image

    def check(self, examples: Examples) -> None:
        """Refuse unless the converted model gives the original's values, for frames alone and in a batch."""
        expected = self.original.values(examples, self.normalisation)
        if not np.isfinite(expected).all():
            raise InputError("the model's output is not finite: check --pixels, or export it again in fp32")
        share = 0.05 if self.image.dtype == np.float16 else 0.01
        slack = share * np.maximum(np.ptp(expected, axis=0), 0.1 * np.abs(expected).max(0))
        remedy = "export it with a dynamic batch axis, in evaluation mode"
        with refusing(f"the model cannot run at other batch sizes ({remedy})"):
            editor = self._start()
            session = open_session(self._finish(editor, {self._values(editor): None}))
            found = [run_rows(session, examples, batch)[0] for batch in (1, len(examples))]
        if not all(own.shape == expected.shape and (np.abs(own - expected) <= slack).all() for own in found):
            raise InputError(f"the model's output for a picture is random, or depends on its batch: {remedy}")

    def _feed_second(self, editor: Editor, second: SecondInput) -> None:
        """A row far outside training is flagged, and must not overflow first, or index past a table."""
        count = len(self.inputs)
        given = self.inputs[-second.count :]
        least, most = np.array([each.allowed if second.dtype.kind == "f" else each.span for each in given]).T
        x = editor.columns(SIDE_INPUT, count - second.count, count)
        x = editor.add("Min", editor.add("Max", x, least), most)
        if second.flat:
            x = editor.add("Squeeze", x, [1])
        value = self.model.graph.input[1]
        editor.add("Cast", x, to=value.type.tensor_type.elem_type, out=value.name)

    def _start(self) -> Editor:
        editor = Editor(self.model, "semint")
        rule = self.normalisation
        first = self.image.channels_first
        x = editor.add("Cast", INPUT, to=TensorProto.FLOAT)
        if self.image.channels == 1:
            x = editor.add("Round", editor.add("MatMul", x, rule.mixing))
        if first:
            x = editor.add("Transpose", x, perm=[0, 3, 1, 2])
        if not rule.mixing[0, 0]:
            x = editor.add("Gather", x, [2, 1, 0], axis=1 if first else 3)
        along = (1, -1, 1, 1) if first else (1, 1, 1, -1)
        if rule.centre.any():
            x = editor.add("Sub", x, rule.centre.reshape(along))
        if (rule.scale != 1).any():
            x = editor.add("Mul", x, 1 / rule.scale.reshape(along))
        editor.rename_last(self.model.graph.input[0].name)
        if self.original.second is not None:
            self._feed_second(editor, self.original.second)
        editor.keep(self.model.graph.node)
        return editor

    def _finish(self, editor: Editor, outputs: Mapping[str, Shape]) -> onnx.ModelProto:
        inputs: Ends = {INPUT: (TensorProto.UINT8, ["batch", self.image.height, self.image.width, 3])}
        if self.inputs:
            inputs = {**inputs, SIDE_INPUT: (TensorProto.FLOAT, ["batch", len(self.inputs)])}
        return editor.finish(inputs, {name: (TensorProto.FLOAT, shape) for name, shape in outputs.items()})

    @cached_property
    def _taps(self) -> tuple[_Activation, _Activation]:
        """What the middle layer reads, and what the last one does.

        The middle tells a spoilt picture, which later layers have learnt to ignore. The last tells a strange subject.
        """
        editor = self._start()
        varying = {self.model.graph.input[0].name}
        kinds = {}
        for node in self.model.graph.node:
            if (
                node.op_type in ("Conv", "Gemm", "MatMul")
                and node.input[0] in varying
                and node.input[1] not in varying
            ):
                kinds[editor.add("Identity", node.input[0])] = node
            if varying.intersection(node.input):
                varying.update(node.output)
        if not kinds:
            raise InputError("the model has no convolution or linear layer from which to read a domain check")
        session = open_session(self._finish(editor, dict.fromkeys(kinds)))
        frames = np.zeros((3, self.image.height, self.image.width, 3), np.uint8)
        blank = Examples(frames, np.zeros((3, len(self.inputs)), np.float32))
        two, one = (map(np.shape, session.run(None, feeds)) for feeds in blank.batches(2))
        found = []
        for node, single, double in zip(kinds.values(), one, two, strict=True):
            if len(single) > 1 and (single[0], double[0]) == (1, 2):
                axis = 1 if node.op_type == "Conv" else len(single) - 1
                height = single[2] if node.op_type == "Conv" and len(single) == 4 else 0
                found.append(_Activation(node.input[0], len(single), axis, single[axis], height))
        if not found:
            raise InputError(
                "no layer of the model has the batch as its first axis, as the domain check needs"
            )
        spatial = [
            activation for activation in found if activation.rank > 2 and activation.channels > 3
        ] or found
        return spatial[len(spatial) // 2], found[-1]

    @property
    def _reads_boxes(self) -> bool:
        return bool(self.inputs) and self.inputs[0].name == BOX[0]

    def _values(self, editor: Editor) -> str:
        """[n, M]: every output, side by side."""
        flat = [
            editor.add("Reshape", editor.add("Cast", value.name, to=TensorProto.FLOAT), [-1, width])
            for value, width in zip(self.model.graph.output, self.original.widths.values(), strict=True)
        ]
        return editor.add("Concat", *flat, axis=1)

    def _summary(self, editor: Editor) -> list[tuple[str, int]]:
        """What the domain check reads, in parts, each with its length."""
        middle, last = self._taps
        parts = []
        if middle.height > 1:
            count = min(middle.channels, _SUMMARY_CHANNELS // 2)
            parts.append((middle.halves(editor, count), 2 * count))
        elif middle != last:
            parts.append(middle.pooled(editor, 0, _SUMMARY_CHANNELS))
        if middle != last or not parts:
            parts.append(last.pooled(editor, 0, _SUMMARY_CHANNELS))
        if self._reads_boxes:  # stretching a crop hides its box's proportions
            sizes = editor.add("Log", editor.add("Clip", editor.columns(SIDE_INPUT, 2, 4), 1e-4, 1.0))
            parts.append((editor.add("MatMul", sizes, [[-1.0], [1.0]]), 1))
        return parts

    def _activations(self, editor: Editor) -> list[tuple[str, int]]:
        """What the head reads: the summary, and then more of the last layer."""
        parts = self._summary(editor)
        last = self._taps[1]
        if last.channels > _SUMMARY_CHANNELS:
            parts.append(last.pooled(editor, _SUMMARY_CHANNELS, _HEAD_CHANNELS))
        return parts

    @property
    def summary_length(self) -> int:
        return sum(length for _, length in self._summary(self._start()))

    @property
    def activation_count(self) -> int:
        return sum(length for _, length in self._activations(self._start()))

    def graph(self, columns: Sequence[Sequence[int]]) -> onnx.ModelProto:
        """Quantiles and then activations, ready for a head. A factor with only a point has it three times."""
        editor = self._start()
        values = self._values(editor)

        def pick(places: Sequence[int]) -> str:
            return editor.add("Gather", values, places, axis=1)

        point = editor.add("Mul", editor.add("Add", *map(pick, middle_columns(columns))), 0.5)
        lower = pick([own[0] for own in columns])
        upper = pick([own[-1] for own in columns])
        activations = [name for name, _ in self._activations(editor)]
        editor.add("Concat", lower, point, upper, *activations, axis=1, out=OUTPUT)
        return self._finish(editor, {OUTPUT: ["batch", 3 * len(columns) + self.activation_count]})
