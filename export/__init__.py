"""ONNX graphs in and out of bundles: `export` a run, `wrap` your own model, `freeze` a bundle into one file.

Each function is imported when it is first used, since only `export` and `write_bundle` need PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ..runtime import backends as backends  # turns the engines' telemetry off before they are imported

if TYPE_CHECKING:
    from .foreign.wrapping import wrap
    from .frozen.writing import freeze
    from .writer import export, write_bundle

__all__ = ["export", "freeze", "wrap", "write_bundle"]

_MODULES = {
    "export": ".writer",
    "freeze": ".frozen.writing",
    "wrap": ".foreign.wrapping",
    "write_bundle": ".writer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
