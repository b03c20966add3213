"""A table of `bench`: semint's own lines, the baselines beside them, and the lead that it may claim."""

from typing import Any

from .contenders import ALIASING
from .timing import Call, interleave

Table = dict[str, dict[str, Any]]
"""Each line's `Timing`, and whether it is a `baseline`."""


def timed(
    own: dict[str, Call], others: dict[str, Call], seconds: float, fps: float | None, label: str
) -> Table:
    timings = interleave(own | others, seconds, fps, label)
    return {name: vars(timing) | {"baseline": name in others} for name, timing in timings.items()}


def leads(table: Table) -> list[dict[str, Any]]:
    """The first line against the fastest baseline, and if that aliases, then against the fastest that does not."""
    own = next(iter(table.values()))["p50"]
    ranked = sorted((line["p50"], name) for name, line in table.items() if line["baseline"])
    found = []
    for p50, name in ranked:
        aliases = name.startswith(ALIASING)
        if not (found and aliases):
            found.append({"baseline": name, "aliases": aliases, "ratio": p50 / own})
        if not aliases:
            break
    return found
