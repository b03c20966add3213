"""A bundle's fp32 graphs as a user would run them elsewhere.

Each engine has its default settings, the same threads, fixed shapes, and no calibration to apply.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.backends.engines import Engine
from ..runtime.bundle.graphs import INPUT
from .stock_gpu import Example, Forward, stock_cuda, stock_tensorrt

Feed = Callable[[int], NDArray[Any]]
"""From a call's number to a network's input."""


def _onnxruntime(graph: bytes, example: Example, threads: int) -> Forward:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_free_dimension_override_by_name("batch", len(example[INPUT]))
    session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda rows: np.asarray(session.run(None, example | {INPUT: rows})[0])


def _openvino(graph: bytes, example: Example, threads: int) -> Forward:
    import openvino as ov

    core = ov.Core()
    model = core.read_model(graph)
    model.reshape({name: list(array.shape) for name, array in example.items()})
    compiled: Any = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": threads})
    if len(example) == 1:
        return lambda rows: compiled(rows)[0]
    return lambda rows: compiled(example | {INPUT: rows})[0]


def stock_engines(
    graph: bytes, example: Example, engine: Engine, threads: int
) -> dict[str, Callable[[], Forward]]:
    """What starts each stock engine, on the kind of device that `engine` uses."""
    if engine.on_gpu:
        return {
            "stock TensorRT": partial(stock_tensorrt, graph, example),
            "stock ONNX Runtime CUDA": partial(stock_cuda, graph, example),
        }
    return {
        "stock OpenVINO": partial(_openvino, graph, example, threads),
        "stock ONNX Runtime": partial(_onnxruntime, graph, example, threads),
    }
