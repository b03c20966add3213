"""The encoder's losses, in standardised units."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..networks.encoder import Estimate

_POINT_WEIGHT = 0.25  # beside the two pinball losses, whose slopes are mostly alpha / 2


def pinball(quantile: Tensor, truth: Tensor, level: float) -> Tensor:
    """Elementwise loss whose minimiser is the `level` quantile of the truth."""
    error = truth - quantile
    return torch.maximum(level * error, (level - 1) * error)


def _mean(losses: Tensor, weights: Tensor) -> Tensor:
    return (losses * weights).sum() / weights.expand_as(losses).sum().clamp(min=1e-6)


def masked_mean(loss: Callable[..., Tensor], guess: Tensor, target: Tensor) -> Tensor:
    """One of torch's elementwise losses, over the targets that are not NaN."""
    return _mean(loss(guess, target.nan_to_num(), reduction="none"), ~target.isnan())


def row_weights(estimate: Estimate) -> Tensor:
    """[n, 1]: more for rows that show much, since those that hide everything have little to teach."""
    return (estimate.below + estimate.above).detach().mean(1, keepdim=True).rsqrt()


def _weights(errors: Tensor, counted: Tensor, rows: Tensor | None) -> Tensor:
    """With `rows`, also favour the columns that are not yet learnt: L1's gradient does not shrink with its
    error, so the others would drown them. Neither weight moves a conditional median or quantile."""
    return counted if rows is None else counted * rows * errors.detach().mean(0)


def style_loss(guess: Tensor, truth: Tensor, varying: Tensor, rows: Tensor | None) -> Tensor:
    """L1 on the styles [n, D] that are `varying` [D]."""
    errors = (guess - truth).abs()
    return _mean(errors, _weights(errors, varying, rows))


def factor_loss(estimate: Estimate, truth: Tensor, alpha: float, rows: Tensor | None) -> Tensor:
    """L1 on the points, and pinball on both ends. `truth` [n, K] is NaN where a label is missing."""
    known = ~truth.isnan()
    truth = truth.nan_to_num()
    errors = (estimate.point - truth).abs()
    ends = pinball(estimate.point - estimate.below, truth, alpha / 2)
    ends = ends + pinball(estimate.point + estimate.above, truth, 1 - alpha / 2)
    return _mean(ends + _POINT_WEIGHT * errors, _weights(errors * known, known, rows))
