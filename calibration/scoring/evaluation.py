"""Held-out risk and width of the engine that a bundle serves here."""

import logging
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...runtime.backends.engines import Engine
from ...runtime.bundle.folder import Location
from ...runtime.bundle.manifest import Manifest
from ...runtime.bundle.promise import Promise
from ...runtime.errors import CalibrationError, InputError
from ...runtime.guarantee.calibrated import Calibrated
from ...runtime.guarantee.intervals import Floats, Widener
from ...runtime.loading import load
from ...runtime.progress import track
from ..data.folder import fingerprint, load_entries, read_folder
from ..data.samples import Purpose, generate
from ..procedure import ROWS
from ..request import certify
from .observe import Observed, observe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Score:
    """`risk` is the share of missed values, with its standard `error` over `n` independent rows.

    `width` is the mean width as a share of each factor's range. `*_before` is without calibration.
    """

    n: int
    risk: float
    error: float
    width: float
    risk_before: float
    width_before: float


def unit_means(values: Floats, rows: Observed) -> Floats:
    """[n] -> one mean for each row or sequence."""
    numbers = np.unique(rows.unit, return_inverse=True)[1]
    return np.bincount(numbers, values) / np.bincount(numbers)


def score(manifest: Manifest, rows: Observed, widen: Widener, factors: slice = slice(None)) -> Score:
    ranges = np.array([factor.range for factor in manifest.factors])

    def measure(lower: Floats, upper: Floats) -> tuple[Floats, float]:
        missed = (rows.truth < lower) | (rows.truth > upper)
        widths = (upper - lower) / ranges
        return unit_means(missed[:, factors].mean(1), rows), float(
            unit_means(widths[:, factors].mean(1), rows).mean()
        )

    losses, width = measure(*widen(rows.quantiles))
    before, width_before = measure(*widen.within_limits(rows.quantiles[0], rows.quantiles[2]))
    return Score(
        len(losses),
        float(losses.mean()),
        float(losses.std() / np.sqrt(len(losses))),
        width,
        float(before.mean()),
        width_before,
    )


def random_splits(
    manifest: Manifest, promise: Promise, rows: Observed, count: int = 100, seed: int = 0
) -> list[Score]:
    """Calibrate `promise` on half of the rows and score the other half, `count` times."""
    rng, units, scores = np.random.default_rng(seed), np.unique(rows.unit), []
    for _ in range(count):
        calibrating = np.isin(rows.unit, rng.permutation(units)[: len(units) // 2])
        lam = certify(manifest, promise, rows[calibrating]).lam
        scores.append(
            score(
                manifest,
                rows[~calibrating],
                Widener(np.asarray(lam).tolist(), promise, manifest.factors),
            )
        )
    return scores


@dataclass(frozen=True)
class Evaluation:
    """Scores of the in-domain `rows`. The share `flagged` of all rows was out of domain, and is left out."""

    manifest: Manifest
    engine: Engine
    threads: int
    rows: Observed
    widen: Widener
    flagged: float
    held_out: bool

    @property
    def overall(self) -> Score:
        return score(self.manifest, self.rows, self.widen)

    def by_factor(self, corruption: str | None = None) -> dict[str, Score]:
        rows = self.rows if corruption is None else self.rows[self.rows.corruption == corruption]
        return {
            name: score(self.manifest, rows, self.widen, slice(i, i + 1))
            for i, name in enumerate(self.manifest.names)
        }

    def by_corruption(self) -> dict[str, Score]:
        present = set(self.rows.corruption.tolist())
        names = [
            name for name in dict.fromkeys([*self.manifest.corruptions, *sorted(present)]) if name in present
        ]
        return {
            name: score(self.manifest, self.rows[self.rows.corruption == name], self.widen) for name in names
        }

    def to_dict(self) -> dict[str, Any]:
        corruptions = {
            name: vars(found)
            | {"factors": {factor: vars(each) for factor, each in self.by_factor(name).items()}}
            for name, found in self.by_corruption().items()
        }
        return {
            "backend": self.engine.backend,
            "precision": self.engine.precision,
            "guarantee": str(self.manifest.promise),
            "held_out": self.held_out,
            "flagged": self.flagged,
            **vars(self.overall),
            "factors": {name: vars(found) for name, found in self.by_factor().items()},
            "corruptions": corruptions,
        }


def evaluate(
    bundle: Location,
    *,
    data: Location | None = None,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    n: int = ROWS,
    seed: int = 0,
    corruptions: tuple[str, ...] = (),
    domain_check: bool = True,
) -> Evaluation:
    """Score the engine that `load` would choose, on the labelled folder `data` or on `n` fresh samples.

    Generated rows never overlap those of calibration, whatever the seed. Without the
    `domain_check`, rows that it would flag are scored too.
    """
    with load(bundle, backend=backend, precision=precision, threads=threads) as model:
        opened, engine, entry = model.bundle, model.engine, model.calibration
    manifest, held_out = opened.manifest, True
    if data is None:
        samples = generate(opened, n, seed, Purpose.EVALUATION, corruptions, engine)
    elif corruptions:
        raise InputError("--corruption chooses generated samples, and does not apply to --data")
    else:
        entries = read_folder(data, manifest)
        samples, n, held_out = (
            load_entries(entries, manifest),
            len(entries),
            fingerprint(entries) != manifest.data,
        )
        if not held_out:
            log.warning(
                "%s is the folder that was calibrated on, so its risk is no check: use other pictures", data
            )
    with closing(engine.open(opened, "encoder", threads)) as runner:
        (rows,) = observe(manifest, [runner], track(samples, "Evaluating", n))
    calibrated = Calibrated(opened, entry)
    accepted = rows.accepted(calibrated.detector if domain_check else None)
    if not len(accepted):
        raise CalibrationError(
            "every row is out of domain, so nothing is promised of them: calibrate with --data"
        )
    flagged = 1 - len(accepted) / len(rows)
    return Evaluation(manifest, engine, model.threads, accepted, calibrated.widen, flagged, held_out)
