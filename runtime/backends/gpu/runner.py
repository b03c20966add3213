"""The runner of both GPU backends: buffers allocated once, one stream, and each call a CUDA graph's replay."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bundle.graphs import INPUT, OUTPUT, SIDE_INPUT, Graph
from ...bundle.manifest import Preprocessing
from ...errors import InputError
from ...inputs.device_frames import (
    LEGACY_STREAM,
    Prepared,
    Regions,
    describe_frame,
    has_plain_rows,
    is_on_device,
)
from ...inputs.frames import Pixels, Region
from ...inputs.images import ImageLike
from ...inputs.layouts import Layout, Picture, describe
from .binding import Bind
from .canvas import Canvas
from .cudart import OnDevice, Resources, call, copy_rows, device_of, download, is_page_locked, upload
from .ingest import MAX_SIDE, Crops, box_counts, locate

# What the host's resize of one plane of a box costs, and what starting the GPU's does, each as the bytes that
# pageable memory uploads in that time. Measured on an H100, where page-locked memory is five to ten times faster.
_BOX_COST = 1 << 19
_FIXED_COST = 1 << 21

Loader = Callable[[Resources], Bind]
"""Loads a graph, which lives as long as the resources."""


class GpuRunner:
    """A `Runner` and a `FrameRunner`."""

    def __init__(self, rules: Preprocessing, graph: Graph, load: Loader, load_ingest: Loader) -> None:
        self._rules = rules
        self._load_ingest = load_ingest
        self._resources = resources = Resources()
        self._canvases: dict[tuple[Layout, int, int | None], Canvas] = {}
        self._bind_ingest: Bind | None = None
        with ExitStack() as unless_built:
            unless_built.callback(resources.close)
            self.stream = stream = resources.stream()
            self._ready = resources.event()
            self.input: NDArray[Any] = resources.pinned(graph.input_shape, graph.input_type)
            # Locals, so that no cycle through `self` delays freeing a runner that was never closed.
            source = self.input
            self._output = output = resources.pinned(graph.output_shape, graph.output_type)
            self.device_input = device_input = resources.tensor(graph.input_shape, graph.input_type)
            device_output = resources.tensor(graph.output_shape, graph.output_type)
            self.side_inputs: NDArray[np.float32] = np.zeros(graph.side_shape, np.float32)
            inputs = {INPUT: device_input}
            if graph.side_count:
                self.side_inputs = resources.pinned(graph.side_shape, np.float32)
                inputs[SIDE_INPUT] = resources.tensor(graph.side_shape, np.float32)
            side_inputs = self.side_inputs
            binding = load(resources)(resources, stream, inputs, {OUTPUT: device_output})

            def finish() -> None:
                if graph.side_count:
                    upload(inputs[SIDE_INPUT].address, side_inputs, stream)
                binding.enqueue()
                download(output, device_output.address, stream)

            def enqueue() -> None:
                upload(device_input.address, source, stream)
                finish()

            self._finish = finish
            self._launch = resources.replay(enqueue, stream)
            if len(source) > 1:  # for `run_rows` and `run_frames`
                self._spare = resources.pinned(graph.input_shape, graph.input_type)
                self._one = resources.tensor((1, *graph.input_shape[1:]), graph.input_type)
                self._launch_in_place = resources.replay(finish, stream)
            unless_built.pop_all()

    def run(self) -> NDArray[Any]:
        with OnDevice(self._resources.device):
            try:
                self._launch()
            finally:
                call("cudaStreamSynchronize", self.stream)
        return self._output

    def run_rows(self, rows: Iterable[Prepared]) -> NDArray[Any]:
        rows = iter(rows)
        parts = []
        running = 0
        with OnDevice(self._resources.device):
            for buffer in cycle((self.input, self._spare)):
                filled = []
                try:  # while the other buffer's batch runs
                    for slot, (frame, inputs) in zip(buffer, rows, strict=False):
                        slot[...] = frame
                        filled.append(inputs)
                finally:
                    call("cudaStreamSynchronize", self.stream)
                parts.append(self._output[:running].copy())
                if not (running := len(filled)):
                    break
                if self.side_inputs.size:  # only now: the batch that was running read this one buffer
                    self.side_inputs[:running] = filled
                upload(self.device_input.address, buffer[:running], self.stream)
                self._launch_in_place()
        return np.concatenate(parts)

    def takes(self, image: Any, layout: Layout, regions: Regions = (None,)) -> bool:
        if not isinstance(image, np.ndarray):
            return is_on_device(image)
        if len(regions) * _BOX_COST + image.size < _FIXED_COST:
            return False
        if not has_plain_rows(image, layout):
            return False
        picture = describe(layout, image.shape)
        if max(picture.height, picture.width) > MAX_SIDE:
            return False
        saved = len(regions) * len(picture.planes) * _BOX_COST
        with OnDevice(self._resources.device):
            return saved >= image.size + _FIXED_COST or is_page_locked(image)

    def _canvas(self, layout: Layout, picture: Picture, boxes: int | None) -> Canvas:
        """For so many `boxes` and then the encoder, or with None for one box and no more.

        Each layout has one of each, which only grows, so frames of many sizes cannot keep it compiling.
        """
        key = layout, picture.planes[0].shape[2], boxes
        height = min(picture.height, MAX_SIDE)
        width = min(picture.width, MAX_SIDE)
        if canvas := self._canvases.get(key):
            if height <= canvas.height and width <= canvas.width:
                return canvas
            height = max(height, canvas.height)
            width = max(width, canvas.width)
            self._canvases.pop(key).resources.close()
        self._bind_ingest = bind = self._bind_ingest or self._load_ingest(self._resources)
        if boxes is None:
            after = self._one, lambda: None
        else:
            after = self.device_input._replace(shape=(boxes, *self._rules.shape)), self._finish
        self._canvases[key] = Canvas(self._rules, picture, (height, width), self.stream, bind, *after)
        return self._canvases[key]

    def warm(self, shape: tuple[int, ...], layout: Layout) -> None:
        batch = len(self.input)
        picture = describe(layout, shape)
        with OnDevice(self._resources.device):
            for boxes in box_counts(batch):
                self._canvas(layout, picture, boxes)
            if batch > 1:
                self._canvas(layout, picture, None)

    def _locate(
        self, image: Any, mask: ImageLike | None, layout: Layout, regions: Regions, stream: int | None
    ) -> Crops:
        """Check a frame, and order the runner's stream after the one that writes it and after the caller's."""
        device = self._resources.device
        if not isinstance(image, np.ndarray) and (found := device_of(image)) not in (None, device):
            raise InputError(
                f"the frame is on GPU {found}, but the model is on GPU {device}: copy the frame there, "
                f"or call load() while GPU {found} is the current device"
            )
        stream = None if stream is None else int(stream) or LEGACY_STREAM
        frame = describe_frame(image, layout, stream)
        crops = locate(self._rules, frame, mask, layout, regions)
        for earlier in {frame.stream, stream} - {None}:
            call("cudaEventRecord", self._ready, earlier)
            call("cudaStreamWaitEvent", self.stream, self._ready, 0)
        return crops

    def _collect(self, count: int, with_frames: bool) -> tuple[NDArray[Any], Pixels | None]:
        if with_frames:
            download(self.input[:count], self.device_input.address, self.stream)
        call("cudaStreamSynchronize", self.stream)
        return self._output[:count].copy(), self.input[:count].copy() if with_frames else None

    def run_frame(
        self,
        image: Any,
        mask: ImageLike | None,
        layout: Layout,
        regions: Regions,
        stream: int | None = None,
        inputs: NDArray[np.float32] | None = None,
    ) -> tuple[NDArray[Any], Pixels | None]:
        largest = len(self.input)
        parts = []
        batch = next((count for count in box_counts(largest) if count >= len(regions)), largest)
        with OnDevice(self._resources.device):
            try:
                crops = self._locate(image, mask, layout, regions, stream)
                canvas = self._canvas(layout, crops.picture, batch)
                canvas.paste(crops)
                for start in range(0, len(regions), batch):
                    canvas.aim(crops, slice(start, start + batch))
                    count = min(len(regions) - start, batch)
                    if inputs is not None:
                        self.side_inputs[:count] = inputs[start : start + count]
                    canvas.launch()
                    parts.append(self._collect(count, mask is not None or crops.frame.stream is None))
            except BaseException:
                call("cudaStreamSynchronize", self.stream)  # the caller may free the frame
                raise
        if len(parts) == 1:
            return parts[0]
        outputs, frames = zip(*parts, strict=True)
        return np.concatenate(outputs), None if frames[0] is None else np.concatenate(frames)

    def run_frames(
        self,
        pairs: Sequence[tuple[Any, ImageLike | None]],
        layout: Layout,
        region: Region | None,
        inputs: NDArray[np.float32] | None = None,
    ) -> tuple[NDArray[Any], Pixels | None]:
        """Each frame is resized alone and moved to its slot, and then the encoder runs once."""
        size = self.input[0].nbytes
        held: list[Crops] = []
        with OnDevice(self._resources.device):
            try:
                for slot, (image, mask) in zip(range(len(self.input)), pairs, strict=False):
                    held.append(crops := self._locate(image, mask, layout, [region], None))
                    if slot and crops.frame.shape != held[-2].frame.shape:
                        call("cudaStreamSynchronize", self.stream)  # the canvas or its boxes will change
                    canvas = self._canvas(layout, crops.picture, None)
                    canvas.paste(crops)
                    canvas.aim(crops, slice(1))
                    canvas.launch()
                    place = self.device_input.address + slot * size
                    copy_rows((place, size), (self._one.address, size), (1, size), False, self.stream)
                if inputs is not None:
                    self.side_inputs[: len(held)] = inputs[: len(held)]
                self._launch_in_place()
                return self._collect(len(held), any(crops.missing for crops in held))
            except BaseException:
                call("cudaStreamSynchronize", self.stream)
                raise

    def close(self) -> None:
        while self._canvases:
            self._canvases.popitem()[1].resources.close()
        del (
            self.input,
            self.side_inputs,
            self._output,
            self._launch,
            self._finish,
        )  # views of memory that goes
        self._resources.close()
