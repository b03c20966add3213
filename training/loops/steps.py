"""What a training step is made of: a descent on a loss, and its replay as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .optimisers import make_optimizer
from .settings import Schedule

Step = Callable[[], Tensor]
"""Returns a loss. So that a CUDA graph can replay it, it launches the same operations at every call:
it draws from torch's generator on the device, copies nothing from the host, reads nothing back, and
changes its state only in place."""

_WARM_UP = 3


class _Objective(nn.Module):
    """Weights whose forward pass is any loss of them, from which DDP learns the ones that it uses."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, loss: Step) -> Tensor:
        return loss()


class Descent:
    """A network's optimiser. Under torchrun, DDP averages the gradients of all the processes."""

    def __init__(self, network: nn.Module, schedule: Schedule, momentum: float = 0.9) -> None:
        self._weights = [weight for weight in network.parameters() if weight.requires_grad]
        self.optimizer = make_optimizer(self._weights, schedule, momentum)
        self._objective: nn.Module = _Objective(self._weights)
        if dist.is_initialized():
            self._objective = DistributedDataParallel(self._objective, find_unused_parameters=True)

    def __call__(self, loss: Step) -> Tensor:
        """Take one step down `loss()`, and return its value."""
        self.optimizer.zero_grad()
        value = self._objective(loss)
        value.backward(inputs=self._weights)
        self.optimizer.step()
        return value.detach()


class Replayed:
    """A step that runs plainly while kernels are compiled and tuned and state is made, and then as a graph.

    All of a stage's steps share one `stream`, which cannot be the default one.
    """

    def __init__(self, step: Step, stream: torch.cuda.Stream) -> None:
        self._step = step
        self._stream = stream
        self._calls = 0
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self) -> Tensor:
        self._calls += 1
        if self._calls <= _WARM_UP:
            return self._step()
        if self._calls == _WARM_UP + 1:
            with torch.cuda.graph(self._graph, stream=self._stream):  # records, and runs nothing
                self._loss = self._step()
        self._graph.replay()
        return self._loss
