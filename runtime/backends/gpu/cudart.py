"""The CUDA runtime, with every status checked and every resource owned."""

import ctypes
import math
import os
import weakref
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from cuda.bindings import runtime  # pyright: ignore[reportAttributeAccessIssue]
from numpy.typing import NDArray

from ...errors import EngineError
from ...inputs.device_frames import DeviceFrame

cudart: Any = runtime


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


@contextmanager
def on_device(device: int) -> Generator[None]:
    """The current device belongs to the calling thread, so it is put back."""
    previous = call("cudaGetDevice")
    if previous != device:
        call("cudaSetDevice", device)
    try:
        yield
    finally:
        if previous != device:
            call("cudaSetDevice", previous)


def _release(stack: ExitStack, device: int, owner: int) -> None:
    if owner == os.getpid():
        with on_device(device):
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

    def pinned(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        pointer = int(self._own("cudaHostAlloc", "cudaFreeHost", size, cudart.cudaHostAllocDefault))
        return np.frombuffer(memoryview((ctypes.c_byte * size).from_address(pointer)), dtype).reshape(shape)

    def captured(self, enqueue: Callable[[int], None], stream: int) -> Callable[[int], None] | None:
        """`enqueue` as a CUDA graph to launch on any stream, or None if it cannot be captured."""
        call("cudaStreamBeginCapture", stream, cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        whole, graph = False, None
        try:
            with suppress(EngineError):
                enqueue(stream)
                whole = True
        finally:
            with suppress(EngineError):
                graph = call("cudaStreamEndCapture", stream)
        try:
            if whole and graph is not None:
                executable = self._own("cudaGraphInstantiate", "cudaGraphExecDestroy", graph, 0)
                return lambda target: call("cudaGraphLaunch", executable, target)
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


def copy_box(target: int, frame: DeviceFrame, box: tuple[slice, slice], stream: int) -> int:
    """Copy part of a frame within the GPU, into compact rows. Returns the bytes copied."""
    rows, columns = box
    width, height = (columns.stop - columns.start) * frame.shape[2], rows.stop - rows.start
    source = frame.pointer + rows.start * frame.pitch + columns.start * frame.shape[2]
    kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToDevice
    call("cudaMemcpy2DAsync", target, width, source, frame.pitch, width, height, kind, stream)
    return width * height
