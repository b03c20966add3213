"""Side inputs in the encoder: a linear model that the picture only corrects."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ...calibration.head.ridge import ridge, unit_scales
from ...calibration.head.terms import Terms
from ...runtime.guarantee.intervals import Floats
from .spec import EncoderSpec

_LEAST_SIZE = 1e-4
_NOISE = 0.3  # of the mean error, added to each before its logarithm: one near zero is only luck


def log_aspect(inputs: Tensor) -> Tensor:
    """[n, 1]: the logarithm of a box's height over its width, both as shares of the frame."""
    width, height = inputs[:, 2:4].clamp(min=_LEAST_SIZE).log().split(1, 1)
    return height - width


class LinearFit(NamedTuple):
    """One label, or its `log`, from side inputs alone.

    `weights` [T, 2] and `bias` [2] give its centre, and the logarithm of the size of its errors, which in
    training stayed within `limits` [2]. `error` is the mean held-out error in the label's unit.
    """

    log: bool
    weights: Floats
    bias: tuple[float, float]
    limits: tuple[float, float]
    error: float


def _fit(terms: Floats, labels: Floats, clips: NDArray[np.str_], log: bool) -> LinearFit:
    target = np.log(labels) if log else labels
    centre = ridge(terms, target, clips)
    errors = np.abs(target - centre.held_out)
    size = ridge(terms, np.log(errors + _NOISE * errors.mean() + 1e-6 * target.std()), clips)
    sizes = terms @ size.weights + size.bias
    error = np.abs(labels - np.exp(centre.held_out)).mean() if log else errors.mean()
    weights = np.stack([centre.weights, size.weights], 1)
    return LinearFit(log, weights, (centre.bias, size.bias), (sizes.min(), sizes.max()), float(error))


def fit_linear(terms: Floats, labels: Floats, clips: NDArray[np.str_]) -> LinearFit:
    """`labels` [n] may have NaN. Positive ones are fitted as logarithms if that errs less on held-out clips."""
    known = ~np.isnan(labels)
    labels = labels[known].astype(float)
    choices = (False, True) if labels.min() > 0 else (False,)
    return min((_fit(terms[known], labels, clips[known], log) for log in choices), key=lambda fit: fit.error)


class SidePath(nn.Module):
    """Reads side inputs [n, S] as their `Terms`. The linear model is fitted in closed form, and never trained."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        terms = Terms.of(spec.side_inputs)
        count = len(terms.offset)
        factors = len(spec.channels)
        self.mixing = nn.Buffer(torch.tensor(terms.mixing).float().contiguous())
        self.offset = nn.Buffer(torch.tensor(terms.offset).float())
        self.floor = nn.Buffer(torch.tensor(terms.floor).float())
        self.logs = terms.logs
        # Inputs that are far out of domain must still give finite outputs.
        self.allowed = nn.Buffer(torch.tensor(terms.limits).float().contiguous())
        self.centre = nn.Buffer(torch.zeros(count))
        self.scales = nn.Buffer(torch.ones(count))
        self.weights = nn.Buffer(torch.zeros(count, 2 * factors))
        self.bias = nn.Buffer(torch.zeros(2 * factors))
        self.limits = nn.Buffer(torch.zeros(2, factors))
        self.hidden = nn.Linear(count, spec.features, bias=False)

    def adopt(self, terms: Floats, fits: list[LinearFit]) -> None:
        """Take each factor's fit to the training rows' `terms` [n, T]."""
        self.centre[:] = torch.tensor(terms.mean(0))
        self.scales[:] = torch.tensor(unit_scales(terms))
        self.weights[:] = torch.tensor(np.stack([fit.weights for fit in fits], 2)).flatten(1)
        self.bias[:] = torch.tensor([fit.bias for fit in fits]).T.flatten()
        self.limits[:] = torch.tensor([fit.limits for fit in fits]).T

    def _terms(self, inputs: Tensor | None) -> Tensor:
        assert inputs is not None, "this encoder reads side inputs"
        inputs = inputs.maximum(self.allowed[0]).minimum(self.allowed[1])
        terms = (inputs @ self.mixing + self.offset).maximum(self.floor)
        if not self.logs:
            return terms
        return torch.cat([terms[:, : self.logs].log(), terms[:, self.logs :]], 1)

    def expected(self, inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each factor's centre, and the size of its errors. [n, K] each."""
        centre, size = (self._terms(inputs) @ self.weights + self.bias).chunk(2, 1)
        return centre, size.maximum(self.limits[0]).minimum(self.limits[1]).exp()

    def forward(self, inputs: Tensor | None) -> Tensor:
        """[n, F], to add to the picture's features so that the two can interact."""
        return self.hidden((self._terms(inputs) - self.centre) * self.scales)
