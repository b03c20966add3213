"""After training, the tuning rows say how far to trust the teacher, and how far the picture beside side inputs."""

import logging
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data.dataset import Role, Row
from ..data.pictures import load_rows
from ..data.split import Split
from ..runtime.bundle.factors import Factor
from ..runtime.bundle.manifest import Preprocessing
from .config import Config
from .loops.batches import Degrader
from .loops.devices import device
from .networks.encoder import Encoder
from .teaching.lessons import labels_and_inputs, spaced

_SHARES = torch.linspace(0, 1, 5)
_MOST_ROWS = 2000
log = logging.getLogger(__name__)


class _Tuning(NamedTuple):
    """The rows as recorded, and then degraded: `features` [2n, F], warped `targets` [2n, K], and `clips` [2n]."""

    features: Tensor
    targets: Tensor
    clips: Tensor


def _observe(encoder: Encoder, rows: Sequence[Row], config: Config, rules: Preprocessing) -> _Tuning:
    torch.manual_seed(config.seed)
    degraded = Degrader(config, rules)
    labels, inputs = labels_and_inputs(rows)
    samples = load_rows(rows, rules)
    parts = []
    for given in inputs.split(64):
        frames = torch.from_numpy(np.stack([sample.frame for sample in islice(samples, len(given))]))
        views = frames, degraded(frames.to(device())).cpu()
        parts.append(torch.stack([encoder(view, given).features for view in views]))
    clips = torch.from_numpy(np.unique([row.clip for row in rows], return_inverse=True)[1])
    return _Tuning(
        torch.cat(parts, 1).flatten(0, 1), encoder.warped(labels, inputs).repeat(2, 1), clips.repeat(2)
    )


def _best_share(tuning: _Tuning, k: int, start: Tensor, end: Tensor, caution: float) -> float:
    """How far to go from the points `start` [2n] towards `end`: not at all, unless that lowers factor `k`'s
    error by `caution` standard errors over clips."""
    known = ~tuning.targets[:, k].isnan()
    errors = (start.lerp(end, _SHARES[:, None]) - tuning.targets[:, k]).abs()[:, known]
    _, clips, sizes = tuning.clips[known].unique(return_inverse=True, return_counts=True)
    gains = torch.zeros(len(_SHARES), len(sizes)).index_add(1, clips, errors[0] - errors) / sizes
    standard_errors = gains.std(1, correction=0) / max(len(sizes) - 1, 1) ** 0.5
    return float(_SHARES[(gains.mean(1) - caution * standard_errors).argmax()])


def _trust_picture(encoder: Encoder, k: int, share: float, training: Tensor, alpha: float) -> None:
    """Scale factor `k`'s correction, and move its spreads towards those of the `training` targets [n]."""
    encoder.point.weight[k] *= share
    encoder.point.bias[k] *= share
    ends = training.nanquantile(torch.tensor([alpha / 2, 1 - alpha / 2])) * torch.tensor([-1, 1])
    sides = slice(k, None, len(encoder.channels))
    encoder.spread.weight[sides] *= share
    encoder.spread.bias[sides] = ends.clamp(min=0.1).log().lerp(encoder.spread.bias[sides], share)


@torch.no_grad()
def blend(
    encoder: Encoder,
    taught: nn.Linear | None,
    factors: Sequence[Factor],
    rows: Split,
    config: Config,
    rules: Preprocessing,
) -> None:
    """Fold the head that was `taught` into the labels' own, and scale the result beside the side inputs' fit."""
    if taught is None and encoder.sides is None:
        return
    tuning = _observe(encoder, spaced(rows.rows_of(Role.TUNE), _MOST_ROWS), config, rules)
    training = encoder.warped(*labels_and_inputs(rows.rows_of(Role.TRAIN)))
    own = encoder.point
    for k, factor in enumerate(factors):
        if taught is not None:
            share = _best_share(tuning, k, own(tuning.features)[:, k], taught(tuning.features)[:, k], 0)
            own.weight[k].lerp_(taught.weight[k], share)
            own.bias[k].lerp_(taught.bias[k], share)
            log.info(
                "By the tuning rows, the teacher's share in %s is %.0f%%",
                factor.name,
                100 * share,
            )
        if encoder.sides is not None:
            points = own(tuning.features)[:, k]
            share = _best_share(tuning, k, torch.zeros_like(points), points, 1)
            _trust_picture(encoder, k, share, training[:, k], config.encoder.alpha)
            message = (
                "By the tuning rows, %s takes %.0f%% of the picture's correction to what its side inputs say"
            )
            log.info(message, factor.name, 100 * share)
