"""A row of calibration: a frame with its ground truth."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Protocol

import numpy as np

from ..runtime.errors import InputError
from ..runtime.guarantee.intervals import Floats
from ..runtime.inputs.frames import Mask, Pixels
from .degrade.corruptions import Corruption, degrade
from .degrade.draws import NumpyDraws

# A sample's `view`: drawn by the generator, a labelled picture as it is, or one that was degraded here.
GENERATED = "generated"
RECORDED = "recorded"
VARIED = "varied"

ROWS = 5000
"""How many samples are generated, unless a promise needs more."""

CHUNK = 16
"""Frames that are degraded at once: few enough to stay in the cache."""


class Purpose(IntEnum):
    """Part of each row's seed, so that no seed can make two purposes share a row."""

    SAMPLE = 0
    PROBES = 1
    QUANTISATION = 2
    DETECTOR = 3
    TUNING = 4
    CALIBRATION = 5
    EVALUATION = 6


@dataclass(frozen=True)
class Sample:
    """An encoder's `frame`, and the `truth` [K] behind it, which is NaN where a label is missing.

    Samples of one `clip` are dependent. `inputs` [S] are the encoder's side inputs.
    """

    frame: Pixels
    truth: Floats
    corruption: str
    view: str = GENERATED
    clip: str | None = None
    recording: str = ""
    inputs: Floats = field(default_factory=lambda: np.zeros(0, np.float32))

    @property
    def pixels(self) -> Pixels:
        return np.ascontiguousarray(self.frame[..., :3])

    @property
    def mask(self) -> Mask | None:
        return self.frame[..., 3] > 0 if self.frame[..., 3:].any() else None


class Source(Protocol):
    """Where rows come from. Rows for different purposes never overlap, except that probes,
    quantisation and the domain check's fit may share theirs."""

    def count(self, purpose: Purpose) -> int: ...

    def samples(self, purpose: Purpose) -> Iterator[Sample]: ...


def named_corruptions(names: Sequence[str], mask: bool) -> list[Corruption]:
    choices = [Corruption.named(name) for name in names]
    if not mask and (masking := [choice.name for choice in choices if choice.masks]):
        raise InputError(f"this bundle was trained without masks, so it cannot take {masking[0]}")
    return choices


def degraded(
    samples: Sequence[Sample],
    corruptions: Sequence[Corruption],
    camera: Collection[str],
    mask: bool,
    rng: np.random.Generator,
) -> list[Sample]:
    """Each sample under its own one of `corruptions`, and the `camera`'s variation."""
    frames = np.stack([sample.frame for sample in samples])
    groups = [
        (kind, np.flatnonzero([each == kind for each in corruptions])) for kind in dict.fromkeys(corruptions)
    ]
    frames = degrade(
        frames if frames[..., 3:].any() else frames[..., :3], groups, camera, NumpyDraws(rng), mask
    )
    return [
        replace(sample, frame=frame, corruption=corruption.name)
        for sample, frame, corruption in zip(samples, frames, corruptions, strict=True)
    ]
