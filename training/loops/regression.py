"""Train the quantile encoder on degraded pictures from a frozen generator."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...calibration.data.corruptions import Corruption, resaved
from ...runtime.inputs.frames import Pixels, pack
from ...runtime.inputs.resize import resize
from ..config import EncoderConfig
from ..networks.encoder import STRIDE, Encoder, EncoderSpec
from ..networks.perceptual import PictureLoss
from ..networks.pretrained import load_backbone
from ..networks.stylegan import Generator, to_pixels
from .devices import compute_dtype, device
from .losses import style_loss
from .stage import Stage

_POOL_BYTES = 256 << 20
_MOMENT_SAMPLES = 8192


@torch.no_grad()
def style_moments(generator: Generator) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation of each style, [D]. A constant style has deviation 0 exactly."""
    z = torch.randn(_MOMENT_SAMPLES, generator.spec.z_dim, generator=torch.Generator().manual_seed(0))
    styles = generator.styles(z.to(generator.const.device))
    return styles.mean(0), styles.std(0).where(styles.amax(0) > styles.amin(0), 0)


def new_encoder(generator: Generator, channels: Sequence[int], config: EncoderConfig, mask: bool) -> Encoder:
    size = config.size or min(max(generator.spec.resolution, STRIDE), 256)
    encoder = Encoder(
        EncoderSpec(
            size,
            generator.spec.style_dim,
            tuple(channels),
            config.depth,
            config.widths,
            config.stem,
            config.features,
            mask,
        )
    )
    encoder.mean, encoder.deviation = (moment.cpu() for moment in style_moments(generator))
    return encoder


class _Pool:
    """Recent clean pictures. Drawing one costs more than a training step on it, so each is used
    about `views` times, under different corruptions."""

    def __init__(self, generator: Generator, size: int, config: EncoderConfig) -> None:
        self.generator, self.size, self.batch = generator, size, config.batch
        self.fresh = -(-config.batch // config.views)
        self.capacity = config.batch
        if config.views > 1:
            self.capacity = max(
                config.batch, min(_POOL_BYTES // (3 * size**2), self.fresh * config.steps // 50)
            )
        self.rows: list[tuple[Pixels, Tensor]] = []

    @torch.no_grad()
    def next_batch(self, rng: np.random.Generator) -> tuple[list[Pixels], Tensor]:
        del self.rows[: self.fresh]
        while len(self.rows) < self.capacity:
            count = min(self.fresh, self.generator.spec.pictures_at_once)
            z = torch.randn(count, self.generator.spec.z_dim, device=self.generator.const.device)
            styles = self.generator.styles(z)
            pictures = to_pixels(self.generator.synthesize(styles, compute_dtype())).contiguous().cpu()
            self.rows += zip((resize(p, self.size) for p in pictures.numpy()), styles, strict=True)
        chosen = [self.rows[i] for i in rng.choice(len(self.rows), self.batch, replace=False)]
        return [picture for picture, _ in chosen], torch.stack([styles for _, styles in chosen])


def train_encoder(
    generator: Generator,
    channels: Sequence[int],
    corruptions: Sequence[Corruption],
    config: EncoderConfig,
    stage: Stage,
) -> Encoder:
    encoder = new_encoder(generator, channels, config, any(c.masks for c in corruptions))
    if config.weights and not stage.checkpoint.exists():
        load_backbone(encoder, config.weights)
    encoder.to(device())
    generator = copy.deepcopy(generator).requires_grad_(False).to(device())
    picture_loss = PictureLoss(generator, config) if config.lpips or config.identity else None
    size = encoder.spec.size
    pool = _Pool(generator, size, config)
    frames = np.empty((config.batch, size, size, 3 + encoder.spec.mask), np.uint8)

    def batch_loss() -> Tensor:
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        pictures, styles = pool.next_batch(rng)
        for picture, frame in zip(pictures, frames, strict=True):
            pixels, mask = corruptions[int(rng.integers(len(corruptions)))](picture, rng)
            if mask is None and rng.random() < config.resave:
                pixels = resaved(pixels, rng)
            pack(pixels, mask, frame)
        estimate = encoder(torch.from_numpy(frames).to(device()), compute_dtype())
        loss = style_loss(encoder, estimate, styles, config.alpha, config.balance)
        if picture_loss is not None:
            loss = loss + picture_loss(encoder.styles(estimate.features), styles)
        return loss

    stage.minimise(config, encoder, batch_loss)
    return encoder.cpu().eval()
