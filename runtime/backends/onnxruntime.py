"""ONNX Runtime on the CPU."""

from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from ..bundle.folder import Bundle
from ..bundle.graphs import INPUT, OUTPUT, SIDE_INPUT, Graph
from ..bundle.manifest import Precision


def describe(precision: Precision) -> str:
    return f"onnxruntime {ort.__version__}"


def open_session(model: bytes, graph: Graph, threads: int, provider: Any) -> ort.InferenceSession:
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures arrive as exceptions
    options.add_free_dimension_override_by_name("batch", graph.input_shape[0])
    # Workers spin between a graph's nodes, which is fast, but not after its last one.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(model, options, providers=[provider], enable_fallback=False)


class SessionRunner:
    def __init__(self, session: ort.InferenceSession, graph: Graph) -> None:
        self.input: NDArray[Any] = np.zeros(graph.input_shape, graph.input_type)
        self.side_inputs: NDArray[np.float32] = np.zeros(graph.side_shape, np.float32)
        self._output = np.zeros(graph.output_shape, graph.output_type)
        self._session = session
        self._binding = session.io_binding()
        self._binding.bind_cpu_input(INPUT, self.input)
        if graph.side_count:
            self._binding.bind_cpu_input(SIDE_INPUT, self.side_inputs)
        self._binding.bind_output(
            OUTPUT, "cpu", 0, graph.output_type, graph.output_shape, self._output.ctypes.data
        )

    def run(self) -> NDArray[Any]:
        self._session.run_with_iobinding(self._binding)
        return self._output

    def close(self) -> None:
        del self._binding, self._session


def open_runner(bundle: Bundle, graph: Graph, threads: int) -> SessionRunner:
    return SessionRunner(open_session(bundle.read(graph.file), graph, threads, "CPUExecutionProvider"), graph)
