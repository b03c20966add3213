"""The heads through which an encoder takes its lessons. They are dropped, or folded in, after training."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.dataset import Row
from ..loops.losses import factor_loss, masked_mean
from ..networks.encoder import Estimate
from ..networks.spec import EncoderSpec
from .lessons import Lessons

_VALUE_WEIGHT = 0.35
_FEATURE_WEIGHT = 0.25


def _padded(table: Tensor) -> Tensor:
    """With a last row of NaN, for the rows that have no lesson."""
    return nn.Buffer(torch.cat([table, torch.full_like(table[:1], torch.nan)]), persistent=False)


class StudentHeads(nn.Module):
    """The teacher's values have a `point` head of their own, so a poor teacher cannot bend the labels' head."""

    def __init__(self, spec: EncoderSpec, lessons: Lessons, rows: Sequence[Row]) -> None:
        """Batches number their pictures by their places in `rows`."""
        super().__init__()
        places = {row: place for place, row in enumerate(lessons.rows)}
        self.places = nn.Buffer(
            torch.tensor([places.get(row, len(places)) for row in rows]), persistent=False
        )
        self.values = _padded(lessons.values)
        self.point = nn.Linear(spec.features, len(spec.channels))
        self.imitates = lessons.pooled is not None
        if lessons.pooled is not None and lessons.grid is not None:
            self.pooled = _padded(lessons.pooled)
            self.grid = _padded(lessons.grid)
            self.to_pooled = nn.Linear(spec.features, self.pooled.shape[1])
            self.to_grid = nn.Conv2d(spec.maps[1], self.grid.shape[1], 1)

    def loss(self, estimate: Estimate, numbers: Tensor, mirrored: Tensor | None) -> Tensor:
        """`numbers` [n] are the batch's rows, and `mirrored` [n, 1, 1, 1] says which of them were flipped."""
        places = self.places[numbers]
        loss = _VALUE_WEIGHT * masked_mean(F.l1_loss, self.point(estimate.features), self.values[places])
        if not self.imitates:
            return loss
        grid = self.grid[places].float()
        if mirrored is not None:
            grid = grid.flip(3).where(mirrored, grid)
        guess = self.to_grid(F.adaptive_avg_pool2d(estimate.grid, (grid.shape[2], grid.shape[3])))
        pooled = masked_mean(F.mse_loss, self.to_pooled(estimate.features), self.pooled[places].float())
        return loss + _FEATURE_WEIGHT * (pooled + masked_mean(F.mse_loss, guess, grid))

    def spread_loss(self, estimate: Estimate, numbers: Tensor, alpha: float) -> Tensor:
        """The labels' loss, with the teacher's values for labels and this head's points."""
        around = estimate._replace(point=self.point(estimate.features))
        return factor_loss(around, self.values[self.places[numbers]], alpha, None)
