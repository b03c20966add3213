"""A labelled folder as training data: its split, its factors, and the directions that illustrate them."""

import logging
import math
from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch

from ...calibration.request import clips_needed, has_clips, labelled_clips
from ...data.folder import Entry, Role, read_folder
from ...data.labelled import load_entries
from ...data.split import LEAST_HELD_BACK, describe_split, split_for_training
from ...runtime.bundle.factors import Direction, Factor
from ...runtime.bundle.manifest import Preprocessing
from ...runtime.bundle.promise import Promise
from ...runtime.errors import InputError
from ...runtime.inputs.images import read_image
from ..config import Config, DataConfig
from ..networks.encoder import Encoder

PROMISE = Promise(source="data", control="factor")
"""What a bundle of labels promises unless told otherwise."""

_SPARE = 1.2  # for the rows that the domain check will flag
_SHRINK, _AREAS = (
    0.6,
    (64 * 64, 128 * 96),
)  # a camera's finest detail is mostly noise, and time goes with area
log = logging.getLogger(__name__)


def read_split(config: Config, data: DataConfig, factors: Sequence[Factor]) -> list[Entry]:
    """Every row with its role, or a refusal if they could not both train a model and calibrate it."""
    limits = {factor.name: (factor.least, factor.most) for factor in factors}
    entries = read_folder(data.folder, limits, config.clip_frames)
    clips = len({entry.clip for entry in entries})
    needed = math.ceil(_SPARE * clips_needed(PROMISE, data.factors, has_clips(entries)))
    labelled = {
        name: len({e.clip for e in entries if not np.isnan(e.truth[i])}) for i, name in enumerate(limits)
    }
    rarest = max(min(labelled.values()), 1)
    entries = split_for_training(
        entries, math.ceil(needed * (1 if rarest == clips else 1.3 * clips / rarest)), config.seed
    )
    for role, least in ((Role.CALIBRATE, needed), (Role.TUNE, 1), (Role.TRAIN, 2 * LEAST_HELD_BACK)):
        for name, count in labelled_clips(entries, role, data.factors).items():
            if count < least:
                noun = "clips" if has_clips(entries) else "rows"
                cut = ", or cut long drives with --clip-frames N" * has_clips(entries)
                total = math.ceil((needed + 3 * LEAST_HELD_BACK) / 0.85) + 1
                raise InputError(
                    f"{data.folder} has {labelled[name]} {noun} with a label for {name}, which leaves {count} to "
                    f"{role.name.lower()} where {least} are needed. It takes at least {total} in all, and ten times "
                    f"that for narrow intervals: add some{cut}"
                )
    log.info("Split %s: %s", data.folder, describe_split(entries))
    return entries


def usual_size(entries: Sequence[Entry]) -> tuple[int, int]:
    """A width and a height in the pictures' or boxes' usual proportions, and small enough to be quick."""
    sizes = [
        e.box[2:] if e.box else read_image(e.file)[0].shape[1::-1] for e in entries[:: len(entries) // 15 + 1]
    ]
    size = np.median(sizes, 0)
    size = size * math.sqrt(np.clip(_SHRINK**2 * size.prod(), *_AREAS) / size.prod())
    width, height = (16 * np.rint(size / 16).clip(2, 32)).astype(int).tolist()
    return width, height


@torch.no_grad()
def illustrated(
    factors: Sequence[Factor], encoder: Encoder, entries: Sequence[Entry], rules: Preprocessing
) -> list[Factor]:
    """Give each label the direction in which the styles move with it, while the other labels stay.

    Styles and labels are both as the encoder reads them from training frames.
    """
    samples, styles, points = load_entries(entries[:: len(entries) // 4000 + 1], rules), [], []
    while frames := [sample.frame for sample in islice(samples, 64)]:
        estimate = encoder(torch.from_numpy(np.stack(frames)))
        styles.append(encoder.styles(estimate.features))
        points.append(encoder.unwarped(estimate.point) * encoder.deviation[encoder.channels])
    y, x = (torch.cat(part).double() for part in (styles, points))
    x = x - x.mean(0)
    covariance = x.T @ x
    # The ridge keeps labels that nearly repeat each other from getting huge and opposite directions.
    moves = torch.linalg.solve(covariance + (0.02 * covariance.diag() + 1e-12).diag(), x.T @ (y - y.mean(0)))
    return [
        factor.model_copy(update={"direction": Direction(move=tuple(move))})
        for factor, move in zip(factors, moves.tolist(), strict=True)
    ]
