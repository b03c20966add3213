"""Frames for the GPU to crop and resize: host arrays, and those that DLPack or the CUDA array interface describe."""

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .frames import Pixels, Region
from .images import ImageLike, check_layout
from .layouts import Layout, Picture, describe, is_yuv

LEGACY_STREAM = 1
"""How both protocols, and CUDA itself, name the default stream."""

Regions = Sequence[Region | None] | NDArray[Any]
Prepared = tuple[Pixels, NDArray[np.float32] | None]
"""An encoder's frame, and its side inputs [S] if it reads any."""

DLPACK_CUDA = 2
_DLPACK_MANAGED = 13
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f"}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@runtime_checkable
class FrameRunner(Protocol):
    """An encoder that crops and resizes frames itself, and that runs while the host prepares more."""

    def takes(self, image: Any, layout: Layout, regions: Regions = (None,)) -> bool:
        """Whether `image` is on the GPU, or is a host array that is sooner uploaded than resized on the host."""
        ...

    def run_frame(
        self,
        image: Any,
        mask: ImageLike | None,
        layout: Layout,
        regions: Regions,
        stream: int | None = None,
        inputs: NDArray[np.float32] | None = None,
    ) -> tuple[NDArray[Any], Pixels | None]:
        """The encoder's outputs and its input frames for one region or more, in new memory.

        `inputs` [n, S] are the regions' side inputs. The frames are None for a GPU frame without a mask, whose
        pixels never reach the host.
        """
        ...

    def run_frames(
        self,
        pairs: Sequence[tuple[Any, ImageLike | None]],
        layout: Layout,
        region: Region | None,
        inputs: NDArray[np.float32] | None = None,
    ) -> tuple[NDArray[Any], Pixels | None]:
        """The same for GPU frames and their masks: as many of the first as fit in a batch, which is over 1."""
        ...

    def run_rows(self, rows: Iterable[Prepared]) -> NDArray[Any]:
        """The outputs for any number of prepared frames, each batch read while the last runs. For a batch over 1."""
        ...

    def warm(self, shape: tuple[int, ...], layout: Layout) -> None:
        """Compile now for arrays of this shape, and for all smaller ones."""
        ...


class _DLTensor(ctypes.Structure):
    """The start of dlpack.h's DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class RawFrame:
    """uint8 [rows, columns, channels] at `pointer`, with rows `pitch` bytes apart.

    It is valid while `owner` is alive, and ready once the work queued on `stream` is done. A frame in host
    memory has no stream.
    """

    pointer: int
    shape: tuple[int, int, int]
    pitch: int
    stream: int | None
    owner: object


def is_on_device(image: Any) -> bool:
    if hasattr(image, "__dlpack_device__"):
        return image.__dlpack_device__()[0] in (DLPACK_CUDA, _DLPACK_MANAGED)
    return hasattr(image, "__cuda_array_interface__")


def _from_dlpack(image: Any, stream: int) -> tuple[dict[str, Any], object]:
    # The producer makes `stream` wait for its own work. The capsule is left unconsumed, so it frees
    # the tensor itself when dropped.
    capsule = image.__dlpack__(stream=stream)
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return {
        "data": ((tensor.data or 0) + tensor.byte_offset, True),
        "shape": tensor.shape[: tensor.ndim],
        "strides": tensor.strides[: tensor.ndim] if tensor.strides else None,
        "typestr": f"{_DLPACK_KINDS.get(tensor.code, 'V')}{tensor.bits // 8}",
        "stream": stream,
    }, capsule


def _pitch(shape: tuple[int, int, int], strides: Sequence[int] | None, layout: Layout) -> int | None:
    """The bytes from one row to the next, or None if the rows cannot be copied as they lie."""
    rows, columns, channels = shape
    row = columns * channels
    pitch, step, channel_step = (*(strides or (row, channels)), 1)[:3]
    if rows == 1:
        pitch = row
    if (columns > 1 and step != channels) or (channels > 1 and channel_step != 1) or pitch < row:
        return None
    # I420 has two rows of chroma in each row of its buffer.
    return None if pitch > row and layout.startswith("i420") else pitch


def _rows_columns_channels(shape: tuple[int, ...]) -> tuple[int, int, int]:
    return shape[0], shape[1], shape[2] if len(shape) == 3 else 1


def has_plain_rows(image: NDArray[Any], layout: Layout) -> bool:
    """Whether a host array can be uploaded as it lies."""
    return (
        image.dtype == np.uint8
        and image.ndim in (2, 3)
        and (is_yuv(layout) or image.shape[2:] in ((), (1,), (3,), (4,)))
        and _pitch(_rows_columns_channels(image.shape), image.strides, layout) is not None
    )


def describe_frame(image: Any, layout: Layout, stream: int | None) -> RawFrame:
    """`stream` is the one on which the frame is ready, if the caller named one."""
    producer = None
    owner = image
    if isinstance(image, np.ndarray):
        interface = image.__array_interface__
    else:
        if hasattr(image, "__dlpack__"):  # preferred: PyTorch's array interface does not name its stream
            interface, owner = _from_dlpack(image, stream or LEGACY_STREAM)
        else:
            interface = image.__cuda_array_interface__
        producer = interface.get("stream") or stream or LEGACY_STREAM
    shape = tuple(interface["shape"])
    if is_yuv(layout):
        describe(layout, shape)
    check_layout(shape[:2] if is_yuv(layout) else shape, np.dtype(interface["typestr"]))
    shape = _rows_columns_channels(shape)
    pitch = _pitch(shape, interface.get("strides"), layout)
    if pitch is None:
        raise InputError(
            "each row of a GPU frame must be contiguous, and in I420 the whole frame must be: make it so"
        )
    return RawFrame(interface["data"][0], shape, pitch, producer, owner)


def device_picture(image: Any, layout: Layout) -> Picture:
    """What a frame holds. Exporting it through DLPack would order streams, so its own `shape` comes first."""
    shape = tuple(getattr(image, "shape", ()))
    return describe(layout, shape if len(shape) > 1 else describe_frame(image, layout, None).shape)
