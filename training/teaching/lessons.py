"""What a teacher has to teach, and whether the tuning rows say that it is worth learning."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...data.dataset import Role, Row
from ...data.split import Split
from ...runtime.bundle.factors import Factor
from ..networks.encoder import Encoder
from .kernel import Fitted, components, kernel_ridge
from .teachers import GRID, FrozenModel, Teacher, read

MOST_FITTED = 4000
"""Labelled rows that a frozen model learns from. Its fit takes time in their cube."""

_MOST_JUDGED = 512
_COMPONENTS = 128
_USEFUL = 0.9  # a teacher must err less than this share of a guess that ignores the picture
_MIRROR_LOSS = 0.15  # the share of its advantage over that guess that it may lose on mirrored pictures
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lessons:
    """A teacher's warped `values` [n, K] for some `rows`, with NaN for a factor that it cannot teach.

    A frozen model adds its features: `pooled` [n, D], and on a `grid` [n, D, GRID, GRID]. With `mirror`,
    a mirrored picture has the same labels.
    """

    rows: Sequence[Row]
    values: Tensor
    mirror: bool
    pooled: Tensor | None = None
    grid: Tensor | None = None


def spaced(rows: Sequence[Row], most: int) -> list[Row]:
    """At most so many, evenly spaced and in order."""
    return [rows[i] for i in np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)]


def labels_and_inputs(rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """[n, K] and [n, S]."""
    labels = torch.from_numpy(np.stack([row.truth for row in rows]))
    return labels.float(), torch.from_numpy(np.stack([row.inputs for row in rows])).float()


def _report(factors: Sequence[Factor], errors: Tensor, blind: Tensor, useful: Tensor) -> None:
    for factor, error, guessed, teaches in zip(factors, errors.tolist(), blind.tolist(), useful, strict=True):
        if not np.isnan(error):
            unit = f" {factor.unit}".rstrip()
            message = (
                "The teacher's mean error in %s is %.3g%s on tuning rows, and %.3g without the picture%s"
            )
            log.info(
                message, factor.name, error, unit, guessed, "" if teaches else ": it will not teach that"
            )


@torch.no_grad()
def prepare_lessons(
    teacher: Teacher, encoder: Encoder, factors: Sequence[Factor], rows: Split, most: int, cache: Path
) -> Lessons | None:
    """Lessons on at `most` so many of the rows that may be trained on, or None if the teacher is no use."""
    labelled = spaced(rows.rows_of(Role.TRAIN), min(MOST_FITTED, most))
    tuning = spaced(rows.rows_of(Role.TUNE), _MOST_JUDGED)
    readings = read(teacher, labelled, cache, "The teacher reads labelled pictures")
    fitted: Fitted | None = None
    if isinstance(teacher, FrozenModel):
        clips = np.array([row.clip for row in labelled])
        fitted = kernel_ridge(readings, encoder.warped(*labels_and_inputs(labelled)), clips)

    def values(readings: Tensor, rows: Sequence[Row]) -> Tensor:
        return fitted(readings) if fitted else encoder.warped(readings, labels_and_inputs(rows)[1])

    truth, inputs = labels_and_inputs(tuning)

    def tuning_errors(guess: Tensor) -> Tensor:
        return (encoder.unwarped(guess, inputs) - truth).abs().nanmean(0)

    blind = tuning_errors(torch.zeros_like(truth))
    errors = tuning_errors(values(read(teacher, tuning, cache, "Trying the teacher"), tuning))
    useful = errors < _USEFUL * blind
    _report(factors, errors, blind, useful)
    if not useful.any():
        return None

    # Only a teacher that can see every label can tell that a mirror leaves it alone. A side input has no mirror.
    mirror = bool(useful.all()) and not rows.inputs
    if mirror:
        mirrored = tuning_errors(values(read(teacher, tuning, cache, "Trying a mirror", True), tuning))
        mirror = bool((mirrored - errors < _MIRROR_LOSS * (blind - errors)).all())
        log.info(
            "Mirroring %s",
            "leaves the labels alone, so it is used" if mirror else "changes a label, so it is not used",
        )

    unlabelled = spaced(rows.unlabelled, most - len(labelled))
    if len(unlabelled) < len(rows.unlabelled):
        counts = f"{len(unlabelled):,}", f"{len(rows.unlabelled):,}"
        log.info("Teaching on %s of the %s unlabelled pictures: raise encoder.taught for more", *counts)
    if unlabelled:
        readings = torch.cat(
            [readings, read(teacher, unlabelled, cache, "The teacher reads unlabelled pictures")]
        )
    taught = [*labelled, *unlabelled]
    guesses = values(readings, taught).where(useful, torch.nan)
    if fitted is None:
        return Lessons(taught, guesses, mirror)
    sample = slice(None, None, len(readings) // MOST_FITTED + 1)
    pooled = torch.cat([readings[:, 0], readings[:, 1:].mean(1)], 1)
    cells = readings[:, 1:]
    count = min(_COMPONENTS, readings.shape[2])
    grid = components(cells[sample], count)(cells).mT.unflatten(2, (GRID, GRID))
    return Lessons(taught, guesses, mirror, components(pooled[sample], count)(pooled), grid)
