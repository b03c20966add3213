"""ONNX Runtime's CUDA provider, from onnxruntime-gpu."""

import io
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from ...bundle.folder import Bundle
from ...bundle.graphs import INPUT, Graph
from ...bundle.manifest import Precision
from ...errors import EngineError
from .. import INSTALL, package_clash
from ..onnxruntime import SessionRunner, open_session

PROVIDER = "CUDAExecutionProvider"


@cache
def _obstacle() -> str | None:
    if PROVIDER not in ort.get_available_providers():
        return package_clash() or f"this is the CPU build of onnxruntime: run {INSTALL['cuda']}"
    with redirect_stdout(io.StringIO()) as printed:  # where it reports libraries that it cannot find
        ort.preload_dlls()
    try:  # the provider is listed whether or not there is a GPU
        ort.OrtValue.ortvalue_from_shape_and_type([1], np.float32, "cuda", 0)
    except Exception as error:  # ONNX Runtime has exception types of its own
        cause = printed.getvalue().partition("\n")[0] or " ".join(str(error).split())
        return f"onnxruntime-gpu cannot use a GPU here ({cause}): it needs a driver, CUDA and cuDNN"
    return None


def describe(precision: Precision) -> str:
    if obstacle := _obstacle():
        raise EngineError(obstacle)
    return f"onnxruntime-gpu {ort.__version__}"


class CudaRunner(SessionRunner):
    """The input is bound to a buffer that stays on the GPU."""

    def __init__(self, session: ort.InferenceSession, graph: Graph) -> None:
        super().__init__(session, graph)
        self._device_input = ort.OrtValue.ortvalue_from_shape_and_type(
            graph.input_shape, graph.input_type, "cuda", 0
        )
        self._binding.bind_ortvalue_input(INPUT, self._device_input)

    def run(self) -> NDArray[Any]:
        self._device_input.update_inplace(self.input)
        return super().run()

    def close(self) -> None:
        super().close()
        del self._device_input


def open_runner(bundle: Bundle, graph: Graph, threads: int) -> CudaRunner:
    session = open_session(bundle.read(graph.file), graph, 1, (PROVIDER, {"use_tf32": "0"}))
    if session.get_providers()[0] != PROVIDER:  # it falls back to the CPU even when told not to
        raise EngineError(
            "onnxruntime-gpu could not start CUDA: check the driver, CUDA and cuDNN with `semint doctor`"
        )
    return CudaRunner(session, graph)
