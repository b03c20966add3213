"""A training run's folder: its configuration, its record of pictures, and its finished networks."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, ValidationError

from ..data.ledger import Ledger
from ..data.sources import listed
from ..runtime.bundle.atomic import write_file
from ..runtime.bundle.factors import Factor, SideInput
from ..runtime.bundle.folder import Location
from ..runtime.bundle.manifest import Preprocessing
from ..runtime.bundle.migration import encoder_from_1, factor_from_1
from ..runtime.bundle.schema import Record
from ..runtime.errors import CheckpointError
from .checkpoints.generators import load_generator
from .checkpoints.weights import METADATA, read_weights, spec_from
from .config import Config
from .networks.encoder import Encoder
from .networks.spec import EncoderSpec
from .networks.stylegan import Generator

RUN = "run.json"
LEDGER = "ledger.npz"
GENERATOR = "generator.safetensors"
ENCODER = "encoder.safetensors"
TEACHER = "teacher"
FORMAT = 3


class RunFile(Record):
    """`split` is the digest of the labelled rows that the encoder began on."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: Literal[3] = FORMAT
    config: Config
    split: str | None = None


def preprocessing(config: Config, width: int, height: int) -> Preprocessing:
    """Labelled frames are stretched, since any part may bear on a label. Others fit as the generator's did."""
    mask = any(name.startswith(("mask", "speckle")) for name in config.corruptions)
    usual = config.generator.fit if config.generator and not config.data else "stretch"
    return Preprocessing(width=width, height=height, mask=mask, fit=config.encoder.fit or usual)


@dataclass(frozen=True)
class Trained:
    """Everything that export needs. The `ledger` says which real pictures were trained on, or set aside."""

    generator: Generator | None
    encoder: Encoder
    factors: tuple[Factor, ...]
    config: Config
    description: str
    ledger: Ledger = field(default_factory=Ledger)
    needs_box: bool = False

    @property
    def inputs(self) -> tuple[SideInput, ...]:
        return self.encoder.spec.side_inputs

    @property
    def rules(self) -> Preprocessing:
        return preprocessing(self.config, self.encoder.spec.width, self.encoder.spec.height)

    @property
    def corruptions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.config.corruptions))


def save_run_file(folder: Path, content: RunFile) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / RUN, content.model_dump_json(indent=1).encode())


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    config = content["config"]
    if content["format"] <= 1:  # which had no camera variation
        config = config | {"camera_without": ["all"]}
    if (
        content["format"] <= 2
    ):  # which served the network's own spreads, and learnt styles together with labels
        config = config | {"encoder": config["encoder"] | {"refit": False, "style_steps": None}}
    return content | {"format": FORMAT, "config": config}


def read_run_file(folder: Path) -> RunFile:
    try:
        content = json.loads((folder / RUN).read_bytes())
        if content["format"] > FORMAT:
            raise CheckpointError(
                f"{folder} has format {content['format']}, newer than {FORMAT}: upgrade semint"
            )
        return RunFile.model_validate(_migrated(content))
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"{folder} is not a training run ({RUN}: {error.strerror}): make one with `semint train`"
        ) from error
    except (ValidationError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{folder / RUN} is damaged: restore it, or train again") from error


def saved_ledger(folder: Path) -> Ledger:
    return Ledger.decode((folder / LEDGER).read_bytes()) if (folder / LEDGER).exists() else Ledger()


def _description(config: Config) -> str:
    generator = config.generator
    drawn = ""
    if generator and generator.scene:
        drawn = f"Synthetic {generator.scene} scenes only. "
        drawn += "The generator is fitted to a renderer, not adversarially trained."
    elif generator and generator.images:
        drawn = f"A StyleGAN2 trained adversarially on the folder {Path(generator.images).name}."
    elif generator:
        drawn = f"A StyleGAN2 read from {Path(generator.checkpoint or '').name}."
    if config.data is None:
        return drawn
    names = [path.name for path in listed(config.data.folder)]
    return f"Trained on the labelled {'folders' if len(names) > 1 else 'folder'} {', '.join(names)}. {drawn}".strip()


def open_run(run: Location) -> Trained:
    """The networks of a finished run."""
    folder = Path(run)
    config = read_run_file(folder).config
    if not (folder / ENCODER).exists():
        raise CheckpointError(f"{folder} has no trained encoder yet: finish it with `semint train`")
    if config.data and not (folder / LEDGER).exists():
        raise CheckpointError(f"{folder} has lost {LEDGER}, which says what it trained on: restore it")
    state = read_weights(folder / ENCODER)
    try:
        described = state.pop(METADATA)
        spec = described["spec"]
        factors = described["factors"]
        if "size" in spec:  # format 1, whose run.json may since have been rewritten
            spec = encoder_from_1(spec)
            factors = map(factor_from_1, factors)
        encoder = Encoder(spec_from(EncoderSpec, spec))
        encoder.load_state_dict(state)
        factors = tuple(map(Factor.model_validate, factors))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{folder / ENCODER} is not a semint encoder: delete it and run `semint train` again"
        ) from error
    generator = load_generator(folder) if config.generator else None
    encoder = encoder.eval().requires_grad_(False)
    needs_box = described.get("needs_box", False)
    return Trained(generator, encoder, factors, config, _description(config), saved_ledger(folder), needs_box)
