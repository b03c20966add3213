"""Scenes with known factors, and the StyleGAN2 generator whose style channels are those factors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ..networks.stylegan import Generator, GeneratorSpec


@dataclass(frozen=True)
class SceneFactor:
    """A quantity that is uniform on [low, high], carried by one channel of a generator's `layer`.

    `limits` are physical ones, which hold in any scene: a distance is never negative.
    """

    name: str
    low: float
    high: float
    unit: str = ""
    layer: int = 0
    reported: bool = True
    limits: tuple[float | None, float | None] = (None, None)


@dataclass(frozen=True)
class Scene:
    """`draw` maps [n, factors], each in its own unit, to pictures [n, 3, size, size] in [0, 1]."""

    size: int
    factors: tuple[SceneFactor, ...]
    draw: Callable[[Tensor], Tensor]

    def values(self, w: Tensor) -> Tensor:
        """[n, factors] in [-1, 1] -> each factor's own unit."""
        low = _constant(w.device, *(factor.low for factor in self.factors))
        high = _constant(w.device, *(factor.high for factor in self.factors))
        return torch.lerp(low, high, (w + 1) / 2)

    def render(self, w: Tensor) -> Tensor:
        """[n, factors] in [-1, 1] -> pictures in [-1, 1], as a generator gives them."""
        return self.draw(self.values(w)) * 2 - 1

    def channels(self, spec: GeneratorSpec) -> list[tuple[int, float]]:
        """Each factor's flat style index, and the style that stands for the top of its range."""
        placed = []
        for i, factor in enumerate(self.factors):
            channel = sum(other.layer == factor.layer for other in self.factors[:i])
            # Large enough that one channel is not drowned by the layer's constant ones.
            reach = 0.6 * math.sqrt(spec.style_widths[factor.layer])
            placed.append((spec.style_index(factor.layer, channel), reach))
        return placed

    def generator(self, channels: tuple[int, ...]) -> Generator:
        """An unfitted generator in which each factor drives one style and all others are constant."""
        count = len(self.factors)
        generator = Generator(GeneratorSpec(channels, count, count, mapping_layers=0))
        affine = generator.affine.requires_grad_(False)
        affine.weight.zero_()
        for i, (index, reach) in enumerate(self.channels(generator.spec)):
            affine.weight[index, i] = reach * math.sqrt(count)  # Dense divides by this root
            affine.bias[index] = 0
        generator.skip_silent_noise()
        return generator


@cache
def _constant(device: torch.device, *numbers: float) -> Tensor:
    """Uploaded once, since a CUDA graph cannot hold a copy from the host."""
    return torch.tensor(numbers, dtype=torch.float32, device=device)


class Canvas:
    """Pixel centres and colours on one device.

    `rows` count from the top, [1, 1, size, 1], and `columns` from the middle, [1, 1, 1, size].
    """

    def __init__(self, size: int, device: torch.device) -> None:
        centres = torch.arange(size, device=device) + 0.5
        self.rows = centres.view(1, 1, size, 1)
        self.columns = (centres - size / 2).view(1, 1, 1, size)

    def rgb(self, red: float, green: float, blue: float) -> Tensor:
        return _constant(self.rows.device, red, green, blue).view(1, 3, 1, 1)


def inside(margin: Tensor, softness: float = 0.45) -> Tensor:
    """Coverage of a point that lies `margin` inside an edge. The default is a lens's blur, in pixels."""
    return torch.sigmoid(margin / softness)


def hue_colour(hue: Tensor) -> Tensor:
    """The HSV colour of a hue in degrees, at saturation 0.8 and value 0.9."""
    sector = (_constant(hue.device, 5, 3, 1).view(1, 3, 1, 1) + hue / 60) % 6
    return 0.9 * (1 - 0.8 * torch.minimum(sector, 4 - sector).clamp(0, 1))
