"""A training run's folder: its configuration, checkpoints and finished networks."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import ValidationError

from ..calibration.data.corruptions import Corruption
from ..runtime.bundle.atomic import write_file
from ..runtime.bundle.factors import Factor
from ..runtime.bundle.folder import Location
from ..runtime.bundle.schema import Record
from ..runtime.errors import CheckpointError, InputError
from .checkpoints.generators import load_generator, save_generator
from .checkpoints.weights import METADATA, read_weights, save_weights, spec_from
from .config import Config, read_config
from .factors.resolve import SCENES, resolve_factors
from .loops.adversarial import train_adversarially
from .loops.devices import process_group, rank, wait_for_all
from .loops.fit import fit_generator, psnr
from .loops.regression import train_encoder
from .loops.stage import Stage
from .networks.encoder import Encoder, EncoderSpec
from .networks.stylegan import Generator
from .pictures import contact_sheet, draw

RUN, GENERATOR, ENCODER = "run.json", "generator.safetensors", "encoder.safetensors"
FORMAT = 1
log = logging.getLogger(__name__)


class _RunFile(Record):
    format: Literal[1] = FORMAT
    config: Config


@dataclass(frozen=True)
class Trained:
    """Everything that export needs."""

    generator: Generator
    encoder: Encoder
    factors: tuple[Factor, ...]
    corruptions: tuple[str, ...]
    description: str


def _saved_config(folder: Path) -> Config:
    try:
        content = json.loads((folder / RUN).read_bytes())
        if content["format"] > FORMAT:
            raise CheckpointError(
                f"{folder} has format {content['format']}, newer than {FORMAT}: upgrade semint"
            )
        return _RunFile.model_validate(content).config
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"{folder} is not a training run ({RUN}: {error.strerror}): make one with `semint train`"
        ) from error
    except (ValidationError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{folder / RUN} is damaged: restore it, or train again") from error


def _claim(folder: Path, config: Config) -> None:
    """Start a run here, or check that `config` continues the one here. A stage not yet begun may change."""
    if (folder / RUN).exists():
        saved = _saved_config(folder)
        kept = {"seed", "generator"} if any(folder.glob("generator.*")) else set()
        kept |= (
            {"encoder", "factors", "ffhq_config_f", "corruptions"} if any(folder.glob("encoder.*")) else set()
        )
        if changed := sorted(name for name in kept if getattr(saved, name) != getattr(config, name)):
            raise InputError(
                f"{folder} was trained with other settings for {', '.join(changed)}: use those, or another --out"
            )
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not a training run: choose another --out")
    wait_for_all()
    if rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        write_file(folder / RUN, _RunFile(config=config).model_dump_json(indent=1).encode())
    wait_for_all()


def _make_generator(config: Config, stage: Stage) -> Generator:
    settings = config.generator
    if settings.scene:
        scene = SCENES[settings.scene]
        if 2 << len(settings.channels) != scene.size:
            raise InputError(
                f"generator.channels needs one width for each resolution from 4 to {scene.size} px"
            )
        generator = fit_generator(scene, settings, stage)
        log.info("generator: %.1f dB PSNR against the renderer", psnr(generator, scene))
        return generator
    if settings.images:
        return train_adversarially(Path(settings.images), settings, stage)
    assert settings.checkpoint is not None
    return load_generator(settings.checkpoint)


def train(source: Config | str | Path, out: Location, settings: Sequence[str] = ()) -> bool:
    """Train a preset or a TOML file into the folder `out`, resuming what is there.

    Returns whether the run is ready to export. One with no factors yet stops after its generator.
    """
    config = source if isinstance(source, Config) else read_config(source, settings)
    folder = Path(out)

    def stage(name: str) -> Stage:
        torch.manual_seed(config.seed)  # every process must start from the same weights
        return Stage(folder / f"{name}.checkpoint", config.seed, config.checkpoint_seconds)

    with process_group():
        _claim(folder, config)
        if not (folder / GENERATOR).exists():
            generator = _make_generator(config, stage("generator"))
            wait_for_all()
            if rank() == 0:
                with torch.no_grad():
                    styles = generator.styles(
                        torch.randn(4 * min(generator.spec.pictures_at_once, 12), generator.spec.z_dim)
                    )
                pictures = draw(generator, styles, min(generator.spec.resolution, 256))
                contact_sheet(list(pictures.reshape(4, -1, *pictures.shape[1:]))).save(folder / "samples.png")
                save_generator(generator, folder / GENERATOR)
            wait_for_all()
        generator = load_generator(folder)
        factors = resolve_factors(config, generator)
        if factors and not (folder / ENCODER).exists():
            corruptions = [Corruption.named(name) for name in config.corruptions]
            encoder = train_encoder(
                generator, [f.channel for f in factors], corruptions, config.encoder, stage("encoder")
            )
            wait_for_all()
            if rank() == 0:
                save_weights(
                    folder / ENCODER, encoder, encoder.spec, {"factors": [f.model_dump() for f in factors]}
                )
    return bool(factors)


def _description(config: Config) -> str:
    if config.generator.scene:
        return (
            f"Synthetic {config.generator.scene} scenes only. "
            "The generator is fitted to a renderer, not adversarially trained."
        )
    if config.generator.images:
        return f"A StyleGAN2 trained adversarially on the folder {Path(config.generator.images).name}."
    return f"A StyleGAN2 read from {Path(config.generator.checkpoint or '').name}."


def open_run(run: Location) -> Trained:
    """The networks of a finished run."""
    folder = Path(run)
    config = _saved_config(folder)
    if not (folder / ENCODER).exists():
        raise CheckpointError(f"{folder} has no trained encoder yet: finish it with `semint train`")
    state = read_weights(folder / ENCODER)
    try:
        described = state.pop(METADATA)
        encoder = Encoder(spec_from(EncoderSpec, described["spec"]))
        encoder.load_state_dict(state)
        factors = tuple(Factor.model_validate(factor) for factor in described["factors"])
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{folder / ENCODER} is not a semint encoder: delete it and run `semint train` again"
        ) from error
    return Trained(
        load_generator(folder),
        encoder.eval().requires_grad_(False),
        factors,
        config.corruptions,
        _description(config),
    )
