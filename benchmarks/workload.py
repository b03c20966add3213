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
_CAMERA = (1920, 1080)
_FRAMES = 12  # 75 MB at 1080p, which is more than most caches hold
_BOX_SETS = 61


def usual_inputs(model: Model) -> dict[str, float] | None:
    """The middle of each side input that the model's caller gives."""
    return {each.name: sum(each.span) / 2 for each in model.inputs} or None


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

        Boxes have the encoder's proportions, and change on every call. Their frame is 1080p by default, and they
        are then 80 to 560 px high. A bundle that needs boxes has at least one.
        """
        if not 0 <= boxes <= MAX_BOXES:
            raise InputError(f"boxes must number 1 to {MAX_BOXES}, not {boxes}")
        rules = bundle.manifest.preprocessing
        rng = np.random.default_rng(0)
        if bundle.manifest.needs_box:
            boxes = max(boxes, 1)
        size = frame or (_CAMERA if boxes else (rules.width, rules.height))
        shape = buffer_shape(layout, *size)
        check_size(*size)
        images = [rng.integers(0, 256, shape, np.uint8) for _ in range(_FRAMES)]
        if not boxes:
            return Workload(images, size, layout, None)
        shares = rng.permuted(np.arange(boxes) + rng.random((_BOX_SETS, boxes)), axis=1) / boxes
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
        inputs = usual_inputs(model)
        if (boxes := self.boxes) is None:
            return lambda i: model.predict(self.image(i), layout=self.layout, inputs=inputs)
        return lambda i: model.predict_regions(
            self.image(i), boxes[i % len(boxes)], layout=self.layout, inputs=inputs
        )
