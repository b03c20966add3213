"""A strict stand-in for TensorRT, which runs graphs on the CPU through the fake CUDA runtime's streams."""

import enum
import json
import math
import weakref

import numpy as np
import onnxruntime as ort
from fake_cuda import Cudart, require

from semint.runtime import EngineError


def refusable(method):
    def call(self, *args):
        return False if method.__name__ in self._trt.failing else method(self, *args)

    return call


_TYPES = {"tensor(uint8)": np.uint8, "tensor(float)": np.float32}


class IExecutionContext:
    def __init__(self, engine, config=None):
        self._config = config and weakref.ref(config)
        self._engine = engine
        self._trt = engine._trt
        self._cuda = engine._trt.cuda
        self._profile = 0
        self._shapes = {}
        self._addresses = {}
        self._scratch = None
        self._warm = False

    @refusable
    def set_optimization_profile_async(self, index, stream):
        require(not self._shapes, "the profile must be chosen before the shapes")
        self._profile = index
        return index < len(self._engine._profiles)

    @refusable
    def set_input_shape(self, name, shape):
        least, _, most = self._engine._profiles[self._profile][name]
        self._shapes[name] = tuple(shape)
        self._warm = False
        return all(a <= b <= c for a, b, c in zip(least, shape, most, strict=True))

    @refusable
    def set_tensor_address(self, name, address):
        require(type(address) is int and address % 256 == 0, "addresses are ints, aligned to 256 bytes")
        self._addresses[name] = address
        return True

    def infer_shapes(self):
        return [
            tensor.name for tensor in self._engine._session.get_inputs() if tensor.name not in self._shapes
        ]

    def get_tensor_shape(self, name):
        require(not self.infer_shapes(), "an output's shape was read before the inputs' were set")
        session = self._engine._session
        axes = {
            axis: size
            for tensor in session.get_inputs()
            for axis, size in zip(tensor.shape, self._shapes[tensor.name], strict=True)
        }
        (output,) = (tensor for tensor in session.get_outputs() if tensor.name == name)
        return [size if isinstance(size, int) else axes[size] for size in output.shape]

    def update_device_memory_size_for_shapes(self):
        require(not self.infer_shapes(), "memory was sized before the shapes were set")
        return 1000

    def set_device_memory(self, address, size):
        self._scratch = address, size

    @refusable
    def execute_async_v3(self, stream):
        require(not self._config or self._config(), "a runtime config must outlive its context")
        require(self._scratch and not self.infer_shapes(), "enqueued before it was set up")
        if self._cuda.capturing:
            require(self._warm, "captured before a first run with these shapes")
            if not self._trt.capturable:
                self._cuda.spoilt = True
                return False
        self._warm = True
        alive = weakref.ref(self)

        def work():
            context = alive()
            require(context is not None, "a context was destroyed before its work ran")
            context._compute()

        self._cuda.submit(stream, work)
        return True

    def _tensor(self, tensor, shape):
        dtype = np.dtype(_TYPES[tensor.type])
        require(tensor.name in self._addresses, f"{tensor.name} has no address")
        return (
            self._cuda.check_device(self._addresses[tensor.name], math.prod(shape) * dtype.itemsize)
            .view(dtype)
            .reshape(shape)
        )

    def _compute(self):
        session = self._engine._session
        self._cuda.check_device(*self._scratch)
        feed = {
            tensor.name: self._tensor(tensor, self._shapes[tensor.name]) for tensor in session.get_inputs()
        }
        for tensor, result in zip(session.get_outputs(), session.run(None, feed), strict=True):
            self._tensor(tensor, result.shape)[...] = result


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class ICudaEngine:
    def __init__(self, runtime, blob):
        header, _, graph = blob.partition(b"\n")
        self._runtime = runtime
        self._trt = runtime._trt
        self._profiles = json.loads(header)
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        self._session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._trt.alive.add(self)

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, strategy):
        if "create_execution_context" in self._trt.failing:
            return None
        return IExecutionContext(self, strategy if isinstance(strategy, IRuntimeConfig) else None)

    def get_tensor_dtype(self, name):
        return next(tensor.type for tensor in self._session.get_outputs() if tensor.name == name)


class Runtime:
    def __init__(self, trt):
        self._trt = trt

    def deserialize_cuda_engine(self, blob):
        return None if "deserialize_cuda_engine" in self._trt.failing else ICudaEngine(self, blob)


class TensorRT:
    """The module. A fake plan is its profiles and its ONNX graph."""

    ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "USER_MANAGED")

    def __init__(self, cuda):
        self.__name__ = "tensorrt"
        self.__version__ = "10.3.0"
        self.cuda = cuda
        self.failing = set()
        self.capturable = True
        self.alive = weakref.WeakSet()

    def Runtime(self, logger):
        return Runtime(self)

    def nptype(self, dtype):
        return _TYPES[dtype]

    def build_plan(self, name, graph, profiles, quick=False):
        if name in self.failing:
            raise EngineError(f"TensorRT could not build {name}")
        return json.dumps(profiles).encode() + b"\n" + graph


def install(monkeypatch):
    from semint.runtime.backends.gpu import cudart, plans

    trt = TensorRT(Cudart())
    monkeypatch.setattr(cudart, "cudart", trt.cuda)
    monkeypatch.setattr(plans, "trt", trt)
    monkeypatch.setattr(plans, "logger", lambda: None)
    monkeypatch.setattr(plans, "build_plan", trt.build_plan)
    return trt
