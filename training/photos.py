"""Unlabelled photos: those that train a generator, and those held back to calibrate its encoder."""

import logging
from pathlib import Path

from ..data.dataset import Role
from ..data.ledger import Ledger
from ..data.needs import Needs
from ..data.roles import LEAST_PHOTOS
from ..data.sources import read_photos
from ..data.split import Split, split

log = logging.getLogger(__name__)


def split_photos(folder: Path, ledger: Ledger, clip_frames: int | None, seed: int, hold_back: bool) -> Split:
    """The photos that a generator trains on, and with `hold_back`, some that calibrate."""
    photos = split(
        read_photos(folder, ledger, clip_frames), ledger, Needs("generator", hold_back=hold_back, seed=seed)
    )
    if held := photos.rows_of(Role.CALIBRATE):
        log.info(
            "Held back %s of %s pictures, for export to calibrate on",
            f"{len(held):,}",
            f"{len(photos.rows):,}",
        )
    else:
        log.info(
            "No pictures are held back to calibrate on, which takes %d: export will need --photos",
            3 * LEAST_PHOTOS,
        )
    return photos
