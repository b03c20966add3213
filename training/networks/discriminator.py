"""StyleGAN2's residual discriminator (Karras et al. 2020)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .kernels import PLAIN, Kernels
from .stylegan import GAIN, SLOPE, Dense


class _Conv(nn.Module):
    """A convolution with an equalised learning rate."""

    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.gain = GAIN / math.sqrt(inputs * size**2)

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        return kernels.convolve(x, (self.weight * self.gain).to(x.dtype), self.bias.to(x.dtype))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = _Conv(inputs, inputs, 3)
        self.second = _Conv(inputs, outputs, 3)
        self.skip = _Conv(inputs, outputs, 1)

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        y = F.avg_pool2d(F.leaky_relu(self.first(x, kernels), SLOPE), 2)
        y = F.leaky_relu(self.second(y, kernels), SLOPE)
        return y / GAIN + self.skip(F.avg_pool2d(x, 2), kernels) / 2


class Discriminator(nn.Module):
    """The batch's standard deviation is one more channel at 4 px. `channels` are the generator's."""

    def __init__(self, channels: tuple[int, ...]) -> None:
        super().__init__()
        widths = channels[::-1]
        self.stem = _Conv(3, widths[0], 1)
        self.blocks = nn.ModuleList(map(_Block, widths, widths[1:]))
        self.last = _Conv(widths[-1] + 1, widths[-1], 3)
        self.hidden = Dense(16 * widths[-1], widths[-1])
        self.score = Dense(widths[-1], 1)

    def forward(self, images: Tensor, dtype: torch.dtype = torch.float32, kernels: Kernels = PLAIN) -> Tensor:
        """[n, 3, H, W] in [-1, 1] -> [n, 1], higher for pictures that look real."""
        x = F.leaky_relu(self.stem(images.to(dtype, memory_format=torch.channels_last), kernels), SLOPE)
        for block in self.blocks:
            x = block(x, kernels)
        spread = (x.float().var(0, correction=0) + 1e-8).sqrt().mean().to(x.dtype)
        x = F.leaky_relu(self.last(torch.cat([x, spread.expand(len(x), 1, 4, 4)], 1), kernels), SLOPE)
        return self.score(F.leaky_relu(self.hidden(x.float().flatten(1)), SLOPE) * GAIN)
