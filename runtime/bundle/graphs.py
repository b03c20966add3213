"""The graphs of a bundle: their files, and the shapes that go in and come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import BundleError
from .manifest import Backend, GeneratorSizes, Manifest, Precision

Role = Literal["encoder", "generator", "sampler", "head"]
Shape = tuple[int, ...]
Profile = dict[str, tuple[Shape, Shape, Shape]]
"""The least, the usual and the largest shape of each input."""

INPUT = "input"
SIDE_INPUT = "inputs"
OUTPUT = "output"
BATCH = 16
BATCHES = (1, 4, BATCH)
"""The batch sizes at which encoders run. Calibration covers each."""


def graph_file(role: Role, backend: Backend, precision: Precision) -> str:
    """The file that a backend reads. OpenVINO makes bf16 from the fp32 graph."""
    if role in ("sampler", "head"):
        return f"{role}.onnx"
    if precision == "int8" and backend == "tensorrt":
        return f"{role}.int8-symmetric.onnx"
    return f"{role}.{'fp32' if precision == 'bf16' else precision}.onnx"


def generator_sizes(manifest: Manifest) -> GeneratorSizes:
    if manifest.generator is None:
        raise BundleError(
            "this bundle has no generator, so it cannot draw: train it with `semint train DIR --generator FILE`"
        )
    return manifest.generator


@dataclass(frozen=True)
class OutputLayout:
    """Where things are in a row of the encoder's output, [3K + G + F].

    `quantiles` [3, reported factors] holds the places of the lower quantiles, points and upper quantiles.
    """

    quantiles: NDArray[np.intp]
    summary: slice
    features: slice

    @staticmethod
    def of(manifest: Manifest) -> "OutputLayout":
        count = len(manifest.factors)
        names = set(manifest.names)
        outputs = manifest.outputs
        reported = [i for i, factor in enumerate(manifest.factors) if factor.name in names]
        middle = 3 * count + outputs.summary
        return OutputLayout(
            np.add.outer(count * np.arange(3), reported),
            slice(3 * count, middle),
            slice(middle, middle + outputs.features),
        )

    @property
    def width(self) -> int:
        return self.features.stop

    def split(self, outputs: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """[n, width] -> quantiles [3, n, K] and summaries [n, G]."""
        return outputs[:, self.quantiles].swapaxes(0, 1), outputs[:, self.summary]


@dataclass(frozen=True)
class Graph:
    """One graph to run at a fixed batch size.

    It has one input and one output, and a second input of float32 [batch, `side_count`] unless that is 0.
    """

    file: str
    precision: Precision
    input_shape: Shape
    input_type: type[np.uint8 | np.float32]
    output_shape: Shape
    output_type: type[np.uint8 | np.float32]
    side_count: int = 0

    @staticmethod
    def of(manifest: Manifest, role: Role, backend: Backend, precision: Precision, batch: int = 1) -> "Graph":
        file = graph_file(role, backend, precision)
        if role == "encoder":
            frames = (batch, *manifest.preprocessing.shape)
            outputs = (batch, OutputLayout.of(manifest).width)
            return Graph(file, precision, frames, np.uint8, outputs, np.float32, len(manifest.inputs))
        sizes = generator_sizes(manifest)
        styles = (batch, sizes.styles)
        if role == "generator":
            return Graph(
                file, precision, styles, np.float32, (batch, sizes.resolution, sizes.resolution, 3), np.uint8
            )
        length = sizes.z if role == "sampler" else manifest.outputs.features
        return Graph(file, precision, (batch, length), np.float32, styles, np.float32)

    @property
    def side_shape(self) -> Shape:
        return self.input_shape[0], self.side_count

    @property
    def input_shapes(self) -> dict[str, Shape]:
        if self.side_count:
            return {INPUT: self.input_shape, SIDE_INPUT: self.side_shape}
        return {INPUT: self.input_shape}

    @property
    def profile(self) -> Profile:
        """For a TensorRT plan of just these shapes."""
        return {name: (shape, shape, shape) for name, shape in self.input_shapes.items()}


class Runner(Protocol):
    """A graph on a backend. Not safe to share among threads."""

    input: NDArray[Any]
    """Fill this and `side_inputs`, then call `run`."""

    side_inputs: NDArray[np.float32]
    """[batch, S], where S may be 0."""

    def run(self) -> NDArray[Any]:
        """The output, in a buffer that the runner owns and overwrites on the next call."""
        ...

    def close(self) -> None: ...


def run_one(runner: Runner, row: NDArray[Any], inputs: ArrayLike | None = None) -> NDArray[Any]:
    """One row and its side `inputs` [S] through a batch-1 runner, into new memory."""
    if runner.side_inputs.size:
        return run_many(runner, [row], inputs)[0]
    runner.input[0] = row
    return runner.run()[0].copy()


def run_many(
    runner: Runner, rows: Sequence[NDArray[Any]] | NDArray[Any], inputs: ArrayLike | None = None
) -> NDArray[Any]:
    """Any number of rows and their side `inputs` [n, S] through a runner, into new memory."""
    batch, side_count = runner.side_inputs.shape
    # The reshape fails if there are too few, which would otherwise leave an earlier row's in the buffer.
    values = np.asarray(() if inputs is None else inputs, np.float32).reshape(len(rows), side_count)
    parts = []
    for start in range(0, len(rows), batch):
        part = rows[start : start + batch]
        for slot, row in zip(runner.input, part, strict=False):
            slot[...] = row
        runner.side_inputs[: len(part)] = values[start : start + batch]
        parts.append(runner.run()[: len(part)].copy())
    return np.concatenate(parts)
