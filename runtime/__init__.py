"""Serve a bundle: degraded images to calibrated intervals and pictures, with no PyTorch."""

from .drift import DriftMonitor
from .errors import BundleError, CalibrationError, CheckpointError, EngineError, InputError, SemintError
from .factors import Factor
from .loading import EngineWarning, load
from .model import Model
from .painter import Pictures
from .promise import Promise
from .result import Interval, Result

__all__ = [
    "BundleError",
    "CalibrationError",
    "CheckpointError",
    "DriftMonitor",
    "EngineError",
    "EngineWarning",
    "Factor",
    "InputError",
    "Interval",
    "Model",
    "Pictures",
    "Promise",
    "Result",
    "SemintError",
    "load",
]
