"""OpenCV's quickest recipes for turning a camera's frame into a network's input.

Each has every ordinary advantage: its crops are known beforehand, and YUV is converted after the resize.
"""

from collections.abc import Callable

import cv2
import numpy as np

from ..runtime.bundle.manifest import Preprocessing
from ..runtime.inputs.frames import Pixels, fit_box
from ..runtime.inputs.layouts import Box, buffer_shape, describe, is_yuv
from ..runtime.inputs.preprocess import planes_of
from .stock import Feed
from .workload import Workload

Resize = Callable[[Pixels, Pixels], object]
"""From a crop into a smaller or larger array."""


def default_resize(crop: Pixels, out: Pixels) -> None:
    """Linear interpolation. It reads only a few of a large crop's pixels, and so aliases."""
    cv2.resize(crop, (out.shape[1], out.shape[0]), out)


def halvings(crop: Pixels, out: Pixels) -> None:
    """Averages every pixel, in a fraction of `INTER_AREA`'s time."""
    while True:
        height, width, channels = crop.shape
        down = 2 if height >= 2 * out.shape[0] else 1
        across = 2 if width >= 2 * out.shape[1] else 1
        if down == across == 1:
            return default_resize(crop, out)
        # OpenCV has a quicker path for exact halves, but not for two channels, which go two pixels at a time.
        pixels = 2 if channels == 2 and width >= 4 else 1
        rows = height // down
        columns = width // (across * pixels)
        even = crop[: rows * down, : columns * across * pixels].reshape(rows * down, -1, channels * pixels)
        crop = np.asarray(cv2.resize(even, (columns, rows)), np.uint8).reshape(rows, -1, channels)


def _from_rgb(rules: Preprocessing, work: Workload, resize: Resize) -> Callable[[int, Box, Pixels], object]:
    small = np.empty((rules.height, rules.width, work.image(0).shape[2]), np.uint8)
    if work.layout == "rgb" and not rules.mask:
        return lambda i, box, frame: resize(work.image(i)[box], frame)
    pairs = [2, 0, 1, 1, 0, 2] if work.layout.startswith("bgr") else [0, 0, 1, 1, 2, 2]

    def fill(i: int, box: Box, frame: Pixels) -> None:
        resize(work.image(i)[box], small)
        cv2.mixChannels([small], [frame], pairs)

    return fill


def _from_yuv(rules: Preprocessing, work: Workload, resize: Resize) -> Callable[[int, Box, Pixels], object]:
    """OpenCV has only limited-range BT.601, but the other matrices would take as long."""
    height = rules.height + rules.height % 2
    width = rules.width + rules.width % 2
    small = np.empty(buffer_shape(work.layout, width, height), np.uint8)
    targets = planes_of(small, work.layout)[0]
    sources = [planes_of(image, work.layout)[0] for image in work.images]
    family = work.layout[:4].upper()
    conversion = getattr(cv2, f"COLOR_YUV2RGB_{family}")
    first = 0
    if family in ("YUYV", "UYVY"):  # the second plane holds every byte
        small = small.reshape(height, width, 2)
        first = 1

    def fill(i: int, box: Box, frame: Pixels) -> None:
        for source, target in zip(sources[i % len(sources)][first:], targets[first:], strict=True):
            resize(source.within(box), target.values)
        rgb = cv2.cvtColor(small, conversion)
        cv2.mixChannels([rgb[: rules.height, : rules.width]], [frame], [0, 0, 1, 1, 2, 2])

    return fill


def opencv_feed(rules: Preprocessing, work: Workload, threads: int, averaging: bool) -> Feed:
    """Each region of a call, resized into one batch: by `halvings` if `averaging`, or else by `default_resize`."""
    cv2.setNumThreads(threads)
    resize = halvings if averaging else default_resize
    fill = (_from_yuv if is_yuv(work.layout) else _from_rgb)(rules, work, resize)
    picture = describe(work.layout, work.image(0).shape)
    crops = [
        [fit_box(rules, picture.height, picture.width, region, picture.step) for region in work.regions(i)]
        for i in range(1 if work.boxes is None else len(work.boxes))
    ]
    frames = np.zeros((work.batch, *rules.shape), np.uint8)

    def feed(i: int) -> Pixels:
        for box, frame in zip(crops[i % len(crops)], frames, strict=True):
            fill(i, box, frame)
        return frames

    return feed
