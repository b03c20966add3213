"""The runner of both GPU backends: buffers allocated once, one stream, and each call a CUDA graph's replay."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bundle.graphs import INPUT, OUTPUT, Graph
from ...bundle.manifest import Preprocessing
from ...errors import InputError
from ...inputs.device_frames import LEGACY_STREAM, Regions, describe_frame, has_plain_rows, is_on_device
from ...inputs.frames import Pixels, Region
from ...inputs.images import ImageLike
from ...inputs.layouts import Layout, Picture, describe
from .binding import Bind
from .canvas import Canvas
from .cudart import OnDevice, Resources, call, copy_rows, device_of, download, upload
from .ingest import MAX_SIDE, Crops, locate

_WORTH_UPLOADING = 640 * 480
"""Pixels in a host frame from which the GPU resizes it sooner than the host does."""

Loader = Callable[[Resources], Bind]
"""Loads a graph, which lives as long as the resources."""


class GpuRunner:
    """A `Runner` and a `FrameRunner`. `can_ingest` says whether `load_ingest` has a graph to load."""

    def __init__(
        self, rules: Preprocessing, graph: Graph, load: Loader, load_ingest: Loader, can_ingest: bool = True
    ) -> None:
        self._rules, self._load_ingest, self._can_ingest = rules, load_ingest, can_ingest
        self._resources = resources = Resources()
        self._canvases: dict[tuple[Layout, int, bool], Canvas] = {}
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
            binding = load(resources)(resources, stream, {INPUT: device_input}, {OUTPUT: device_output})

            def finish() -> None:
                binding.enqueue()
                download(output, device_output.address, stream)

            def enqueue() -> None:
                upload(device_input.address, source, stream)
                finish()

            self._finish, self._launch = finish, resources.replay(enqueue, stream)
            if (
                len(source) > 1
            ):  # for `run_frames`, which resizes each frame alone and then moves it to its slot
                self._one = resources.tensor((1, *graph.input_shape[1:]), graph.input_type)
                self._launch_in_place = resources.replay(finish, stream)
            unless_built.pop_all()

    def start(self) -> None:
        with OnDevice(self._resources.device):
            self._launch()

    def wait(self) -> NDArray[Any]:
        with OnDevice(self._resources.device):
            call("cudaStreamSynchronize", self.stream)
        return self._output

    def run(self) -> NDArray[Any]:
        with OnDevice(self._resources.device):
            try:
                self._launch()
            finally:
                call("cudaStreamSynchronize", self.stream)
        return self._output

    def takes(self, image: Any, layout: Layout, regions: Regions = (None,)) -> bool:
        if not isinstance(image, np.ndarray):
            return is_on_device(image)
        if not (self._can_ingest and image.size >= _WORTH_UPLOADING and has_plain_rows(image, layout)):
            return False
        picture = describe(layout, image.shape)
        pixels = picture.height * picture.width
        # A frame of about the encoder's size is mostly copied, which the host does as well.
        least = max(_WORTH_UPLOADING, 2 * self._rules.height * self._rules.width)
        return pixels >= least and max(picture.height, picture.width) <= MAX_SIDE

    def _canvas(self, layout: Layout, picture: Picture, single: bool = False) -> Canvas:
        """For a batch of one frame's boxes and the encoder, or for a `single` box alone.

        Each layout has one of each, which only grows, so frames of many sizes cannot keep it compiling.
        """
        key = layout, picture.planes[0].shape[2], single
        height, width = min(picture.height, MAX_SIDE), min(picture.width, MAX_SIDE)
        if canvas := self._canvases.get(key):
            if height <= canvas.height and width <= canvas.width:
                return canvas
            height, width = max(height, canvas.height), max(width, canvas.width)
            self._canvases.pop(key).resources.close()
        self._bind_ingest = bind = self._bind_ingest or self._load_ingest(self._resources)
        after = (self._one, lambda: None) if single else (self.device_input, self._finish)
        self._canvases[key] = Canvas(self._rules, picture, (height, width), self.stream, bind, *after)
        return self._canvases[key]

    def warm(self, shape: tuple[int, ...], layout: Layout) -> None:
        if self._can_ingest:
            with OnDevice(self._resources.device):
                for single in {False, len(self.input) > 1}:
                    self._canvas(layout, describe(layout, shape), single)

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
        self, image: Any, mask: ImageLike | None, layout: Layout, regions: Regions, stream: int | None = None
    ) -> tuple[NDArray[Any], Pixels | None]:
        batch, parts = len(self.input), []
        with OnDevice(self._resources.device):
            try:
                crops = self._locate(image, mask, layout, regions, stream)
                canvas = self._canvas(layout, crops.picture)
                canvas.paste(crops)
                for start in range(0, len(regions), batch):
                    canvas.aim(crops, slice(start, start + batch))
                    canvas.launch()
                    count = min(len(regions) - start, batch)
                    parts.append(self._collect(count, mask is not None or crops.frame.stream is None))
            except BaseException:
                call("cudaStreamSynchronize", self.stream)  # the caller may free the frame
                raise
        if len(parts) == 1:
            return parts[0]
        outputs, frames = zip(*parts, strict=True)
        return np.concatenate(outputs), None if frames[0] is None else np.concatenate(frames)

    def run_frames(
        self, pairs: Sequence[tuple[Any, ImageLike | None]], layout: Layout, region: Region | None
    ) -> tuple[NDArray[Any], Pixels | None]:
        size, held = self.input[0].nbytes, list[Crops]()
        with OnDevice(self._resources.device):
            try:
                for slot, (image, mask) in zip(range(len(self.input)), pairs, strict=False):
                    held.append(crops := self._locate(image, mask, layout, [region], None))
                    if slot and crops.frame.shape != held[-2].frame.shape:
                        call("cudaStreamSynchronize", self.stream)  # the canvas or its taps will change
                    canvas = self._canvas(layout, crops.picture, single=True)
                    canvas.paste(crops)
                    canvas.aim(crops, slice(1))
                    canvas.launch()
                    place = self.device_input.address + slot * size
                    copy_rows((place, size), (self._one.address, size), (1, size), False, self.stream)
                self._launch_in_place()
                return self._collect(len(held), any(crops.missing for crops in held))
            except BaseException:
                call("cudaStreamSynchronize", self.stream)
                raise

    def close(self) -> None:
        while self._canvases:
            self._canvases.popitem()[1].resources.close()
        del self.input, self._output, self._launch, self._finish  # views of memory that is about to go
        self._resources.close()
