"""Serve a bundle: degraded images to calibrated intervals and pictures, with no PyTorch."""

from .bundle.factors import Factor
from .bundle.promise import Promise
from .drawing.painter import Pictures
from .errors import (
    BundleError,
    CalibrationError,
    CheckpointError,
    EngineError,
    EngineWarning,
    InputError,
    SemintError,
)
from .guarantee.drift import DriftMonitor
from .guarantee.online import OnlineCalibrator, OnlineResult, OnlineStatus
from .loading import load
from .model import Model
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
    "OnlineCalibrator",
    "OnlineResult",
    "OnlineStatus",
    "Pictures",
    "Promise",
    "Result",
    "SemintError",
    "load",
]
