"""Adding nodes around an ONNX graph, and running the result."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from ..data.samples import Sample
from ..runtime.backends.engines import usable_cpus
from ..runtime.bundle.graphs import INPUT, SIDE_INPUT
from ..runtime.errors import CheckpointError, SemintError
from ..runtime.inputs.frames import Pixels

Operand = str | ArrayLike
"""A tensor's name, or a constant."""
Shape = Sequence[int | str] | None
Ends = Mapping[str, tuple[int, Shape]]
"""The element type and shape of each of a graph's inputs, or outputs."""


@dataclass(frozen=True)
class Examples:
    """What an encoder reads: `frames` [n, H, W, C], and their side `inputs` [n, S], where S may be 0."""

    frames: Pixels
    inputs: NDArray[np.float32]

    @staticmethod
    def of(samples: Iterable[Sample]) -> "Examples":
        samples = list(samples)
        frames = np.stack([sample.frame for sample in samples])
        return Examples(frames, np.array([sample.inputs for sample in samples], np.float32))

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Examples":
        return Examples(self.frames[rows], self.inputs[rows])

    def some(self, count: int) -> "Examples":
        """At most `count`, evenly spaced."""
        return self[np.linspace(0, len(self) - 1, min(count, len(self)), dtype=int)]

    def batches(self, size: int) -> Iterator[dict[str, NDArray[Any]]]:
        """As a graph's inputs, by name."""
        for start in range(0, len(self), size):
            part = self[start : start + size]
            yield {INPUT: part.frames, SIDE_INPUT: part.inputs} if part.inputs.size else {INPUT: part.frames}


@contextlib.contextmanager
def refusing(what: str) -> Generator[None]:
    """protobuf, onnx and ONNX Runtime each raise many types of their own on a model that they cannot use."""
    try:
        yield
    except (MemoryError, SemintError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())[:400]
        raise CheckpointError(f"{what}: {cause}") from error


def open_session(model: onnx.ModelProto, folded: Path | None = None) -> Any:
    """An ONNX Runtime session on the CPU, which can also save the model with its constants `folded`."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = usable_cpus()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if folded is not None:
        # The basic level also folds batch norms, and adds no operator of ONNX Runtime's own.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded)
    return ort.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def run_rows(session: Any, examples: Examples, batch: int) -> list[NDArray[Any]]:
    """Each output of a graph that has an encoder's inputs."""
    parts = [session.run(None, feeds) for feeds in examples.batches(batch)]
    return [np.concatenate(output) for output in zip(*parts, strict=True)]


def ends_of(values: Iterable[onnx.ValueInfoProto]) -> Ends:
    """A graph's inputs or outputs, as `Editor.finish` takes them."""
    ends = {}
    for value in values:
        kind = value.type.tensor_type
        ends[value.name] = kind.elem_type, [axis.dim_param or axis.dim_value for axis in kind.shape.dim]
    return ends


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def shapes_of(model: onnx.ModelProto) -> dict[str, list[int]]:
    """The shape of each tensor whose rank can be inferred. An axis of unknown length is 0."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {
        value.name: [max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape")
    }


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and those of the nodes in its body."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


class Editor:
    """Builds a model out of new nodes and the nodes of `source`, in the order in which they are given.

    New tensors are named under `scope`, which keeps them apart from the source's.
    """

    def __init__(self, source: onnx.ModelProto, scope: str) -> None:
        self._source = source
        self._scope = scope
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        value = np.asarray(operand)
        name = f"{self._scope}/constant{len(self._constants)}"
        self._constants.append(
            numpy_helper.from_array(value.astype("f4") if value.dtype == "f8" else value, name)
        )
        return name

    def add(self, kind: str, *inputs: Operand, out: str | None = None, **attributes: Any) -> str:
        """A new node. Returns the name of its output."""
        name = f"{self._scope}/{kind}{len(self._nodes)}"
        self._nodes.append(
            helper.make_node(kind, list(map(self._name, inputs)), [out or name], name, **attributes)
        )
        return out or name

    def columns(self, rows: str, start: int, stop: int) -> str:
        """`rows[:, start:stop]`."""
        return self.add("Slice", rows, [start], [stop], [1])

    def rename_last(self, name: str) -> None:
        """Make the latest node's output the tensor `name`, such as the source's input."""
        self._nodes[-1].output[0] = name

    def keep(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """The source's `nodes`, as they are."""
        self._nodes += nodes

    def finish(self, inputs: Ends, outputs: Ends) -> onnx.ModelProto:
        """The new model. What no output needs is left out."""
        needed = set(outputs)
        nodes = []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(_reads(node))
                nodes.append(node)
        graph = helper.make_graph(
            nodes[::-1],
            "semint",
            *(
                [helper.make_tensor_value_info(name, *kind) for name, kind in ends.items()]
                for ends in (inputs, outputs)
            ),
            initializer=[t for t in (*self._source.graph.initializer, *self._constants) if t.name in needed],
        )
        opsets = [opset for opset in self._source.opset_import if opset.domain in ("", "ai.onnx")]
        return helper.make_model(
            graph,
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
            producer_name="semint",
        )
