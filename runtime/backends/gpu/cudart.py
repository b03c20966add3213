"""The CUDA runtime, with every status checked and every resource owned."""

import ctypes
import math
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import runtime  # pyright: ignore[reportAttributeAccessIssue]
from numpy.typing import NDArray

from ...errors import EngineError
from ...inputs.device_frames import DLPACK_CUDA

cudart: Any = runtime

Enqueue = Callable[[], None]
"""Queues work on a stream, and does not wait for it."""


class Tensor(NamedTuple):
    """A compact array in device memory."""

    address: int
    shape: tuple[int, ...]
    dtype: type[np.generic]


def call(name: str, *args: Any) -> Any:
    """Call a runtime function, and return its one result, if it has one."""
    try:
        status, *results = getattr(cudart, name)(*args)
    except (OSError, RuntimeError) as error:  # how the bindings report a library that will not load
        raise EngineError(f"CUDA cannot be used: {error}") from error
    if status != cudart.cudaError_t.cudaSuccess:
        raise EngineError(f"CUDA failed in {name}: {cudart.cudaGetErrorString(status)[1].decode()}")
    return results[0] if results else None


def gpu_name() -> str:
    try:
        call("cudaGetDeviceCount")
    except EngineError as error:
        raise EngineError(f"no usable NVIDIA GPU or driver was found ({error})") from error
    properties = call("cudaGetDeviceProperties", call("cudaGetDevice"))
    return f"{properties.name.decode().rstrip(chr(0))} (sm{properties.major}{properties.minor})"


def device_of(array: Any) -> int | None:
    """The GPU that holds an array, or None for managed and mapped memory, which every GPU reads."""
    if hasattr(array, "__dlpack_device__"):
        kind, index = array.__dlpack_device__()
        return index if kind == DLPACK_CUDA else None
    found = call("cudaPointerGetAttributes", array.__cuda_array_interface__["data"][0])
    return found.device if found.type == cudart.cudaMemoryType.cudaMemoryTypeDevice else None


def is_page_locked(array: NDArray[Any]) -> bool:
    return (
        call("cudaPointerGetAttributes", array.ctypes.data).type == cudart.cudaMemoryType.cudaMemoryTypeHost
    )


class OnDevice:
    """The current device belongs to the calling thread, so it is put back.

    This runs on every call, where `contextmanager` would cost twice as much.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._previous = call("cudaGetDevice")

    def __enter__(self) -> None:
        if self._previous != self._device:
            call("cudaSetDevice", self._device)

    def __exit__(self, *_: object) -> None:
        if self._previous != self._device:
            call("cudaSetDevice", self._previous)


def _release(stack: ExitStack, device: int, owner: int) -> None:
    if owner == os.getpid():
        with OnDevice(device):
            stack.close()


class Resources:
    """Buffers, streams and graphs on the current device, freed in reverse order by `close` or by collection."""

    def __init__(self) -> None:
        self.device: int = call("cudaGetDevice")
        self._stack = ExitStack()
        self.close = weakref.finalize(self, _release, self._stack, self.device, os.getpid())
        self.close.atexit = False  # CUDA may have shut down by then

    def _own(self, create: str, destroy: str, *args: Any) -> Any:
        handle = call(create, *args)
        self._stack.callback(call, destroy, handle)
        return handle

    def on_close(self, action: Callable[[], object]) -> None:
        self._stack.callback(action)

    def stream(self) -> int:
        return int(self._own("cudaStreamCreateWithFlags", "cudaStreamDestroy", cudart.cudaStreamNonBlocking))

    def event(self) -> Any:
        return self._own("cudaEventCreateWithFlags", "cudaEventDestroy", cudart.cudaEventDisableTiming)

    def memory(self, size: int) -> int:
        """Device memory, which CUDA aligns to the 256 bytes that TensorRT needs."""
        return int(self._own("cudaMalloc", "cudaFree", max(size, 1)))

    def tensor(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Tensor:
        return Tensor(self.memory(math.prod(shape) * np.dtype(dtype).itemsize), shape, dtype)

    def pinned(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
        """Zeros in page-locked host memory, which a CUDA graph can copy from and to."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        pointer = int(self._own("cudaHostAlloc", "cudaFreeHost", size, cudart.cudaHostAllocDefault))
        ctypes.memset(pointer, 0, size)
        return np.frombuffer(memoryview((ctypes.c_byte * size).from_address(pointer)), dtype).reshape(shape)

    def replay(self, enqueue: Enqueue, stream: int) -> Enqueue:
        """`enqueue` as a CUDA graph on its `stream`, or as it is if it cannot be captured."""
        try:
            for _ in range(3):  # the engines compile and allocate in their first runs
                enqueue()
        finally:
            call("cudaStreamSynchronize", stream)
        return self._captured(enqueue, stream) or enqueue

    def _captured(self, enqueue: Enqueue, stream: int) -> Enqueue | None:
        call("cudaStreamBeginCapture", stream, cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        whole = False
        graph = None
        try:
            with suppress(EngineError):
                enqueue()
                whole = True
        finally:
            with suppress(EngineError):
                graph = call("cudaStreamEndCapture", stream)
        try:
            if whole and graph is not None:
                executable = self._own("cudaGraphInstantiate", "cudaGraphExecDestroy", graph, 0)
                return lambda: call("cudaGraphLaunch", executable, stream)
            cudart.cudaGetLastError()  # clears the failed capture's error
            return None
        finally:
            if graph is not None:
                call("cudaGraphDestroy", graph)


def upload(target: int, source: NDArray[Any], stream: int) -> None:
    """`source` must stay alive and unchanged until `stream` is synchronised."""
    call(
        "cudaMemcpyAsync",
        target,
        source.ctypes.data,
        source.nbytes,
        cudart.cudaMemcpyKind.cudaMemcpyHostToDevice,
        stream,
    )


def download(target: NDArray[Any], source: int, stream: int) -> None:
    call(
        "cudaMemcpyAsync",
        target.ctypes.data,
        source,
        target.nbytes,
        cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost,
        stream,
    )


def copy_rows(
    target: tuple[int, int], source: tuple[int, int], size: tuple[int, int], from_host: bool, stream: int
) -> None:
    """Copy `size` (rows, bytes) to the GPU. `target` and `source` are each an address and a pitch."""
    kinds = cudart.cudaMemcpyKind
    kind = kinds.cudaMemcpyHostToDevice if from_host else kinds.cudaMemcpyDeviceToDevice
    call("cudaMemcpy2DAsync", *target, *source, size[1], size[0], kind, stream)
