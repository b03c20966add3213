"""`train`: a generator if there is one, and then the encoder, each resumed from what the run's folder holds."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.folder import Entry, Role
from ..data.spans import declared_factors, with_spans
from ..data.split import Ledger, encode_ledger, ledger_of
from ..runtime.bundle.atomic import write_file
from ..runtime.bundle.folder import Location
from ..runtime.errors import InputError
from .checkpoints.generators import load_generator, save_generator
from .checkpoints.weights import save_weights
from .config import PRESETS, Config, read_config
from .factors.labels import illustrated, read_split, usual_size
from .factors.latent import LatentSpace
from .factors.resolve import SCENES, resolve_factors
from .loops.adversarial import train_adversarially
from .loops.devices import process_group, rank, wait_for_all
from .loops.fit import fit_generator, psnr
from .loops.regression import train_encoder
from .loops.settings import GeneratorConfig
from .loops.stage import Stage
from .networks.encoder import STRIDE
from .networks.stylegan import Generator
from .photos import hold_back
from .pictures import contact_sheet, draw
from .saved import ENCODER, GENERATOR, LEDGER, RUN, preprocessing, save_config, saved_config, saved_ledger

_SETTINGS = {
    "generator": ("seed", "generator"),
    "encoder": ("seed", "generator", "data", "encoder", "factors", "ffhq_config_f", "corruptions", "camera"),
}
"""What each stage depends on."""

log = logging.getLogger(__name__)


def _continued(folder: Path, config: Config) -> Config:
    """Check that `config` starts a run here, or continues the one here. A stage not yet begun may change."""
    if not (folder / RUN).exists():
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} exists and is not a training run: choose another --out")
        return config
    saved, begun = saved_config(folder), [stage for stage in _SETTINGS if any(folder.glob(f"{stage}.*"))]
    if "encoder" in begun and "camera_without" not in config.model_fields_set:
        config = config.model_copy(update={"camera_without": saved.camera_without})
    if changed := sorted(
        {name for s in begun for name in _SETTINGS[s] if getattr(saved, name) != getattr(config, name)}
    ):
        raise InputError(
            f"{folder} was trained with other settings for {', '.join(changed)}: go on with those by "
            f"`semint train {folder} --out {folder}`, or choose another --out"
        )
    return config


def _record(folder: Path, ledger: Ledger, stage: str) -> None:
    """Note each picture's role, before any is trained on."""
    if any(folder.glob(f"{stage}.*")) and saved_ledger(folder) != ledger:
        raise InputError(
            f"the pictures or their clips have changed since {folder} began: choose another --out"
        )
    wait_for_all()
    if rank() == 0:
        write_file(folder / LEDGER, encode_ledger(ledger))


def _make_generator(folder: Path, config: Config, settings: GeneratorConfig, stage: Stage) -> Generator:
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
        # A stage that began with no ledger has seen every picture already.
        too_late = stage.checkpoint.exists() and not (folder / LEDGER).exists()
        files, ledger = hold_back(Path(settings.images), config.clip_frames, config.seed, not too_late)
        if not too_late:
            _record(folder, ledger, "generator")
        return train_adversarially(files, settings, stage)
    assert settings.checkpoint is not None
    return load_generator(settings.checkpoint)


def _generator(folder: Path, config: Config, settings: GeneratorConfig, stage: Stage) -> Generator:
    if not (folder / GENERATOR).exists():
        generator = _make_generator(folder, config, settings, stage)
        wait_for_all()
        if rank() == 0:
            space, count = LatentSpace(generator), 4 * min(generator.spec.pictures_at_once, 12)
            styles = space.styles(space.sample(count, np.random.default_rng(config.seed)))
            pictures = draw(generator, styles, min(generator.spec.resolution, 256))
            contact_sheet(list(pictures.reshape(4, -1, *pictures.shape[1:]))).save(folder / "samples.png")
            save_generator(generator, folder / GENERATOR)
        wait_for_all()
    return load_generator(folder)


def _input_size(config: Config, generator: Generator | None, entries: Sequence[Entry]) -> tuple[int, int]:
    size = config.encoder.size
    if size is None and generator is not None and not entries:
        size = min(max(generator.spec.resolution, STRIDE), 256)
    return (size, size) if isinstance(size, int) else size or usual_size(entries)


def _source(source: Config | Location, changes: dict[str, Any]) -> Config | str | Path:
    """A folder is a run, whose own settings go on, or labelled pictures, which get the `labelled` preset."""
    if isinstance(source, Config):
        return source
    path = Path(source)
    if (path / RUN).exists():
        return saved_config(path) if path.name != source or not _is_preset(path.name) else path.name
    if path.is_dir() and (changes.get("data") or not _is_preset(str(source))):
        if not changes.get("data", {}).get("factors"):
            raise InputError(
                f"{source} is a folder: name the columns of its truth.csv to learn, with --factor NAME"
            )
        changes["data"]["folder"] = str(path)
        return "labelled"
    return source if isinstance(source, str) else path


def _is_preset(name: str) -> bool:
    return (PRESETS / f"{name}.toml").is_file()


def train(
    source: Config | Location,
    out: Location,
    settings: Sequence[str] = (),
    *,
    factors: Sequence[str] = (),
    units: Mapping[str, str] | None = None,
    limits: Mapping[str, tuple[float, float]] | None = None,
    clip_frames: int | None = None,
    generator: Location | None = None,
    without: Sequence[str] = (),
) -> bool:
    """Train into the folder `out`, resuming what is there.

    `source` is a labelled folder, of which `factors` names the columns to learn; or a preset, a TOML
    file, a `Config` or a run. `without` names parts of the camera variation to leave out. Returns
    whether the run is ready to export: one with no factors yet stops after its generator.
    """
    data = {"factors": list(factors), "units": units, "limits": limits}
    given = {
        "data": {key: value for key, value in data.items() if value},
        "generator": generator and {"checkpoint": str(generator)},
        "clip_frames": clip_frames,
        "camera_without": [part.lower() for part in without],
    }
    changes = {key: value for key, value in given.items() if value or value == 0}
    folder = Path(out)
    config = _continued(folder, read_config(_source(source, changes), settings, changes))

    def stage(name: str) -> Stage:
        torch.manual_seed(config.seed)  # every process must start from the same weights
        return Stage(folder / f"{name}.checkpoint", config.seed, config.checkpoint_seconds)

    if (folder / ENCODER).exists():
        return True
    entries, training, reported = [], [], []
    if labels := config.data:
        reported = declared_factors(labels.factors, labels.units, labels.limits)
        entries = read_split(config, labels, reported)
        training = [entry for entry in entries if entry.role is Role.TRAIN]
        reported = with_spans(reported, training)
    with process_group():
        wait_for_all()
        if rank() == 0:
            save_config(folder, config)
        if entries:
            _record(folder, ledger_of(entries), "encoder")
        wait_for_all()
        drawing = config.generator and _generator(folder, config, config.generator, stage("generator"))
        if drawing and not entries:
            reported = resolve_factors(config, drawing)
        if not reported:
            return False
        rules = preprocessing(config, *_input_size(config, drawing, training))
        encoder = train_encoder(config, rules, reported, drawing, training, stage("encoder"))
        wait_for_all()
        if rank() == 0:
            if drawing and entries:
                reported = illustrated(reported, encoder, training, rules)
            save_weights(
                folder / ENCODER, encoder, encoder.spec, {"factors": [f.model_dump() for f in reported]}
            )
    return True
