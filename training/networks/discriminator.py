"""StyleGAN2's residual discriminator (Karras et al. 2020)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .stylegan import GAIN, SLOPE, Dense


class _Conv(nn.Module):
    """A convolution with an equalised learning rate."""

    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * (GAIN / math.sqrt(self.weight[0].numel()))
        return F.conv2d(x, weight.to(x.dtype), self.bias.to(x.dtype), padding=self.weight.shape[-1] // 2)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second, self.skip = (
            _Conv(inputs, inputs, 3),
            _Conv(inputs, outputs, 3),
            _Conv(inputs, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = F.leaky_relu(self.second(F.avg_pool2d(F.leaky_relu(self.first(x), SLOPE), 2)), SLOPE)
        return y / GAIN + self.skip(F.avg_pool2d(x, 2)) / 2


class Discriminator(nn.Module):
    """Residual, with the batch's standard deviation as one more channel at 4 px."""

    def __init__(self, channels: tuple[int, ...]) -> None:
        super().__init__()
        widths = channels[::-1]
        self.stem = _Conv(3, widths[0], 1)
        self.blocks = nn.Sequential(*map(_Block, widths, widths[1:]))
        self.last = _Conv(widths[-1] + 1, widths[-1], 3)
        self.hidden, self.score = Dense(16 * widths[-1], widths[-1]), Dense(widths[-1], 1)

    def forward(self, images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        x = images.to(dtype, memory_format=torch.channels_last)
        x = self.blocks(F.leaky_relu(self.stem(x), SLOPE))
        spread = (x.float().var(0, correction=0) + 1e-8).sqrt().mean().to(x.dtype)
        x = F.leaky_relu(self.last(torch.cat([x, spread.expand(len(x), 1, 4, 4)], 1)), SLOPE)
        return self.score(F.leaky_relu(self.hidden(x.float().flatten(1)), SLOPE) * GAIN)
