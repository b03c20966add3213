"""The frames of a batch, from whatever holds its images."""

import os
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat, zip_longest
from typing import Any

import numpy as np
from PIL import Image

from ..bundle.graphs import BATCH
from ..bundle.manifest import Preprocessing
from ..errors import InputError
from .device_frames import Prepared
from .frames import Pixels
from .images import ImageLike, read_mask
from .layouts import Layout, is_yuv
from .prefetch import is_file
from .resize import copy_rgb
from .side import Inputs, Rows

BLOCK = 16 * BATCH
"""The most frames that a GPU runs while it holds the model's lock."""

Pair = tuple[Any, ImageLike | None]
"""An image and its mask."""


def _counted(images: Iterable[Any], masks: Iterable[ImageLike | None]) -> Iterator[Pair]:
    ended: Any = object()
    for count, pair in enumerate(zip_longest(images, masks, fillvalue=ended)):
        if pair[0] is ended or pair[1] is ended:
            fewer = "images" if pair[0] is ended else "masks"
            raise InputError(f"the {fewer} end after {count}: give one mask, or None, for each image")
        yield pair


def paired(images: Iterable[Any], masks: Iterable[ImageLike | None] | None, layout: Layout) -> Iterator[Pair]:
    """Neither iterable is read ahead, since either may reuse its buffer."""
    pixel_shapes = ((), (1,), (2,)) if is_yuv(layout) else ((), (1,), (3,), (4,))
    one_array = (
        tuple(getattr(images, "shape", (0,) * 5))[2:] in pixel_shapes and getattr(images, "ndim", 0) > 1
    )
    if one_array or isinstance(images, str | os.PathLike | bytes | Image.Image):
        raise InputError("predict_batch takes a sequence of images: for one image, call predict")
    if masks is None:
        return zip(images, repeat(None))
    if isinstance(images, Sized) and isinstance(masks, Sized) and len(images) != len(masks):
        raise InputError(f"there are {len(images)} images but {len(masks)} masks: give one each, or None")
    return _counted(images, masks)


def is_inert(given: object) -> bool:
    """Whether reading `given` runs none of the user's code."""
    return isinstance(given, list | tuple | range | float | int | None) or hasattr(given, "shape")


def with_rows(frames: Iterable[Pixels], rows: Rows | None) -> Iterator[Prepared]:
    return zip(frames, repeat(None) if rows is None else rows, strict=False)


def is_stack(rules: Preprocessing, images: object) -> bool:
    """Whether `images` is one array of RGB pictures that have the encoder's size."""
    size = (rules.height, rules.width, 3)
    return isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.shape[1:] == size


def unstacked(rules: Preprocessing, stack: Pixels) -> Iterator[Pixels]:
    """With nothing to resize, a whole batch is copied as one tall picture.

    Many batches share an allocation, since NumPy maps a large one with far fewer page faults.
    """
    for start in range(0, len(stack), BLOCK):
        block = np.ascontiguousarray(stack[start : start + BLOCK])
        frames = np.empty((len(block), *rules.shape), np.uint8)
        for first in range(0, len(block), BATCH):
            yield from copy_rgb(block[first : first + BATCH], frames[first : first + BATCH])


def prepare_each(
    items: Iterable[tuple[Pair, Inputs | None]],
    prepare: Callable[[Any, ImageLike | None, Inputs | None], Prepared],
    threads: int,
) -> Iterator[Prepared]:
    """Each array or PIL image is prepared before the next is asked for.

    A run of files is decoded on `threads` threads, and to its end, before the engine wants those cores.
    """
    decoding: list[Future[Prepared]] = []

    def decoded() -> list[Prepared]:
        frames = [future.result() for future in decoding]
        decoding.clear()
        return frames

    pool = ThreadPoolExecutor(threads, "semint-decode")
    try:
        for (image, mask), inputs in items:
            if is_file(image):
                kept = mask if mask is None or is_file(mask) else read_mask(mask).copy()
                decoding.append(pool.submit(prepare, image, kept, inputs))
                continue
            if decoding:
                yield from decoded()
            yield prepare(image, mask, inputs)
        yield from decoded()
    finally:
        pool.shutdown(cancel_futures=True)
