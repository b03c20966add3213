"""Train the quantile encoder on labelled rows, and on what a teacher makes of them and of unlabelled ones."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ...calibration.head.terms import Terms
from ...data.dataset import Role, Row
from ...data.spans import side_inputs
from ...data.split import Split
from ...runtime.bundle.factors import Factor
from ...runtime.bundle.manifest import Preprocessing
from ..config import Config, EncoderConfig
from ..networks.encoder import Encoder, Estimate
from ..networks.sides import fit_linear
from ..networks.stylegan import Generator
from ..teaching.lessons import Lessons, labels_and_inputs
from ..teaching.student import StudentHeads
from .batches import Degrader, RowBatches
from .devices import compute_dtype, device, off_device, on_device
from .losses import factor_loss, row_weights
from .regression import StyleTask, encoder_spec, set_style_moments, starting_encoder
from .stage import Stage

_LABEL_WEIGHT = 3.0  # of the labels' loss, beside the styles'
_MOST_UNLABELLED = 0.7  # of a batch, unless the labelled rows would then be seen more than _MOST_PASSES times
_MOST_PASSES = 36
log = logging.getLogger(__name__)


@torch.no_grad()
def labelled_encoder(
    rules: Preprocessing,
    factors: Sequence[Factor],
    settings: EncoderConfig,
    rows: Split,
    generator: Generator | None,
    resuming: bool,
) -> Encoder:
    """An untrained encoder that knows its labels' moments, and all that side inputs alone say of them.

    With a `generator`, it is to learn the styles together with the labels.
    """
    training = rows.rows_of(Role.TRAIN)
    labels, inputs = (part.numpy() for part in labels_and_inputs(training))
    spec = replace(encoder_spec(rules, factors, settings, generator), labels=True)
    if sides := side_inputs(rows):
        terms = Terms.of(sides)(inputs)
        clips = np.array([row.clip for row in training])
        fits = [fit_linear(terms, column, clips) for column in labels.T]
        spans = tuple((each.name, *each.span) for each in sides)
        spec = replace(spec, inputs=spans, logs=tuple(fit.log for fit in fits))
        encoder = starting_encoder(spec, settings, resuming)
        assert encoder.sides is not None
        encoder.sides.adopt(terms, fits)
    else:
        encoder = starting_encoder(spec, settings, resuming)
        # These hold up under long tails and under ties, where a standard deviation or a MAD would not.
        middle = np.nanmedian(labels, 0)
        distances = np.abs(labels - middle)
        typical = np.nanmedian(np.where(distances > 0, distances, np.nan), 0)
        encoder.mean[spec.style_dim :] = torch.from_numpy(middle)
        encoder.deviation[spec.style_dim :] = torch.from_numpy(2 * typical)
    if generator is not None:
        set_style_moments(encoder, generator)
    return encoder


def _labelled_places(labelled: int, unlabelled: int, settings: EncoderConfig) -> tuple[int, float]:
    """How many of a batch's rows are labelled, and what share that is of their usual number.

    A few labels among many pictures would come round so often that the network learnt them by heart.
    """
    share = min(unlabelled / (labelled + unlabelled), _MOST_UNLABELLED)
    usual = settings.batch - int(settings.batch * share)
    if usual == settings.batch:
        return usual, 1.0
    count = min(usual, max(_MOST_PASSES * labelled // settings.steps, 1))
    return count, count / usual


class _Rows:
    """Batches with so many `others` that are unlabelled, which are numbered after the labelled rows."""

    def __init__(
        self,
        labelled: Sequence[Row],
        unlabelled: Sequence[Row],
        rules: Preprocessing,
        batch: int,
        others: int,
        seed: int,
    ) -> None:
        self._parts = [(RowBatches(labelled, rules, batch - others, seed), 0)]
        if others:
            self._parts.append((RowBatches(unlabelled, rules, others, seed), len(labelled)))
        # A mask channel makes a batch slower to vary, so it is passed on only if some frame has a mask.
        self._channels = 4 if any(part.masked for part, _ in self._parts) else 3

    def refresh(self) -> None:
        for part, _ in self._parts:
            part.refresh()

    def __call__(self) -> tuple[Tensor, Tensor]:
        drawn = [(*part(), first) for part, first in self._parts]
        pictures = torch.cat([frames[..., : self._channels] for frames, _, _ in drawn])
        return pictures, torch.cat([numbers + first for _, numbers, first in drawn])


def _schedule(settings: EncoderConfig, rows: int) -> EncoderConfig:
    steps = settings.steps
    if settings.epochs:
        steps = min(steps, max(settings.epochs * rows // settings.batch, 1))
    reason = f", which is encoder.epochs = {settings.epochs}" if steps < settings.steps else ""
    log.info("Training for %s steps of %d rows%s", f"{steps:,}", settings.batch, reason)
    return settings.model_copy(update={"steps": steps})


def train_on_labels(
    encoder: Encoder,
    config: Config,
    rules: Preprocessing,
    labelled: Sequence[Row],
    lessons: Lessons | None,
    generator: Generator | None,
    stage: Stage,
) -> nn.Linear | None:
    """Train `encoder` in place. With `lessons`, return the head that has learnt the teacher's values.

    A `generator` adds half as many pictures again, which teach the styles alone.
    """
    unlabelled = [row for row in lessons.rows if not row.labelled] if lessons else []
    rows = [*labelled, *unlabelled]
    settings = _schedule(config.encoder, len(rows))
    labels, inputs = labels_and_inputs(rows)
    targets = encoder.warped(labels, inputs).to(device())
    inputs = inputs.to(device())
    student = StudentHeads(encoder.spec, lessons, rows) if lessons else None
    network = on_device(nn.ModuleList([encoder, student]) if student else encoder)
    count, plenty = _labelled_places(len(labelled), len(unlabelled), settings)
    batches = _Rows(labelled, unlabelled, rules, settings.batch, settings.batch - count, config.seed)
    degraded = Degrader(config, rules)
    styles = None
    if generator is not None:
        half = settings.model_copy(update={"batch": -(-settings.batch // 2)})
        styles = StyleTask(encoder, generator, rules, half, stage)

    def labels_loss(estimate: Estimate, numbers: Tensor, mirrored: Tensor | None) -> Tensor:
        weights = row_weights(estimate) if settings.balance else None
        loss = plenty * factor_loss(estimate, targets[numbers], settings.alpha, weights)
        if student is not None:
            loss = loss + student.loss(estimate, numbers, mirrored)
            if (
                plenty < 1
            ):  # errors beside the teacher then stand in, to show the spreads which pictures are hard
                loss = loss + (1 - plenty) * student.spread_loss(estimate, numbers, settings.alpha)
        return _LABEL_WEIGHT * loss

    def batch_loss() -> Tensor:
        pictures, numbers = batches()
        mirrored = None
        if lessons and lessons.mirror:
            mirrored = torch.rand(len(numbers), 1, 1, 1, device=device()) < 0.5
            pictures = pictures.flip(2).where(mirrored, pictures)
        if styles is None:
            return labels_loss(
                encoder(degraded(pictures), inputs[numbers], compute_dtype()), numbers, mirrored
            )
        drawn, drawn_styles = styles.draw()
        estimate = encoder(torch.cat([degraded(pictures), degraded(drawn)]), dtype=compute_dtype())
        own = Estimate(*(part[: len(numbers)] for part in estimate))
        return labels_loss(own, numbers, mirrored) + styles.loss(
            estimate.features[len(numbers) :], drawn_styles
        )

    stage.minimise(settings, network, batch_loss, batches.refresh)
    off_device(network)
    return student.point if student else None
