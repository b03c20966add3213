"""The other places where a GPU engine's frames may lie."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..runtime.backends.gpu.cudart import Resources, call, upload
from ..runtime.inputs.frames import Pixels
from .workload import Workload


class _DeviceArray:
    """A copy on the GPU, as a camera's driver would describe it."""

    def __init__(self, pixels: Pixels, resources: Resources, stream: int) -> None:
        address = resources.memory(pixels.nbytes)
        upload(address, pixels, stream)
        call("cudaStreamSynchronize", stream)
        self.__cuda_array_interface__ = {**pixels.__array_interface__, "data": (address, False)}


def elsewhere(work: Workload, resources: Resources) -> dict[str, Workload]:
    """The same frames in other memory, which lives as long as `resources`."""
    stream = resources.stream()
    on_gpu: list[Any] = [_DeviceArray(image, resources, stream) for image in work.images]
    locked = [resources.pinned(image.shape, np.uint8) for image in work.images]
    for copy, image in zip(locked, work.images, strict=True):
        copy[...] = image
    return {"page-locked frames": replace(work, images=locked), "GPU frames": replace(work, images=on_gpu)}
