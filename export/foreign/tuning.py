"""What the tuning rows say of a user's model: how far off its points are, and what spreads suit them."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...data.samples import RECORDED, Sample
from ...runtime.bundle.factors import Factor
from ...runtime.errors import InputError
from ...runtime.guarantee.intervals import Floats
from ...runtime.inputs.frames import Pixels
from ..editing import open_session, run_rows
from .encoder import Network, middle_columns
from .spreads import Spreads, fit_spreads

_CHUNK, _KEPT = 32, 64
log = logging.getLogger(__name__)


class PointError(NamedTuple):
    """A factor's mean absolute errors on the tuning rows: the `model`'s, and that of a `constant` guess."""

    name: str
    unit: str
    model: float
    constant: float


@dataclass(frozen=True)
class Tuning:
    """`truth` and `points` are [n, K]. `frames` are a few of the pictures as `recorded`, from rows `kept`."""

    truth: Floats
    points: Floats
    activations: Sequence[Floats]
    clips: NDArray[np.intp]
    recorded: NDArray[np.bool_]
    frames: Pixels
    kept: list[int]

    @staticmethod
    def of(
        network: Network,
        factors: Sequence[Factor],
        columns: Sequence[Sequence[int]],
        samples: Iterable[Sample],
        count: int,
    ) -> "Tuning":
        session, remaining, parts, facts, frames = open_session(network.survey()), iter(samples), [], [], {}
        while part := list(islice(remaining, _CHUNK)):
            parts.append(run_rows(session, np.stack([sample.frame for sample in part]), 4))
            for sample in part:
                if sample.view == RECORDED and len(facts) * _KEPT >= len(frames) * count:
                    frames[len(facts)] = sample.frame
                facts.append((sample.truth, sample.clip, sample.view == RECORDED))
        values, *activations = map(np.concatenate, zip(*parts, strict=True))
        truth, clips, recorded = map(np.array, zip(*facts, strict=True))
        points = values[:, middle_columns(columns)].mean(1, dtype=float)
        if not all(np.isfinite(part).all() for part in (points, *activations)):
            raise InputError("the model's output is not finite for some pictures: check --pixels")
        for factor, own, column in zip(factors, columns, truth[recorded].T, strict=True):
            if (np.diff(values[:, own]) < 0).mean(0).max(initial=0) > 0.5:
                raise InputError(
                    f"the quantiles of {factor.name} are mostly crossed: give --output as LOWER,POINT,UPPER"
                )
            if np.isnan(column).all():
                raise InputError(
                    f"no tuning row has a label for {factor.name}: mark some as `tune` in a `split` column"
                )
        points = points.clip(*np.array([(factor.least, factor.most) for factor in factors]).T)
        clips = np.unique(clips, return_inverse=True)[1]
        return Tuning(truth, points, activations, clips, recorded, np.stack([*frames.values()]), [*frames])

    def errors(self, factors: Sequence[Factor]) -> list[PointError]:
        truth, points = self.truth[self.recorded], self.points[self.recorded]
        own, constant = (np.nanmean(np.abs(truth - guess), 0) for guess in (points, np.nanmedian(truth, 0)))
        return [
            PointError(f.name, f.unit, float(a), float(b))
            for f, a, b in zip(factors, own, constant, strict=True)
        ]

    def spreads(self, factors: Sequence[Factor], columns: Sequence[Sequence[int]]) -> Spreads | None:
        wanted = [len(own) == 1 for own in columns]
        if not any(wanted):
            return None
        spreads = fit_spreads(self.points, self.truth, self.activations, self.clips, wanted)
        for k in np.flatnonzero(wanted).tolist():
            gain = spreads.gains[k]
            kind = (
                f"vary with the picture, for {1 - gain:.0%} less width than one constant"
                if gain < 1
                else "have one width"
            )
            log.info("The model gives only a point for %s. Its intervals will %s", factors[k].name, kind)
        return spreads
