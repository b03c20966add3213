"""StyleGAN2 (Karras et al. 2020), driven by a flat StyleSpace vector (Wu et al. 2021).

Kernels are constant: a style scales the activations, not the weights. That is the same function as
the paper's modulated convolution, and a form that every inference engine accepts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .kernels import PLAIN, Kernels

EPSILON = 1e-8
SLOPE = 0.2
GAIN = math.sqrt(2)
MAPPING_RATE = 0.01


@dataclass(frozen=True)
class GeneratorSpec:
    """Sizes of a generator. `channels` has one width per resolution, from 4 px up.

    With no mapping layers, w is uniform on [-1, 1]: the form for a generator fitted to known factors.
    """

    channels: tuple[int, ...]
    z_dim: int = 512
    w_dim: int = 512
    mapping_layers: int = 8
    clamp: float | None = None

    @property
    def resolution(self) -> int:
        return 2 << len(self.channels)

    @property
    def pictures_at_once(self) -> int:
        """A batch whose largest activation stays near 64 MB."""
        largest = max(width * (4 << level) ** 2 for level, width in enumerate(self.channels))
        return min(max((1 << 24) // largest, 1), 256)

    @property
    def style_widths(self) -> list[int]:
        """Styles per layer, in execution order: conv, toRGB, then up-conv, conv, toRGB."""
        widths = [self.channels[0]] * 2
        for before, after in zip(self.channels, self.channels[1:], strict=False):
            widths += [before, after, after]
        return widths

    @property
    def style_dim(self) -> int:
        return sum(self.style_widths)

    @property
    def w_inputs(self) -> int:
        """The rows of W+, as other code counts them: a toRGB layer shares one with the next convolution."""
        return 2 * len(self.channels)

    def style_index(self, layer: int, channel: int) -> int:
        """The place of a (layer, channel) pair in the flat style vector."""
        widths = self.style_widths
        if not (0 <= layer < len(widths) and 0 <= channel < widths[layer]):
            raise IndexError(f"no channel {channel} in layer {layer}; the widths are {widths}")
        return sum(widths[:layer]) + channel


class Dense(nn.Module):
    """A linear layer with an equalised learning rate: weights are stored unscaled."""

    def __init__(self, inputs: int, outputs: int, rate: float = 1.0, bias: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full((outputs,), bias / rate))
        self.rate = rate
        self.gain = rate / math.sqrt(inputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.gain, self.bias * self.rate)


def _blur_kernel(channels: int) -> Tensor:
    taps = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 4  # sums to 4 in 2-D, making up for inserted zeros
    return torch.outer(taps, taps).repeat(channels, 1, 1, 1)


class StyledConv(nn.Module):
    """Modulate, convolve (doubling the size if `up`), demodulate, add noise (by default its own), activate."""

    noise: Tensor
    blur: Tensor

    def __init__(self, inputs: int, outputs: int, size: int, up: bool, clamp: float | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.noise_strength = nn.Parameter(torch.zeros(()))
        self.register_buffer("noise", torch.randn(size, size))
        self.register_buffer("blur", _blur_kernel(outputs), persistent=False)
        self.up = up
        self.clamp = clamp
        self.noisy = True

    def forward(
        self, x: Tensor, style: Tensor, kernels: Kernels = PLAIN, noise: Tensor | None = None
    ) -> Tensor:
        # Styles and demodulation stay in fp32. The epsilon is a floor, not a term, because ONNX's
        # optimiser drops a term so near zero.
        unit = 1 / math.sqrt(self.weight[0].numel())
        if x.dtype == torch.float16:
            # Demodulation cancels any scale on the style, so this one keeps the convolution in range.
            style = style / style.abs().amax(1, keepdim=True).clamp(min=EPSILON)
        # Leaky ReLU commutes with its positive gain, which is folded into the constants before it.
        scale = (unit / GAIN) ** 2
        energy = style.square() @ (self.weight.square().sum((2, 3)).T * scale)  # [n, out]
        restore = torch.rsqrt(energy.clamp(min=EPSILON * scale))
        kernel = (self.weight * unit).to(x.dtype)
        x = x * style.to(x.dtype)[:, :, None, None]
        x = kernels.convolve_up(x, kernel, self.blur.to(x.dtype)) if self.up else kernels.convolve(x, kernel)
        x = x * restore.to(x.dtype)[:, :, None, None] + (self.bias * GAIN).to(x.dtype)[:, None, None]
        if self.noisy:
            x = x + ((self.noise if noise is None else noise) * (self.noise_strength * GAIN)).to(x.dtype)
        x = F.leaky_relu(x, SLOPE)
        return x if self.clamp is None else x.clamp(-self.clamp, self.clamp)


class ToRGB(nn.Module):
    """A modulated 1x1 convolution to colour, with no demodulation."""

    def __init__(self, inputs: int, clamp: float | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(3))
        self.clamp = clamp

    def forward(self, x: Tensor, style: Tensor, kernels: Kernels = PLAIN) -> Tensor:
        scale = (style / math.sqrt(self.weight.shape[1])).to(x.dtype)[:, :, None, None]
        rgb = kernels.convolve(x * scale, self.weight.to(x.dtype), self.bias.to(x.dtype))
        return rgb if self.clamp is None else rgb.clamp(-self.clamp, self.clamp)


class Generator(nn.Module):
    """`synthesize(styles(z))` draws [n, z_dim] -> [n, D] -> [n, 3, H, W] in about [-1, 1]."""

    blur: Tensor

    def __init__(self, spec: GeneratorSpec) -> None:
        super().__init__()
        self.spec = spec
        self.mapping = nn.ModuleList(
            Dense(spec.w_dim if i else spec.z_dim, spec.w_dim, MAPPING_RATE)
            for i in range(spec.mapping_layers)
        )
        self.affine = Dense(spec.w_dim, spec.style_dim, bias=1.0)  # every layer's, stacked
        first = spec.channels[0]
        self.const = nn.Parameter(torch.randn(first, 4, 4))
        layers: list[nn.Module] = [
            StyledConv(first, first, 4, False, spec.clamp),
            ToRGB(first, spec.clamp),
        ]
        for level in range(1, len(spec.channels)):
            before, after = spec.channels[level - 1 : level + 1]
            layers += [
                StyledConv(before, after, 4 << level, True, spec.clamp),
                StyledConv(after, after, 4 << level, False, spec.clamp),
                ToRGB(after, spec.clamp),
            ]
        self.layers = nn.ModuleList(layers)
        self.register_buffer("blur", _blur_kernel(3), persistent=False)

    def latents(self, z: Tensor) -> Tensor:
        """[n, z_dim] standard normal -> [n, w_dim]."""
        if not self.mapping:
            return torch.erf(z / math.sqrt(2))
        w = z * torch.rsqrt(z.square().mean(1, keepdim=True) + EPSILON)
        for layer in self.mapping:
            w = F.leaky_relu(layer(w), SLOPE) * GAIN
        return w

    def styles(self, z: Tensor) -> Tensor:
        return self.affine(self.latents(z))

    def synthesize(
        self,
        styles: Tensor,
        dtype: torch.dtype = torch.float32,
        kernels: Kernels = PLAIN,
        noise: Sequence[Tensor] = (),
    ) -> Tensor:
        """[n, D] -> [n, 3, H, W]. Convolutions run in `dtype`; the picture is summed in fp32.

        `noise`, from `fresh_noise`, takes the place of the stored noise.
        """
        fresh = iter(noise)
        x = self.const.to(dtype)[None].contiguous(memory_format=torch.channels_last)
        image: Tensor | None = None
        for layer, style in zip(self.layers, styles.split(self.spec.style_widths, 1), strict=True):
            if isinstance(layer, StyledConv):
                x = layer(x, style, kernels, next(fresh) if noise else None)
            elif image is None:
                image = layer(x, style, kernels).float()
            else:
                image = kernels.enlarge(image, self.blur) + layer(x, style, kernels).float()
        assert image is not None
        return image

    def forward(self, z: Tensor) -> Tensor:
        return self.synthesize(self.styles(z))

    def fresh_noise(self, count: int) -> list[Tensor]:
        """[count, 1, size, size] for each convolution."""
        stored = [layer.noise for layer in self.layers if isinstance(layer, StyledConv)]
        return [torch.randn(count, 1, *noise.shape, device=noise.device) for noise in stored]

    def skip_silent_noise(self) -> None:
        """Leave out the noise of layers whose strength is zero, which also stops its training."""
        for layer in self.layers:
            if isinstance(layer, StyledConv):
                layer.noisy = bool(layer.noise_strength != 0)


def to_pixels(image: Tensor) -> Tensor:
    """[n, 3, H, W] in [-1, 1] -> uint8 [n, H, W, 3]. TensorRT needs the cast to come last."""
    return (image * 127.5 + 127.5).clamp(0, 255).round().permute(0, 2, 3, 1).to(torch.uint8)
