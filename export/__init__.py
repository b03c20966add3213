"""PyTorch to ONNX: precisions, parity checks and calibrated bundles."""

from ..runtime import backends as backends  # turns the engines' telemetry off before they are imported
from .writer import export, write_bundle

__all__ = ["export", "write_bundle"]
