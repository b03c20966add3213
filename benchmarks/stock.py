"""A bundle's fp32 graphs and preprocessing as a user would run them elsewhere, with every ordinary advantage.

Each engine has its default settings, the same threads, fixed shapes, and no calibration to apply.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.backends.engines import Engine
from ..runtime.bundle.manifest import Preprocessing
from ..runtime.inputs.frames import Pixels, fit_box
from ..runtime.inputs.layouts import Layout, describe, is_yuv
from .stock_gpu import Forward, stock_cuda, stock_tensorrt
from .workload import Workload

Feed = Callable[[int], NDArray[Any]]
"""From a call's number to a network's input."""


def _onnxruntime(graph: bytes, example: NDArray[Any], threads: int) -> Forward:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_free_dimension_override_by_name("batch", len(example))
    session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda rows: np.asarray(session.run(None, {name: rows})[0])


def _openvino(graph: bytes, example: NDArray[Any], threads: int) -> Forward:
    import openvino as ov

    core = ov.Core()
    model = core.read_model(graph)
    model.reshape(list(example.shape))
    compiled: Any = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": threads})
    return lambda rows: compiled(rows)[0]


def stock_engines(
    graph: bytes, example: NDArray[Any], engine: Engine, threads: int
) -> dict[str, Callable[[], Forward]]:
    """A way to start each stock engine on the kind of device that `engine` uses."""
    if engine.on_gpu:
        return {
            "stock TensorRT": partial(stock_tensorrt, graph, example),
            "stock ONNX Runtime CUDA": partial(stock_cuda, graph, example),
        }
    return {
        "stock OpenVINO": partial(_openvino, graph, example, threads),
        "stock ONNX Runtime": partial(_onnxruntime, graph, example, threads),
    }


def colour_picture(image: Pixels, layout: Layout) -> Pixels:
    """[H, W, 3 or 4]. OpenCV has only limited-range BT.601, but the other matrices would take as long."""
    if not is_yuv(layout):
        return image
    import cv2

    packed = image.reshape(len(image), -1, 2) if layout[:4] in ("yuyv", "uyvy") else image
    return np.asarray(cv2.cvtColor(packed, getattr(cv2, f"COLOR_YUV2RGB_{layout[:4].upper()}")), np.uint8)


def opencv_feed(rules: Preprocessing, work: Workload, threads: int) -> Feed:
    """OpenCV's area resize of each region, into one batch."""
    import cv2

    cv2.setNumThreads(threads)
    frames = np.zeros((work.batch, *rules.shape), np.uint8)
    picture = describe(work.layout, work.image(0).shape)
    pairs = [2, 0, 1, 1, 0, 2] if work.layout.startswith("bgr") else [0, 0, 1, 1, 2, 2]

    def feed(i: int) -> Pixels:
        pixels = colour_picture(work.image(i), work.layout)
        for region, frame in zip(work.regions(i), frames, strict=True):
            crop = pixels[fit_box(rules, picture.height, picture.width, region)]
            small = cv2.resize(crop, (rules.width, rules.height), interpolation=cv2.INTER_AREA)
            cv2.mixChannels([small], [frame], pairs)
        return frames

    return feed
