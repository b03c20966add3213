"""PyTorch to ONNX."""

import sys

import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import optimizer
from torch import Tensor, nn

from ..runtime.bundle.graphs import INPUT, OUTPUT, SIDE_INPUT
from .quiet import quiet

OPSET = 18
IR_VERSION = 8  # the first with opset 18, which the oldest supported engines read


def trace(module: nn.Module, example: Tensor, inputs: Tensor | None = None) -> onnx.ModelProto:
    """A graph of one output, with a dynamic batch. `example`, and any side `inputs`, need two rows or more."""
    examples = {INPUT: example} if inputs is None else {INPUT: example, SIDE_INPUT: inputs}
    with quiet(), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(examples.values()),
            input_names=list(examples),
            output_names=[OUTPUT],
            dynamic_shapes=[{0: "batch"}] * len(examples),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        # Fold all that depends on weights alone, however large, so that every kernel is a constant.
        optimizer.fold_constants(
            program.model,
            onnx_shape_inference=True,
            output_size_limit=sys.maxsize,
            should_fold=lambda node: True,
        )
        optimizer.optimize(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    model = onnx_ir.serde.serialize_model(program.model)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info, *model.graph.initializer):
        value.ClearField("metadata_props")
    model.ir_version = IR_VERSION
    return model
