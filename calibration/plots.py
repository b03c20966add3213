"""Plots of calibration, as matplotlib figures. They need the `report` extra."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from ..runtime.errors import CalibrationError
from .risk.result import Calibration
from .scoring.scores import Score

BEFORE, AFTER = "#b9bcc4", "#266ed6"


def chart(width: float = 5.6, height: float = 3.2) -> tuple[Figure, Axes]:
    """A figure that touches none of pyplot's global state."""
    figure = Figure((width, height), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def risk_histogram(splits: Sequence[Score], alpha: float) -> Figure:
    figure, axes = chart()
    before, after = [split.risk_before for split in splits], [split.risk for split in splits]
    bins = np.histogram_bin_edges([*before, *after, alpha], 40).tolist()
    axes.hist(before, bins, color=BEFORE, label="before calibration")
    axes.hist(after, bins, color=AFTER, alpha=0.8, label="after")
    axes.axvline(alpha, color="black", linestyle="--", label="alpha")
    axes.set(xlabel="risk on the held-out half", ylabel="splits")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def width_bars(scores: Mapping[str, Score]) -> Figure:
    figure, axes = chart()
    places = np.arange(len(scores))
    axes.bar(
        places - 0.2, [s.width_before for s in scores.values()], 0.4, color=BEFORE, label="before calibration"
    )
    axes.bar(places + 0.2, [s.width for s in scores.values()], 0.4, color=AFTER, label="after")
    axes.set_xticks(places, list(scores), rotation=35, ha="right", parse_math=False)
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.set(ylabel="mean width, of each factor's range")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def pixel_maps(calibration: Calibration, point: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> Figure:
    """For one image [H, W]: its best guess, the lambda map, and the calibrated interval length at each pixel."""
    low, high = calibration.apply(point, lower, upper)
    if low.ndim != 2:
        raise CalibrationError(f"maps show one image [H, W], not {low.shape}: pick one row")
    maps = {
        "best guess": (np.asarray(point), "gray"),
        "lambda": (np.broadcast_to(calibration.lam, low.shape), "viridis"),
        "uncertainty (interval length)": (high - low, "magma"),
    }
    figure = Figure((10, 2.9), dpi=110, layout="constrained")
    for axes, (title, (values, colours)) in zip(figure.subplots(1, 3), maps.items(), strict=True):
        figure.colorbar(axes.imshow(values, cmap=colours), ax=axes)
        axes.set(title=title, xticks=[], yticks=[])
    return figure
