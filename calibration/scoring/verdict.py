"""Whether held-out rows agree with a promise, in one line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from typing import Literal

import numpy as np

from ...runtime.bundle.promise import Promise
from .scores import Score

_MOST_NAMED = 4


def figure(value: float) -> str:
    """Three significant digits, and never an exponent, so that 0.0004 does not print as 0.000."""
    return np.format_float_positional(value, 3, unique=False, fractional=False, trim="-")


def percent(share: float) -> str:
    return f"{figure(100 * share)}%"


def at_most(share: float) -> str:
    """A percentage that is rounded up, as a bound must be."""
    return percent(float(Context(prec=3, rounding=ROUND_CEILING).create_decimal_from_float(share)))


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float
    passed: bool

    @staticmethod
    def at_most(name: str, value: float, limit: float) -> "Check":
        return Check(name, float(value), float(limit), bool(value <= limit))


@dataclass(frozen=True)
class Verdict:
    """`reasons` are sentences. `gaps` are the parts of the promise that the rows leave unchecked."""

    outcome: Literal["PASS", "PASS, in part", "FAIL", "NO VERDICT"]
    reasons: Sequence[str]
    gaps: Sequence[str]

    def __str__(self) -> str:
        return " ".join([f"{self.outcome}.", *self.reasons, *(f"Not checked: {gap}." for gap in self.gaps)])


def _some(items: Sequence[str]) -> str:
    named = "; ".join(items[:_MOST_NAMED])
    return f"{named}; and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else named


def too_few(promised: Sequence[Score], noun: str) -> list[str]:
    """With fewer than 1 / alpha rows, a risk of several times alpha would seldom show as more than one miss."""
    worst = min(promised, key=lambda found: found.n * found.alpha)
    if worst.n * worst.alpha >= 1 - 1e-9:
        return []
    return [
        f"a risk as small as {worst.alpha:.3g}, which takes at least {round(1 / worst.alpha):,} {noun} to show, "
        f"where one promised risk has {worst.n:,}"
    ]


def judge(
    promise: Promise,
    checks: Sequence[Check],
    recordings: Mapping[str, Score],
    gaps: Sequence[str],
    held_out: bool,
) -> Verdict:
    """`recordings` holds each one's own risks, which no promise bounds. They are named if they are high."""
    failed = [check for check in checks if not check.passed]
    high = [
        f"{name}, at {percent(found.risk)}" for name, found in recordings.items() if found.lower > found.alpha
    ]
    remarks = []
    if high:
        remarks.append(f"Recordings above alpha by more than sampling error: {_some(high)}.")
    if promise.unit == "recording":
        if high:
            remarks.append("The promise is about the average over recordings, and not about each one.")
    elif promise.source != "generated" and held_out and (high or failed):
        remarks.append(
            "The promise does not cover a new recording: calibrate on it too, or follow its labels online."
        )
    if failed:
        over = [
            f"{check.name}: {percent(check.value)}, over its limit of {percent(check.limit)}"
            for check in failed
        ]
        return Verdict(
            "FAIL", [f"{len(failed)} of {len(checks)} checks failed: {_some(over)}.", *remarks], gaps
        )
    if not held_out:
        reason = "The bundle was trained or calibrated on all of these pictures, so their risk is no check."
        return Verdict("NO VERDICT", [reason], gaps)
    if high and gaps and promise.unit == "recording":
        return Verdict("NO VERDICT", remarks, gaps)
    reason = "No promised risk is above its alpha by more than sampling error."
    return Verdict("PASS, in part" if gaps else "PASS", [reason, *remarks], gaps)
