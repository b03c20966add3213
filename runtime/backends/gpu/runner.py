"""The runner of both GPU backends: buffers allocated once, one stream, and each call a CUDA graph's replay."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bundle.graphs import INPUT, OUTPUT, Graph
from ...bundle.manifest import Preprocessing
from ...errors import InputError
from ...inputs.device_frames import LEGACY_STREAM, RawFrame, describe_frame, has_plain_rows, is_on_device
from ...inputs.frames import Pixels, Region, fit_box
from ...inputs.images import ImageLike, read_mask
from ...inputs.layouts import Layout, Picture, describe
from ...inputs.preprocess import missing_pixels
from .binding import Bind
from .canvas import Canvas
from .cudart import OnDevice, Resources, call, device_of, download, upload
from .ingest import MAX_SIDE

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
        self._canvases: dict[tuple[Layout, int], Canvas] = {}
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

    def takes(
        self, image: Any, layout: Layout, regions: Sequence[Region | None] | NDArray[Any] = (None,)
    ) -> bool:
        if not isinstance(image, np.ndarray):
            return is_on_device(image)
        if not (self._can_ingest and image.size >= _WORTH_UPLOADING and has_plain_rows(image, layout)):
            return False
        picture = describe(layout, image.shape)
        pixels = picture.height * picture.width
        # A frame of about the encoder's size is mostly copied, which the host does as well.
        least = max(_WORTH_UPLOADING, 2 * self._rules.height * self._rules.width)
        return pixels >= least and max(picture.height, picture.width) <= MAX_SIDE

    def _canvas(self, layout: Layout, picture: Picture) -> Canvas:
        """Each layout has one canvas, which only grows, so frames of many sizes cannot keep it compiling."""
        key = layout, picture.planes[0].shape[2]
        height, width = min(picture.height, MAX_SIDE), min(picture.width, MAX_SIDE)
        if canvas := self._canvases.get(key):
            if height <= canvas.height and width <= canvas.width:
                return canvas
            height, width = max(height, canvas.height), max(width, canvas.width)
            self._canvases.pop(key).resources.close()
        self._bind_ingest = bind = self._bind_ingest or self._load_ingest(self._resources)
        self._canvases[key] = Canvas(
            self._rules, picture, (height, width), self.stream, bind, self.device_input, self._finish
        )
        return self._canvases[key]

    def warm(self, shape: tuple[int, ...], layout: Layout) -> None:
        if self._can_ingest:
            with OnDevice(self._resources.device):
                self._canvas(layout, describe(layout, shape))

    def _await(self, frame: RawFrame, stream: int | None) -> None:
        """Order the runner's stream after the one that writes the frame, and after the caller's."""
        for earlier in {frame.stream, stream} - {None}:
            call("cudaEventRecord", self._ready, earlier)
            call("cudaStreamWaitEvent", self.stream, self._ready, 0)

    def run_frame(
        self,
        image: Any,
        mask: ImageLike | None,
        layout: Layout,
        regions: Sequence[Region | None] | NDArray[Any],
        stream: int | None = None,
    ) -> tuple[NDArray[Any], Pixels | None]:
        rules, device, batch = self._rules, self._resources.device, len(self.input)
        on_host = isinstance(image, np.ndarray)
        if not on_host and (found := device_of(image)) not in (None, device):
            raise InputError(
                f"the frame is on GPU {found}, but the model is on GPU {device}: copy the frame there, "
                f"or call load() while GPU {found} is the current device"
            )
        stream = None if stream is None else int(stream) or LEGACY_STREAM
        with OnDevice(device):
            frame = describe_frame(image, layout, stream)
            picture = describe(layout, frame.shape)
            size = picture.height, picture.width
            slices = [fit_box(rules, *size, region, picture.step) for region in regions]
            masks = None if mask is None else [read_mask(mask)]
            missing = masks and [missing_pixels(rules, masks, size, box) for box in slices]
            boxes = np.array([((r.start, r.stop), (c.start, c.stop)) for r, c in slices], np.intp)
            corner, far = boxes[..., 0].min(0), boxes[..., 1].max(0)
            boxes -= corner[:, None]
            if max(size) > MAX_SIDE and (span := boxes.max()) > MAX_SIDE:
                raise InputError(
                    f"the crop spans {span} px, over the GPU path's limit of {MAX_SIDE}: give a region"
                )
            canvas = self._canvas(layout, picture)
            outputs = np.empty((len(boxes), *self._output.shape[1:]), self._output.dtype)
            frames = np.empty((len(boxes), *rules.shape), np.uint8) if on_host or masks else None
            try:
                self._await(frame, stream)
                canvas.paste(frame, picture, list(zip(corner.tolist(), far.tolist(), strict=True)))
                for start in range(0, len(boxes), batch):
                    part = slice(start, start + batch)
                    count = len(boxes[part])
                    canvas.aim(boxes[part], picture, missing and missing[part])
                    canvas.launch()
                    if frames is not None:
                        download(self.input[:count], self.device_input.address, self.stream)
                    call("cudaStreamSynchronize", self.stream)
                    outputs[part] = self._output[:count]
                    if frames is not None:
                        frames[part] = self.input[:count]
            except BaseException:
                call("cudaStreamSynchronize", self.stream)  # the caller may free the frame
                raise
        return outputs, frames

    def run_device_frame(
        self, image: Any, mask: ImageLike | None, layout: Layout, region: Region | None, stream: int | None
    ) -> NDArray[Any]:
        return self.run_frame(image, mask, layout, [region], stream)[0][0]

    def close(self) -> None:
        while self._canvases:
            self._canvases.popitem()[1].resources.close()
        del self.input, self._output, self._launch, self._finish  # views of memory that is about to go
        self._resources.close()
