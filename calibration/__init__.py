"""Risk control for intervals: on plain arrays from any model, or on a bundle's own engines."""

from ..data.sampling import sample
from .deploy import build
from .procedure import calibrate
from .risk.bounds import rows_needed
from .risk.control import Calibration, krcps, rcps
from .risk.quantiles import sample_quantiles
from .scoring.evaluation import Evaluation, evaluate
from .scoring.scores import Score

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
