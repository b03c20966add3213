"""What a command needs of its rows, and the refusal when they are too few."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..runtime.errors import CalibrationError, InputError
from .dataset import Dataset, Role
from .shares import Clip

Use = Literal["train", "generator", "wrap", "calibrate", "evaluate"]

LEAST_HELD_BACK = 10
"""Clips that the domain check needs for its fit, and as many again for its limit."""
LEAST_TRAINING = 2 * LEAST_HELD_BACK
TEST_SHARE = 0.15
SPARE = 1.2
"""More rows than a promise needs are set aside, since the domain check will flag some."""


@dataclass(frozen=True)
class Needs:
    """`use` is what new rows are for: to `train` an encoder or a `generator`, to `wrap` a model that is
    trained already, or to `calibrate` or `evaluate` a bundle.

    The promise needs so many independent `rows`, or so many `clips`, with a label for `each_factor` or
    for any. With `hold_back`, some rows fit the domain check and tune. `by_recording` lets the
    recording be the unit, if there are enough. `unseen` is the user's word that
    a wrapped model trained on none of them, and `own_folder` says that they are where a run was trained from.
    """

    use: Use
    rows: int = 0
    clips: int = 0
    each_factor: bool = True
    hold_back: bool = True
    by_recording: bool = True
    unseen: bool = False
    own_folder: bool = False
    seed: int = 0

    @property
    def trains(self) -> bool:
        return self.use in ("train", "generator")

    @property
    def learns(self) -> bool:
        """Whether the rows that train and tune shape the model, and not only its domain check."""
        return self.trains or self.use == "wrap"

    @property
    def recordings(self) -> int:
        """How many must calibrate for the recording to be the unit, or 0 if it cannot be."""
        return math.ceil(SPARE * self.clips) if self.by_recording else 0

    def calibrating(self, in_clips: bool) -> int:
        """The fewest clips that may calibrate. Before training, that includes some to spare."""
        least = self.clips if in_clips else self.rows
        return math.ceil(SPARE * least) if self.trains else least

    def counts(self, clip: Clip) -> bool:
        """Whether a clip has a label, or needs none."""
        return not clip.labels.size or bool(clip.labels.any())


def _labelled(dataset: Dataset, clips: Sequence[Clip]) -> dict[str, int]:
    """For each factor, how many of the clips have its label."""
    if not dataset.factors:
        return {"": len(clips)}
    counts = np.array([clip.labels for clip in clips], bool).reshape(-1, len(dataset.factors)).sum(0)
    return dict(zip(dataset.factors, counts.tolist(), strict=True))


def check_enough(dataset: Dataset, clips: Sequence[Clip], in_clips: bool, needs: Needs) -> None:
    needed = needs.calibrating(in_clips)
    wanted = {Role.CALIBRATE: needed}
    if needs.use == "train":
        wanted |= {Role.TUNE: 1, Role.TRAIN: LEAST_TRAINING}
    noun = "clips" if in_clips else "rows"
    advice = "add some, or cut long drives with --clip-frames N" if in_clips else "add some"
    for role, least in wanted.items():
        counts = _labelled(dataset, [clip for clip in clips if clip.role is role])
        choose = min if needs.each_factor else max
        name = choose(counts, key=counts.__getitem__)
        if counts[name] >= least:
            continue
        found = f"{noun} with a label for {name}" if name else noun
        if needs.use == "train":
            total = math.ceil((needed + LEAST_HELD_BACK + LEAST_TRAINING) / (1 - TEST_SHARE)) + 1
            raise InputError(
                f"{dataset.place} has {_labelled(dataset, clips)[name]} {found}, which leaves {counts[name]} to "
                f"{role.name.lower()} where {least} are needed. It takes at least {total} in all, and ten times "
                f"that for narrow intervals: {advice}"
            )
        others = len(clips) - Counter(clip.role for clip in clips)[role]
        raise CalibrationError(
            f"{dataset.place} has {counts[name]} {found} to calibrate on, which are too few: this promise needs at "
            f"least {least}, besides the {others} that train, fit the domain check or test. Raise alpha, or {advice}"
        )
