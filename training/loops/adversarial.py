"""Train a StyleGAN2 on a folder of pictures, with the losses and regularisers of Karras et al. 2020."""

import copy
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...runtime.errors import InputError
from ...runtime.inputs.images import find_images
from ..config import GeneratorConfig
from ..networks.stylegan import GAIN, SLOPE, Dense, Generator, GeneratorSpec, StyledConv
from ..pictures import from_pixels, read_pictures
from .devices import compute_dtype, device
from .stage import Stage, descend, make_optimizer

MAX_DATA_BYTES = 16 << 30
_R1_EVERY, _PATH_EVERY = 16, 8
_MIXING = 0.9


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

    def forward(self, images: Tensor) -> Tensor:
        x = images.to(compute_dtype(), memory_format=torch.channels_last)
        x = self.blocks(F.leaky_relu(self.stem(x), SLOPE))
        spread = (x.float().var(0, correction=0) + 1e-8).sqrt().mean().to(x.dtype)
        x = F.leaky_relu(self.last(torch.cat([x, spread.expand(len(x), 1, 4, 4)], 1)), SLOPE)
        return self.score(F.leaky_relu(self.hidden(x.float().flatten(1)), SLOPE) * GAIN)


class _Game(nn.Module):
    """Everything that a checkpoint must hold."""

    path_mean: Tensor

    def __init__(self, spec: GeneratorSpec) -> None:
        super().__init__()
        self.generator, self.discriminator = Generator(spec), Discriminator(spec.channels)
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        self.register_buffer("path_mean", torch.zeros(()))

    def fakes(self, count: int, rng: np.random.Generator) -> Tensor:
        """Mixing two latents at a random layer teaches layers to act independently."""
        spec = self.generator.spec
        for layer in self.generator.layers:
            if isinstance(layer, StyledConv):
                layer.noise = torch.randn_like(layer.noise)
        first, second = self.generator.styles(torch.randn(2 * count, spec.z_dim, device=device())).chunk(2)
        layers = len(spec.style_widths)
        cut = sum(spec.style_widths[: rng.integers(1, layers) if rng.random() < _MIXING else layers])
        return self.generator.synthesize(torch.cat([first[:, :cut], second[:, cut:]], 1), compute_dtype())

    def r1(self, reals: Tensor) -> Tensor:
        reals = reals.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(self.discriminator(reals).sum(), reals, create_graph=True)
        return gradient.square().sum((1, 2, 3)).mean() / 2

    def path_length(self, count: int) -> Tensor:
        """Equal steps in w should change the picture by equal amounts."""
        spec = self.generator.spec
        w = self.generator.latents(torch.randn(count, spec.z_dim, device=device()))
        images = self.generator.synthesize(self.generator.affine(w), compute_dtype())
        direction = torch.randn_like(images) / spec.resolution
        (gradient,) = torch.autograd.grad((images * direction).sum(), w, create_graph=True)
        lengths = gradient.norm(dim=1) / math.sqrt(2 * len(spec.channels))
        self.path_mean.lerp_(lengths.detach().mean(), 0.05)
        return (lengths - self.path_mean).square().mean()


def train_adversarially(folder: Path, config: GeneratorConfig, stage: Stage) -> Generator:
    """Returns the running average of the generator's weights."""
    spec = GeneratorSpec(config.channels, config.latent, config.latent, config.mapping_layers)
    if not folder.is_dir():
        raise InputError(f"generator.images is {folder}, which is not a folder")
    files = find_images([folder], recursive=True)
    if len(files) * 3 * spec.resolution**2 > MAX_DATA_BYTES:
        raise InputError(
            f"{len(files):,} pictures at {spec.resolution} px are over the limit of {MAX_DATA_BYTES >> 30} GB"
        )
    pictures = read_pictures(files, spec.resolution)
    game = _Game(spec).to(device())
    drawing, judging = (
        make_optimizer(net.parameters(), config, momentum=0.0) for net in (game.generator, game.discriminator)
    )

    def take_step(step: int, rng: np.random.Generator) -> float:
        reals = from_pixels(pictures[rng.integers(len(pictures), size=config.batch)], device())
        fakes = game.fakes(config.batch, rng)
        loss = (
            F.softplus(game.discriminator(fakes.detach())) + F.softplus(-game.discriminator(reals))
        ).mean()
        if config.r1 and step % _R1_EVERY == 0:
            loss = loss + config.r1 * _R1_EVERY * game.r1(reals)
        descend(judging, loss)

        loss = F.softplus(-game.discriminator(fakes)).mean()
        if config.path_length and step % _PATH_EVERY == 0:
            loss = loss + config.path_length * _PATH_EVERY * game.path_length(-(-config.batch // 2))
        value = descend(drawing, loss)
        half_life = min(10_000 / config.batch, 0.05 * (step + 1))  # in steps
        for averaged, current in zip(game.average.parameters(), game.generator.parameters(), strict=True):
            averaged.lerp_(current.detach(), 1 - 0.5 ** (1 / half_life))
        return value

    stage.run(config, game, [drawing, judging], take_step)
    return game.average.cpu()
