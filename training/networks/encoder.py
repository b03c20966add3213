"""The quantile encoder: from a degraded frame and its side inputs, to styles and intervals."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .pretrained import TimmBackbone
from .resnet import ResNet
from .sides import SidePath, log_aspect
from .spec import EncoderSpec

_HEAD_INPUTS = 512
_BRANCH_WIDTH = 64
_TIES = 0.01
"""The least spread of a label. Where many are equal it would vanish, and no lambda could widen it."""


class Estimate(NamedTuple):
    """Standardised outputs for the K factors, [n, K] each, and the [n, F] features that hold the styles.

    `summary` [n, G] is for the domain check. It has the second stage's mean activation: later layers that
    learnt from scratch ignore all but the factors, and so map a blank frame among the familiar ones.
    `grid` [n, C, h, w] is the backbone's last feature map.
    """

    point: Tensor
    below: Tensor
    above: Tensor
    features: Tensor
    summary: Tensor
    grid: Tensor


class StyleBranch(nn.Module):
    """Features for the styles, from an early stage that still sees all of a scene."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.convs = nn.Sequential()
        for inputs, stride in ((spec.maps[0], 2), (_BRANCH_WIDTH, 1), (_BRANCH_WIDTH, 2)):
            self.convs.append(nn.Conv2d(inputs, _BRANCH_WIDTH, 3, stride, 1, bias=False))
            self.convs.append(nn.BatchNorm2d(_BRANCH_WIDTH))
            self.convs.append(nn.ReLU())
        self.hidden = nn.Linear(_BRANCH_WIDTH * spec.cells, spec.features)

    def forward(self, middle: Tensor) -> Tensor:
        return F.leaky_relu(self.hidden(self.convs(middle).flatten(1)), 0.2)


class Encoder(nn.Module):
    """Reads uint8 frames [n, H, W, C] as they are: the first batch norm does the normalising.

    The styles are linear in one feature vector, so serving can skip them until a picture is asked
    for. The head keeps the grid's layout, since pooling would discard position.
    """

    mean: Tensor
    deviation: Tensor
    channels: Tensor
    logs: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec
        count = len(spec.channels)
        narrow = max(_HEAD_INPUTS // spec.cells, 32)
        self.backbone = TimmBackbone(spec.backbone, spec.mask) if spec.backbone else ResNet(spec)
        # A pretrained map may be of any size, and new heads take hundreds of steps to learn that.
        self.norm = nn.BatchNorm2d(spec.maps[1], affine=False) if spec.backbone else nn.Identity()
        self.squeeze = nn.Conv2d(spec.maps[1], narrow, 1)
        self.hidden = nn.Linear(narrow * spec.cells, spec.features)
        self.point = nn.Linear(spec.features, spec.outputs)
        self.spread = nn.Linear(spec.features, 2 * count)
        self.sides = SidePath(spec) if spec.inputs else None
        self.branch = StyleBranch(spec) if spec.style_branch else None
        self.register_buffer("mean", torch.zeros(spec.outputs))
        self.register_buffer("deviation", torch.ones(spec.outputs))
        self.register_buffer("channels", torch.tensor(spec.channels), persistent=False)
        self.register_buffer("logs", torch.tensor(spec.logs or [False] * count), persistent=False)

    def maps(self, frames: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """The backbone's second stage and its last. With a `dtype` it runs under autocast."""
        x = frames.float().permute(0, 3, 1, 2)
        if dtype in (None, torch.float32):
            middle, last = self.backbone(x)
        else:
            with torch.autocast(x.device.type, dtype):
                middle, last = self.backbone(x)
        return middle.float(), self.norm(last.float())

    def forward(
        self, frames: Tensor, inputs: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Estimate:
        """`inputs` [n, S] are in their own units. Heads stay in fp32."""
        middle, last = self.maps(frames, dtype)
        styled = self.branch(middle) if self.branch else None
        hidden = self.hidden(F.leaky_relu(self.squeeze(last), 0.2).flatten(1))
        if self.sides:
            hidden = hidden + self.sides(inputs)
        features = F.leaky_relu(hidden, 0.2)
        point = F.linear(features, self.point.weight[self.channels], self.point.bias[self.channels])
        # Positive distances from the point, so quantiles cannot cross.
        spreads = self.spread(features).clamp(-8, 3).exp()
        below, above = (spreads + _TIES if self.spec.labels else spreads).chunk(2, 1)
        summary = self._summary(middle, last, inputs)
        return Estimate(point, below, above, features if styled is None else styled, summary, last)

    def _summary(self, middle: Tensor, last: Tensor, inputs: Tensor | None) -> Tensor:
        early, late = self.spec.summarised
        half = middle.shape[2] // 2
        regions = [middle[:, :, :half], middle[:, :, half:]] if self.spec.halves else [middle]
        parts = [region.mean((2, 3))[:, :early] for region in regions]
        if late:
            parts.append(last.mean((2, 3))[:, :late])
        if self.spec.reads_boxes and inputs is not None:
            parts.append(log_aspect(inputs))  # which stretching the crop has hidden
        return torch.cat(parts, 1)

    def styles(self, features: Tensor) -> Tensor:
        """[n, F] -> the best guess at all styles, [n, D]."""
        return (self.point(features) * self.deviation + self.mean)[:, : self.spec.style_dim]

    def standardised(self, targets: Tensor) -> Tensor:
        """For the first of the targets, or all."""
        mean = self.mean[: targets.shape[1]]
        deviation = self.deviation[: targets.shape[1]]
        return (targets - mean) / deviation.where(deviation > 0, 1)

    def _expected(self, inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each factor's centre and scale before the picture is seen: [K], or [n, K] with side inputs."""
        centre = self.mean[self.channels]
        scale = self.deviation[self.channels]
        if self.sides is None:
            return centre, scale
        shift, stretch = self.sides.expected(inputs)
        return centre + shift, scale * stretch

    def warped(self, labels: Tensor, inputs: Tensor | None = None) -> Tensor:
        """[n, K] labels as the encoder estimates them. This draws long tails in, and keeps every quantile."""
        centre, scale = self._expected(inputs)
        return ((labels.log().where(self.logs, labels) - centre) / scale).asinh()

    def unwarped(self, estimates: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Points or ends [n, K], or several side by side, as labels, styles or the values of directions."""
        copies = estimates.shape[1] // len(self.logs)
        centre, scale, logs = (
            torch.cat([part] * copies, -1) for part in (*self._expected(inputs), self.logs)
        )
        if self.spec.labels:
            estimates = estimates.clamp(-30, 30).sinh()
        values = estimates * scale + centre
        if any(self.spec.logs):
            return values.clamp(-60, 60).exp().where(logs, values)
        return values
