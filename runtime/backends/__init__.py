"""One module per backend, imported only when used. Each has `describe` and `open_runner`."""

import importlib
import os
from typing import Protocol, cast

from ..bundle.folder import Bundle
from ..bundle.graphs import Graph, Runner
from ..bundle.manifest import Backend, Precision
from ..errors import EngineError

# Both CPU engines report usage over the network unless told not to before their first import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

_MODULES = {"cuda": ".gpu.cuda", "tensorrt": ".gpu.tensorrt"}
INSTALL: dict[Backend, str] = {
    "onnxruntime": "`pip install onnxruntime`",
    "openvino": "`pip install openvino`",
    "cuda": "`pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'`",
    "tensorrt": "`pip install cuda-bindings tensorrt` (on Jetson, TensorRT comes with JetPack)",
}


class Driver(Protocol):
    def describe(self, precision: Precision) -> str:
        """The library's version, and the device. Raises `EngineError` if it cannot run here."""
        ...

    def open_runner(self, bundle: Bundle, graph: Graph, threads: int) -> Runner: ...


def driver(backend: Backend) -> Driver:
    try:
        return cast(Driver, importlib.import_module(_MODULES.get(backend, f".{backend}"), __name__))
    except (ImportError, OSError) as error:
        raise EngineError(f"{backend} cannot be imported ({error}): run {INSTALL[backend]}") from error


def package_clash() -> str | None:
    """ONNX Runtime's two packages write the same folder, and pip does not notice."""
    from importlib.metadata import distributions

    if all(any(distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        return f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other: run {INSTALL['cuda']}"
    return None
