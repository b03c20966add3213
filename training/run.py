"""`train`: a generator if there is one, and then the encoder, each resumed from what the run's folder holds."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.dataset import Role, Row
from ..data.ledger import Ledger
from ..data.sources import Locations, listed
from ..data.spans import declared_factors, with_spans
from ..data.split import Split
from ..runtime.bundle.atomic import write_file
from ..runtime.bundle.factors import Factor
from ..runtime.bundle.folder import Location
from ..runtime.errors import InputError
from .checkpoints.generators import load_generator, save_generator
from .checkpoints.weights import save_weights
from .config import PRESETS, Config, DataConfig, read_config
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
from .photos import split_photos
from .pictures import contact_sheet, draw
from .saved import (
    ENCODER,
    GENERATOR,
    LEDGER,
    RUN,
    RunFile,
    preprocessing,
    read_run_file,
    save_run_file,
    saved_ledger,
)

_SETTINGS = {
    "generator": ("seed", "generator"),
    "encoder": ("seed", "generator", "data", "encoder", "factors", "ffhq_config_f", "corruptions", "camera"),
}
"""What each stage depends on."""

log = logging.getLogger(__name__)


def _has_begun(folder: Path, stage: str) -> bool:
    return any(folder.glob(f"{stage}.*"))


def _with_saved_defaults(config: Config, saved: Config) -> Config:
    """A run goes on with the defaults that it began with."""
    kept = {
        name: getattr(saved, name) for name in {"camera_without", "clip_frames"} - config.model_fields_set
    }
    if "refit" not in config.encoder.model_fields_set:
        kept["encoder"] = config.encoder.model_copy(update={"refit": saved.encoder.refit})
    return config.model_copy(update=kept)


def _continued(folder: Path, config: Config) -> Config:
    """Check that `config` starts a run here, or continues the one here. A stage not yet begun may change."""
    if not (folder / RUN).exists():
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} exists and is not a training run: choose another --out")
        return config
    saved = read_run_file(folder).config
    begun = [stage for stage in _SETTINGS if _has_begun(folder, stage)]
    if "encoder" in begun:
        config = _with_saved_defaults(config, saved)
    if saved.data and config.data:  # folders may move, and their rows are compared later
        places = {"folder": config.data.folder, "unlabelled": config.data.unlabelled}
        saved = saved.model_copy(update={"data": saved.data.model_copy(update=places)})
    if changed := sorted(
        {name for s in begun for name in _SETTINGS[s] if getattr(saved, name) != getattr(config, name)}
    ):
        raise InputError(
            f"{folder} was trained with other settings for {', '.join(changed)}: go on with those by "
            f"`semint train {folder} --out {folder}`, or choose another --out"
        )
    return config


def _check_same_rows(folder: Path, rows: Split, ledger: Ledger, digest: str | None) -> None:
    """A stage that has begun goes on with the rows that it began on. Some runs know only their pictures."""
    same_pictures = all(ledger.role_of(row) is not None for row in rows.rows) and not ledger.missing_from(
        rows.rows
    )
    if not (same_pictures if digest is None else digest == rows.digest):
        raise InputError(
            f"the pictures, their labels or their clips have changed since {folder} began: choose another --out"
        )


def _record(folder: Path, ledger: Ledger) -> None:
    """Note each picture's role, before any is trained on."""
    wait_for_all()
    if rank() == 0:
        write_file(folder / LEDGER, ledger.encode())


def _labelled_rows(folder: Path, config: Config, data: DataConfig, factors: Sequence[Factor]) -> Split:
    if not _has_begun(folder, "encoder"):
        return read_split(config, data, factors, Ledger())
    for path in listed(data.folder):
        if not path.is_dir():
            raise InputError(f"the run's labelled folder {path} is gone: say where it is now with --data DIR")
    ledger = saved_ledger(folder)
    rows = read_split(config, data, factors, ledger)
    _check_same_rows(folder, rows, ledger, read_run_file(folder).split)
    return rows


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
        ledger = saved_ledger(folder) if stage.checkpoint.exists() else Ledger()
        # A stage that began with no ledger has seen every picture already.
        too_late = stage.checkpoint.exists() and not ledger
        clip_frames = 1 if too_late else config.clip_frames
        photos = split_photos(Path(settings.images), ledger, clip_frames, config.seed, not too_late)
        if ledger:
            _check_same_rows(folder, photos, ledger, None)
        _record(folder, photos.ledger)
        return train_adversarially([row.file for row in photos.rows_of(Role.TRAIN)], settings, stage)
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


def _input_size(config: Config, generator: Generator | None, entries: Sequence[Row]) -> tuple[int, int]:
    size = config.encoder.size
    if size is None and generator is not None and not entries:
        size = min(max(generator.spec.resolution, STRIDE), 256)
    return (size, size) if isinstance(size, int) else size or usual_size(entries)


def _source(source: Config | Locations, changes: dict[str, Any]) -> Config | str | Path:
    """A folder is a run, whose own settings go on, or labelled pictures, which get the `labelled` preset."""
    if isinstance(source, Config):
        return source
    paths = listed(source)
    if not paths:
        raise InputError("give a labelled folder, a TOML file, a run or a preset to train from")
    path = paths[0]
    alone = len(paths) == 1
    first = source if isinstance(source, str | os.PathLike) else source[0]
    is_preset = isinstance(first, str) and _is_preset(first)
    if alone and (path / RUN).exists() and not is_preset:
        return read_run_file(path).config
    if not alone or (path.is_dir() and (changes.get("data") or not is_preset)):
        if not changes.get("data", {}).get("factors"):
            raise InputError(
                f"{path} is a folder: name the columns of its truth.csv to learn, with --factor NAME"
            )
        folders = [*map(str, paths), *changes["data"].get("folder", ())]
        changes["data"]["folder"] = folders if len(folders) > 1 else folders[0]
        return "labelled"
    return first if isinstance(first, str) else path


def _is_preset(name: str) -> bool:
    return (PRESETS / f"{name}.toml").is_file()


def train(
    source: Config | Locations,
    out: Location,
    settings: Sequence[str] = (),
    *,
    factors: Sequence[str] = (),
    inputs: Sequence[str] = (),
    data: Locations | None = None,
    unlabelled: Locations | None = None,
    units: Mapping[str, str] | None = None,
    limits: Mapping[str, tuple[float, float]] | None = None,
    clip_frames: int | None = None,
    generator: Location | None = None,
    without: Sequence[str] = (),
) -> bool:
    """Train into the folder `out`, resuming what is there.

    `source` is a labelled folder or several, of which `factors` names the columns to learn; or a preset, a TOML
    file, a `Config` or a run, whose labelled folders `data` replaces. `without` names parts of the camera
    variation to leave out. Returns whether the run is ready to export: one with no factors yet
    stops after its generator.
    """
    columns = {
        "folder": list(map(str, listed(data))),
        "unlabelled": list(map(str, listed(unlabelled))),
        "factors": list(factors),
        "inputs": list(inputs),
        "units": units,
        "limits": limits,
    }
    given = {
        "data": {key: value for key, value in columns.items() if value},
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

    rows = Split()
    reported = []
    if labels := config.data:
        reported = declared_factors(labels.factors, labels.units, labels.limits)
        rows = _labelled_rows(folder, config, labels, reported)
        reported = with_spans(reported, rows.rows_of(Role.TRAIN))
    training = rows.rows_of(Role.TRAIN)
    with process_group():
        wait_for_all()
        if rank() == 0:
            save_run_file(folder, RunFile(config=config, split=rows.digest))
        if rows.rows:
            _record(folder, rows.ledger)
        if (folder / ENCODER).exists():
            return True
        wait_for_all()
        drawing = config.generator and _generator(folder, config, config.generator, stage("generator"))
        if drawing and not training:
            reported = resolve_factors(config, drawing)
        if not reported:
            return False
        rules = preprocessing(config, *_input_size(config, drawing, training))
        encoder = train_encoder(config, rules, reported, drawing, training, stage("encoder"))
        wait_for_all()
        if rank() == 0:
            if drawing and training:
                reported = illustrated(reported, encoder, training, rules)
            save_weights(
                folder / ENCODER, encoder, encoder.spec, {"factors": [f.model_dump() for f in reported]}
            )
    return True
