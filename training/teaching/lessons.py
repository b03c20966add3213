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
from .kernel import components, kernel_ridge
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

    A frozen model adds its features: `pooled` [n, D], and on a `grid` [n, D, 3, 3]. With `mirror`,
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


def _grid(readings: Tensor) -> Tensor:
    """A frozen model's cells as [n, GRID, GRID, C]."""
    return readings[:, 1:].unflatten(1, (GRID, GRID))


def _symmetric(readings: Tensor) -> Tensor:
    """What a mirror leaves alone in a frozen model's readings. It is half as much to learn from few labels."""
    left, right = _grid(readings).chunk(2, 2)
    return torch.cat([readings[:, :1], ((left + right.flip(2)) / 2).flatten(1, 2)], 1)


def _features(readings: Tensor) -> tuple[Tensor, Tensor]:
    """The principal components that a student imitates: of the whole picture, and of cells like its own."""
    cells = _grid(readings).unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).mean((2, 4))
    pooled = torch.cat([readings[:, 0], cells.mean((1, 2))], 1)
    sample = slice(None, None, len(readings) // MOST_FITTED + 1)
    count = min(_COMPONENTS, readings.shape[2])
    return components(pooled[sample], count)(pooled), components(cells[sample], count)(cells).permute(
        0, 3, 1, 2
    )


@torch.no_grad()
def prepare_lessons(
    teacher: Teacher, encoder: Encoder, factors: Sequence[Factor], rows: Split, most: int, cache: Path
) -> Lessons | None:
    """Lessons on at `most` so many of the rows that may be trained on, or None if the teacher is no use."""
    labelled = spaced(rows.rows_of(Role.TRAIN), min(MOST_FITTED, most))
    tuning = spaced(rows.rows_of(Role.TUNE), _MOST_JUDGED)
    truth, inputs = labels_and_inputs(tuning)
    readings = read(teacher, labelled, cache, "The teacher reads labelled pictures")
    targets = encoder.warped(*labels_and_inputs(labelled))
    clips = np.array([row.clip for row in labelled])
    fitted = kernel_ridge(readings, targets, clips) if isinstance(teacher, FrozenModel) else None

    def tuning_errors(label: str, mirrored: bool) -> Tensor:
        found = read(teacher, tuning, cache, label, mirrored)
        points = encoder.unwarped(fitted(found), inputs) if fitted else found
        return (points - truth).abs().nanmean(0)

    blind = (encoder.unwarped(torch.zeros_like(truth), inputs) - truth).abs().nanmean(0)
    errors = tuning_errors("Trying the teacher", mirrored=False)
    useful = errors < _USEFUL * blind
    _report(factors, errors, blind, useful)
    if not useful.any():
        return None

    # Only a teacher that can see every label can tell that a mirror leaves it alone. A side input has no mirror.
    mirror = bool(useful.all()) and not rows.inputs
    if mirror:
        loss = tuning_errors("Trying a mirror", mirrored=True) - errors
        mirror = bool((loss < _MIRROR_LOSS * (blind - errors)).all())
        verdict = "leaves the labels alone, so it is used" if mirror else "changes a label, so it is not used"
        log.info("Mirroring %s", verdict)

    unlabelled = spaced(rows.unlabelled, most - len(labelled))
    if len(unlabelled) < len(rows.unlabelled):
        counts = f"{len(unlabelled):,}", f"{len(rows.unlabelled):,}"
        log.info("Teaching on %s of the %s unlabelled pictures: raise encoder.taught for more", *counts)
    if unlabelled:
        others = read(teacher, unlabelled, cache, "The teacher reads unlabelled pictures")
        readings = torch.cat([readings, others])
    taught = [*labelled, *unlabelled]
    if fitted is None:
        values = encoder.warped(readings, labels_and_inputs(taught)[1])
        return Lessons(taught, values.where(useful, torch.nan), mirror)
    if mirror:
        halved = _symmetric(readings)
        values = kernel_ridge(halved[: len(labelled)], targets, clips)(halved)
    else:
        values = fitted(readings)
    return Lessons(taught, values.where(useful, torch.nan), mirror, *_features(readings))
