"""A generator's space of w, in coordinates where its samples are uncorrelated and have unit variance."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..networks.stylegan import Generator

_SAMPLES = 20_000
_TRUNCATION = 0.7


@dataclass(frozen=True)
class Vector:
    """A direction in w. A picture's value is `read @ w`, and adding `move` to w raises that by one.

    `move` is [w_dim], or [w inputs, w_dim] if the layers move differently.
    """

    move: Tensor
    read: Tensor


class LatentSpace:
    """w = `mean` + x @ `basis`. Rows of `basis` are principal components, one standard deviation long."""

    @torch.no_grad()
    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        w = self.sample(_SAMPLES, np.random.default_rng(0)).double()
        variances, axes = torch.linalg.eigh(torch.atleast_2d(w.T.cov()))
        kept = (variances > 1e-8 * variances[-1]).nonzero()[:, 0].flip(0)
        axes = axes.T[kept]
        axes = axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()  # the same on any machine
        deviations = variances[kept, None].sqrt()
        self.mean = w.mean(0).float()
        self.basis = (axes * deviations).float()
        self._dual = (axes / deviations).float()
        affine = generator.affine
        widths = torch.tensor(generator.spec.style_widths)
        self._to_styles = affine.weight.detach().cpu() * affine.gain  # [D, w_dim]
        self._loadings = self._to_styles @ self.basis.T  # each style's change along each component
        self.style_means = self.styles(self.mean).cpu()
        self.style_deviations = self._loadings.norm(dim=1)
        layer = torch.repeat_interleave(widths)
        self._w_input = layer - (layer + 1) // 3  # of each style

    def sample(self, count: int, rng: np.random.Generator) -> Tensor:
        """[count, w_dim], on the host."""
        # Not from torch, whose seed 0 repeats the initial mapping weights of a generator trained with
        # that seed. Such z give freakish pictures.
        z = torch.from_numpy(rng.standard_normal((count, self.generator.spec.z_dim), np.float32))
        return self.generator.latents(z.to(self.generator.const.device)).cpu()

    def typical(self, count: int, rng: np.random.Generator) -> Tensor:
        """Samples drawn towards the mean, where a generator is at its best."""
        return self.mean.lerp(self.sample(count, rng), _TRUNCATION)

    def styles(self, w: Tensor) -> Tensor:
        return self.generator.affine(w.to(self.generator.const.device))

    def coordinates(self, w: Tensor) -> Tensor:
        return (w - self.mean) @ self._dual.T

    def vector(self, move: Tensor, read: Tensor) -> Vector:
        """From the leading coordinates of x, scaled so that the value has a standard deviation of one."""
        read = read / read.norm()
        return Vector((move / (read @ move)) @ self.basis[: len(move)], read @ self._dual[: len(read)])

    def style_move(self, move: Tensor) -> Tensor:
        """A change of w, [w_dim] or [..., 1 or w inputs, w_dim], as a change of the styles, [..., D]."""
        changes = torch.atleast_2d(move) @ self._to_styles.T
        changes = changes.expand(*changes.shape[:-2], self.generator.spec.w_inputs, -1)
        return changes[..., self._w_input, torch.arange(len(self._w_input))].to(self.generator.const.device)

    def channel_move(self, index: int) -> Tensor:
        """One standard deviation of one style, [D]."""
        alone = torch.arange(len(self.style_deviations)) == index
        return (self.style_deviations * alone).to(self.generator.const.device)

    def style_read(self, read: Tensor, among: Tensor) -> Tensor:
        """Weights [D] on the styles `among` [D], whose sum follows `read @ w`.

        There are more styles than numbers in w, so many sums do. This one has the smallest weights in
        standard deviations, and so is the least upset by styles that no w gives, as inversion finds.
        """
        scale = torch.where(among & (self.style_deviations > 0), 1 / self.style_deviations, 0).double()
        loadings = self._loadings * scale[:, None]
        gram = loadings.T @ loadings + 1e-6 * torch.eye(len(self.basis))
        return (loadings @ torch.linalg.solve(gram, (self.basis @ read).double()) * scale).float()

    def deviation(self, weights: Tensor) -> float:
        """The standard deviation of `weights @ styles`."""
        return float((weights @ self._loadings).norm())
