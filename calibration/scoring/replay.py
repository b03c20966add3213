"""Recordings replayed in order through an `OnlineCalibrator`, as if their labels arrived late."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import InputError
from ...runtime.guarantee.intervals import Floats, Widener
from ...runtime.guarantee.online import OnlineCalibrator, OnlineResult
from ...runtime.model import Model
from ...runtime.result import Result
from .observe import Observed
from .scores import Ends, interval_widths, missed, rows_by


@dataclass(frozen=True)
class Schedule:
    """The labels of one frame in `every` arrive, each after `delay` further frames have been served."""

    delay: int = 0
    every: int = 1

    def __post_init__(self) -> None:
        if self.delay < 0 or self.every < 1:
            raise InputError("--delay must be 0 or more, and --label-every 1 or more")

    def __str__(self) -> str:
        which = "every frame's labels" if self.every == 1 else f"the labels of one frame in {self.every:,}"
        if self.delay == 0:
            return f"{which} given at once"
        return f"{which} given {self.delay:,} {'frame' if self.delay == 1 else 'frames'} late"


@dataclass(frozen=True)
class Trace:
    """One factor's intervals along a recording. Each is [n], over the rows that have its true value."""

    missed: NDArray[np.bool_]
    widths: Floats

    @property
    def risk(self) -> float:
        return float(self.missed.mean())

    @property
    def width(self) -> float:
        """In the factor's unit. It is infinite if any interval was."""
        return float(self.widths.mean(dtype=np.float64))


@dataclass(frozen=True)
class Replay:
    """One factor in one recording: as the `bundle` serves it, and `online`, having been given `labels` of them.

    Flagged rows count too, as they do in the online bound.
    """

    recording: str
    factor: str
    alpha: float
    labels: int
    frames: NDArray[np.intp]
    bundle: Trace
    online: Trace

    @property
    def added_width(self) -> float:
        """As a share of the bundle's."""
        if self.online.width == self.bundle.width:
            return 0.0
        return self.online.width / self.bundle.width - 1 if self.bundle.width else np.inf

    def to_dict(self) -> dict[str, str | float | None]:
        """Plain values, ready for JSON, which has no infinity: an infinite width is None."""
        return {
            "recording": self.recording,
            "factor": self.factor,
            "values": len(self.frames),
            "labels": self.labels,
            "bundle_risk": self.bundle.risk,
            "bundle_width": self.bundle.width,
            "risk": self.online.risk,
            "width": self.online.width if np.isfinite(self.online.width) else None,
        }


def worst(replays: Sequence[Replay], count: int) -> list[Replay]:
    """Up to `count` of those in which the bundle missed the most for its alpha, in their own order."""
    ranked = sorted(range(len(replays)), key=lambda i: -replays[i].bundle.risk / replays[i].alpha)
    return [replays[i] for i in sorted(ranked[:count])]


def _serve(
    online: OnlineCalibrator, results: list[Result], truth: Floats, frames: list[int], schedule: Schedule
) -> Ends:
    """The ends that are served. All the boxes of a frame come before any of its labels."""
    names = results[0].names
    waiting: deque[tuple[int, OnlineResult, dict[str, float]]] = deque()
    ends = np.empty((2, *truth.shape), np.float32)
    for i, (result, frame) in enumerate(zip(results, frames, strict=True)):
        while waiting and waiting[0][0] < frame:
            online.update(*waiting.popleft()[1:])
        served = online.apply(result)
        ends[:, i] = served.lower, served.upper
        if frame % schedule.every == 0:
            labels = {name: value for name, value in zip(names, truth[i], strict=True) if not np.isnan(value)}
            waiting.append((frame + schedule.delay, served, labels))
    return ends[0], ends[1]


def replay(
    model: Model, widen: Widener, rows: Observed, pictures: Sequence[object], schedule: Schedule
) -> list[Replay]:
    """Each recording starts afresh. Neighbouring rows that are equal in `pictures` [n] are boxes of one frame."""
    replays = []
    for recording, chosen in rows_by(rows.recording).items():
        part = rows[chosen]
        frames = np.cumsum([0, *(pictures[before] != pictures[after] for before, after in pairwise(chosen))])
        point = part.quantiles[1]
        lower, upper = widen(part.quantiles)
        no_features = np.zeros(0, np.float32)
        results = [
            Result(model.factors, *ends, True, None, no_features, None)
            for ends in zip(lower, point, upper, strict=True)
        ]
        online = OnlineCalibrator(model)
        served = _serve(online, results, part.truth, frames.tolist(), schedule)
        outcomes = [
            (missed(part, ends), interval_widths(widen, point, ends)) for ends in ((lower, upper), served)
        ]
        for k, (name, status) in enumerate(online.status.items()):
            known = part.known[:, k]
            if known.any():
                traces = [Trace(misses[known, k], widths[known, k]) for misses, widths in outcomes]
                alpha = model.promise.alpha_of(name)
                replays.append(Replay(recording, name, alpha, status.labels, frames[known], *traces))
    return replays
