"""Which channels and directions a run reports, and in what units."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.bundle.factors import Direction, Factor
from ...runtime.errors import InputError
from ..config import Config
from ..networks.stylegan import Generator, GeneratorSpec
from ..scenes.clevr import CLEVR
from ..scenes.road import ROAD
from ..scenes.scene import Scene
from .latent import LatentSpace
from .settings import FactorConfig
from .vectors import read_vector

SCENES = {"road": ROAD, "clevr": CLEVR}
CONFIG_F = GeneratorSpec((512, 512, 512, 512, 512, 256, 128, 64, 32))
log = logging.getLogger(__name__)

# (layer, channel) of the 33 channels used by Sankaranarayanan et al. 2022, under the meanings that
# Wu et al. 2021 found in NVIDIA's FFHQ config-f weights. Two have no published meaning.
FFHQ = {
    "hair colour": ((12, 479), (12, 266), (11, 286)),
    "wavy hair": ((6, 500), (8, 128), (5, 92), (6, 394), (6, 323)),
    "bangs": ((3, 259), (6, 285), (5, 414), (6, 128), (9, 295), (6, 322), (6, 487), (6, 504)),
    "hairline": ((6, 497),),
    "smile": ((6, 501),),
    "lipstick": ((15, 45),),
    "sideburns": ((12, 237),),
    "goatee": ((9, 421),),
    "earrings": ((8, 81),),
    "glasses": ((3, 288), (2, 175), (3, 120), (2, 97)),
    "suit": ((9, 441), (8, 292), (11, 358), (6, 223)),
    "gender": ((9, 6),),
    "": ((9, 132), (5, 200)),
}


def ffhq_factors(spec: GeneratorSpec, config_f: bool) -> list[FactorConfig]:
    """Another training run has the same shapes and other meanings, so names need the user's word."""
    if spec.channels != CONFIG_F.channels or (config_f and spec != CONFIG_F):
        raise InputError(
            "the FFHQ channel list belongs to NVIDIA's config-f weights (1024 px, 8 mapping layers, no clamp), "
            "and this generator differs: find its own channels with `semint discover`"
        )
    factors = []
    for meaning, channels in FFHQ.items():
        for number, (layer, channel) in enumerate(channels, 1):
            name = f"s{layer}_{channel}"
            group = None
            if config_f and meaning:
                name, group = (f"{meaning} {number}", meaning) if len(channels) > 1 else (meaning, None)
            factors.append(FactorConfig(name=name, layer=layer, channel=channel, group=group))
    return factors


def _scene_factors(scene: Scene, spec: GeneratorSpec) -> list[Factor]:
    return [
        Factor(
            name=factor.name,
            channel=index,
            scale=(factor.high - factor.low) / (2 * reach),
            offset=(factor.high + factor.low) / 2,
            unit=factor.unit,
            span=(factor.low, factor.high),
            limits=factor.limits,
        )
        for factor, (index, reach) in zip(scene.factors, scene.channels(spec), strict=True)
        if factor.reported
    ]


def _axis(entry: FactorConfig, space: LatentSpace) -> tuple[Tensor, Tensor]:
    """The weights that read the factor from the styles, and the move that raises it by one. [D] each."""
    spec = space.generator.spec
    if entry.direction is not None:
        vector = read_vector(Path(entry.direction), spec, entry.component, entry.w_layers)
        move = space.style_move(vector.move).cpu()
        read = space.style_read(vector.read, move != 0)
        if not read @ move > 0:
            raise InputError(
                f"factor {entry.name!r} is a direction in which this generator's styles never vary"
            )
        return read, move / (read @ move)
    assert entry.layer is not None and entry.channel is not None
    try:
        alone = (torch.arange(spec.style_dim) == spec.style_index(entry.layer, entry.channel)).float()
    except IndexError as error:
        raise InputError(f"factor {entry.name!r}: there is {error}") from error
    return alone, alone


def _factor(entry: FactorConfig, space: LatentSpace) -> Factor:
    read, move = _axis(entry, space)
    mean = float(read @ space.style_means)
    deviation = space.deviation(read)
    if deviation == 0:
        raise InputError(f"factor {entry.name!r} is a style that never varies: choose another channel")
    scale = entry.scale
    offset = entry.offset
    unit = entry.unit or ""
    if scale is None:
        scale = (-1 if entry.reverse else 1) / deviation
        offset = offset - mean * scale
        unit = "sd" if entry.unit is None else entry.unit
    elif entry.direction is not None:
        offset -= mean * scale  # a direction's own zero is the mean picture
    centre = mean * scale + offset
    reach = 3 * deviation * abs(scale)
    span = (centre - reach, centre + reach)
    common = {"name": entry.name, "offset": offset, "unit": unit, "group": entry.group, "span": span}
    if entry.direction is None:
        return Factor(channel=int(read.argmax()), scale=scale, **common)
    direction = Direction(move=tuple((move / scale).tolist()), read=tuple((read * scale).tolist()))
    return Factor(direction=direction, **common)


def resolve_factors(config: Config, generator: Generator) -> list[Factor]:
    spec = generator.spec
    if config.generator and config.generator.scene:
        return _scene_factors(SCENES[config.generator.scene], spec)
    wanted = config.factors
    if wanted == "ffhq":
        wanted = ffhq_factors(spec, config.ffhq_config_f)
        if not config.ffhq_config_f:
            log.warning(
                "Channels are reported by number. If these are NVIDIA's FFHQ config-f weights, "
                "set ffhq_config_f=true to name them"
            )
    if not wanted:
        return []
    space = LatentSpace(generator)
    return [_factor(entry, space) for entry in wanted]
