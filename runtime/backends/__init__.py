"""One module per backend, imported only when used. Each has `describe` and `open_runner`."""

import importlib
import os
import platform
import sys
from pathlib import Path
from typing import Protocol, cast

from ..bundle.folder import Bundle
from ..bundle.graphs import Graph, Runner
from ..bundle.manifest import Backend, Precision
from ..errors import EngineError

# Both CPU engines report usage over the network unless told not to before their first import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

_MODULES = {"cuda": ".gpu.cuda", "tensorrt": ".gpu.tensorrt"}
_INSTALL: dict[Backend, str] = {
    "onnxruntime": "pip install onnxruntime",
    "openvino": "pip install openvino",
    "cuda": "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]' cuda-bindings",
    "tensorrt": "pip install cuda-bindings tensorrt",
}
_JETPACK_RELEASE = Path("/etc/nv_tegra_release")


def install_advice(backend: Backend) -> str:
    """How to get a backend on this platform. It never removes a package for which there is no replacement."""
    if sys.platform == "darwin" and backend in ("cuda", "tensorrt"):
        return "macOS has no CUDA, so use a CPU backend"
    if sys.platform == "darwin" and backend == "openvino" and platform.machine() == "x86_64":
        return "OpenVINO has no current release for Intel Macs, so use onnxruntime"
    arm = platform.machine().lower() in ("aarch64", "arm64")
    if backend == "openvino" and arm:
        return "on Arm, OpenVINO runs only part of an int8 graph in int8, so use onnxruntime"
    # JetPack 6 is Jetson Linux 36, with CUDA 12 and Python 3.10. PyPI's Arm wheels need CUDA 13 and Python 3.11.
    jetpack_6 = _JETPACK_RELEASE.is_file() and _JETPACK_RELEASE.read_text().startswith("# R36")
    if backend == "cuda" and arm and (jetpack_6 or sys.version_info < (3, 11)):
        return "PyPI has no onnxruntime-gpu for JetPack 6 or for Python 3.10 on Arm, so use tensorrt"
    if backend == "tensorrt" and _JETPACK_RELEASE.is_file():
        bindings = "'cuda-bindings<13'" if jetpack_6 else "cuda-bindings"
        return f"use JetPack's TensorRT, in a venv made with --system-site-packages, and run `pip install {bindings}`"
    return f"run `{_INSTALL[backend]}`"


class Driver(Protocol):
    def describe(self, precision: Precision) -> str:
        """The library's version, and the device. Raises `EngineError` if it cannot run here."""
        ...

    def open_runner(self, bundle: Bundle, graph: Graph, threads: int) -> Runner: ...


def driver(backend: Backend) -> Driver:
    try:
        return cast(Driver, importlib.import_module(_MODULES.get(backend, f".{backend}"), __name__))
    except (ImportError, OSError) as error:
        raise EngineError(f"{backend} cannot be imported ({error}): {install_advice(backend)}") from error


def package_clash() -> str | None:
    """ONNX Runtime's two packages write the same folder, and pip does not notice."""
    from importlib.metadata import distributions

    if all(any(distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        return f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other: {install_advice('cuda')}"
    return None
