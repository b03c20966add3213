"""Train a StyleGAN2 on pictures, with the losses and lazy regularisers of Karras et al. 2020."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...runtime.errors import InputError
from ..networks.discriminator import Discriminator
from ..networks.kernels import FUSABLE, PLAIN, TWICE
from ..networks.stylegan import Generator, GeneratorSpec
from ..pictures import read_pictures
from .devices import compute_dtype, device
from .optimisers import move_towards
from .settings import GeneratorConfig
from .stage import Stage
from .steps import Descent

MAX_DATA_BYTES = 16 << 30
_REGULARISE_EVERY = 16
_MIXING = 0.9
# the most either way: on a scale of -1 to 1, and as a share of the side
_BRIGHTNESS = 0.15
_SHIFT = 0.08


def augmented(images: Tensor) -> Tensor:
    """Each picture's brightness changed and its position shifted, differentiably (Zhao et al. 2020).

    The discriminator sees real and generated pictures only in this way, which slows its learning
    the real ones by heart.
    """
    count, _, side, _ = images.shape
    images = images + (torch.rand(count, 1, 1, 1, device=images.device) * 2 - 1) * _BRIGHTNESS
    reach = round(_SHIFT * side)
    shifts = torch.randint(-reach, reach + 1, (2, count, 1, 1), device=images.device)
    rows, columns = (torch.arange(side, device=images.device) + shifts).clamp(0, side - 1)
    images = images.gather(2, rows[..., None].expand_as(images))
    return images.gather(3, columns[:, :, None].expand_as(images))


class _Game(nn.Module):
    """The two players and their steps. Its state is all that a checkpoint needs but the optimisers."""

    path_mean: Tensor

    def __init__(self, spec: GeneratorSpec, pictures: Tensor, config: GeneratorConfig, done: Tensor) -> None:
        super().__init__()
        self.generator = Generator(spec)
        self.discriminator = Discriminator(spec.channels)
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        self.register_buffer("path_mean", torch.zeros(()))
        self.to(device())
        self._spec = spec
        self._pictures = pictures.to(device())
        self._config = config
        self._done = done
        self._layer_of_style = torch.repeat_interleave(torch.tensor(spec.style_widths)).to(device())
        self.drawing = Descent(self.generator, config, momentum=0.0)
        self.judging = Descent(self.discriminator, config, momentum=0.0)
        self._dtype = compute_dtype()
        self._kernels = PLAIN
        if config.compile and device().type == "cuda":
            self._kernels = FUSABLE
            self._draw = torch.compile(self._draw, dynamic=False)
            self._judge = torch.compile(self._judge, dynamic=False)

    def _draw(self, z: Tensor, mixed: Tensor, noise: Sequence[Tensor]) -> Tensor:
        first, second = self.generator.styles(z).chunk(2)
        return self.generator.synthesize(torch.where(mixed, second, first), self._dtype, self._kernels, noise)

    def _judge(self, images: Tensor) -> Tensor:
        return self.discriminator(images, self._dtype, self._kernels)

    def _shown(self, images: Tensor) -> Tensor:
        # One layout for real and generated pictures, so that the discriminator is compiled once for both.
        return (augmented(images) if self._config.augment else images).contiguous()

    def _fakes(self) -> Tensor:
        """Mixing two latents at a random layer teaches layers to act independently."""
        count = self._config.batch
        cut = torch.randint(1, len(self._spec.style_widths), (count, 1), device=device())
        mixed = (self._layer_of_style >= cut) & (torch.rand(count, 1, device=device()) < _MIXING)
        z = torch.randn(2 * count, self._spec.z_dim, device=device())
        return self._shown(self._draw(z, mixed, self.generator.fresh_noise(count)))

    def _reals(self) -> Tensor:
        rows = torch.randint(len(self._pictures), (self._config.batch,), device=device())
        images = self._pictures[rows].permute(0, 3, 1, 2) / 127.5 - 1
        if self._config.mirror:
            images = torch.where(
                torch.rand(len(rows), 1, 1, 1, device=device()) < 0.5, images, images.flip(3)
            )
        return self._shown(images)

    def step(self) -> Tensor:
        """One step for each player, on the same generated pictures. Returns the generator's loss."""
        fakes = self._fakes()
        reals = self._reals()
        self.judging(
            lambda: (F.softplus(self._judge(fakes.detach())) + F.softplus(-self._judge(reals))).mean()
        )
        self.discriminator.requires_grad_(False)  # or its compiled backward pass would find their gradients
        loss = self.drawing(lambda: F.softplus(-self._judge(fakes)).mean())
        self.discriminator.requires_grad_(True)
        half_life = (0.05 * (self._done + 1)).clamp(max=self._config.average / self._config.batch)  # in steps
        move_towards([*self.average.parameters()], [*self.generator.parameters()], 1 - 0.5 ** (1 / half_life))
        return loss

    def _r1(self) -> Tensor:
        """The discriminator should be flat at real pictures (Mescheder et al. 2018)."""
        reals = self._reals().requires_grad_()
        scores = self.discriminator(reals, self._dtype, TWICE)
        (gradient,) = torch.autograd.grad(scores.sum(), reals, create_graph=True)
        return gradient.square().sum((1, 2, 3)).mean() / 2

    def _path_length(self) -> Tensor:
        """Equal steps in w should change the picture by equal amounts."""
        generator = self.generator
        count = self._config.batch
        w = generator.latents(torch.randn(count, self._spec.z_dim, device=device()))
        images = generator.synthesize(generator.affine(w), self._dtype, TWICE, generator.fresh_noise(count))
        direction = torch.randn_like(images) / self._spec.resolution
        (gradient,) = torch.autograd.grad((images * direction).sum(), w, create_graph=True)
        lengths = gradient.norm(dim=1) / math.sqrt(self._spec.w_inputs)
        self.path_mean.lerp_(lengths.detach().mean(), 0.05)
        return (lengths - self.path_mean).square().mean()

    def regularise(self) -> Tensor:
        """Each penalty is weighted for all the steps since the last."""
        total = torch.zeros((), device=device())
        if self._config.r1:
            total += self.judging(lambda: self._config.r1 * _REGULARISE_EVERY * self._r1())
        if self._config.path_length:
            total += self.drawing(lambda: self._config.path_length * _REGULARISE_EVERY * self._path_length())
        return total


def train_adversarially(files: Sequence[Path], config: GeneratorConfig, stage: Stage) -> Generator:
    """Returns the running average of the generator's weights. The pictures are all held on the device."""
    spec = GeneratorSpec(config.channels, config.latent, config.latent, config.mapping_layers)
    if len(files) * 3 * spec.resolution**2 > MAX_DATA_BYTES:
        raise InputError(
            f"{len(files):,} pictures at {spec.resolution} px are over the limit of {MAX_DATA_BYTES >> 30} GB"
        )
    pictures = torch.from_numpy(read_pictures(files, spec.resolution, config.fit))
    game = _Game(spec, pictures, config, stage.done)
    optimizers = [game.drawing.optimizer, game.judging.optimizer]
    stage.run(config, game, optimizers, game.step, [(_REGULARISE_EVERY, game.regularise)])
    return game.average.cpu()
