"""Held-out risk and width of the engine that a bundle serves here."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...data.dataset import Columns, Role, fingerprint
from ...data.degrade.camera import camera_without
from ...data.generated import MAX_ROWS, Generated
from ...data.labelled import Labelled
from ...data.ledger import Ledger
from ...data.needs import Needs
from ...data.samples import RECORDED, ROWS, Purpose, Source
from ...data.sources import Locations, read_dataset
from ...data.split import Split, split
from ...runtime.backends.engines import Engine
from ...runtime.bundle.folder import Bundle, Location
from ...runtime.bundle.manifest import EngineCalibration, Manifest
from ...runtime.errors import CalibrationError, InputError
from ...runtime.guarantee.calibrated import Calibrated
from ...runtime.guarantee.intervals import Widener
from ...runtime.loading import load
from ...runtime.model import Model
from ..certify import strata
from ..risk.confidence import risk_bounds
from .observe import Observed, draw, observe_model
from .scores import Score, clip_means, is_binary, missed, score

_FALSE_FAILURE = 0.001
_MOST_FLAGGED = 0.1
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float
    passed: bool

    @staticmethod
    def at_most(name: str, value: float, limit: float) -> "Check":
        return Check(name, float(value), float(limit), bool(value <= limit))


def _scored(scores: Mapping[str, Score | None]) -> dict[str, Score]:
    return {name: found for name, found in scores.items() if found}


@dataclass(frozen=True)
class Evaluation:
    """Scores of the in-domain rows among `views`, which came from `source` with this `seed`.

    A labelled picture has two views. `rows`, and so `overall`, `by_factor` and the share `flagged` as out
    of domain, are of the recorded one. `seen` rows of the folder trained, tuned or calibrated the bundle:
    they are left out, unless that would leave none, and then nothing is `held_out`. `unchecked` says what
    part of the promise these rows cannot show.
    """

    bundle: Bundle
    engine: Engine
    threads: int
    calibration: EngineCalibration
    widen: Widener
    source: Source
    seed: int
    views: Observed
    flagged: float
    seen: int
    held_out: bool
    unchecked: str | None

    @property
    def manifest(self) -> Manifest:
        return self.bundle.manifest

    @cached_property
    def rows(self) -> Observed:
        recorded = self.views.view == RECORDED
        return self.views[recorded] if recorded.any() else self.views

    @property
    def overall(self) -> Score:
        found = score(self.manifest, self.rows, self.widen)
        assert found is not None  # every row has a label
        return found

    def _by_factor(self, rows: Observed) -> dict[str, Score]:
        names = enumerate(self.manifest.names)
        return _scored({name: score(self.manifest, rows, self.widen, slice(i, i + 1)) for i, name in names})

    def by_factor(self, corruption: str | None = None) -> dict[str, Score]:
        return self._by_factor(
            self.rows if corruption is None else self.views[self.views.corruption == corruption]
        )

    def by_corruption(self) -> dict[str, Score]:
        labels = self.views.corruption
        names = dict.fromkeys([RECORDED, *self.manifest.corruptions, *np.unique(labels).tolist()])
        return _scored({name: score(self.manifest, self.views[labels == name], self.widen) for name in names})

    def promised(self) -> list[tuple[str, str, Observed, slice]]:
        """Each risk that the promise bounds, and that has labels here: its factor's name (empty for the
        average), its stratum's, and its rows and factors."""
        promise, parts = self.manifest.promise, {"": slice(None)}
        if promise.control == "factor":
            parts = {name: slice(i, i + 1) for i, name in enumerate(self.manifest.names)}
        names = strata(promise, self.views)
        groups = {stratum: self.views[names == stratum] for stratum in np.unique(names).tolist()}
        return [
            (factor, stratum, rows, part)
            for stratum, rows in groups.items()
            for factor, part in parts.items()
            if rows.known[:, part].any()
        ]

    def checks(self) -> list[Check]:
        """A sound bundle fails one of these by chance at most once in 1,000 runs."""
        promise, risks, checks = self.manifest.promise, self.promised(), []
        for factor, stratum, rows, part in risks:
            losses = clip_means(
                missed(rows, self.widen(rows.quantiles))[:, part], rows.known[:, part], rows.clip
            )
            least = risk_bounds(losses, is_binary(rows, part), 1 - _FALSE_FAILURE / len(risks))[0]
            name = " ".join(filter(None, ("held-out risk", factor, stratum)))
            checks.append(
                Check.at_most(name, losses.mean(), promise.alpha_of(factor) + losses.mean() - least)
            )
        if promise.domain_check:
            checks.append(Check.at_most("share flagged out of domain", self.flagged, _MOST_FLAGGED))
        return checks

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
            **{name: getattr(self, name) for name in ("held_out", "seen", "unchecked", "flagged")},
            **vars(self.overall),
            "factors": {name: vars(found) for name, found in self.by_factor().items()},
            "corruptions": corruptions,
        }


def unseen_rows(bundle: Bundle, data: Locations, clip_frames: int | None = None) -> tuple[Split, int, bool]:
    """The rows to test on, how many the bundle has seen, and whether those are left out: they stay if they are all."""
    manifest = bundle.manifest
    ledger = Ledger.of(bundle)
    dataset = read_dataset(
        data, Columns.of(manifest), ledger, clip_frames=clip_frames, usual_clip_frames=manifest.clip_frames
    )
    rows = split(dataset, ledger, Needs("evaluate"))
    tests = rows.rows_of(Role.TEST)
    # Format 1 kept no ledger, and knew its folder only as a whole.
    if tests and (ledger or fingerprint(tests) != manifest.data):
        return rows, len(rows.rows) - len(tests), True
    return split(dataset, Ledger(), Needs("evaluate")), len(rows.rows), False


def _enough_rows(manifest: Manifest) -> int:
    """So that a risk of alpha shows as some misses in every stratum."""
    promise = manifest.promise
    count = len(manifest.corruptions) if promise.per_corruption else 1
    return min(max(ROWS, math.ceil(5 * count / min(map(promise.alpha_of, manifest.names)))), MAX_ROWS)


def _unchecked(manifest: Manifest, with_data: bool) -> str | None:
    source = manifest.promise.source
    if not with_data and source != "generated":
        return "the promise about labelled pictures, since these rows are generated: give --data DIR"
    if with_data and source == "both":
        return "the promise about generated pictures, since these rows are labelled: leave out --data"
    return None


def evaluate_model(
    model: Model,
    data: Locations | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    corruptions: Sequence[str] = (),
    without: Collection[str] = (),
    clip_frames: int | None = None,
    domain_check: bool = True,
) -> Evaluation:
    bundle, manifest = model.bundle, model.bundle.manifest
    camera, seen, held_out = camera_without(manifest.promise.camera, without), 0, True
    if data is None:
        source = Generated(
            bundle, _enough_rows(manifest) if n is None else n, seed, corruptions, model.engine, camera
        )
    else:
        rows, seen, held_out = unseen_rows(bundle, data, clip_frames)
        source = Labelled.promised(manifest, rows, seed)
        camera = camera_without(source.camera, without)
        source = replace(source, camera=camera, recorded=True)
        if corruptions and all(row.corruption for row in rows.rows_of(Role.TEST)):
            raise InputError(
                f"--corruption degrades pictures, but those in {data} name corruptions of their own"
            )
        if corruptions:
            source = replace(
                source, corruptions=corruptions, recorded=set(corruptions) == {"clean"} and not camera
            )
    views = observe_model(model, draw([source], Purpose.EVALUATION, "Evaluating"))
    calibrated = Calibrated(bundle, model.calibration)
    accepted = views.in_domain(calibrated.detector if domain_check else None)
    main = accepted[recorded] if (recorded := views.view == RECORDED).any() else accepted
    if not main.any():
        raise CalibrationError(
            "every row is out of domain, so nothing is promised of them: calibrate with --data"
        )
    return Evaluation(
        bundle=bundle,
        engine=model.engine,
        threads=model.threads,
        calibration=model.calibration,
        widen=calibrated.widen,
        source=source,
        seed=seed,
        views=views[accepted],
        flagged=float(1 - main.mean()),
        seen=seen,
        held_out=held_out,
        unchecked=_unchecked(manifest, data is not None),
    )


def evaluate(
    bundle: Location,
    *,
    data: Locations | None = None,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    **options: Any,
) -> Evaluation:
    """Score the engine that `load` would choose, on the labelled folder `data` or on `n` fresh samples.

    Generated rows never overlap those of calibration, whatever the `seed`. `corruptions` replace the
    bundle's mix, and `without` names parts of the camera variation to leave out. With `domain_check`
    false, rows that it would flag are scored too.
    """
    with load(bundle, backend=backend, precision=precision, threads=threads) as model:
        found = evaluate_model(model, data, **options)
    if not found.held_out:
        log.warning(
            "All of %s was trained or calibrated on, so its risk is no check: use other pictures", data
        )
    if found.unchecked:
        log.warning("Not checked: %s", found.unchecked)
    return found
