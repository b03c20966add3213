"""An ONNX graph of one output, on TensorRT and ONNX Runtime CUDA as their own samples run it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.backends.engines import Engine
from ..runtime.bundle.graphs import INPUT
from ..runtime.errors import EngineError

Example = dict[str, NDArray[Any]]
"""Each of a graph's inputs, by name."""
Forward = Callable[[NDArray[Any]], NDArray[Any]]
"""From the first input to the output. Side inputs keep the example's values, and are sent on every call."""


def stock_cuda(graph: bytes, example: Example) -> Forward:
    """A default session on the CUDA provider."""
    Engine("cuda", "fp32").describe()
    import onnxruntime as ort

    session = ort.InferenceSession(graph, providers=["CUDAExecutionProvider"])
    if session.get_providers()[0] != "CUDAExecutionProvider":
        raise EngineError("onnxruntime-gpu could not start CUDA")
    return lambda rows: np.asarray(session.run(None, example | {INPUT: rows})[0])


def stock_tensorrt(graph: bytes, example: Example) -> Forward:
    """A default build for the example's shape, which allows TF32, enqueued plainly between page-locked buffers."""
    Engine("tensorrt", "fp32").describe()
    from ..runtime.backends.gpu.cudart import Resources, call, download, upload
    from ..runtime.backends.gpu.plans import logger, trt

    builder = trt.Builder(logger())
    network = builder.create_network(0)
    config = builder.create_builder_config()
    if not trt.OnnxParser(network, logger()).parse(graph):
        raise EngineError("TensorRT cannot read the stock export")
    last = network.get_output(0).name
    profile = builder.create_optimization_profile()
    for name, array in example.items():
        profile.set_shape(name, array.shape, array.shape, array.shape)
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    runtime = trt.Runtime(logger())
    engine = None if plan is None else runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise EngineError("TensorRT cannot build or load the stock export")
    context = engine.create_execution_context()

    resources = Resources()
    stream = resources.stream()
    staged = {name: resources.pinned(array.shape, array.dtype.type) for name, array in example.items()}
    addresses = {name: resources.memory(array.nbytes) for name, array in example.items()}
    for name, array in example.items():
        context.set_input_shape(name, array.shape)
        staged[name][...] = array
    output = resources.pinned(
        tuple(context.get_tensor_shape(last)), trt.nptype(engine.get_tensor_dtype(last))
    )
    addresses[last] = resources.memory(output.nbytes)
    for name, address in addresses.items():
        context.set_tensor_address(name, address)

    def forward(rows: NDArray[Any], _alive: object = (runtime, engine, resources)) -> NDArray[Any]:
        staged[INPUT][...] = rows
        for name, array in staged.items():
            upload(addresses[name], array, stream)
        if not context.execute_async_v3(stream):
            raise EngineError("TensorRT could not run the stock export")
        download(output, addresses[last], stream)
        call("cudaStreamSynchronize", stream)
        return output.copy()

    return forward
