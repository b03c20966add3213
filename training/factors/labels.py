"""A labelled folder as training data: its split, its factors, and the directions that illustrate them."""

import logging
import math
from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch

from ...calibration.promise import LABELS_PROMISE, needs_of
from ...data.dataset import Columns, Row
from ...data.ledger import Ledger
from ...data.pictures import load_rows, picture_size
from ...data.sources import read_dataset
from ...data.spans import check_inputs
from ...data.split import Split, split
from ...runtime.bundle.factors import Direction, Factor
from ...runtime.bundle.manifest import Preprocessing
from ..config import Config, DataConfig
from ..networks.encoder import Encoder

_SHRINK = 0.6  # a camera's finest detail is mostly noise, and time goes with area
_AREAS = 64 * 64, 128 * 96
_PRETRAINED_AREA = 96 * 96  # its filters need things at about the size that they learnt

log = logging.getLogger(__name__)


def read_split(config: Config, data: DataConfig, factors: Sequence[Factor], ledger: Ledger) -> Split:
    """Every row with its role, or a refusal if they could not both train a model and calibrate it.

    The `ledger` holds the roles that pictures have already: from this run's start, or from a teacher.
    """
    check_inputs(data.factors, data.inputs)
    columns = Columns(factors, data.inputs)
    dataset = read_dataset(
        data.folder, columns, ledger, clip_frames=config.clip_frames, unlabelled=data.unlabelled
    )
    rows = split(dataset, ledger, needs_of(LABELS_PROMISE, data.factors, "train", config.seed))
    log.info("Split %s: %s", dataset.place, rows)
    return rows


def usual_size(rows: Sequence[Row], pretrained: bool) -> tuple[int, int]:
    """A width and a height in the pictures' or boxes' usual proportions, and small enough to be quick."""
    sizes = [row.box[2:] if row.box else picture_size(row)[::-1] for row in rows[:: len(rows) // 15 + 1]]
    size = np.median(sizes, 0)
    area = _PRETRAINED_AREA if pretrained else np.clip(_SHRINK**2 * size.prod(), *_AREAS)
    size = size * math.sqrt(area / size.prod())
    width, height = (16 * np.rint(size / 16).clip(2, 32)).astype(int).tolist()
    return width, height


@torch.no_grad()
def illustrated(
    factors: Sequence[Factor], encoder: Encoder, rows: Sequence[Row], rules: Preprocessing
) -> list[Factor]:
    """Give each label the direction in which the styles move with it, while the other labels stay.

    Styles and labels are both as the encoder reads them from training frames.
    """
    samples = load_rows(rows[:: len(rows) // 4000 + 1], rules)
    styles = []
    points = []
    while part := list(islice(samples, 64)):
        inputs = torch.from_numpy(np.stack([sample.inputs for sample in part]))
        estimate = encoder(torch.from_numpy(np.stack([sample.frame for sample in part])), inputs)
        styles.append(encoder.styles(estimate.features))
        points.append(encoder.unwarped(estimate.point, inputs))
    y, x = (torch.cat(part).double() for part in (styles, points))
    x = x - x.mean(0)
    covariance = x.T @ x
    # The ridge keeps labels that nearly repeat each other from getting huge and opposite directions.
    moves = torch.linalg.solve(covariance + (0.02 * covariance.diag() + 1e-12).diag(), x.T @ (y - y.mean(0)))
    return [
        factor.model_copy(update={"direction": Direction(move=tuple(move))})
        for factor, move in zip(factors, moves.tolist(), strict=True)
    ]
