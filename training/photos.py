"""Unlabelled photos: those that train a generator, and those held back to calibrate its encoder."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..data.clips import by_number, check_independent
from ..data.folder import Role, file_digest
from ..data.split import Ledger
from ..runtime.errors import InputError
from ..runtime.inputs.images import find_images

_SHARE, _LEAST, _MOST = 0.15, 80, 1000  # of clips
log = logging.getLogger(__name__)


def list_photos(folder: Path, clip_frames: int | None) -> Mapping[Path, str]:
    """Each picture and its clip: a run of `clip_frames` by name, or the picture alone."""
    if not folder.is_dir():
        raise InputError(f"{folder} must be a folder of pictures")
    files = sorted(find_images([folder], recursive=True), key=by_number)
    clips = {file: f"clip {i // (clip_frames or 1)}" for i, file in enumerate(files)}
    if clip_frames != 1:
        check_independent(folder, {file: (clip, "") for file, clip in clips.items()})
    return clips


def hold_back(folder: Path, clip_frames: int | None, seed: int, wanted: bool) -> tuple[list[Path], Ledger]:
    """The files to train on, and every picture's role."""
    photos = list_photos(folder, clip_frames if wanted else 1)
    clips = list(dict.fromkeys(photos.values()))
    count = min(max(round(_SHARE * len(clips)), _LEAST), _MOST) if wanted and len(clips) >= 3 * _LEAST else 0
    held = {clips[i] for i in np.random.default_rng(seed).permutation(len(clips))[:count]}
    files = [file for file, clip in photos.items() if clip not in held]
    ledger = {file_digest(file): Role.CALIBRATE for file, clip in photos.items() if clip in held}
    if held:
        log.info(
            "Held back %s of %s pictures, for export to calibrate on", f"{len(ledger):,}", f"{len(photos):,}"
        )
    else:
        log.info(
            "No pictures are held back to calibrate on, which takes %d: export will need --photos", 3 * _LEAST
        )
    return files, ledger | dict.fromkeys(map(file_digest, files), Role.TRAIN)
