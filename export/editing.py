"""Adding nodes around an ONNX graph, and running the result."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from ..runtime.backends.engines import usable_cpus

Operand = str | ArrayLike
"""A tensor's name, or a constant."""
Shape = Sequence[int | str] | None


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


def run_rows(session: Any, rows: NDArray[Any], batch: int) -> list[NDArray[Any]]:
    """Each output of a graph of one input, for any number of rows."""
    name = session.get_inputs()[0].name
    parts = [session.run(None, {name: rows[start : start + batch]}) for start in range(0, len(rows), batch)]
    return [np.concatenate(output) for output in zip(*parts, strict=True)]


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
        self._source, self._scope = source, scope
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

    def rename_last(self, name: str) -> None:
        """Make the latest node's output the tensor `name`, such as the source's input."""
        self._nodes[-1].output[0] = name

    def keep(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """The source's `nodes`, as they are."""
        self._nodes += nodes

    def finish(
        self, inputs: Mapping[str, tuple[int, Shape]], outputs: Mapping[str, tuple[int, Shape]]
    ) -> onnx.ModelProto:
        """`inputs` and `outputs` have each one's element type and shape. What no output needs is left out."""
        needed, nodes = set(outputs), []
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
