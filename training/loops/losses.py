"""The encoder's losses in style space."""

import torch
from torch import Tensor

from ..networks.encoder import Encoder, Estimate


def pinball(quantile: Tensor, truth: Tensor, level: float) -> Tensor:
    """Elementwise loss whose minimiser is the `level` quantile of the truth."""
    error = truth - quantile
    return torch.maximum(level * error, (level - 1) * error)


def style_loss(encoder: Encoder, estimate: Estimate, styles: Tensor, alpha: float, balance: bool) -> Tensor:
    """L1 on every style that varies, and pinball on the factors, all in standard deviations.

    `balance` reweights both, which leaves each conditional median and quantile where it is. L1's
    gradient does not shrink with its error, so styles that are already learnt would drown faint
    ones; and rows that hide everything have little to teach.
    """
    varying = encoder.deviation > 0
    truth = (styles - encoder.mean) / encoder.deviation.where(varying, 1)  # [n, D]
    errors = (encoder.point(estimate.features) - truth).abs() * varying
    truth = truth[:, encoder.channels]  # [n, K]
    ends = pinball(estimate.point - estimate.below, truth, alpha / 2)
    ends = ends + pinball(estimate.point + estimate.above, truth, 1 - alpha / 2)
    if balance:
        rows = (estimate.below + estimate.above).detach().mean(1, keepdim=True).rsqrt()
        faint = errors.detach().mean(0)
        weights = rows / rows.mean() * faint / faint[varying].mean()  # [n, D]
        errors, ends = errors * weights, ends * weights[:, encoder.channels]
    return errors[:, varying].mean() + ends.mean()
