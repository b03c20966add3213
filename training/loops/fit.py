"""Fit a generator to a renderer whose factors are known. No discriminator takes part."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..networks.stylegan import Generator, ToRGB
from ..scenes.scene import Scene
from .devices import compute_dtype, device
from .settings import GeneratorConfig
from .stage import Stage

OVERSHOOT = 1.1


def fit_generator(scene: Scene, config: GeneratorConfig, stage: Stage) -> Generator:
    generator = scene.generator(config.channels).to(device())
    for layer in generator.layers:
        if isinstance(layer, ToRGB):
            layer.weight.data *= 0.1  # start near grey

    def batch_loss() -> Tensor:
        # An interval's end can lie a little outside a factor's range, and must still be drawn.
        w = (torch.rand(config.batch, len(scene.factors), device=device()) * 2 - 1) * OVERSHOOT
        drawn = generator.synthesize(generator.affine(w), compute_dtype())
        return F.smooth_l1_loss(drawn, scene.render(w), beta=0.2)

    stage.minimise(config, generator, batch_loss)
    return generator.cpu()


@torch.no_grad()
def psnr(generator: Generator, scene: Scene, count: int = 256) -> float:
    """Peak signal-to-noise ratio in dB against the renderer, from the error pooled over scenes."""
    w = torch.rand(count, len(scene.factors), generator=torch.Generator().manual_seed(0)) * 2 - 1
    errors = [
        F.mse_loss(generator.synthesize(generator.affine(part)).clamp(-1, 1), scene.render(part))
        for part in w.split(8)
    ]
    return float(10 * torch.log10(4 / torch.stack(errors).mean()))
