"""A run's stages: a generator if there is one, and then the encoder, each resumed from what its folder holds."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.dataset import Role, Row
from ..data.ledger import Ledger
from ..data.sources import listed
from ..data.spans import declared_factors, needs_box, with_spans
from ..data.split import Split
from ..runtime.bundle.atomic import write_file
from ..runtime.bundle.factors import Factor
from ..runtime.bundle.manifest import Preprocessing
from ..runtime.errors import InputError
from .blending import blend
from .checkpoints.generators import load_generator, save_generator
from .checkpoints.weights import save_weights
from .config import NONE, Config, DataConfig
from .factors.labels import illustrated, read_split, usual_size
from .factors.latent import LatentSpace
from .factors.resolve import SCENES, resolve_factors
from .loops.adversarial import train_adversarially
from .loops.devices import rank, wait_for_all
from .loops.fit import fit_generator, psnr
from .loops.labelled import labelled_encoder, train_on_labels
from .loops.regression import add_styles, train_on_generator
from .loops.settings import GeneratorConfig
from .loops.stage import Stage
from .networks.encoder import Encoder
from .networks.spec import STRIDE
from .networks.stylegan import Generator
from .photos import split_photos
from .pictures import contact_sheet, draw
from .recipe import with_recipe
from .resuming import check_same_rows, has_begun
from .saved import (
    ENCODER,
    GENERATOR,
    LEDGER,
    TEACHER,
    RunFile,
    preprocessing,
    read_run_file,
    save_run_file,
    saved_ledger,
)
from .teaching.lessons import prepare_lessons
from .teaching.teachers import check_teaches, open_teacher, teaching_bundle

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A run's `folder`, and the `config` that it was trained with, in which nothing is left to "auto".

    It is true if it is `ready` to export, and may be given wherever a run's path is wanted.
    """

    folder: Path
    config: Config
    ready: bool

    def __bool__(self) -> bool:
        return self.ready

    def __fspath__(self) -> str:
        return str(self.folder)


def _record(folder: Path, ledger: Ledger) -> None:
    """Note each picture's role, before any is trained on."""
    wait_for_all()
    if rank() == 0:
        write_file(folder / LEDGER, ledger.encode())


def _labelled_rows(folder: Path, config: Config, data: DataConfig, factors: Sequence[Factor]) -> Split:
    if not has_begun(folder, "encoder"):
        teacher = teaching_bundle(config.encoder)
        ledger = Ledger.of(teacher).for_student() if teacher else Ledger()
        rows = read_split(config, data, factors, ledger)
        if teacher:
            check_teaches(teacher, factors, rows.inputs)
        return rows
    for path in listed(data.folder):
        if not path.is_dir():
            raise InputError(f"the run's labelled folder {path} is gone: say where it is now with --data DIR")
    ledger = saved_ledger(folder)
    rows = read_split(config, data, factors, ledger)
    check_same_rows(folder, rows, ledger, read_run_file(folder).split)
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
            check_same_rows(folder, photos, ledger, None)
        _record(folder, photos.ledger)
        return train_adversarially([row.file for row in photos.rows_of(Role.TRAIN)], settings, stage)
    assert settings.checkpoint is not None
    return load_generator(settings.checkpoint)


def _generator(folder: Path, config: Config, settings: GeneratorConfig, stage: Stage) -> Generator:
    if not (folder / GENERATOR).exists():
        generator = _make_generator(folder, config, settings, stage)
        wait_for_all()
        if rank() == 0:
            space = LatentSpace(generator)
            count = 4 * min(generator.spec.pictures_at_once, 12)
            styles = space.styles(space.sample(count, np.random.default_rng(config.seed)))
            pictures = draw(generator, styles, min(generator.spec.resolution, 256))
            contact_sheet(list(pictures.reshape(4, -1, *pictures.shape[1:]))).save(folder / "samples.png")
            save_generator(generator, folder / GENERATOR)
        wait_for_all()
    return load_generator(folder)


def _rules(config: Config, generator: Generator | None, training: Sequence[Row]) -> Preprocessing:
    size = config.encoder.size
    if size is None and generator is not None and not training:
        size = min(max(generator.spec.resolution, STRIDE), 256)
    if isinstance(size, int):
        return preprocessing(config, size, size)
    return preprocessing(config, *(size or usual_size(training, bool(config.encoder.pretrained))))


def _stage(folder: Path, config: Config, name: str) -> Stage:
    torch.manual_seed(config.seed)  # every process must start from the same weights
    return Stage(folder / f"{name}.checkpoint", config.seed, config.checkpoint_seconds)


def _learn_labels(
    folder: Path,
    config: Config,
    rules: Preprocessing,
    factors: Sequence[Factor],
    rows: Split,
    generator: Generator | None,
) -> Encoder:
    settings = config.encoder
    alongside = None if settings.style_steps else generator
    stage = _stage(folder, config, "encoder")
    encoder = labelled_encoder(rules, factors, settings, rows, alongside, stage.checkpoint.exists())
    lessons = None
    if settings.teacher not in (None, NONE):
        with closing(open_teacher(settings, rules, factors, rows.inputs)) as teacher:
            lessons = prepare_lessons(teacher, encoder, factors, rows, settings.taught, folder / TEACHER)
    taught = train_on_labels(encoder, config, rules, rows.rows_of(Role.TRAIN), lessons, alongside, stage)
    blend(encoder, taught, factors, rows, config, rules)
    if generator is None or settings.style_steps is None:
        return encoder
    return add_styles(
        encoder, config, rules, generator, settings.style_steps, _stage(folder, config, "styles")
    )


def run_stages(folder: Path, config: Config) -> Run:
    rows = Split()
    factors = []
    if data := config.data:
        factors = declared_factors(data.factors, data.units, data.limits)
        rows = _labelled_rows(folder, config, data, factors)
        factors = with_spans(factors, rows.rows_of(Role.TRAIN))
        if not has_begun(folder, "encoder"):
            config = with_recipe(config, rows)
    training = rows.rows_of(Role.TRAIN)
    wait_for_all()
    if rank() == 0:
        save_run_file(folder, RunFile(config=config, split=rows.digest))
    if rows.rows:
        _record(folder, rows.ledger)
    if (folder / ENCODER).exists():
        return Run(folder, config, ready=True)
    wait_for_all()
    generator = None
    if config.generator:
        generator = _generator(folder, config, config.generator, _stage(folder, config, "generator"))
    rules = _rules(config, generator, training)
    if training:
        encoder = _learn_labels(folder, config, rules, factors, rows, generator)
    else:
        assert generator is not None
        factors = resolve_factors(config, generator)
        if not factors:
            return Run(folder, config, ready=False)
        encoder = train_on_generator(config, rules, factors, generator, _stage(folder, config, "encoder"))
    wait_for_all()
    if rank() == 0:
        if generator and training:
            factors = illustrated(factors, encoder, training, rules)
        described: dict[str, Any] = {"factors": [factor.model_dump() for factor in factors]}
        if encoder.spec.reads_boxes:
            described["needs_box"] = needs_box(rows)
        save_weights(folder / ENCODER, encoder, encoder.spec, described)
        shutil.rmtree(folder / TEACHER, ignore_errors=True)  # hundreds of MB, which only a resumed run reads
    return Run(folder, config, ready=True)
