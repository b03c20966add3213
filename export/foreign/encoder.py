"""Put a user's network between a bundle's input and output: bytes in, and quantiles and a summary out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from ...runtime.bundle.factors import Factor
from ...runtime.bundle.graphs import INPUT, OUTPUT
from ...runtime.errors import InputError
from ...runtime.inputs.frames import Pixels
from ..editing import Editor, Shape, open_session, run_rows
from .interface import ImageInput, Normalisation
from .original import Original
from .reading import read_model, refusing, standardised
from .spreads import Spreads

LEAST_SPREAD = 0.002
"""As a share of a factor's range. No multiplier could widen a side of no width."""
_MOST_CHANNELS = 512


def middle_columns(columns: Sequence[Sequence[int]]) -> list[list[int]]:
    """[2, K]: the places whose mean is each point. They differ only where a model gives just two quantiles."""
    return [[own[(len(own) - 1) // 2] for own in columns], [own[len(own) // 2] for own in columns]]


class _Activation(NamedTuple):
    name: str
    rank: int
    axis: int  # of the channels
    channels: int

    def pooled(self, editor: Editor) -> str:
        """[n, channels]: the mean over the picture."""
        axes = [axis for axis in range(1, self.rank) if axis != self.axis]
        x = editor.add("ReduceMean", self.name, axes, keepdims=0) if axes else self.name
        return editor.add("Slice", x, [0], [self.channels], [1])


@dataclass(frozen=True)
class Network:
    """A user's model: as it came, `standardised`, and how to feed it."""

    original: Original
    model: onnx.ModelProto
    normalisation: Normalisation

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
    ) -> "Network":
        model = read_model(path)
        with refusing(f"cannot convert {path}"):
            image = ImageInput.of(model, layout, size)
            normalisation = Normalisation.of(image, pixels, channels, mean, std)
            return Network(Original.of(model, image), standardised(model, image.shape), normalisation)

    @property
    def image(self) -> ImageInput:
        return self.original.image

    def check(self, frames: Pixels) -> None:
        """Refuse unless the converted model gives the original's values, for frames alone and in a batch."""
        expected = self.original.values(frames, self.normalisation)
        if not np.isfinite(expected).all():
            raise InputError("the model's output is not finite: check --pixels, or export it again in fp32")
        share = 0.05 if self.image.dtype == np.float16 else 0.01
        slack = share * np.maximum(np.ptp(expected, axis=0), 0.1 * np.abs(expected).max(0))
        remedy = "export it with a dynamic batch axis, in evaluation mode"
        with refusing(f"the model cannot run at other batch sizes ({remedy})"):
            session = open_session(self.survey())
            found = [run_rows(session, frames, batch)[0] for batch in (1, len(frames))]
        if not all(own.shape == expected.shape and (np.abs(own - expected) <= slack).all() for own in found):
            raise InputError(f"the model's output for a picture is random, or depends on its batch: {remedy}")

    def _start(self) -> Editor:
        editor, rule, first = Editor(self.model, "semint"), self.normalisation, self.image.channels_first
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
        editor.keep(self.model.graph.node)
        return editor

    def _finish(self, editor: Editor, outputs: Mapping[str, Shape]) -> onnx.ModelProto:
        frames = TensorProto.UINT8, ["batch", self.image.height, self.image.width, 3]
        return editor.finish(
            {INPUT: frames}, {name: (TensorProto.FLOAT, shape) for name, shape in outputs.items()}
        )

    @cached_property
    def _taps(self) -> tuple[_Activation, _Activation]:
        """What the middle layer reads, and what the last one does.

        The middle serves the domain check, since later layers have learnt to ignore all but the factors.
        """
        editor, varying, kinds = self._start(), {self.model.graph.input[0].name}, {}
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
        blank = np.zeros((2, self.image.height, self.image.width, 3), np.uint8)
        one, two = (map(np.shape, session.run(None, {INPUT: blank[:n]})) for n in (1, 2))
        found = []
        for node, single, double in zip(kinds.values(), one, two, strict=True):
            if len(single) > 1 and (single[0], double[0]) == (1, 2):
                axis = 1 if node.op_type == "Conv" else len(single) - 1
                found.append(_Activation(node.input[0], len(single), axis, min(single[axis], _MOST_CHANNELS)))
        if not found:
            raise InputError(
                "no layer of the model has the batch as its first axis, as the domain check needs"
            )
        spatial = [
            activation for activation in found if activation.rank > 2 and activation.channels > 3
        ] or found
        return spatial[len(spatial) // 2], found[-1]

    @property
    def summary_length(self) -> int:
        return self._taps[0].channels

    def _values(self, editor: Editor) -> str:
        """[n, M]: every output, side by side."""
        flat = [
            editor.add("Reshape", editor.add("Cast", value.name, to=TensorProto.FLOAT), [-1, width])
            for value, width in zip(self.model.graph.output, self.original.widths.values(), strict=True)
        ]
        return editor.add("Concat", *flat, axis=1)

    def survey(self) -> onnx.ModelProto:
        """Frames -> the model's own values [n, M], and the two activations that `Spreads` reads."""
        editor = self._start()
        outputs = self._values(editor), *(tap.pooled(editor) for tap in self._taps)
        return self._finish(editor, dict.fromkeys(outputs))

    def encoder(
        self, factors: Sequence[Factor], columns: Sequence[Sequence[int]], spreads: Spreads | None
    ) -> onnx.ModelProto:
        """`spreads` are for the factors that have only a point in `columns`."""
        editor = self._start()
        values, (summary, last) = self._values(editor), (tap.pooled(editor) for tap in self._taps)

        def pick(places: Sequence[int]) -> str:
            return editor.add("Gather", values, places, axis=1)

        lower, upper = pick([own[0] for own in columns]), pick([own[-1] for own in columns])
        point = editor.add("Mul", editor.add("Add", *map(pick, middle_columns(columns))), 0.5)
        sides = editor.add("Concat", editor.add("Sub", point, lower), editor.add("Sub", upper, point), axis=1)
        if spreads is not None:
            sides = editor.add("Add", sides, spreads.nodes(editor, point, [summary, last]))
        sides = editor.add("Max", sides, [LEAST_SPREAD * factor.range for factor in factors] * 2)
        most = float(np.finfo(np.float32).max)
        point = editor.add("Max", point, [max(factor.least, -most) for factor in factors])
        point = editor.add("Min", point, [min(factor.most, most) for factor in factors])
        count = len(factors)
        below, above = (editor.add("Slice", sides, [start], [start + count], [1]) for start in (0, count))
        parts = editor.add("Sub", point, below), point, editor.add("Add", point, above), summary
        editor.add("Concat", *parts, axis=1, out=OUTPUT)
        return self._finish(editor, {OUTPUT: ["batch", 3 * count + self.summary_length]})
