"""What a benchmark hands to each contender: frames in rotation, and a detector's boxes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..runtime.bundle.folder import Bundle
from ..runtime.errors import InputError
from ..runtime.inputs.frames import Pixels, Region
from ..runtime.inputs.images import check_size
from ..runtime.inputs.layouts import Layout, buffer_shape
from ..runtime.model import Model
from .timing import Call

MAX_BOXES = 1000
_FRAMES = 12  # 75 MB at 1080p, so that none is still in the cache when its turn comes again
_BOX_SETS = 61


@dataclass(frozen=True)
class Workload:
    """Arrays of `size` (width, height) in `layout`, and sets of `boxes` [sets, n, 4], if any."""

    images: list[Pixels]
    size: tuple[int, int]
    layout: Layout
    boxes: NDArray[np.float64] | None

    @staticmethod
    def of(
        bundle: Bundle, frame: tuple[int, int] | None = None, layout: Layout = "rgb", boxes: int = 0
    ) -> "Workload":
        """Frames of noise, since no step's time depends on the picture. By default they have the encoder's size.

        Boxes have the encoder's proportions, and change on every call. At 1080p they are 80 to 560 px high.
        """
        if not 0 <= boxes <= MAX_BOXES or (boxes and frame is None):
            raise InputError(
                f"boxes need a frame size, such as --frame 1920x1080, and number 1 to {MAX_BOXES}"
            )
        rules, rng = bundle.manifest.preprocessing, np.random.default_rng(0)
        size = frame or (rules.width, rules.height)
        shape = buffer_shape(layout, *size)
        check_size(*size)
        images = [rng.integers(0, 256, shape, np.uint8) for _ in range(_FRAMES)]
        if not boxes:
            return Workload(images, size, layout, None)
        shares = (np.arange(boxes) + rng.random((_BOX_SETS, boxes))) / boxes
        heights = (80 + 480 * shares) * min(size) / 1080
        extents = np.minimum(heights[..., None] * (rules.width / rules.height, 1), size)
        corners = rng.random(extents.shape) * (size - extents)
        return Workload(images, size, layout, np.concatenate([corners, extents], 2))

    @property
    def batch(self) -> int:
        return 1 if self.boxes is None else self.boxes.shape[1]

    def image(self, i: int) -> Pixels:
        return self.images[i % len(self.images)]

    def regions(self, i: int) -> list[Region | None]:
        return [None] if self.boxes is None else self.boxes[i % len(self.boxes)].tolist()

    def on(self, model: Model) -> Call:
        """The user's call, from a uint8 array to results."""
        if (boxes := self.boxes) is None:
            return lambda i: model.predict(self.image(i), layout=self.layout)
        return lambda i: model.predict_regions(self.image(i), boxes[i % len(boxes)], layout=self.layout)
