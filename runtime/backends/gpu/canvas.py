"""From a camera's frame to the encoder's output, for any boxes, in one CUDA graph."""

import math
from contextlib import ExitStack

import numpy as np

from ...bundle.graphs import OUTPUT
from ...bundle.manifest import Preprocessing
from ...inputs.layouts import Picture
from . import ingest
from .binding import Bind
from .cudart import Enqueue, Resources, Tensor, call, copy_rows, upload

_GRID = 64  # sides are multiples of this, which tensor cores want and which keeps planes whole


class Canvas:
    """Device memory for frames of one layout up to `height` and `width`, and the graph that reads it.

    A frame is copied in, which gives the graph fixed addresses and shapes whatever the camera's. The
    resize gives no weight to what earlier frames left outside the boxes.
    """

    def __init__(
        self,
        rules: Preprocessing,
        picture: Picture,
        size: tuple[int, int],
        stream: int,
        bind: Bind,
        frames: Tensor,
        encode: Enqueue,
    ) -> None:
        """`bind` binds the ingest graph, which fills `frames`. `encode` is the work that follows it."""
        self.height, self.width = (math.ceil(side / _GRID) * _GRID for side in size)
        self._rules = rules
        self._stream = stream
        self._masked = False
        self._batch = batch = frames.shape[0]
        self.resources = resources = Resources()
        with ExitStack() as unless_built:
            unless_built.callback(resources.close)

            def constant(values: ingest.Floats) -> Tensor:
                address = resources.memory(values.nbytes)
                upload(address, values, stream)
                call("cudaStreamSynchronize", stream)
                return Tensor(address, values.shape, np.float32)

            runs = ingest.runs(self.height, rules.height), ingest.runs(self.width, rules.width)
            self._edges = resources.pinned((len(picture.planes), batch, 1, 4), np.float32)
            self._steps = np.array([plane.step for plane in picture.planes]).repeat(2, 1)[:, None, None]
            edges = [(constant(values), values) for values in self._edges]
            self._pixels: dict[int, Tensor] = {}
            self._base = carried = constant(ingest.base(rules, picture, [None] * batch))
            bindings = []
            for index, plane in enumerate(picture.planes):
                shape = self.height // plane.step[0], self.width // plane.step[1], plane.shape[2]
                # YUYV's two planes share their bytes.
                first = next(i for i, other in enumerate(picture.planes) if other.start == plane.start)
                if first == index:
                    self._pixels[index] = resources.tensor(shape, np.uint8)
                inputs = {
                    "pixels": self._pixels[first]._replace(shape=shape),
                    "row_places": constant(np.arange(shape[0], dtype=np.float32)),
                    "column_places": constant(np.arange(shape[1], dtype=np.float32)),
                    "row_runs": constant(runs[0][: shape[0]]),
                    "column_runs": constant(runs[1][: shape[1]]),
                    "edges": edges[index][0],
                    "colours": constant(np.pad(plane.colours, ((0, 0), (0, int(rules.mask))))),
                    "carried": carried,
                }
                carried = resources.tensor(frames.shape, np.float32)
                bindings.append(bind(resources, stream, inputs, {ingest.TOTAL: carried, OUTPUT: frames}))

            def enqueue() -> None:
                for tensor, values in edges:
                    upload(tensor.address, values, stream)
                for binding in bindings:
                    binding.enqueue()
                encode()

            self.launch = resources.replay(enqueue, stream)
            unless_built.pop_all()

    def paste(self, crops: ingest.Crops) -> None:
        """Copy the part of a frame that its boxes cover to the top left corner."""
        frame = crops.frame
        picture = crops.picture
        top, left, bottom, right = crops.part
        row = frame.shape[1] * frame.shape[2]
        for index, target in self._pixels.items():
            plane = picture.planes[index]
            down, across = plane.step
            _, columns, channels = plane.shape
            # I420's chroma rows are half as long as the buffer's, which is then compact.
            pitch = frame.pitch * columns * channels // row
            source = frame.pointer + plane.start // row * frame.pitch + plane.start % row
            copy_rows(
                (target.address, target.shape[1] * channels),
                (source + top // down * pitch + left // across * channels, pitch),
                ((bottom - top) // down, (right - left) // across * channels),
                frame.stream is None,
                self._stream,
            )

    def aim(self, crops: ingest.Crops, chosen: slice) -> None:
        """Choose the next launch's boxes. No launch for other boxes may still be queued."""
        edges = crops.edges[chosen]
        missing = crops.missing and crops.missing[chosen]
        self._edges[:, : len(edges)] = edges // self._steps
        if missing is not None or self._masked:
            self._masked = True
            values = ingest.base(self._rules, crops.picture, missing or [None] * self._batch)
            upload(self._base.address, values, self._stream)
            call("cudaStreamSynchronize", self._stream)
            self._masked = missing is not None
