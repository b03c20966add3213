"""The PyTorch modules whose traces become a bundle's graphs."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..runtime.bundle.factors import Factor
from ..training.networks.encoder import Encoder
from ..training.networks.stylegan import Generator, to_pixels


def folded(encoder: Encoder, dtype: torch.dtype) -> Encoder:
    """A copy whose backbone is in `dtype`, with batch norms folded first: their variances overflow fp16."""
    encoder = copy.deepcopy(encoder).eval()
    for parent in list(encoder.backbone.modules()):
        children = list(parent.named_children())
        for (name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    encoder.backbone.to(dtype)
    return encoder


class EncoderGraph(nn.Module):
    """uint8 [n, S, S, C] -> [n, 3K + G + F]: lower, point and upper in units, summary, and features."""

    def __init__(self, encoder: Encoder, factors: Sequence[Factor]) -> None:
        super().__init__()
        self.encoder = encoder
        scale, offset = torch.tensor([(factor.scale, factor.offset) for factor in factors]).T
        gain = encoder.deviation[encoder.channels] * scale
        self.gain = nn.Buffer(gain)
        self.shift = nn.Buffer(encoder.mean[encoder.channels] * scale + offset)
        limit = torch.finfo(torch.float32).max
        spans = torch.tensor([(max(factor.least, -limit), min(factor.most, limit)) for factor in factors])
        self.least, self.most = (nn.Buffer(end.clone()) for end in spans.T)
        # [below, above] -> offsets of [lower, point, upper]. A negative scale swaps the ends.
        rising, falling, zero = (
            gain.clamp(min=0).diag(),
            gain.clamp(max=0).diag(),
            torch.zeros_like(gain.diag()),
        )
        self.ends = nn.Buffer(
            torch.cat([torch.cat([-rising, zero, -falling], 1), torch.cat([falling, zero, rising], 1)])
        )

    def forward(self, frames: Tensor) -> Tensor:
        estimate = self.encoder(frames)
        point = (estimate.point * self.gain + self.shift).maximum(self.least).minimum(self.most)
        offsets = torch.cat([estimate.below, estimate.above], 1) @ self.ends
        return torch.cat([torch.cat([point] * 3, 1) + offsets, estimate.summary, estimate.features], 1)


class HeadGraph(nn.Module):
    """Features [n, F] -> all styles [n, D]. Styles that never vary need no weights."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        varying = encoder.deviation > 0
        deviation = encoder.deviation[varying]
        self.weight = nn.Buffer(encoder.point.weight[varying].detach() * deviation[:, None])
        self.bias = nn.Buffer(encoder.point.bias[varying].detach() * deviation)
        self.place = nn.Buffer((varying.cumsum(0) - 1).clamp(min=0))
        self.varying, self.mean = nn.Buffer(varying.float()), nn.Buffer(encoder.mean.clone())

    def forward(self, features: Tensor) -> Tensor:
        return (
            F.linear(features, self.weight, self.bias).index_select(1, self.place) * self.varying + self.mean
        )


class SamplerGraph(nn.Module):
    """z [n, z_dim] -> styles [n, D]."""

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.generator = generator

    def forward(self, z: Tensor) -> Tensor:
        return self.generator.styles(z)


class GeneratorGraph(nn.Module):
    """Styles [n, D] -> uint8 [n, H, W, 3]."""

    def __init__(self, generator: Generator, dtype: torch.dtype) -> None:
        super().__init__()
        self.generator, self.dtype = generator, dtype

    def forward(self, styles: Tensor) -> Tensor:
        return to_pixels(self.generator.synthesize(styles, self.dtype))


class IngestGraph(nn.Module):
    """A camera's bytes to the encoder's frame, on the GPU.

    The resize, the channel order and NV12's colour matrix are all linear, so one graph serves every
    size and layout: the runtime supplies a row matrix and a column matrix for each of P planes.
    """

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, pixels: Tensor, rows: Tensor, columns: Tensor, overlay: Tensor) -> Tensor:
        """uint8 [R, B], [P, S, R], [P, B, S * C], and a factor and a term [2, S, S * C] -> uint8 [1, S, S, C]."""
        mixed = (rows @ pixels.float()[None] @ columns).sum(0) * overlay[0] + overlay[1]
        return mixed.clamp(0, 255).round().reshape(1, *self.shape).to(torch.uint8)
