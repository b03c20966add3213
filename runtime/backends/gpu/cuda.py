"""The cuda backend: the GPU runner over ONNX Runtime's CUDA provider, from onnxruntime-gpu."""

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache, partial
from typing import Any

import numpy as np
import onnxruntime as ort

from ...bundle.folder import Bundle
from ...bundle.graphs import Graph
from ...bundle.manifest import Precision
from ...errors import EngineError
from .. import install_advice, package_clash
from . import ingest
from .cudart import Resources, Tensor, call, gpu_name
from .runner import GpuRunner

PROVIDER = "CUDAExecutionProvider"


@cache
def _probe(device: int) -> str | None:
    """The provider is listed whether or not it can use a GPU. Its allocator makes `device` the current one."""
    with redirect_stdout(io.StringIO()) as printed:  # where it reports libraries that it cannot find
        ort.preload_dlls()
    try:
        ort.OrtValue.ortvalue_from_shape_and_type([1], np.float32, "cuda", device)
    except Exception as error:  # ONNX Runtime has exception types of its own
        cause = printed.getvalue().partition("\n")[0] or " ".join(str(error).split())
        return f"onnxruntime-gpu cannot use a GPU here ({cause}): it needs a driver, CUDA and cuDNN"
    return None


def describe(precision: Precision) -> str:
    if PROVIDER not in ort.get_available_providers():
        raise EngineError(
            package_clash() or f"this is the CPU build of onnxruntime: {install_advice('cuda')}"
        )
    gpu = gpu_name()
    if obstacle := _probe(call("cudaGetDevice")):
        raise EngineError(obstacle)
    return f"onnxruntime-gpu {ort.__version__} on {gpu}"


class SessionBinding:
    """A session with every shape fixed and every node on the GPU, which a CUDA graph can therefore capture."""

    def __init__(
        self,
        model: bytes,
        axes: Mapping[str, tuple[str, ...]],
        settings: Mapping[str, str],
        resources: Resources,
        stream: int,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
    ) -> None:
        """`axes` names the leading axes of inputs, and `settings` are the provider's."""
        ort.disable_telemetry_events()
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # failures arrive as exceptions
        for name, names in axes.items():
            for axis, size in zip(names, inputs[name].shape, strict=False):
                options.add_free_dimension_override_by_name(axis, size)
        # Without this, a provider that cannot start leaves the whole graph to the CPU.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        provider = {"user_compute_stream": str(stream), **settings}
        if resources.device:  # naming the default device would only add a warning about plugins
            provider["device_id"] = str(resources.device)
        try:
            session = ort.InferenceSession(
                model, options, providers=[(PROVIDER, provider)], enable_fallback=False
            )
            bound = session.io_binding()
            for bind, tensors in ((bound.bind_input, inputs), (bound.bind_output, outputs)):
                for name, (address, shape, dtype) in tensors.items():
                    bind(name, "cuda", resources.device, dtype, list(shape), address)
        except Exception as error:  # ONNX Runtime has exception types of its own
            raise _failure(error) from error
        running = ort.RunOptions()
        running.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # Only this list holds the session, so that `close` frees its memory.
        self._held: list[Any] = [session, bound, running]
        resources.on_close(self._held.clear)

    def enqueue(self) -> None:
        session, bound, running = self._held
        try:
            session.run_with_iobinding(bound, running)
        except Exception as error:
            raise _failure(error) from error


def _failure(error: Exception) -> EngineError:
    return EngineError(
        f"onnxruntime-gpu cannot run this graph wholly on the GPU: {' '.join(str(error).split())}"
    )


def _settings(graph: Graph) -> dict[str, str]:
    # Turning TF32 off also takes the tensor cores away from fp16 convolutions.
    settings = {"use_tf32": str(int(graph.precision == "fp16"))}
    if graph.precision == "fp16" and graph.file.startswith("encoder"):
        # Channels last suits the encoders, but halves the speed of a large generator.
        settings |= {"prefer_nhwc": "1", "cudnn_conv_algo_search": "HEURISTIC"}
    return settings


def open_runner(bundle: Bundle, graph: Graph, threads: int) -> GpuRunner:
    axes = dict.fromkeys(graph.input_shapes, ("batch",))
    return GpuRunner(
        bundle.manifest.preprocessing,
        graph,
        lambda _: partial(SessionBinding, bundle.read(graph.file), axes, _settings(graph)),
        lambda _: partial(SessionBinding, ingest.GRAPH.read_bytes(), ingest.AXES, {"use_tf32": "0"}),
    )
