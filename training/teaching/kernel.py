"""What is fitted to a frozen model's features, in closed form: the labels, and a few principal components."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...calibration.head.ridge import folds

_BANDWIDTH = 3.0  # of the Gaussian kernel, where two rows' mean squared distance is 2
_PENALTIES = (0.01, 0.05, 0.2, 1.0)
_FOLDS = 5
_CHUNK = 1024

Fitted = Callable[[Tensor], Tensor]


def _standardiser(features: Tensor) -> Fitted:
    deviation, mean = torch.std_mean(features.float(), 0)
    deviation = deviation + 1e-3 * deviation.mean() + 1e-12
    return lambda rows: (rows.float() - mean) / deviation


def _solve(gram: Tensor, targets: Tensor, penalty: float) -> Tensor:
    return torch.cholesky_solve(targets, torch.linalg.cholesky(gram + penalty * torch.eye(len(gram))))


def _fit_factor(gram: Tensor, warped: Tensor, clips: NDArray[np.str_]) -> tuple[Tensor, Tensor, bool]:
    """Dual weights, the mean, and whether they are for the labels' own scale and not the warped one."""
    targets = torch.stack([warped, warped.sinh()], 1)
    means = targets.mean(0)
    errors = torch.zeros(len(_PENALTIES), 2)
    for held in map(torch.from_numpy, folds(clips, _FOLDS)):
        others = gram[~held][:, ~held]
        for i, penalty in enumerate(_PENALTIES):
            guess = gram[held][:, ~held] @ _solve(others, targets[~held] - means, penalty) + means
            guess[:, 1] = guess[:, 1].asinh()
            errors[i] += (guess - warped[held, None]).abs().sum(0)
    best, column = divmod(int(errors.argmin()), 2)
    return _solve(gram, targets - means, _PENALTIES[best])[:, column], means[column], column == 1


def kernel_ridge(readings: Tensor, warped: Tensor, clips: NDArray[np.str_]) -> Fitted:
    """Kernel ridge regression from `readings` [n, ...] to `warped` labels [n, K], which may have NaN.

    Each factor's penalty and scale are chosen on held-out `clips` [n].
    """
    standardised = _standardiser(readings.flatten(1))
    support = standardised(readings.flatten(1))

    def kernel(rows: Tensor) -> Tensor:
        distances = torch.cdist(standardised(rows.flatten(1)), support).square() / support.shape[1]
        return (-distances / _BANDWIDTH).exp()

    gram = kernel(readings)
    weights = torch.zeros_like(warped)
    means = torch.full(warped.shape[1:], torch.nan)
    linear = torch.zeros(warped.shape[1:], dtype=torch.bool)
    for k, known in enumerate(~warped.isnan().T):
        if known.any():
            fit = _fit_factor(gram[known][:, known], warped[known, k], clips[known.numpy()])
            weights[known, k], means[k], linear[k] = fit

    def predict(rows: Tensor) -> Tensor:
        guess = torch.cat([kernel(part) @ weights for part in rows.split(_CHUNK)]) + means
        return guess.asinh().where(linear, guess)

    return predict


def components(features: Tensor, count: int) -> Fitted:
    """[..., C] -> the leading principal components of `features`, with a mean square of 1.

    They are half whitened, so that the first few do not take all of a student's attention.
    """
    standardised = _standardiser(features.flatten(0, -2))
    rows = standardised(features.flatten(0, -2))
    variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    variances = variances[-count:].clamp(min=1e-4)
    basis = directions[:, -count:] / variances**0.25 / variances.sqrt().mean().sqrt()
    return lambda each: torch.cat([(standardised(part) @ basis).half() for part in each.split(_CHUNK)])
