"""Train the quantile encoder on a generator's degraded pictures, whose styles are known."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ...runtime.bundle.factors import Axes, Factor
from ...runtime.bundle.manifest import Preprocessing
from ..config import Config, EncoderConfig
from ..factors.latent import LatentSpace
from ..networks.encoder import Encoder
from ..networks.perceptual import PictureLoss
from ..networks.pretrained import load_resnet, timm_backbone
from ..networks.resnet import ResNet
from ..networks.spec import EncoderSpec
from ..networks.stylegan import Generator
from .batches import Degrader, GeneratedBatches
from .devices import compute_dtype, device, off_device, on_device
from .losses import factor_loss, row_weights, style_loss
from .settings import Schedule
from .stage import Stage

_MOMENT_SAMPLES = 8192
_STYLE_RATE = 0.012


def encoder_spec(
    rules: Preprocessing, factors: Sequence[Factor], config: EncoderConfig, generator: Generator | None
) -> EncoderSpec:
    count = generator.spec.style_dim if generator else 0
    others = [i for i, factor in enumerate(factors) if factor.channel is None]
    places = [count + others.index(i) if f.channel is None else f.channel for i, f in enumerate(factors)]
    shape = config.depth, config.widths, config.stem, config.features, rules.mask
    return EncoderSpec(rules.width, rules.height, count, tuple(places), *shape, halves=True)


def starting_encoder(spec: EncoderSpec, config: EncoderConfig, resuming: bool = False) -> Encoder:
    """With the pretrained weights that `config` names, or else random ones."""
    if config.pretrained:
        backbone, spec = timm_backbone(config.pretrained, spec)
        encoder = Encoder(spec)
        encoder.backbone = backbone
        return encoder
    encoder = Encoder(spec)
    if config.weights and not resuming:
        assert isinstance(encoder.backbone, ResNet)
        load_resnet(encoder.backbone, spec, config.weights)
    return encoder


@torch.no_grad()
def set_style_moments(encoder: Encoder, generator: Generator, factors: Sequence[Factor] = ()) -> None:
    """The mean and deviation of each style, and then of each of `factors` that is no channel."""
    space = LatentSpace(generator)
    targets = space.styles(space.sample(_MOMENT_SAMPLES, np.random.default_rng(0))).cpu()
    others = [factor for factor in factors if factor.channel is None]
    values = Axes.of(others, generator.spec.style_dim).values(targets.numpy())
    targets = torch.cat([targets, torch.from_numpy(values)], 1)
    encoder.mean[: targets.shape[1]] = targets.mean(0)
    encoder.deviation[: targets.shape[1]] = targets.std(0).where(targets.amax(0) > targets.amin(0), 0)


def new_encoder(
    rules: Preprocessing,
    factors: Sequence[Factor],
    config: EncoderConfig,
    generator: Generator,
    resuming: bool = False,
) -> Encoder:
    """An untrained encoder that knows its targets' moments."""
    encoder = starting_encoder(encoder_spec(rules, factors, config, generator), config, resuming)
    set_style_moments(encoder, generator, factors)
    return encoder


class StyleTask:
    """A generator's pictures, and the loss of the styles that an `encoder` on the device reads from them."""

    def __init__(
        self,
        encoder: Encoder,
        generator: Generator,
        rules: Preprocessing,
        settings: EncoderConfig,
        stage: Stage,
    ) -> None:
        generator = copy.deepcopy(generator).requires_grad_(False).to(device())
        self.draw = GeneratedBatches(
            generator, rules, settings.batch, settings.views, settings.steps, stage.done
        )
        self._encoder = encoder
        self._picture_loss = PictureLoss(generator, settings) if settings.lpips or settings.identity else None
        self._varying = encoder.deviation[: encoder.spec.style_dim] > 0

    def loss(self, features: Tensor, styles: Tensor, rows: Tensor | None = None) -> Tensor:
        encoder = self._encoder
        guess = encoder.point(features)[:, : encoder.spec.style_dim]
        loss = style_loss(guess, encoder.standardised(styles), self._varying, rows)
        if self._picture_loss is None:
            return loss
        return loss + self._picture_loss(encoder.styles(features), styles)


def train_on_generator(
    config: Config, rules: Preprocessing, factors: Sequence[Factor], generator: Generator, stage: Stage
) -> Encoder:
    settings = config.encoder
    encoder = on_device(new_encoder(rules, factors, settings, generator, stage.checkpoint.exists()))
    task = StyleTask(encoder, generator, rules, settings, stage)
    degraded = Degrader(config, rules)
    axes = Axes.of([factor for factor in factors if factor.kind == "direction"], encoder.spec.style_dim)
    read, offset = (torch.from_numpy(part.copy()).to(device()) for part in (axes.read.T, axes.offset))

    def batch_loss() -> Tensor:
        pictures, styles = task.draw()
        estimate = encoder(degraded(pictures), dtype=compute_dtype())
        rows = row_weights(estimate) if settings.balance else None
        targets = encoder.standardised(torch.cat([styles, styles @ read + offset], 1))[:, encoder.channels]
        return task.loss(estimate.features, styles, rows) + factor_loss(
            estimate, targets, settings.alpha, rows
        )

    stage.minimise(settings, encoder, batch_loss)
    return off_device(encoder)


def add_styles(
    trained: Encoder, config: Config, rules: Preprocessing, generator: Generator, steps: int, stage: Stage
) -> Encoder:
    """An encoder that gives just what one `trained` on labels does, and reads the styles in a new branch."""
    count = generator.spec.style_dim
    places = tuple(count + place for place in trained.spec.channels)
    encoder = Encoder(replace(trained.spec, style_dim=count, channels=places, style_branch=True))
    set_style_moments(encoder, generator)
    on_device(encoder)
    branch = encoder.branch
    assert branch is not None
    backbone = on_device(copy.deepcopy(trained))
    settings = config.encoder.model_copy(update={"steps": steps, "batch": -(-config.encoder.batch // 2)})
    task = StyleTask(encoder, generator, rules, settings, stage)
    degraded = Degrader(config, rules)

    def batch_loss() -> Tensor:
        pictures, styles = task.draw()
        with torch.no_grad():
            middle, _ = backbone.maps(degraded(pictures), compute_dtype())
        return task.loss(branch(middle), styles)

    schedule = Schedule(steps=steps, optimizer="muon", rate=_STYLE_RATE, decay=0.8)
    stage.minimise(schedule, nn.ModuleList([branch, encoder.point]), batch_loss)
    state = off_device(encoder).state_dict()
    for name, tensor in trained.state_dict().items():
        # The styles come first in these, and all else is the same size in both.
        part = (
            state[name][count:]
            if name in ("point.weight", "point.bias", "mean", "deviation")
            else state[name]
        )
        part.copy_(tensor)
    return encoder
