"""The quantile encoder: a ResNet (He et al. 2016) from a degraded frame to styles and intervals."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_BLOCKS = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}
_HEAD_INPUTS = 512
STRIDE = 32
_TIES = 0.01
"""The least spread of a label. Where many are equal it would vanish, and no lambda could widen it."""


@dataclass(frozen=True)
class EncoderSpec:
    """The encoder estimates `style_dim` styles, and then each factor that is no style. `channels` are
    the factors' places among those. `mask` adds a fourth input channel, and `labels` says that the
    factors are a user's, whose distribution may be of any shape.

    The `resnet` stem is the usual 7x7 convolution and pooling; `patch` is one 4x4 convolution.
    """

    width: int
    height: int
    style_dim: int
    channels: tuple[int, ...]
    depth: int = 18
    widths: tuple[int, ...] = (64, 128, 256, 512)
    stem: str = "resnet"
    features: int = 512
    mask: bool = False
    labels: bool = False

    @property
    def outputs(self) -> int:
        return max(self.style_dim, max(self.channels) + 1)

    @property
    def cells(self) -> int:
        """Of the last feature map. The patch stem drops what is left over after whole patches."""
        sides = (side // 4 * 4 if self.stem == "patch" else side for side in (self.width, self.height))
        return math.prod(-(-side // STRIDE) for side in sides)

    @property
    def summary(self) -> int:
        return self.widths[1] * (4 if self.depth == 50 else 1)


class Estimate(NamedTuple):
    """Standardised outputs for the K factors, [n, K] each, and the [n, F] features behind them.

    `summary` [n, G] is the second stage's mean activation, for the domain check. Later layers have
    learnt to ignore all but the factors, and so map a blank frame among the familiar ones.
    """

    point: Tensor
    below: Tensor
    above: Tensor
    features: Tensor
    summary: Tensor


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)


class Block(nn.Module):
    """A residual block. Names follow the usual ResNet files, so ImageNet weights load by name."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = width * 4 if bottleneck else width
        convs = (
            [_conv(inputs, width, 1), _conv(width, width, 3, stride), _conv(width, self.outputs, 1)]
            if bottleneck
            else [_conv(inputs, width, 3, stride), _conv(width, width, 3)]
        )
        self.depth = len(convs)
        for i, conv in enumerate(convs, 1):
            self.add_module(f"conv{i}", conv)
            self.add_module(f"bn{i}", nn.BatchNorm2d(conv.out_channels))
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(
                _conv(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs)
            )

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for i in range(1, self.depth + 1):
            y = self.get_submodule(f"bn{i}")(self.get_submodule(f"conv{i}")(y))
            y = F.relu(y + self.downsample(x) if i == self.depth else y)
        return y


class Backbone(nn.Module):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        inputs, width = 3 + spec.mask, spec.widths[0]
        patch = spec.stem == "patch"
        self.conv1 = nn.Conv2d(inputs, width, 4, 4, bias=False) if patch else _conv(inputs, width, 7, 2)
        self.bn1 = nn.BatchNorm2d(width)
        self.pool = nn.Identity() if patch else nn.MaxPool2d(3, 2, 1)
        self.outputs = width
        for stage, (count, width) in enumerate(zip(_BLOCKS[spec.depth], spec.widths, strict=True)):
            blocks = nn.Sequential()
            for i in range(count):
                block = Block(self.outputs, width, 2 if stage and not i else 1, spec.depth == 50)
                blocks.append(block)
                self.outputs = block.outputs
            self.add_module(f"layer{stage + 1}", blocks)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The second stage's output, and the last one's."""
        stages = [self.pool(F.relu(self.bn1(self.conv1(x))))]
        for stage in range(1, 5):
            stages.append(self.get_submodule(f"layer{stage}")(stages[-1]))
        return stages[2], stages[4]


class Encoder(nn.Module):
    """Reads uint8 frames [n, H, W, C] as they are: the first batch norm does the normalising.

    Every head is linear in one feature vector, so serving can skip the full style vector until a
    picture is asked for. The head keeps the grid's layout, since pooling would discard position.
    """

    mean: Tensor
    deviation: Tensor
    channels: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec
        cells = spec.cells
        narrow = max(_HEAD_INPUTS // cells, 32)
        self.backbone = Backbone(spec)
        self.squeeze = nn.Conv2d(self.backbone.outputs, narrow, 1)
        self.hidden = nn.Linear(narrow * cells, spec.features)
        self.point = nn.Linear(spec.features, spec.outputs)
        self.spread = nn.Linear(spec.features, 2 * len(spec.channels))
        self.register_buffer("mean", torch.zeros(spec.outputs))
        self.register_buffer("deviation", torch.ones(spec.outputs))
        self.register_buffer("channels", torch.tensor(spec.channels), persistent=False)

    def forward(self, frames: Tensor, dtype: torch.dtype | None = None) -> Estimate:
        """The backbone runs in its weights' type, or under autocast to `dtype`. Heads stay in fp32."""
        x = frames.to(self.backbone.conv1.weight.dtype).permute(0, 3, 1, 2)
        if dtype in (None, torch.float32):
            middle, x = self.backbone(x)
        else:
            with torch.autocast(x.device.type, dtype):
                middle, x = self.backbone(x)
        x = F.leaky_relu(self.squeeze(x.float()), 0.2)
        features = F.leaky_relu(self.hidden(x.flatten(1)), 0.2)
        point = F.linear(features, self.point.weight[self.channels], self.point.bias[self.channels])
        # Positive distances from the point, so quantiles cannot cross.
        spreads = self.spread(features).clamp(-8, 3).exp()
        below, above = (spreads + _TIES if self.spec.labels else spreads).chunk(2, 1)
        return Estimate(point, below, above, features, middle.float().mean((2, 3)))

    def styles(self, features: Tensor) -> Tensor:
        """[n, F] -> the best guess at all styles, [n, D]."""
        return (self.point(features) * self.deviation + self.mean)[:, : self.spec.style_dim]

    def standardised(self, targets: Tensor) -> Tensor:
        """For the first of the targets, or all."""
        mean, deviation = self.mean[: targets.shape[1]], self.deviation[: targets.shape[1]]
        return (targets - mean) / deviation.where(deviation > 0, 1)

    def warped(self, labels: Tensor) -> Tensor:
        """[n, K] labels as the encoder estimates them. This draws long tails in, and keeps every quantile."""
        return ((labels - self.mean[self.channels]) / self.deviation[self.channels]).asinh()

    def unwarped(self, estimates: Tensor) -> Tensor:
        """Points or ends in standardised units."""
        return estimates.clamp(-30, 30).sinh() if self.spec.labels else estimates
