"""An ONNX graph of one input and one output, on TensorRT and ONNX Runtime CUDA as their own samples run it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.backends.engines import Engine
from ..runtime.errors import EngineError

Forward = Callable[[NDArray[Any]], NDArray[Any]]


def stock_cuda(graph: bytes, example: NDArray[Any]) -> Forward:
    """A default session on the CUDA provider."""
    Engine("cuda", "fp32").describe()
    import onnxruntime as ort

    session = ort.InferenceSession(graph, providers=["CUDAExecutionProvider"])
    if session.get_providers()[0] != "CUDAExecutionProvider":
        raise EngineError("onnxruntime-gpu could not start CUDA")
    name = session.get_inputs()[0].name
    return lambda rows: np.asarray(session.run(None, {name: rows})[0])


def stock_tensorrt(graph: bytes, example: NDArray[Any]) -> Forward:
    """A default build for the example's shape, which allows TF32, enqueued plainly between page-locked buffers."""
    Engine("tensorrt", "fp32").describe()
    from ..runtime.backends.gpu.cudart import Resources, call, download, upload
    from ..runtime.backends.gpu.plans import logger, trt

    builder = trt.Builder(logger())
    network, config = builder.create_network(0), builder.create_builder_config()
    if not trt.OnnxParser(network, logger()).parse(graph):
        raise EngineError("TensorRT cannot read the stock export")
    first, last = network.get_input(0).name, network.get_output(0).name
    profile = builder.create_optimization_profile()
    profile.set_shape(first, *[example.shape] * 3)
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    runtime = trt.Runtime(logger())
    engine = None if plan is None else runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise EngineError("TensorRT cannot build or load the stock export")
    context = engine.create_execution_context()
    context.set_input_shape(first, example.shape)

    resources = Resources()
    stream = resources.stream()
    source = resources.pinned(example.shape, example.dtype.type)
    output = resources.pinned(
        tuple(context.get_tensor_shape(last)), trt.nptype(engine.get_tensor_dtype(last))
    )
    places = resources.memory(source.nbytes), resources.memory(output.nbytes)
    context.set_tensor_address(first, places[0])
    context.set_tensor_address(last, places[1])

    def forward(rows: NDArray[Any], _alive: object = (runtime, engine, resources)) -> NDArray[Any]:
        source[...] = rows
        upload(places[0], source, stream)
        if not context.execute_async_v3(stream):
            raise EngineError("TensorRT could not run the stock export")
        download(output, places[1], stream)
        call("cudaStreamSynchronize", stream)
        return output.copy()

    return forward
