"""A strict stand-in for the CUDA runtime and the arrays in its memory, on the CPU.

Work on a stream is deferred until that stream is synchronised, so code that forgets to wait reads
stale memory, as it would on a GPU. Misuse raises `Misuse`. It says nothing of real kernels or speed.
"""

import ctypes
import enum
import itertools
import threading
from types import SimpleNamespace

import numpy as np

LEGACY = 1


class Misuse(BaseException):
    """Not an Exception, so that the code under test cannot swallow it."""


def require(condition, message):
    if not condition:
        raise Misuse(message)


def view(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def holds(pool, address):
    return any(0 <= address - start < len(block) for start, block in pool.items())


def status(function):
    """Gives a result the bindings' form, or fails as the test has asked."""

    def call(self, *args):
        self.calls.append(function.__name__)
        if function.__name__ in self.failing:
            return self.cudaError_t.cudaErrorUnknown, None
        result = function(self, *args)
        if isinstance(result, self.cudaError_t):
            return result, None
        return (self.cudaError_t.cudaSuccess, *(() if result is None else (result,)))

    return call


class Cudart:
    cudaError_t = enum.IntEnum("cudaError_t", "cudaSuccess cudaErrorUnknown", start=0)
    cudaMemcpyKind = enum.Enum(
        "cudaMemcpyKind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost cudaMemcpyDeviceToDevice"
    )
    cudaStreamCaptureMode = enum.Enum("cudaStreamCaptureMode", "cudaStreamCaptureModeThreadLocal")
    cudaMemoryType = enum.Enum(
        "cudaMemoryType", "cudaMemoryTypeUnregistered cudaMemoryTypeHost cudaMemoryTypeDevice"
    )
    cudaStreamNonBlocking = 1
    cudaEventDisableTiming = 2
    cudaHostAllocDefault = 0

    def __init__(self):
        self.name = b"Fake GPU"
        self.calls = []
        self.failing = set()
        self.host_bytes = 0
        self.device = {}
        self.pinned = {}
        self.freed = []
        self.streams = {LEGACY: []}
        self.events = {}
        self.graphs = {}
        self.executables = {}
        self.capturing = None
        self.spoilt = False
        self.elsewhere = set()
        self.handles = itertools.count(100)
        self.thread = threading.local()

    def leaks(self):
        kinds = (self.device, self.pinned, self.events, self.graphs, self.executables)
        return sum(map(len, kinds)) + len(self.streams) - 1

    def check_device(self, address, size):
        inside = any(
            start <= address and address + size <= start + len(block) for start, block in self.device.items()
        )
        require(inside, "not inside a live device allocation")
        return view(address, size)

    def submit(self, stream, work):
        require(stream in self.streams, "not a live stream")
        (
            self.capturing[1] if self.capturing and self.capturing[0] == stream else self.streams[stream]
        ).append(work)

    def allocate(self, pool, size):
        require(self.capturing is None, "allocation during capture")
        raw = np.full(size + 256, 0xAB, np.uint8)
        block = raw[-raw.ctypes.data % 256 :][:size]
        pool[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, pool, address):
        require(address in pool, "freed twice, or by the wrong function")
        require(not any(self.streams.values()), "freed while work is queued")
        self.freed.append(pool.pop(address))
        self.freed[-1][:] = 0xFF

    def create(self, pool, content):
        handle = next(self.handles)
        pool[handle] = content
        return handle

    def destroy(self, pool, handle):
        require(handle in pool, "destroyed twice")
        del pool[handle]

    def cudaGetErrorString(self, error):
        return self.cudaError_t.cudaSuccess, b"unknown error"

    @status
    def cudaGetLastError(self):
        pass

    @status
    def cudaGetDeviceCount(self):
        return 2

    @status
    def cudaGetDevice(self):
        return getattr(self.thread, "device", 0)

    @status
    def cudaSetDevice(self, device):
        self.thread.device = device

    @status
    def cudaGetDeviceProperties(self, device):
        return SimpleNamespace(name=self.name, major=8, minor=7)

    @status
    def cudaPointerGetAttributes(self, address):
        """Addresses in `elsewhere` are on the second GPU."""
        kinds = self.cudaMemoryType
        kind = self.cudaMemoryType.cudaMemoryTypeUnregistered
        for pool, held in (
            (self.device, kinds.cudaMemoryTypeDevice),
            (self.pinned, kinds.cudaMemoryTypeHost),
        ):
            if holds(pool, address):
                kind = held
        return SimpleNamespace(type=kind, device=int(address in self.elsewhere))

    @status
    def cudaMalloc(self, size):
        return self.allocate(self.device, size)

    @status
    def cudaFree(self, address):
        self.free(self.device, address)

    @status
    def cudaHostAlloc(self, size, flags):
        return self.allocate(self.pinned, size)

    @status
    def cudaFreeHost(self, address):
        self.free(self.pinned, address)

    @status
    def cudaStreamCreateWithFlags(self, flags):
        return self.create(self.streams, [])

    @status
    def cudaStreamDestroy(self, stream):
        require(not self.streams.get(stream), "a stream was destroyed with work queued")
        self.destroy(self.streams, stream)

    @status
    def cudaStreamSynchronize(self, stream):
        require(self.capturing is None, "synchronised during capture")
        while self.streams[stream]:
            self.streams[stream].pop(0)()

    @status
    def cudaEventCreateWithFlags(self, flags):
        return self.create(self.events, None)

    @status
    def cudaEventDestroy(self, event):
        self.destroy(self.events, event)

    @status
    def cudaEventRecord(self, event, stream):
        require(event in self.events, "not a live event")
        self.events[event] = stream

    @status
    def cudaStreamWaitEvent(self, stream, event, flags):
        source = self.events[event]
        require(source is not None, "waited for an event that was never recorded")
        self.submit(stream, lambda: self.cudaStreamSynchronize(source))

    @status
    def cudaMemcpyAsync(self, target, source, size, kind, stream):
        uploading = kind is self.cudaMemcpyKind.cudaMemcpyHostToDevice
        host = source if uploading else target
        require(holds(self.pinned, host) or not self.capturing, "pageable memory during capture")
        snapshot = view(source, size).copy() if uploading and not self.capturing else None
        was_pinned = holds(self.pinned, host)

        def work():
            require(holds(self.pinned, host) or not was_pinned, "a freed host buffer was used")
            self.check_device(target if uploading else source, size)
            require(
                snapshot is None or np.array_equal(snapshot, view(source, size)),
                "a host buffer was reused before its copy ran",
            )
            view(target, size)[:] = view(source, size)
            self.host_bytes += size

        self.submit(stream, work)

    @status
    def cudaMemcpy2DAsync(self, target, target_pitch, source, source_pitch, width, height, kind, stream):
        require(kind is not self.cudaMemcpyKind.cudaMemcpyDeviceToHost, "frames never go back to the host")
        require(width <= min(target_pitch, source_pitch), "a row is wider than its pitch")
        uploading = kind is self.cudaMemcpyKind.cudaMemcpyHostToDevice

        def rows(address, pitch, memory):
            flat = memory(address, pitch * (height - 1) + width)
            return np.lib.stride_tricks.as_strided(flat, (height, width), (pitch, 1))

        def work():
            found = rows(source, source_pitch, view if uploading else self.check_device)
            np.copyto(rows(target, target_pitch, self.check_device), found)
            self.host_bytes += found.size * uploading

        self.submit(stream, work)

    @status
    def cudaStreamBeginCapture(self, stream, mode):
        require(stream != LEGACY and self.capturing is None, "capture needs a stream of its own")
        require(not self.streams[stream], "capture began before the warm-up was synchronised")
        self.capturing = (stream, [])
        self.spoilt = False

    @status
    def cudaStreamEndCapture(self, stream):
        require(self.capturing and self.capturing[0] == stream, "this stream is not capturing")
        work = self.capturing[1]
        self.capturing = None
        return self.cudaError_t.cudaErrorUnknown if self.spoilt else self.create(self.graphs, work)

    @status
    def cudaGraphInstantiate(self, graph, flags):
        return self.create(self.executables, self.graphs[graph])

    @status
    def cudaGraphDestroy(self, graph):
        self.destroy(self.graphs, graph)

    @status
    def cudaGraphExecDestroy(self, executable):
        self.destroy(self.executables, executable)

    @status
    def cudaGraphLaunch(self, executable, stream):
        require(executable in self.executables, "not a live graph")
        require(getattr(self.thread, "device", 0) == 0, "launched on another device")
        for work in self.executables[executable]:
            self.submit(stream, work)


class DeviceArray:
    """A camera's frame in fake device memory, written by work that is still queued on `stream`."""

    def __init__(self, cuda, pixels, padding=0, stream=LEGACY):
        rows = len(pixels)
        row = pixels[0].size
        self._cuda = cuda
        self._address = cuda.cudaMalloc(3 + (rows - 1) * (row + padding) + row)[1]
        strides = (row + padding, *np.ascontiguousarray(pixels).strides[1:])
        self.host = np.ndarray(pixels.shape, np.uint8, cuda.device[self._address], 3, strides)
        cuda.submit(stream, lambda: np.copyto(self.host, pixels))
        self.__cuda_array_interface__ = {**self.host.__array_interface__, "stream": stream, "version": 3}

    def free(self):
        self._cuda.cudaFree(self._address)


class DlpackArray:
    """The same frame through DLPack, whose producer orders the consumer's stream after its own."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return 2, int(self._array.host.ctypes.data in self._array._cuda.elsewhere)

    def __dlpack__(self, *, stream):
        require(stream not in (None, 0), "DLPack forbids the ambiguous stream 0")
        cuda = self._array._cuda
        producer = self._array.__cuda_array_interface__["stream"]
        if producer != stream:
            cuda.submit(stream, lambda: cuda.cudaStreamSynchronize(producer))
        return self._array.host.__dlpack__()
