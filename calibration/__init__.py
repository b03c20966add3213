"""Risk control for intervals: on plain arrays from any model, or on a bundle's own engines."""

from .bounds import rows_needed
from .control import Calibration, krcps, rcps
from .deploy import build
from .evaluation import Evaluation, Score, evaluate
from .folder import sample
from .procedure import calibrate
from .quantiles import sample_quantiles

__all__ = [
    "Calibration",
    "Evaluation",
    "Score",
    "build",
    "calibrate",
    "evaluate",
    "krcps",
    "rcps",
    "rows_needed",
    "sample",
    "sample_quantiles",
]
