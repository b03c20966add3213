"""Open an ONNX model from any exporter, and bring it to one form: fp32, opset 18, constants folded, any batch."""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper, inliner, numpy_helper

from ...runtime.errors import InputError
from ..editing import Editor, ends_of, open_session, refusing, shapes_of
from .opsets import converted, keep_old_resizing, opset_of, without_spatial_zero

MAX_BYTES = 1 << 30
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE)


def _tensors(graph: onnx.GraphProto) -> list[TensorProto]:
    return [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]


def _load_linked_data(model: onnx.ModelProto, path: Path) -> None:
    """In a model cache every file is a link, the model too. Its data may then be anywhere in that cache.

    Hugging Face links CACHE/REPOSITORY/snapshots/... to CACHE/REPOSITORY/blobs, and those on to CACHE/blobs.
    """
    folder = path.parent.resolve()
    cache = Path(os.path.commonpath([folder, path.resolve()])).parent
    for tensor in _tensors(model.graph):
        for entry in tensor.external_data:
            link = folder / entry.value
            if entry.key == "location" and link.is_symlink() and link.parent.resolve().is_relative_to(folder):
                target = link.resolve()
                if target.is_relative_to(cache):
                    entry.value = target.name
                    external_data_helper.load_external_data_for_tensor(tensor, str(target.parent))
                    tensor.data_location = TensorProto.DEFAULT
                    tensor.ClearField("external_data")
                break


def _keep_true_inputs(model: onnx.ModelProto, path: Path) -> None:
    """Leave the image as the first input, and any numbers beside it as the second."""
    # Old exporters list every weight as an input too.
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if not 1 <= len(inputs) <= 2:
        names = ", ".join(repr(value.name) for value in inputs)
        raise InputError(
            f"{path} has {len(inputs)} inputs ({names}): export it with the image as one, "
            "and any other numbers side by side in a second"
        )
    inputs.sort(key=lambda value: -len(value.type.tensor_type.shape.dim))
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # the first in which a weight need not be an input


def read_model(path: Path) -> onnx.ModelProto:
    """The model with its weights. onnx reads external data only from plain files inside the model's folder."""
    too_large = InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MB, with its external data")
    with refusing(f"cannot read {path} as an ONNX model"):
        if (size := path.stat().st_size) > MAX_BYTES:
            raise too_large
        model = onnx.load(path, "protobuf", load_external_data=False)
        external = [tensor for tensor in _tensors(model.graph) if tensor.external_data]
        widths = [onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize for tensor in external]
        if size + np.dot(widths, [np.prod(tensor.dims, dtype=float) for tensor in external]) > MAX_BYTES:
            raise too_large
        if not model.graph.node:
            raise ValueError("it holds no graph")
    with refusing(f"cannot read the external data of {path}, which must be plain files in the same folder"):
        if path.is_symlink():
            _load_linked_data(model, path)
        onnx.load_external_data_for_model(model, str(path.parent))
    if any("quantizelinear" in str(node.op_type).lower() for node in model.graph.node):
        raise InputError(
            f"{path} is already quantised: give the float model, which wrap quantises for each engine"
        )
    _keep_true_inputs(model, path)
    with refusing(f"cannot convert {path}"):
        return without_spatial_zero(model)


def _in_fp32(graph: onnx.GraphProto) -> None:
    """Half and double precision become single, and so does an image of integers."""
    for tensor in _tensors(graph):
        if tensor.data_type in _OTHER_FLOATS:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i in _OTHER_FLOATS:
                attribute.i = TensorProto.FLOAT
    graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in _OTHER_FLOATS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        open_session(model, path := Path(folder, "folded.onnx"))
        return onnx.load(path)


def _any_batch(model: onnx.ModelProto, batch: int) -> onnx.ModelProto:
    """Undo the three ways in which exporters write a fixed batch size into a graph."""
    shapes = shapes_of(model)
    editor = Editor(model, "batch")
    image = model.graph.input[0].name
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
    ends = ends_of(model.graph.input)
    inputs = {name: (kind, ["batch", *shapes[name][1:]]) for name, (kind, _) in ends.items()}
    return editor.finish(inputs, outputs)


def standardised(original: onnx.ModelProto, shape: tuple[int, int, int]) -> onnx.ModelProto:
    """A copy whose image is [batch, *shape]. Each of its tensors and nodes has a name under model/."""
    model = inliner.inline_local_functions(original)
    graph = model.graph
    axes = graph.input[0].type.tensor_type.shape.dim
    batch = max(axes[0].dim_value, 0)
    for axis, length in zip(axes[1:], shape, strict=True):
        axis.dim_value = length
    if not batch:
        for value in graph.input:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    del graph.value_info[:]
    _in_fp32(graph)
    model = _folded(converted(model))
    if opset_of(original) <= 10:
        keep_old_resizing(model)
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
