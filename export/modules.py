"""The PyTorch modules whose traces become a bundle's graphs."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..runtime.bundle.factors import Factor
from ..training.networks.encoder import Encoder
from ..training.networks.folding import fold_batch_norms
from ..training.networks.stylegan import Generator, to_pixels


def folded(encoder: Encoder) -> Encoder:
    """A copy with its batch norms folded in. Their variances would overflow fp16."""
    encoder = copy.deepcopy(encoder).eval()
    fold_batch_norms(encoder)
    return encoder


class EncoderGraph(nn.Module):
    """uint8 [n, H, W, C], and any side inputs [n, S] -> a row as `OutputLayout` describes it, with the
    quantiles in each factor's unit."""

    def __init__(self, encoder: Encoder, factors: Sequence[Factor]) -> None:
        super().__init__()
        self.encoder = encoder
        # A channel is estimated as its style, and any other factor as its value.
        scale, offset = torch.tensor(
            [(f.scale, f.offset) if f.kind == "channel" else (1.0, 0.0) for f in factors]
        ).T
        self.scale = nn.Buffer(scale.repeat(3))
        self.offset = nn.Buffer(offset.repeat(3))
        limit = torch.finfo(torch.float32).max
        limits = torch.tensor([(max(f.least, -limit), min(f.most, limit)) for f in factors])
        self.least, self.most = (nn.Buffer(end.clone()) for end in limits.T)
        # [below, above] -> offsets of [lower, point, upper]. A negative scale swaps the ends.
        rising = (scale > 0).float().diag()
        falling = (scale < 0).float().diag()
        zero = torch.zeros_like(rising)
        self.ends = nn.Buffer(
            torch.cat([torch.cat([-rising, zero, -falling], 1), torch.cat([falling, zero, rising], 1)])
        )

    def forward(self, frames: Tensor, inputs: Tensor | None = None) -> Tensor:
        estimate = self.encoder(frames, inputs)
        quantiles = (
            torch.cat([estimate.point] * 3, 1) + torch.cat([estimate.below, estimate.above], 1) @ self.ends
        )
        quantiles = self.encoder.unwarped(quantiles, inputs) * self.scale + self.offset
        # A point past a limit is brought back, and its quantiles with it.
        lower, point, upper = quantiles.split(len(self.least), 1)
        held = point.maximum(self.least).minimum(self.most)
        row = [lower + (held - point), held, upper + (held - point), estimate.summary]
        if self.encoder.spec.style_dim:
            row.append(estimate.features)
        return torch.cat(row, 1)


class HeadGraph(nn.Module):
    """Features [n, F] -> all styles [n, D]. Styles that never vary need no weights."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        count = encoder.spec.style_dim
        varying = encoder.deviation[:count] > 0
        deviation = encoder.deviation[:count][varying]
        self.weight = nn.Buffer(encoder.point.weight[:count][varying].detach() * deviation[:, None])
        self.bias = nn.Buffer(encoder.point.bias[:count][varying].detach() * deviation)
        self.place = nn.Buffer((varying.cumsum(0) - 1).clamp(min=0))
        self.varying = nn.Buffer(varying.float())
        self.mean = nn.Buffer(encoder.mean[:count].clone())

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
        self.generator = generator
        self.dtype = dtype

    def forward(self, styles: Tensor) -> Tensor:
        return to_pixels(self.generator.synthesize(styles, self.dtype))
