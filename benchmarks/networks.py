"""Networks with seeded random weights, for timing: speed depends on sizes, not on what was learnt."""

import torch
from typing_extensions import Unpack

from ..calibration.promise import PromiseChanges
from ..export import write_bundle
from ..runtime.bundle.folder import Bundle, Location
from ..runtime.errors import InputError
from ..training.config import Config, EncoderConfig, FactorConfig, GeneratorConfig
from ..training.factors.resolve import CONFIG_F, ffhq_factors, resolve_factors
from ..training.loops.regression import new_encoder
from ..training.networks.encoder import Encoder
from ..training.networks.stylegan import Generator, GeneratorSpec, StyledConv, ToRGB
from ..training.saved import Trained, preprocessing


@torch.no_grad()
def random_generator(spec: GeneratorSpec, noise: bool = True) -> Generator:
    generator = Generator(spec)
    for layer in generator.layers:
        if isinstance(layer, StyledConv):
            layer.noise_strength.fill_(0.1 if noise else 0)
        elif isinstance(layer, ToRGB):
            layer.weight.mul_(0.15)  # keeps the picture inside its range
    generator.skip_silent_noise()
    return generator.eval().requires_grad_(False)


@torch.no_grad()
def settled(encoder: Encoder) -> Encoder:
    """Give batch norms the statistics of raw pixels, so that activations are of a usual size."""
    for module in encoder.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    for name, block in encoder.backbone.named_modules():
        if name.endswith("bn3" if encoder.spec.depth == 50 else "bn2") and isinstance(
            block, torch.nn.BatchNorm2d
        ):
            block.weight.mul_(0.1)  # as in a trained ResNet. An untrained one amplifies rounding chaotically.
    size = encoder.spec.height, encoder.spec.width
    channels = 4 if encoder.spec.mask else 3
    coarse = torch.rand(8, channels, 8, 8) * 255
    encoder.train().backbone(torch.nn.functional.interpolate(coarse, size, mode="bilinear"))
    return encoder.eval().requires_grad_(False)


def random_networks(name: str, seed: int = 0) -> Trained:
    if name == "faces":
        spec = CONFIG_F
        encoder = EncoderConfig(depth=50)
        factors = ffhq_factors(CONFIG_F, config_f=False)
    elif name == "clevr":
        spec = GeneratorSpec((12,) * 6, 12, 12, 4)
        encoder = EncoderConfig(depth=18)
        factors = [FactorConfig(name=f"s{i // 2}_{i % 2}", layer=i // 2, channel=i % 2) for i in range(34)]
    else:
        raise InputError(f"unknown size {name!r}: use faces or clevr")
    config = Config(factors=tuple(factors), generator=GeneratorConfig(checkpoint=""))
    side = min(spec.resolution, 256)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        generator = random_generator(spec)
        resolved = tuple(resolve_factors(config, generator))
        network = settled(new_encoder(preprocessing(config, side, side), resolved, encoder, generator))
    return Trained(
        generator,
        network,
        resolved,
        config,
        f"Random weights at the paper's {name} sizes, for timing only.",
    )


def write_random_bundle(
    name: str, folder: Location, seed: int, n: int | None, **changes: Unpack[PromiseChanges]
) -> Bundle:
    if n is None:
        n = 50 if name == "faces" else 1000
    return write_bundle(random_networks(name, seed), folder, n=n, **changes)
