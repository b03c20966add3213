"""Train the quantile encoder on degraded pictures: generated ones, labelled ones, or both."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...data.dataset import Row
from ...data.degrade.camera import resaving
from ...data.degrade.corruptions import Corruption, degrade
from ...runtime.bundle.factors import Axes, Factor
from ...runtime.bundle.manifest import Preprocessing
from ..config import Config, EncoderConfig
from ..factors.latent import LatentSpace
from ..networks.encoder import Encoder, EncoderSpec, Estimate
from ..networks.perceptual import PictureLoss
from ..networks.pretrained import load_backbone
from ..networks.stylegan import Generator
from .batches import GeneratedBatches, LabelledBatches, TorchDraws
from .devices import compute_dtype, device
from .losses import factor_loss, row_weights, style_loss
from .stage import Stage

_MOMENT_SAMPLES = 8192
_LABEL_WEIGHT = 3.0  # of the labels' loss, beside the styles'


@torch.no_grad()
def new_encoder(
    rules: Preprocessing,
    factors: Sequence[Factor],
    config: EncoderConfig,
    generator: Generator | None,
    labels: np.ndarray | None = None,
) -> Encoder:
    """An untrained encoder that knows its targets' moments: the styles', and then those of each factor
    that is no channel, from the generator or from the `labels` [n, K]."""
    count = generator.spec.style_dim if generator else 0
    others = [i for i, factor in enumerate(factors) if factor.channel is None]
    places = [count + others.index(i) if f.channel is None else f.channel for i, f in enumerate(factors)]
    shape = config.depth, config.widths, config.stem, config.features, rules.mask
    encoder = Encoder(
        EncoderSpec(rules.width, rules.height, count, tuple(places), *shape, labels is not None)
    )
    if generator is not None:
        space = LatentSpace(generator)
        targets = space.styles(space.sample(_MOMENT_SAMPLES, np.random.default_rng(0))).cpu()
        if labels is None:
            values = Axes.of(factors, count).values(targets.numpy())
            targets = torch.cat([targets, torch.from_numpy(values[:, others])], 1)
        encoder.mean[: targets.shape[1]] = targets.mean(0)
        encoder.deviation[: targets.shape[1]] = targets.std(0).where(targets.amax(0) > targets.amin(0), 0)
    if labels is not None:
        # These hold up under long tails and under ties, where a standard deviation or a MAD would not.
        middle = np.nanmedian(labels, 0)
        distances = np.abs(labels - middle)
        encoder.mean[count:] = torch.from_numpy(middle)
        encoder.deviation[count:] = torch.from_numpy(
            2 * np.nanmedian(np.where(distances > 0, distances, np.nan), 0)
        )
    return encoder


def train_encoder(
    config: Config,
    rules: Preprocessing,
    factors: Sequence[Factor],
    generator: Generator | None,
    entries: Sequence[Row],
    stage: Stage,
) -> Encoder:
    """With labelled `entries`, a generator adds half as many rows again, which teach the styles alone."""
    settings, corruptions = config.encoder, [Corruption.named(name) for name in config.corruptions]
    labels = np.stack([entry.truth for entry in entries]) if entries else None
    encoder = new_encoder(rules, factors, settings, generator, labels)
    if settings.weights and not stage.checkpoint.exists():
        load_backbone(encoder, settings.weights)
    encoder.to(device(), memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]
    if entries and settings.epochs:
        steps = min(settings.steps, max(settings.epochs * len(entries) // settings.batch, 1))
        settings = settings.model_copy(update={"steps": steps})
    count, draws = encoder.spec.style_dim, TorchDraws()
    labelled = LabelledBatches(entries, rules, settings.batch, config.seed) if entries else None
    generated = picture_loss = None
    if generator is not None:
        generator = copy.deepcopy(generator).requires_grad_(False).to(device())
        batch = -(-settings.batch // (2 if entries else 1))
        generated = GeneratedBatches(generator, rules, batch, settings.views, settings.steps, stage.done)
        picture_loss = PictureLoss(generator, settings) if settings.lpips or settings.identity else None
    axes = Axes.of([factor for factor in factors if factor.kind == "direction"], count)
    read, offset = (torch.from_numpy(part.copy()).to(device()) for part in (axes.read.T, axes.offset))
    varying = encoder.deviation[:count] > 0

    @torch.no_grad()
    def frames(pictures: Tensor) -> Tensor:
        groups = list(zip(corruptions, draws.partition(len(pictures), len(corruptions)), strict=True))
        return degrade(pictures, groups, config.camera, draws, rules.mask, resaving(settings.resave))

    def generated_loss(estimate: Estimate, styles: Tensor) -> Tensor:
        rows = row_weights(estimate) if settings.balance and not entries else None
        guess = encoder.point(estimate.features)[:, :count]
        loss = style_loss(guess, encoder.standardised(styles), varying, rows)
        if not entries:
            targets = encoder.standardised(torch.cat([styles, styles @ read + offset], 1))
            loss = loss + factor_loss(estimate, targets[:, encoder.channels], settings.alpha, rows)
        return (
            loss if picture_loss is None else loss + picture_loss(encoder.styles(estimate.features), styles)
        )

    def labelled_loss(estimate: Estimate, values: Tensor) -> Tensor:
        rows = row_weights(estimate) if settings.balance else None
        return _LABEL_WEIGHT * factor_loss(estimate, encoder.warped(values), settings.alpha, rows)

    parts = [
        (batches, loss)
        for batches, loss in ((labelled, labelled_loss), (generated, generated_loss))
        if batches
    ]

    def batch_loss() -> Tensor:
        drawn = [batches() for batches, _ in parts]
        estimate = encoder(torch.cat([frames(pictures) for pictures, _ in drawn]), compute_dtype())
        pieces = zip(*(part.split([len(targets) for _, targets in drawn]) for part in estimate), strict=True)
        losses = [
            loss(Estimate(*piece), targets)
            for (_, loss), piece, (_, targets) in zip(parts, pieces, drawn, strict=True)
        ]
        return torch.stack(losses).sum()

    stage.minimise(settings, encoder, batch_loss, labelled.refresh if labelled else None)
    return encoder.to("cpu", memory_format=torch.contiguous_format).eval()  # pyright: ignore[reportCallIssue]
