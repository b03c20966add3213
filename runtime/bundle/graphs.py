"""The graphs of a bundle: their files, and the shapes that go in and come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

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
        count, names, outputs = len(manifest.factors), set(manifest.names), manifest.outputs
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
    """One graph to run at a fixed batch size. Each has one input, and one output."""

    file: str
    precision: Precision
    input_shape: tuple[int, ...]
    input_type: type[np.uint8 | np.float32]
    output_shape: tuple[int, ...]
    output_type: type[np.uint8 | np.float32]

    @staticmethod
    def of(manifest: Manifest, role: Role, backend: Backend, precision: Precision, batch: int = 1) -> "Graph":
        file = graph_file(role, backend, precision)
        if role == "encoder":
            frames, outputs = (batch, *manifest.preprocessing.shape), (batch, OutputLayout.of(manifest).width)
            return Graph(file, precision, frames, np.uint8, outputs, np.float32)
        sizes = generator_sizes(manifest)
        styles = (batch, sizes.styles)
        if role == "generator":
            return Graph(
                file, precision, styles, np.float32, (batch, sizes.resolution, sizes.resolution, 3), np.uint8
            )
        length = sizes.z if role == "sampler" else manifest.outputs.features
        return Graph(file, precision, (batch, length), np.float32, styles, np.float32)


class Runner(Protocol):
    """A graph on a backend. Not safe to share among threads."""

    input: NDArray[Any]
    """Fill this, then call `run`."""

    def run(self) -> NDArray[Any]:
        """The output, in a buffer that the runner owns and overwrites on the next call."""
        ...

    def close(self) -> None: ...


def run_one(runner: Runner, row: NDArray[Any]) -> NDArray[Any]:
    """One row through a batch-1 runner, into new memory."""
    runner.input[0] = row
    return runner.run()[0].copy()


def run_many(runner: Runner, rows: Sequence[NDArray[Any]] | NDArray[Any]) -> NDArray[Any]:
    """Any number of rows through a runner, into new memory."""
    batch, parts = len(runner.input), []
    for start in range(0, len(rows), batch):
        part = rows[start : start + batch]
        for slot, row in zip(runner.input, part, strict=False):
            slot[...] = row
        parts.append(runner.run()[: len(part)].copy())
    return np.concatenate(parts)
