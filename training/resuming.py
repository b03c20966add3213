"""Whether a run's folder may be started or continued with these settings and these rows."""

from pathlib import Path

from ..data.ledger import Ledger
from ..data.split import Split
from ..runtime.errors import InputError
from .config import AUTO, Config, EncoderConfig
from .saved import RUN, read_run_file

_SETTINGS = {
    "generator": ("seed", "generator"),
    "encoder": ("seed", "generator", "data", "encoder", "factors", "ffhq_config_f", "corruptions", "camera"),
}
"""What each stage depends on."""


def has_begun(folder: Path, stage: str) -> bool:
    return any(folder.glob(f"{stage}.*"))


def _with_saved_defaults(config: Config, saved: Config) -> Config:
    """A run goes on with the defaults that it began with, and with what was chosen for it."""
    kept = {
        name: getattr(saved, name) for name in {"camera_without", "clip_frames"} - config.model_fields_set
    }
    settings = config.encoder
    given = {name for name in settings.model_fields_set if getattr(settings, name) != AUTO}
    chosen = {name: getattr(saved.encoder, name) for name in EncoderConfig.model_fields.keys() - given}
    return config.model_copy(update=kept | {"encoder": settings.model_copy(update=chosen)})


def continued(folder: Path, config: Config) -> Config:
    """Check that `config` starts a run here, or continues the one here. A stage not yet begun may change."""
    if not (folder / RUN).exists():
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} exists and is not a training run: choose another --out")
        return config
    saved = read_run_file(folder).config
    begun = [stage for stage in _SETTINGS if has_begun(folder, stage)]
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


def check_same_rows(folder: Path, rows: Split, ledger: Ledger, digest: str | None) -> None:
    """A stage that has begun goes on with the rows that it began on. Some runs know only their pictures."""
    same_pictures = all(ledger.role_of(row) is not None for row in rows.rows) and not ledger.missing_from(
        rows.rows
    )
    if not (same_pictures if digest is None else digest == rows.digest):
        raise InputError(
            f"the pictures, their labels or their clips have changed since {folder} began: choose another --out"
        )
