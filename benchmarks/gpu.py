"""Every way to hand a GPU engine a frame, beside the stock engines: `python -m semint.benchmarks.gpu BUNDLE`.

The bundle must be calibrated in fp16 on `tensorrt`, on `cuda`, or on both.
"""

import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from ..runtime.backends.engines import matching
from ..runtime.backends.gpu.cudart import Resources, call, upload
from ..runtime.bundle.folder import Bundle, Location
from ..runtime.bundle.graphs import BATCH
from ..runtime.errors import CalibrationError
from ..runtime.inputs.frames import Pixels
from ..runtime.inputs.preprocess import prepare
from ..runtime.model import Model
from .stock import Feed, opencv_feed, stock_engines
from .timing import Call, interleave
from .workload import Workload

_CAMERA = 1920, 1080
_FRAMES = 256
_FPS = 30


class _DeviceArray:
    """A copy on the GPU, as a camera's driver would describe it."""

    def __init__(self, pixels: Pixels, resources: Resources, stream: int) -> None:
        address = resources.memory(pixels.nbytes)
        upload(address, pixels, stream)
        call("cudaStreamSynchronize", stream)
        self.__cuda_array_interface__ = {**pixels.__array_interface__, "data": (address, False)}


def _workloads(bundle: Bundle, camera: tuple[int, int], resources: Resources) -> dict[str, Workload]:
    stream = resources.stream()

    def on_gpu(work: Workload) -> Workload:
        arrays: list[Any] = [_DeviceArray(image, resources, stream) for image in work.images]
        return replace(work, images=arrays)

    whole, nv12 = Workload.of(bundle, camera), Workload.of(bundle, camera, "nv12")
    boxes, locked = Workload.of(bundle, camera, boxes=8), []
    for image in whole.images:
        locked.append(resources.pinned(image.shape, np.uint8))
        locked[-1][...] = image
    return {
        "the encoder's size": Workload.of(bundle),
        "host frame": whole,
        "host frame, NV12": nv12,
        "host frame, page-locked": replace(whole, images=locked),
        "host frame, 8 boxes": boxes,
        "GPU frame": on_gpu(whole),
        "GPU frame, NV12": on_gpu(nv12),
        "GPU frame, 8 boxes": on_gpu(boxes),
    }


def _stock(model: Model, works: dict[str, Workload], backends: set[str]) -> dict[str, Call]:
    """A frame of the encoder's size arrives already packed, and OpenCV resizes the others."""
    rules, graph = model.bundle.manifest.preprocessing, model.bundle.read("encoder.fp32.onnx")
    packed = [prepare(rules, image)[None] for image in works["the encoder's size"].images]
    feeds: dict[str, Feed] = {"the encoder's size": lambda i: packed[i % len(packed)]}
    feeds |= {
        job: opencv_feed(rules, works[job], model.threads) for job in ("host frame", "host frame, 8 boxes")
    }
    calls: dict[str, Call] = {}
    for job, feed in feeds.items():
        for name, start in stock_engines(graph, feed(0), model.engine, model.threads).items():
            if ("tensorrt" if "TensorRT" in name else "cuda") in backends:
                forward = start()
                calls[f"{job}: {name}"] = lambda i, forward=forward, feed=feed: forward(feed(i))
    return calls


def contenders(bundle: Location, stack: ExitStack, camera: tuple[int, int] = _CAMERA) -> dict[str, Call]:
    """Calls named "job: engine", whose engines and memory live as long as `stack`."""
    opened = Bundle.open(bundle)
    engines = [engine for engine in matching(precision="fp16") if engine.calibration(opened.manifest)]
    if not engines:
        raise CalibrationError(
            "the bundle has no fp16 engine: run `semint build` or `semint calibrate --backend cuda`"
        )
    works = _workloads(opened, camera, stack.enter_context(closing(Resources())))
    frames = np.resize(
        works["the encoder's size"].images, (_FRAMES, *opened.manifest.preprocessing.shape[:2], 3)
    )
    models = [stack.enter_context(Model(opened, engine, None)) for engine in engines]
    calls = _stock(models[0], works, {engine.backend for engine in engines})
    for model in models:
        runner = stack.enter_context(closing(model.engine.open(opened, "encoder", batch=BATCH)))
        calls |= {f"{job}: {model.engine}": work.on(model) for job, work in works.items()}
        calls[f"{_FRAMES} frames: {model.engine}"] = lambda _, model=model: model.predict_batch(frames)
        calls[f"{_FRAMES} frames: {model.engine}, the engine alone"] = lambda _, runner=runner: [
            runner.run() for _ in range(_FRAMES // BATCH)
        ]
    return dict(sorted(calls.items()))


def report(calls: dict[str, Call], seconds: float = 1.0) -> None:
    """Back to back for half of `seconds` each, and then for `seconds` at a camera's pace."""
    fast = interleave(calls, seconds / 2)
    paced = interleave(calls, seconds, _FPS)
    print(f"{'ms':56}{'p50':>8}{'p99':>8}{f'p50 at {_FPS} fps':>16}{'max':>8}")
    for name, timing in fast.items():
        slow = paced[name]
        print(
            f"{name:56}{timing.p50:8.3f}{timing.p99:8.3f}{slow.p50:16.3f}{slow.max:8.3f}",
            "unstable" * timing.unstable,
        )


if __name__ == "__main__":
    with ExitStack() as held:
        report(contenders(sys.argv[1], held))
