"""OpenVINO on the CPU."""

import os
from functools import cache
from typing import Any, cast

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ..bundle.folder import Bundle
from ..bundle.graphs import INPUT, SIDE_INPUT, Graph
from ..bundle.manifest import Precision
from ..errors import EngineError
from .forks import never_free_after_fork


@cache
def _started() -> tuple[ov.Core, int]:
    core = ov.Core()
    never_free_after_fork(core)
    return core, os.getpid()


def _core() -> ov.Core:
    core, owner = _started()
    if owner != os.getpid():
        raise EngineError(
            "OpenVINO's threads were started before this process forked: start workers with 'spawn'"
        )
    return core


def describe(precision: Precision) -> str:
    capabilities = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    # OpenVINO lists bf16 even where this variable holds its kernels below AVX-512, and then cannot compile it.
    ceiling = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()
    held_back = precision == "bf16" and (ceiling == "AVX" or ceiling.startswith(("SSE", "AVX2")))
    if held_back or precision.upper() not in capabilities:
        raise EngineError(f"this CPU has no {precision} instructions that OpenVINO can use")
    return f"openvino {ov.__version__.split('-')[0]}"


class RequestRunner:
    def __init__(self, request: ov.InferRequest, graph: Graph) -> None:
        # The call that `request.infer` makes, without the wrapping that adds a tenth to a small network's time.
        self._infer = cast(Any, super(ov.InferRequest, request)).infer
        self.input: NDArray[Any] = request.get_tensor(INPUT).data
        self.side_inputs: NDArray[np.float32] = (
            request.get_tensor(SIDE_INPUT).data
            if graph.side_count
            else np.zeros(graph.side_shape, np.float32)
        )
        self._output = request.get_output_tensor().data

    def run(self) -> NDArray[Any]:
        self._infer({}, share_outputs=True, decode_strings=False)
        return self._output

    def close(self) -> None:
        del self._output, self.input, self.side_inputs, self._infer


def open_runner(bundle: Bundle, graph: Graph, threads: int) -> RequestRunner:
    core = _core()
    model = core.read_model(bundle.read(graph.file))
    model.reshape({name: list(shape) for name, shape in graph.input_shapes.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        # Left alone, OpenVINO picks a lower precision wherever the CPU has one.
        "INFERENCE_PRECISION_HINT": "bf16" if graph.precision == "bf16" else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # placing threads is the host application's business
    }
    return RequestRunner(core.compile_model(model, "CPU", settings).create_infer_request(), graph)
