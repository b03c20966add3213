"""`Evaluation`: one table of held-out scores, which the terminal, the JSON and the report all read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...data.generated import Generated
from ...data.labelled import Labelled
from ...data.samples import RECORDED
from ...runtime.backends.engines import Engine
from ...runtime.bundle.folder import Bundle
from ...runtime.bundle.manifest import EngineCalibration, Manifest
from ...runtime.guarantee.intervals import Widener
from ..certify import strata
from ..risk.confidence import risk_bounds
from ..yardstick import blind_widths, mix_remarks, no_better_remarks
from .observe import Observed
from .replay import Replay, Schedule
from .scores import Score, clip_means, is_binary, missed, rows_by, score
from .verdict import Check, Verdict, judge, percent, too_few

_FALSE_FAILURE = 0.001
_MOST_FLAGGED = 0.1

Grouping = Literal["all", "corruption", "recording", "stratum"]


class Cell(NamedTuple):
    """Which rows a score is of, such as by "corruption" and the `group` "down8". An empty `factor` is their average."""

    by: Grouping
    group: str = ""
    factor: str = ""


def main_view(views: Observed) -> NDArray[np.bool_]:
    """[n]: the pictures as they were recorded, or all the rows if none is."""
    recorded = views.view == RECORDED
    return recorded if recorded.any() else ~recorded


@dataclass(frozen=True)
class Evaluation:
    """Scores of the in-domain `views`, which came from `source` with this `seed`.

    A labelled picture has two views. `rows`, and so `overall`, `by_factor`, `by_recording` and the share
    `flagged` as out of domain, are of the recorded one. `flagged_in` is that share for each recording.
    `seen` rows of the `folders` trained, tuned or calibrated the bundle: they are left out, unless that would
    leave none, and then nothing is `held_out`. `replays` are the recordings served online, to a `schedule`.
    """

    bundle: Bundle
    engine: Engine
    threads: int
    calibration: EngineCalibration
    widen: Widener
    source: Generated | Labelled
    folders: Sequence[Path]
    seed: int
    views: Observed
    flagged: float
    flagged_in: Mapping[str, float]
    seen: int
    held_out: bool
    schedule: Schedule | None = None
    replays: Sequence[Replay] = ()

    @property
    def manifest(self) -> Manifest:
        return self.bundle.manifest

    @cached_property
    def unit(self) -> Literal["rows", "clips", "recordings"]:
        """What counts once in a risk. Within one recording, that is always its clips or rows."""
        if self.manifest.promise.unit == "recording" and (self.views.recording != "").all():
            return "recordings"
        rows = self.views[main_view(self.views)]
        return "clips" if len(np.unique(rows.clip)) < len(rows) else "rows"

    @cached_property
    def _counted(self) -> Observed:
        """The views, with a `clip` for each thing that counts once."""
        if self.unit != "recordings":
            return self.views
        return self.views.by_recording()

    @cached_property
    def rows(self) -> Observed:
        return self._counted[main_view(self.views)]

    @cached_property
    def _groups(self) -> dict[Grouping, dict[str, Observed]]:
        views = self._counted
        corruptions = rows_by(views.corruption)
        order = dict.fromkeys([RECORDED, *self.manifest.corruptions, *sorted(corruptions)])
        stratified = rows_by(strata(self.manifest.promise, views))
        recorded = self.views[main_view(views)]
        return {
            "all": {"": self.rows},
            "corruption": {name: views[corruptions[name]] for name in order if name in corruptions},
            "recording": {name: recorded[rows] for name, rows in rows_by(recorded.recording).items() if name},
            "stratum": {name: views[stratified[name]] for name in sorted(stratified)},
        }

    @cached_property
    def _columns(self) -> dict[str, slice]:
        return {"": slice(None)} | {name: slice(k, k + 1) for k, name in enumerate(self.manifest.names)}

    @cached_property
    def scores(self) -> dict[Cell, Score]:
        """Every score. Whatever has no label is left out."""
        return {
            Cell(by, group, factor): found
            for by, groups in self._groups.items()
            for group, rows in groups.items()
            for factor, columns in self._columns.items()
            if (found := score(self.manifest, rows, self.widen, columns))
        }

    @property
    def overall(self) -> Score:
        return self.scores[Cell("all")]

    def _factors_of(self, by: Grouping, group: str) -> dict[str, Score]:
        cells = (Cell(by, group, name) for name in self.manifest.names)
        return {cell.factor: self.scores[cell] for cell in cells if cell in self.scores}

    def _groups_of(self, by: Grouping, factor: str) -> dict[str, Score]:
        cells = (Cell(by, group, factor) for group in self._groups[by])
        return {cell.group: self.scores[cell] for cell in cells if cell in self.scores}

    def by_factor(self, corruption: str | None = None) -> dict[str, Score]:
        return (
            self._factors_of("all", "") if corruption is None else self._factors_of("corruption", corruption)
        )

    def by_corruption(self, factor: str = "") -> dict[str, Score]:
        return self._groups_of("corruption", factor)

    def by_recording(self, factor: str = "") -> dict[str, Score]:
        return self._groups_of("recording", factor)

    def controlled(self, by: Grouping) -> dict[Cell, Score]:
        """Each factor's score in every group, or their average if that is what the promise controls.

        By "stratum", these are the risks that the promise bounds.
        """
        each = self.manifest.promise.control == "factor"
        return {
            cell: found for cell, found in self.scores.items() if cell.by == by and bool(cell.factor) == each
        }

    def widths(self) -> dict[str, tuple[float, float]]:
        """Each factor's mean width in its unit, and that of an interval that ignores the picture."""
        scores = self.by_factor()
        blind = blind_widths(self.manifest, self.rows).tolist()
        return {
            factor.name: (scores[factor.name].width * factor.range, yardstick)
            for factor, yardstick in zip(self.manifest.reported, blind, strict=True)
            if factor.name in scores
        }

    def width_remarks(self) -> list[str]:
        """Sentences on widths that are no better than the yardstick, and on what the degraded mix costs."""
        scores = self.by_factor()
        # Too few labels span too little to be a yardstick.
        widths = {
            name: pair
            for name, pair in self.widths().items()
            if scores[name].values * scores[name].alpha >= 1
        }
        remarks = no_better_remarks(list(widths), *np.reshape(list(widths.values()), (-1, 2)).T.tolist())
        if self.calibration.widths is not None:
            remarks += mix_remarks(self.manifest, self.calibration.widths)
        return remarks

    def checks(self) -> list[Check]:
        """A sound bundle fails one of these by chance at most once in 1,000 runs."""
        promised = self.controlled("stratum")
        checks = []
        for cell, found in promised.items():
            rows = self._groups["stratum"][cell.group]
            columns = self._columns[cell.factor]
            losses = clip_means(
                missed(rows, self.widen(rows.quantiles))[:, columns], rows.known[:, columns], rows.clip
            )
            least = risk_bounds(losses, is_binary(rows, columns), 1 - _FALSE_FAILURE / len(promised))[0]
            name = " ".join(filter(None, ("held-out risk", cell.factor, cell.group)))
            checks.append(Check.at_most(name, found.risk, found.alpha + found.risk - least))
        if self.manifest.promise.domain_check:
            checks.append(Check.at_most("share flagged out of domain", self.flagged, _MOST_FLAGGED))
        return checks

    @property
    def unchecked(self) -> str | None:
        """The kind of picture that the promise is also about, and that these rows are not."""
        source = self.manifest.promise.source
        if not self.folders and source != "generated":
            return "the promise about labelled pictures, since these rows are generated: give --data DIR"
        if self.folders and source == "both":
            return "the promise about generated pictures, since these rows are labelled: leave out --data"
        return None

    def _gaps(self) -> list[str]:
        """What these rows leave unchecked, so that passing on them is not passing the whole promise."""
        promise = self.manifest.promise
        source = self.source
        gaps = [self.unchecked] if self.unchecked else []
        if unlabelled := [name for name in self.manifest.names if Cell("all", "", name) not in self.scores]:
            gaps.append(f"{', '.join(unlabelled)}, since these rows have no labels for that")
        if promise.as_recorded:
            if source.corruptions and set(source.corruptions) != {"clean"}:
                gaps.append("the pictures as they were recorded, since these rows are degraded")
        else:
            camera = promise.camera if source.camera is None else source.camera
            if left_out := [part for part in promise.camera if part not in camera]:
                gaps.append(f"camera variation that was left out: {', '.join(left_out)}")
            if source.corruptions and sorted(source.corruptions) != sorted(self.manifest.corruptions):
                gaps.append(
                    f"the promised mix of corruptions, since these rows have {', '.join(source.corruptions)}"
                )
        if promise.unit == "recording" and self.unit != "recordings":
            gaps.append("the average over recordings, since not every row names its `recording`")
        return gaps + too_few(list(self.controlled("stratum").values()), f"independent {self.unit}")

    @cached_property
    def verdict(self) -> Verdict:
        several = len(self.manifest.names) > 1
        recordings = {
            f"{cell.group} ({cell.factor})" if several and cell.factor else cell.group: found
            for cell, found in sorted(self.controlled("recording").items(), key=lambda item: -item[1].risk)
        }
        verdict = judge(self.manifest.promise, self.checks(), recordings, self._gaps(), self.held_out)
        if not self.replays:
            return verdict
        risk = np.concatenate([each.online.missed for each in self.replays]).mean()
        return replace(
            verdict, reasons=[*verdict.reasons, f"Online, {percent(risk)} of the true values were missed."]
        )

    def _nested(self, by: Grouping, group: str) -> dict[str, Any]:
        factors = {name: vars(found) for name, found in self._factors_of(by, group).items()}
        average = self.scores.get(Cell(by, group))
        return (vars(average) if average else {}) | {"factors": factors}

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        online = None
        if self.schedule:
            online = vars(self.schedule) | {"replays": [each.to_dict() for each in self.replays]}
        return {
            "backend": self.engine.backend,
            "precision": self.engine.precision,
            "guarantee": str(self.manifest.promise),
            "held_out": self.held_out,
            "seen": self.seen,
            "unchecked": self.unchecked,
            "flagged": self.flagged,
            "unit": self.unit,
            **self._nested("all", ""),
            "widths": {name: {"served": own, "blind": blind} for name, (own, blind) in self.widths().items()},
            "remarks": self.width_remarks(),
            "corruptions": {name: self._nested("corruption", name) for name in self.by_corruption()},
            "recordings": {
                name: {"flagged": share} | self._nested("recording", name)
                for name, share in self.flagged_in.items()
            },
            "online": online,
            "verdict": {"outcome": self.verdict.outcome, "text": str(self.verdict)},
        }
