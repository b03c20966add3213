"""Open an ONNX model from any exporter, and bring it to one form: fp32, opset 18, constants folded, any batch."""

import contextlib
import tempfile
from collections.abc import Generator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, inliner, numpy_helper, version_converter

from ...runtime.errors import CheckpointError, InputError, SemintError
from ..editing import Editor, open_session, shapes_of

OPSET = 18
MAX_BYTES = 1 << 30
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE)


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


def read_model(path: Path) -> onnx.ModelProto:
    """The model with its weights. onnx reads external data only from plain files inside the model's folder."""
    too_large = InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MB, with its external data")
    with refusing(f"cannot read {path} as an ONNX model"):
        if (size := path.stat().st_size) > MAX_BYTES:
            raise too_large
        model = onnx.load(path, "protobuf", load_external_data=False)
        external = [tensor for tensor in model.graph.initializer if tensor.external_data]
        widths = [onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize for tensor in external]
        if size + np.dot(widths, [np.prod(tensor.dims, dtype=float) for tensor in external]) > MAX_BYTES:
            raise too_large
        if not model.graph.node:
            raise ValueError("it holds no graph")
    with refusing(f"cannot read the external data of {path}, which must be plain files in the same folder"):
        onnx.load_external_data_for_model(model, str(path.parent))
    if any("quantizelinear" in str(node.op_type).lower() for node in model.graph.node):
        raise InputError(
            f"{path} is already quantised: give the float model, which wrap quantises for each engine"
        )
    # Old exporters list every weight as an input too.
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        names = ", ".join(repr(value.name) for value in inputs)
        raise InputError(
            f"{path} has {len(inputs)} inputs ({names}): export it with the image as its only one"
        )
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # the first in which a weight need not be an input
    return model


def _in_fp32(graph: onnx.GraphProto) -> None:
    """Half and double precision become single, and so does an input of integers."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in _OTHER_FLOATS:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )
    for attribute in attributes:
        if attribute.name == "to" and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
    graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT
    for value in graph.output:
        if value.type.tensor_type.elem_type in _OTHER_FLOATS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        open_session(model, path := Path(folder, "folded.onnx"))
        return onnx.load(path)


def _any_batch(model: onnx.ModelProto, batch: int) -> onnx.ModelProto:
    """Undo the three ways in which exporters write a fixed batch size into a graph."""
    shapes, editor, image = shapes_of(model), Editor(model, "batch"), model.graph.input[0].name
    weights = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}

    def with_batch(rest: list[int]) -> str:
        return editor.add("Concat", editor.add("Shape", image, end=1), rest, axis=0)

    for node in model.graph.node:
        shape = shapes.get(node.output[0], [])
        if node.op_type == "Reshape" and shape and all(shape) and shape[0] % batch == 0:
            editor.add("Reshape", node.input[0], [-1, *shape[1:]], out=node.output[0])
            continue
        if node.op_type == "Resize" and len(node.input) > 3 and weights.get(node.input[3]) == [len(shape)]:
            node.input[3] = with_batch(shape[1:])
        if node.op_type == "Concat":  # such as a transformer's class token
            for i, name in enumerate(node.input):
                if len(weights.get(name, [])) > 1 and weights[name][0] == batch:
                    node.input[i] = editor.add(
                        "Expand", editor.add("Slice", name, [0], [1]), with_batch(weights[name][1:])
                    )
        editor.keep([node])
    outputs = {value.name: (value.type.tensor_type.elem_type, None) for value in model.graph.output}
    return editor.finish({image: (TensorProto.FLOAT, ["batch", *shapes[image][1:]])}, outputs)


def standardised(original: onnx.ModelProto, shape: tuple[int, int, int]) -> onnx.ModelProto:
    """A copy whose input is [batch, *shape]. Each of its tensors and nodes has a name under model/."""
    model = inliner.inline_local_functions(original)
    graph = model.graph
    axes = graph.input[0].type.tensor_type.shape.dim
    batch = max(axes[0].dim_value, 0)
    for axis, length in zip(axes[1:], shape, strict=True):
        axis.dim_value = length
    if not batch:
        axes[0].dim_param = "batch"
    del graph.value_info[:]
    _in_fp32(graph)
    opset = next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
    # A newer opset stays if it has an operator that 18 lacks. The nodes that are added later suit both.
    with contextlib.suppress(*[RuntimeError] * (opset > OPSET)):
        model = version_converter.convert_version(model, OPSET)
    model = _folded(model)
    for node in model.graph.node:
        if node.domain not in ("", "ai.onnx") or any(attribute.HasField("g") for attribute in node.attribute):
            raise InputError(
                f"the model has a {node.op_type} node: export it with standard operators and no control flow"
            )
    if batch:
        model = _any_batch(model, batch)
    for i, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}{i}"
        node.ClearField("doc_string")  # stack traces, with the paths of the machine that exported it
        node.ClearField("metadata_props")
    return onnx.compose.add_prefix(model, "model/")
