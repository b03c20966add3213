"""The optimisers. Adam and Muon keep their rate in a tensor, so a CUDA graph can replay their steps."""

# torch documents its _foreach operators, which do a whole list in one kernel, but does not export them.
# pyright: reportPrivateImportUsage=false

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pytorch_optimizer
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .devices import compute_dtype
from .settings import Schedule

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Newton-Schulz coefficients, from Jordan et al. 2024


def orthogonalised(matrices: Tensor) -> Tensor:
    """[n, rows, columns] with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = _QUINTIC
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(compute_dtype())
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()


class Muon(Optimizer):
    """Orthogonalised momentum for matrices (Jordan et al. 2024), and Adam for vectors.

    A matrix's step is scaled to the size of Adam's (Liu et al. 2025), so that one rate serves both.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], rate: Tensor) -> None:
        groups = [{"params": [p for p in parameters if (p.ndim > 1) == matrix]} for matrix in (True, False)]
        super().__init__(groups, {"lr": rate})

    @torch.no_grad()
    def step(self) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        for group, find_updates in zip(self.param_groups, (self._matrices, self._vectors), strict=True):
            if weights := [p for p in group["params"] if p.grad is not None]:
                updates = find_updates(group, weights, [p.grad for p in weights])
                torch._foreach_mul_(updates, group["lr"])
                torch._foreach_sub_(weights, updates)

    def _averages(self, name: str, weights: list[Tensor]) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]

    def _matrices(self, _: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        momenta = self._averages("momentum_buffer", weights)
        torch._foreach_lerp_(momenta, gradients, 0.05)
        torch._foreach_lerp_(gradients, momenta, 0.95)  # Nesterov's look ahead
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for gradient in gradients:
            by_shape[gradient.shape].append(gradient)
        for alike in by_shape.values():
            matrices = orthogonalised(torch.stack(alike).flatten(2))
            matrices = matrices * (0.2 * math.sqrt(max(matrices.shape[1:])))
            torch._foreach_copy_(alike, matrices.unflatten(2, alike[0].shape[1:]).unbind())
        torch._foreach_add_(gradients, weights, alpha=0.05)  # decoupled weight decay
        return gradients

    def _vectors(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        count = group["step"] = torch.as_tensor(group.get("step", 0), device=weights[0].device).add_(1)
        means = self._averages("exp_avg", weights)
        squares = self._averages("exp_avg_sq", weights)
        torch._foreach_lerp_(means, gradients, 0.1)
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 0.05)
        sizes = torch._foreach_sqrt(squares)
        torch._foreach_add_(sizes, 1e-10)
        updates = list(torch._foreach_div(means, sizes))
        torch._foreach_mul_(updates, (1 - 0.95**count).sqrt() / (1 - 0.9**count))
        return updates


@torch.no_grad()
def move_towards(averages: list[Tensor], weights: list[Tensor], share: Tensor) -> None:
    gaps = torch._foreach_sub(weights, averages)
    torch._foreach_mul_(gaps, share)
    torch._foreach_add_(averages, gaps)


def make_optimizer(
    parameters: Iterable[nn.Parameter], schedule: Schedule, momentum: float = 0.9
) -> Optimizer:
    """`momentum` is Adam's first beta."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if schedule.optimizer == "soap":
        return pytorch_optimizer.SOAP(
            trained,
            schedule.rate,
            (0.95, 0.99),
            weight_decay=0,
            precondition_frequency=20,
            max_precondition_dim=512,
        )
    if schedule.optimizer == "ranger":
        # Without this option the library's first five steps go uphill.
        return pytorch_optimizer.Ranger(trained, schedule.rate, degenerated_to_sgd=True)
    rate = torch.tensor(schedule.rate, device=trained[0].device)
    if schedule.optimizer == "muon":
        return Muon(trained, rate)
    return torch.optim.Adam(trained, rate, betas=(momentum, 0.99), fused=True, capturable=rate.is_cuda)


def can_capture(optimizer: Optimizer) -> bool:
    return isinstance(optimizer.param_groups[0]["lr"], Tensor)


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if can_capture(optimizer):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def restore(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Take the saved averages and counts, and keep the settings that suit this device."""
    groups = zip(saved["param_groups"], optimizer.state_dict()["param_groups"], strict=True)
    optimizer.load_state_dict(saved | {"param_groups": [theirs | ours for theirs, ours in groups]})
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.ndim > 1 and value.shape == weight.shape:
                state[name] = torch.empty_like(weight).copy_(value)  # fused Adam needs the weight's strides
