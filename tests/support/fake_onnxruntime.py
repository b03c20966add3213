"""A strict stand-in for ONNX Runtime's CUDA provider, which runs graphs on the CPU through the fake streams."""

import math
import weakref
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
from fake_cuda import require


class IOBinding:
    def __init__(self):
        self._inputs = {}
        self._outputs = {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        require((device_type, device_id) == ("cuda", 0), "inputs are bound on the session's GPU")
        self._inputs[name] = buffer_ptr, shape, np.dtype(element_type)

    def bind_output(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        require((device_type, device_id) == ("cuda", 0), "outputs are bound on the session's GPU")
        self._outputs[name] = buffer_ptr, shape, np.dtype(element_type)


class InferenceSession:
    def __init__(self, cuda, model, options, settings):
        require(options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1", "may use the CPU")
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "0")
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        self._session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        sizes = [size for tensor in self._session.get_inputs() for size in tensor.shape]
        require(all(isinstance(size, int) for size in sizes), "a free axis would put shape nodes on the CPU")
        self._cuda = cuda
        self._stream = int(settings["user_compute_stream"])
        self._runs = 0

    def io_binding(self):
        return IOBinding()

    def run_with_iobinding(self, iobinding, run_options):
        waits = run_options.get_run_config_entry("disable_synchronize_execution_providers") != "1"
        require(not waits, "a run that synchronises cannot be captured")
        require(self._runs >= 2 or not self._cuda.capturing, "captured while the session still allocates")
        self._runs = self._runs + 1
        alive = weakref.ref(self)

        def work():
            session = alive()
            require(session is not None, "a session was destroyed before its work ran")
            session._compute(iobinding)

        self._cuda.submit(self._stream, work)

    def _compute(self, bound):
        def array(address, shape, dtype):
            return (
                self._cuda.check_device(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
            )

        feed = {name: array(*place) for name, place in bound._inputs.items()}
        for place, result in zip(
            bound._outputs.values(), self._session.run(list(bound._outputs), feed), strict=True
        ):
            np.copyto(array(*place), result, casting="no")


class OnnxRuntime:
    """The module. `opened` lists each session's provider settings."""

    __version__ = "1.32.0"
    SessionOptions = ort.SessionOptions
    RunOptions = ort.RunOptions
    disable_telemetry_events = staticmethod(ort.disable_telemetry_events)

    def __init__(self, cuda):
        self.cuda = cuda
        self.opened = []
        self.alive = weakref.WeakSet()
        self.OrtValue = SimpleNamespace(ortvalue_from_shape_and_type=self._allocate)

    def _allocate(self, shape, element_type, device_type, device_id):
        self.cuda.cudaSetDevice(device_id)  # as ONNX Runtime's CUDA allocator does, and does not undo

    def get_available_providers(self):
        return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def preload_dlls(self):
        pass

    def InferenceSession(self, model, options, providers, enable_fallback):
        ((name, settings),) = providers
        require(name == "CUDAExecutionProvider" and not enable_fallback, "may use another provider")
        self.opened.append(settings)
        session = InferenceSession(self.cuda, model, options, settings)
        self.alive.add(session)
        return session


def install(monkeypatch, cuda):
    from semint.runtime.backends.gpu import cuda as backend

    fake = OnnxRuntime(cuda)
    monkeypatch.setattr(backend, "ort", fake)
    monkeypatch.setattr(backend, "_probe", backend._probe.__wrapped__)  # its cache must not outlive the fake
    return fake
