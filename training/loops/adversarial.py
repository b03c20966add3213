"""Train a StyleGAN2 on a folder of pictures, with the losses and regularisers of Karras et al. 2020."""

import copy
import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...runtime.errors import InputError
from ...runtime.inputs.images import find_images
from ..networks.discriminator import Discriminator
from ..networks.stylegan import Generator, GeneratorSpec, StyledConv
from ..pictures import read_pictures
from .devices import compute_dtype, device
from .settings import GeneratorConfig
from .stage import Stage
from .steps import Descent

MAX_DATA_BYTES = 16 << 30
_REGULARISE_EVERY = 16
_MIXING = 0.9


class _Game(nn.Module):
    """Everything that a checkpoint must hold."""

    path_mean: Tensor
    layer_of_style: Tensor

    def __init__(self, spec: GeneratorSpec) -> None:
        super().__init__()
        self.generator, self.discriminator = Generator(spec), Discriminator(spec.channels)
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        self.register_buffer("path_mean", torch.zeros(()))
        self.register_buffer(
            "layer_of_style", torch.repeat_interleave(torch.tensor(spec.style_widths)), persistent=False
        )

    def fakes(self, count: int) -> Tensor:
        """Mixing two latents at a random layer teaches layers to act independently."""
        spec = self.generator.spec
        for layer in self.generator.layers:
            if isinstance(layer, StyledConv):
                layer.noise.normal_()
        first, second = self.generator.styles(torch.randn(2 * count, spec.z_dim, device=device())).chunk(2)
        cut = torch.randint(1, len(spec.style_widths), (count, 1), device=device())
        mixed = (self.layer_of_style >= cut) & (torch.rand(count, 1, device=device()) < _MIXING)
        return self.generator.synthesize(torch.where(mixed, second, first), compute_dtype())

    def r1(self, reals: Tensor) -> Tensor:
        reals = reals.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(
            self.discriminator(reals, compute_dtype()).sum(), reals, create_graph=True
        )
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
    pictures = torch.from_numpy(read_pictures(files, spec.resolution)).to(device())
    game = _Game(spec).to(device())
    drawing, judging = (Descent(net, config, momentum=0.0) for net in (game.generator, game.discriminator))

    def reals() -> Tensor:
        return (
            pictures[torch.randint(len(pictures), (config.batch,), device=device())].permute(0, 3, 1, 2)
            / 127.5
            - 1
        )

    def judge(images: Tensor) -> Tensor:
        return game.discriminator(images, compute_dtype())

    def step() -> Tensor:
        fakes = game.fakes(config.batch)
        judging(lambda: (F.softplus(judge(fakes.detach())) + F.softplus(-judge(reals()))).mean())
        loss = drawing(lambda: F.softplus(-judge(fakes)).mean())
        half_life = (0.05 * (stage.done + 1)).clamp(max=10_000 / config.batch)  # in steps
        for averaged, current in zip(game.average.parameters(), game.generator.parameters(), strict=True):
            averaged.lerp_(current.detach(), 1 - 0.5 ** (1 / half_life))
        return loss

    def regularise() -> Tensor:
        judging(lambda: config.r1 * _REGULARISE_EVERY * game.r1(reals()))
        return drawing(lambda: config.path_length * _REGULARISE_EVERY * game.path_length(config.batch))

    stage.run(config, game, [drawing.optimizer, judging.optimizer], step, [(_REGULARISE_EVERY, regularise)])
    return game.average.cpu()
