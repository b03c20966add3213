"""TensorRT: buffers allocated once, one stream, and each call a replay of a CUDA graph."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bundle.folder import Bundle
from ...bundle.graphs import INGEST, INPUT, Graph
from ...bundle.manifest import Precision
from ...inputs.device_frames import LEGACY_STREAM, describe_frame
from ...inputs.frames import Region
from ...inputs.images import ImageLike, read_mask
from ...inputs.layouts import Layout
from ...inputs.preprocess import missing_pixels
from .cudart import Resources, call, copy_box, download, gpu_name, on_device, upload
from .ingest import Geometry, locate
from .plans import Binding, LoadedPlan, version

_GEOMETRIES = 4  # cameras whose buffers are kept

Enqueue = Callable[[int], None]


def describe(precision: Precision) -> str:
    return f"{version()} on {gpu_name()}"


def _replay(resources: Resources, stream: int, bindings: Sequence[Binding], enqueue: Enqueue) -> Enqueue:
    """`enqueue` as a CUDA graph where that works. TensorRT must first have run once with these shapes."""
    try:
        enqueue(stream)
    finally:
        call("cudaStreamSynchronize", stream)
    capturable = all(binding.capturable(stream) for binding in bindings)
    return (resources.captured(enqueue, stream) if capturable else None) or enqueue


class _Camera:
    """The path from GPU frames of one geometry to the encoder's output."""

    def __init__(self, runner: "PlanRunner", plan: LoadedPlan, geometry: Geometry) -> None:
        rules, stream = runner.rules, runner.stream
        self.resources = resources = Resources()
        shapes = geometry.shapes(rules)
        with ExitStack() as unless_built:
            unless_built.callback(resources.close)
            places = {
                name: resources.memory(math.prod(shape) * (1 if name == "pixels" else 4))
                for name, shape in shapes.items()
            }
            self.pixels, self.overlay, self.masked = places["pixels"], places["overlay"], False
            constants = (*geometry.matrices(rules), geometry.overlay(rules, None))
            for name, values in zip(("rows", "columns", "overlay"), constants, strict=True):
                upload(places[name], values, stream)
            call("cudaStreamSynchronize", stream)
            inputs = {name: (places[name], shape) for name, shape in shapes.items()}
            ingest = Binding(
                plan, resources, stream, inputs, (runner.device_input, runner.input.shape, np.uint8)
            )
            finish = runner.finish

            def enqueue(target: int) -> None:
                ingest.enqueue(target)
                finish(target)

            self.launch = _replay(resources, stream, [ingest, runner.binding], enqueue)
            unless_built.pop_all()


class PlanRunner:
    def __init__(self, bundle: Bundle, graph: Graph) -> None:
        self._bundle, self.rules = bundle, bundle.manifest.preprocessing
        self._resources = resources = Resources()
        self._cameras: dict[Geometry, _Camera] = {}
        self._ingest: LoadedPlan | None = None
        with ExitStack() as unless_built:
            unless_built.callback(resources.close)
            self.stream, self._ready = resources.stream(), resources.event()
            self.input: NDArray[Any] = resources.pinned(graph.input_shape, graph.input_type)
            self._output = resources.pinned(graph.output_shape, graph.output_type)
            self.input.fill(0)
            self.device_input, device_output = (
                resources.memory(self.input.nbytes),
                resources.memory(self._output.nbytes),
            )
            self.binding = Binding(
                LoadedPlan(bundle, graph.file, resources),
                resources,
                self.stream,
                {INPUT: (self.device_input, graph.input_shape)},
                (device_output, graph.output_shape, graph.output_type),
            )
            # Locals, so that no cycle through `self` delays freeing a runner that was never closed.
            binding, source, place, output = self.binding, self.input, self.device_input, self._output

            def finish(target: int) -> None:
                binding.enqueue(target)
                download(output, device_output, target)

            def enqueue(target: int) -> None:
                upload(place, source, target)
                finish(target)

            self.finish, self._launch = finish, _replay(resources, self.stream, [binding], enqueue)
            unless_built.pop_all()

    def run(self) -> NDArray[Any]:
        with on_device(self._resources.device):
            try:
                self._launch(self.stream)
            finally:
                call("cudaStreamSynchronize", self.stream)
        return self._output

    def _camera(self, geometry: Geometry) -> _Camera:
        if geometry not in self._cameras:
            if len(self._cameras) == _GEOMETRIES:
                self._cameras.pop(next(iter(self._cameras))).resources.close()
            self._ingest = self._ingest or LoadedPlan(self._bundle, INGEST, self._resources)
            self._cameras[geometry] = _Camera(self, self._ingest, geometry)
        return self._cameras[geometry]

    def run_device_frame(
        self, image: Any, mask: ImageLike | None, layout: Layout, region: Region | None, stream: int | None
    ) -> NDArray[Any]:
        """The encoder's output, in new memory. Only that output crosses to the host."""
        with on_device(self._resources.device):
            frame = describe_frame(image, stream)
            geometry, size, boxes = locate(frame, layout, region)
            missing = None if mask is None else missing_pixels(self.rules, [read_mask(mask)], size, boxes[0])
            camera = self._camera(geometry)
            stream = frame.stream if stream is None else int(stream) or LEGACY_STREAM
            try:
                if stream != frame.stream:
                    call("cudaEventRecord", self._ready, frame.stream)
                    call("cudaStreamWaitEvent", stream, self._ready, 0)
                if missing is not None or camera.masked:
                    camera.masked = True
                    overlay = geometry.overlay(self.rules, missing)
                    upload(camera.overlay, overlay, stream)
                    camera.masked = missing is not None
                # Cropping by a copy gives the CUDA graph a fixed, aligned address, whatever the camera's.
                place = camera.pixels
                for box in boxes:
                    place += copy_box(place, frame, box, stream)
                camera.launch(stream)
            finally:
                call("cudaStreamSynchronize", stream)
        return self._output[0].copy()

    def close(self) -> None:
        while self._cameras:
            self._cameras.popitem()[1].resources.close()
        del self.input, self._output, self._launch, self.finish  # views of memory that is about to go
        self._resources.close()


def open_runner(bundle: Bundle, graph: Graph, threads: int) -> PlanRunner:
    return PlanRunner(bundle, graph)
