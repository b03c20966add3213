"""What the tuning rows say of a user's model, before the slow part: its error, and whether it is fed rightly."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...calibration.request import Request
from ...calibration.scoring.observe import Observed
from ...data.dataset import Role
from ...data.pictures import load_rows
from ...data.samples import RECORDED
from ...runtime.bundle.factors import Factor
from ...runtime.errors import InputError
from ..editing import Examples
from .encoder import Network, middle_columns

_TRIED = 64  # pictures, under each other preprocessing

log = logging.getLogger(__name__)


class PointError(NamedTuple):
    """A factor's mean absolute errors on the tuning rows: the `model`'s, and that of a `constant` guess."""

    name: str
    unit: str
    model: float
    constant: float


def point_errors(factors: Sequence[Factor], tuning: Observed) -> list[PointError]:
    """Said as they are found. Wrong preprocessing costs width and not coverage, so it is no refusal."""
    errors = []
    for k, factor in enumerate(factors):
        rows = tuning[(tuning.view == RECORDED) & tuning.known[:, k]]
        if not len(rows):
            raise InputError(
                f"no tuning row has a label for {factor.name}: mark some as `tune` in a `split` column"
            )
        if (np.diff(rows.ends[:, :, k]) < 0).mean(0).max() > 0.5:
            raise InputError(
                f"the quantiles of {factor.name} are mostly crossed: give --output as LOWER,POINT,UPPER"
            )
        truth = rows.truth[:, k]
        model = float(np.abs(truth - rows.ends[:, 1, k].clip(factor.least, factor.most)).mean())
        constant = float(np.abs(truth - np.median(truth)).mean())
        log.info(
            "The mean error of %s is %.3g, where a constant guess has %.3g", factor.name, model, constant
        )
        if model >= constant:
            log.warning(
                "%s is estimated no better than by a constant: check --pixels, --channels, --fit and the order "
                "of the factors, and that the model's outputs are in the labels' units",
                factor.name,
            )
        errors.append(PointError(factor.name, factor.unit, model, constant))
    return errors


def advise_on_preprocessing(network: Network, columns: Sequence[Sequence[int]], request: Request) -> None:
    rows = request.split.rows_of(Role.TUNE)
    samples = list(load_rows(rows[:: len(rows) // _TRIED + 1], request.manifest.preprocessing))
    truth = np.array([sample.truth for sample in samples])
    middles = middle_columns(columns)
    if better := network.original.better_options(Examples.of(samples), truth, middles, network.normalisation):
        log.warning("the model's error is clearly smaller with %s: was it trained that way?", better)
