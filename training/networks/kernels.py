"""Three ways to compute the same convolutions: plainly, for a compiler, and for second derivatives."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class Kernels:
    """The library's own operators, which are also what is exported. `taps` is [channels, 1, 4, 4]."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Keeps the size."""
        return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)

    def convolve_up(self, x: Tensor, weight: Tensor, taps: Tensor) -> Tensor:
        """Doubles the size, and then blurs."""
        x = F.conv_transpose2d(x, weight.transpose(0, 1), stride=2)
        return F.conv2d(x, taps, padding=1, groups=taps.shape[0])

    def enlarge(self, image: Tensor, taps: Tensor) -> Tensor:
        return F.conv_transpose2d(image, taps, stride=2, padding=1, groups=3)


def _shifted(x: Tensor, axis: int, count: int) -> list[Tensor]:
    return [x.narrow(axis, start, x.shape[axis] - count + 1) for start in range(count)]


class Fusable(Kernels):
    """Blurs as sums of slices, which torch.compile fuses with their neighbours. The taps are 1, 3, 3, 1."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # Tensor cores want channels in eights, so colour is padded.
        outputs, inputs = weight.shape[:2]
        if outputs == 3 and bias is not None:
            return super().convolve(x, F.pad(weight, (0, 0, 0, 0, 0, 0, 0, 5)))[:, :3] + bias[:, None, None]
        if inputs == 3:
            x, weight = (F.pad(tensor, (0, 0, 0, 0, 0, 5)) for tensor in (x, weight))
        return super().convolve(x, weight, bias)

    def convolve_up(self, x: Tensor, weight: Tensor, taps: Tensor) -> Tensor:
        y = F.pad(F.conv_transpose2d(x, weight.transpose(0, 1), stride=2), (1, 1, 1, 1)).float()
        for axis in (2, 3):
            a, b, c, d = _shifted(y, axis, 4)
            y = (a + 3 * (b + c) + d) / 4
        return y.to(x.dtype)

    def enlarge(self, image: Tensor, taps: Tensor) -> Tensor:
        image = F.pad(image, (1, 1, 1, 1))
        for axis in (2, 3):
            before, here, after = _shifted(image, axis, 3)
            image = torch.stack([3 * here + before, 3 * here + after], axis + 1).flatten(axis, axis + 1) / 4
        return image


_Geometry = tuple[int, int, int, bool]  # stride, padding, groups, and whether it is transposed


def _convolution(x: Tensor, weight: Tensor, geometry: _Geometry) -> Tensor:
    stride, padding, groups, transposed = geometry
    return (F.conv_transpose2d if transposed else F.conv2d)(x, weight, None, stride, padding, groups=groups)


class _ThroughInput(torch.autograd.Function):
    """A convolution whose input gradient is its transpose, as an ordinary operator."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: _Geometry) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.geometry = geometry
        return _convolution(x, weight, geometry)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        (stride, padding, groups, transposed) = ctx.geometry
        return _convolution(gradients[0], weight, (stride, padding, groups, not transposed)), None, None


class _ThroughWeight(torch.autograd.Function):
    """Zeros that carry the weight's gradient. As a node of its own, it is skipped when only the input's is asked."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: _Geometry, shape: torch.Size) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return x.new_zeros(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None, None]:
        stride, padding, groups, transposed = ctx.geometry
        layout = [stride] * 2, [padding] * 2, [1, 1], transposed, [0, 0], groups
        found = torch.ops.aten.convolution_backward(
            gradients[0], *ctx.saved_tensors, None, *layout, [False, True, False]
        )
        return None, found[1], None, None


def _split(x: Tensor, weight: Tensor, geometry: _Geometry) -> Tensor:
    y: Any = _ThroughInput.apply(x, weight, geometry)
    return y + _ThroughWeight.apply(x.detach(), weight, geometry, y.shape) if weight.requires_grad else y


class TwiceDifferentiable(Kernels):
    """For a penalty on an input's gradient. The library's own second derivative is many times slower."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = _split(x, weight, (1, weight.shape[-1] // 2, 1, False))
        return y if bias is None else y + bias[:, None, None]

    def convolve_up(self, x: Tensor, weight: Tensor, taps: Tensor) -> Tensor:
        return _split(_split(x, weight.transpose(0, 1), (2, 0, 1, True)), taps, (1, 1, len(taps), False))

    def enlarge(self, image: Tensor, taps: Tensor) -> Tensor:
        return _split(image, taps, (2, 1, 3, True))


PLAIN = Kernels()
FUSABLE = Fusable()
TWICE = TwiceDifferentiable()
