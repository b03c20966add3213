"""Plots of calibration, as matplotlib figures. They need the `report` extra."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from ..runtime.errors import CalibrationError
from .risk.result import Calibration
from .scoring.replay import Replay
from .scoring.scores import Score

BEFORE = "#b9bcc4"
AFTER = "#266ed6"
_STRETCHES = 20  # a recording is smoothed over this part of its length


def _percent(share: float, _place: float) -> str:
    return f"{100 * share:.4g}%"


def chart(width: float = 5.6, height: float = 3.2) -> tuple[Figure, Axes]:
    """A figure that touches none of pyplot's global state."""
    figure = Figure((width, height), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def risk_histogram(scores: Sequence[Score], alpha: float, split: bool = True) -> Figure:
    """`scores` are of held-out halves, or of resamples if not `split`."""
    figure, axes = chart()
    before = [found.risk_before for found in scores]
    after = [found.risk for found in scores]
    # Beside an uncalibrated risk many times larger, a small alpha and its risks would share one bin.
    fits = np.mean(before) < 5 * max(alpha, *after)
    bins = np.histogram_bin_edges([*after, alpha, *(before if fits else [0])], 40).tolist()
    label = "before calibration" if fits else f"before: {100 * np.mean(before):.3g}%, off the scale"
    axes.hist(before, bins, color=BEFORE, label=label)
    axes.hist(after, bins, color=AFTER, alpha=0.8, label="after")
    axes.axvline(alpha, color="black", linestyle="--", label="alpha")
    axes.xaxis.set_major_formatter(_percent)
    axes.locator_params("x", nbins=6)
    axes.set(
        xlabel="risk on the held-out half" if split else "risk", ylabel="splits" if split else "resamples"
    )
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def width_bars(scores: Mapping[str, Score], blind: float | None = None) -> Figure:
    """`blind` is the width of an interval that ignores the picture, as a share of the range."""
    figure, axes = chart()
    places = np.arange(len(scores))
    axes.bar(
        places - 0.2, [s.width_before for s in scores.values()], 0.4, color=BEFORE, label="before calibration"
    )
    axes.bar(places + 0.2, [s.width for s in scores.values()], 0.4, color=AFTER, label="after")
    if blind is not None:
        axes.axhline(blind, color="black", linestyle="--", label="ignoring the picture")
    axes.set_xticks(places, list(scores), rotation=35, ha="right", parse_math=False)
    axes.yaxis.set_major_formatter(_percent)
    axes.set(ylabel="mean width, share of range")
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    return figure


def replay_curves(replays: Sequence[Replay]) -> Figure:
    """A row for each replay: the share missed so far, and the recent width, with and without online labels."""
    figure = Figure((10, 0.7 + 1.9 * len(replays)), dpi=110, layout="constrained")
    grid = figure.subplots(len(replays), 2, squeeze=False)
    for (risks, widths), replay in zip(grid, replays, strict=True):
        count = len(replay.frames)
        window = max(count // _STRETCHES, 1)
        for trace, label, colour in ((replay.bundle, "the bundle", BEFORE), (replay.online, "online", AFTER)):
            so_far = trace.missed.cumsum() / np.arange(1, count + 1)
            risks.plot(replay.frames[window - 1 :], so_far[window - 1 :], color=colour, label=label)
            # An infinite width leaves a gap in the line.
            recent = sliding_window_view(trace.widths, window).mean(1)
            widths.plot(replay.frames[window - 1 :], recent, color=colour)
        risks.axhline(replay.alpha, color="black", linestyle="--", label="alpha")
        risks.yaxis.set_major_formatter(_percent)
        risks.set_title(
            ", ".join(filter(None, (replay.recording, replay.factor))), loc="left", parse_math=False
        )
        for axes, label in ((risks, "missed so far"), (widths, "recent width")):
            axes.set(ylabel=label, ylim=(0, 1.05 * axes.get_ylim()[1]), xlim=(0, max(replay.frames[-1], 1)))
            axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[-1]:
        axes.set(xlabel="labelled frames")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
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
