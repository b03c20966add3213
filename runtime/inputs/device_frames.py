"""Frames that are already in GPU memory, described by the CUDA array interface or by DLPack."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError
from .images import check_layout

LEGACY_STREAM = 1
"""How both protocols, and CUDA itself, name the default stream."""

_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f"}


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
class DeviceFrame:
    """uint8 [rows, columns, channels] at `pointer`, with rows `pitch` bytes apart.

    It is ready once the work queued on `stream` is done, and valid while `owner` is alive.
    """

    pointer: int
    shape: tuple[int, int, int]
    pitch: int
    stream: int
    owner: object


def is_on_device(image: Any) -> bool:
    if hasattr(image, "__dlpack_device__"):
        return image.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(image, "__cuda_array_interface__")


def _from_dlpack(image: Any, stream: int) -> tuple[dict[str, Any], object]:
    # The producer makes `stream` wait for its own work. The capsule is left unconsumed, so it frees
    # the tensor itself when dropped.
    capsule = image.__dlpack__(stream=stream)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = _DLTensor.from_address(
        signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    )
    return {
        "data": ((tensor.data or 0) + tensor.byte_offset, True),
        "shape": tensor.shape[: tensor.ndim],
        "strides": tensor.strides[: tensor.ndim] if tensor.strides else None,
        "typestr": f"{_DLPACK_KINDS.get(tensor.code, 'V')}{tensor.bits // 8}",
        "stream": stream,
    }, capsule


def describe_frame(image: Any, stream: int | None) -> DeviceFrame:
    """`stream` is the one that will read the frame, if the caller chose one."""
    if hasattr(image, "__dlpack__"):  # preferred: PyTorch's array interface does not name its stream
        interface, owner = _from_dlpack(image, stream or LEGACY_STREAM)
    else:
        interface, owner = image.__cuda_array_interface__, image
    shape = tuple(interface["shape"])
    check_layout(shape, np.dtype(interface["typestr"]))
    rows, columns, channels = (*shape, 1)[:3]
    pitch, step, channel_step = (*(interface.get("strides") or (columns * channels, channels)), 1)[:3]
    if rows == 1:
        pitch = columns * channels
    if (
        (columns > 1 and step != channels)
        or (channels > 1 and channel_step != 1)
        or pitch < columns * channels
    ):
        raise InputError("a GPU frame may have padded rows, but each row must be contiguous: make it so")
    producer = interface.get("stream") or stream or LEGACY_STREAM
    return DeviceFrame(interface["data"][0], (rows, columns, channels), pitch, producer, owner)
