"""Time several contenders side by side."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ..runtime.progress import track

Call = Callable[[int], object]
"""Takes the call's number, with which to rotate inputs."""

_ROUNDS = 8
_SETTLE = 0.03  # s, for the last contender's threads to stop spinning
_UNSTABLE = 1.2


@dataclass(frozen=True)
class Timing:
    """In milliseconds. `unstable` means that the rounds' medians differ by over 20%."""

    count: int
    p50: float
    p90: float
    p99: float
    max: float
    unstable: bool

    @staticmethod
    def of(rounds: list[list[float]]) -> "Timing":
        times = np.concatenate(rounds) * 1000
        # Tail percentiles are times that were seen, never interpolated below one.
        p90, p99 = np.percentile(times, (90, 99), method="higher").tolist()
        medians = [np.median(each) for each in rounds]
        return Timing(
            len(times),
            float(np.median(times)),
            p90,
            p99,
            float(times.max()),
            bool(max(medians) > _UNSTABLE * min(medians)),
        )


def _burst(call: Call, first: int, seconds: float, fps: float | None) -> list[float]:
    times: list[float] = []
    begun = time.perf_counter()
    while not times or time.perf_counter() - begun < seconds:
        if fps:
            time.sleep(max(begun + (len(times) + 1) / fps - time.perf_counter(), 0))
        start = time.perf_counter()
        call(first + len(times))
        times.append(time.perf_counter() - start)
    return times


def interleave(
    contenders: Mapping[str, Call], seconds: float, fps: float | None = None, label: str = "Timing"
) -> dict[str, Timing]:
    """Give each contender about `seconds`, in short bursts, so that a change in the machine's speed hits all.

    Calls run back to back, or at a camera's `fps`, which lets caches and clocks go cold between them.
    """
    rounds: dict[str, list[list[float]]] = {name: [] for name in contenders}
    for call in contenders.values():
        call(0)
    for _ in track(range(_ROUNDS), label, _ROUNDS):
        for name, call in contenders.items():
            time.sleep(_SETTLE)
            if not rounds[name] or rounds[name][-1][-1] < 0.1:  # a slow call warms itself up
                call(0)
            rounds[name].append(_burst(call, sum(map(len, rounds[name])), seconds / _ROUNDS, fps))
    return {name: Timing.of(each) for name, each in rounds.items()}
