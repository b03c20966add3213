"""A labelled folder's pictures as rows: as they were recorded, and degraded as the promise describes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from ..runtime.bundle.manifest import Manifest, Preprocessing
from .dataset import Role, Row
from .degrade.corruptions import Corruption
from .generated import PROBE_COUNT
from .pictures import load_rows
from .samples import CHUNK, RECORDED, VARIED, Purpose, Sample, degraded, named_corruptions
from .split import Split

_ROLES = {Purpose.TUNING: Role.TUNE, Purpose.CALIBRATION: Role.CALIBRATE, Purpose.EVALUATION: Role.TEST}
_MOST = {Purpose.PROBES: PROBE_COUNT, Purpose.QUANTISATION: 256, Purpose.DETECTOR: 2000, Purpose.TUNING: 3000}
_PROBE_CELLS = 12


@dataclass(frozen=True)
class Labelled:
    """A `Source` of `rows` that have their roles.

    Each gives its picture as `recorded`, and a varied view if there is anything to vary: the `camera`,
    and one of `corruptions` (or `every` one) unless the row names a corruption of its own.
    """

    rules: Preprocessing
    rows: Sequence[Row]
    seed: int
    corruptions: Sequence[str]
    camera: Collection[str]
    recorded: bool = True
    every: bool = False

    @staticmethod
    def promised(manifest: Manifest, split: Split, seed: int) -> "Labelled":
        """The views that a promise is about. Only a model that learnt from labels has seen them corrupted."""
        promise = manifest.promise
        if promise.as_recorded:
            return Labelled(manifest.preprocessing, split.rows, seed, (), ())
        corruptions = manifest.corruptions if manifest.labelled else ()
        source = Labelled(manifest.preprocessing, split.rows, seed, corruptions, promise.camera)
        recorded = promise.source != "pooled" or not source._varies
        return replace(source, recorded=recorded, every=promise.per_corruption)

    @property
    def _varies(self) -> bool:
        return bool(self.camera or set(self.corruptions) - {"clean"})

    def _chosen(self, purpose: Purpose) -> list[Row]:
        rows = [row for row in self.rows if row.role is _ROLES.get(purpose, Role.TRAIN)]
        kept = np.random.default_rng([purpose, self.seed]).permutation(len(rows))[: _MOST.get(purpose)]
        return [rows[i] for i in np.sort(kept)]

    def _varied_views(self, purpose: Purpose) -> int:
        """How many a row gets."""
        if not self._varies:
            return 0
        if self.every and purpose in (Purpose.CALIBRATION, Purpose.EVALUATION):
            return max(len(self.corruptions), 1)
        return 1

    def count(self, purpose: Purpose) -> int:
        views = 1 if purpose is Purpose.PROBES else self.recorded + self._varied_views(purpose)
        return len(self._chosen(purpose)) * views

    def samples(self, purpose: Purpose) -> Iterator[Sample]:
        rng = np.random.default_rng([purpose, self.seed, 1])
        choices = named_corruptions(self.corruptions, self.rules.mask)
        views = self._varied_views(purpose)
        with closing(load_rows(self._chosen(purpose), self.rules)) as loaded:
            if purpose is Purpose.PROBES:
                yield from self._probes(list(loaded), rng)
            while part := list(islice(loaded, CHUNK)):
                if self.recorded:
                    yield from part
                for view in range(views):
                    rows = [row for row in part if view == 0 or row.corruption == RECORDED]
                    if rows:
                        yield from self._varied(rows, [choices[view]] if views > 1 else choices, rng)

    def _varied(
        self, rows: Sequence[Sample], choices: Sequence[Corruption], rng: np.random.Generator
    ) -> Iterator[Sample]:
        """Each row under the camera's variation, and one of `choices` unless it is degraded already."""
        corrupted = [bool(choices) and row.corruption == RECORDED for row in rows]
        picks = rng.integers(len(choices) or 1, size=len(rows))
        chosen = [
            choices[pick] if add else Corruption("clean") for pick, add in zip(picks, corrupted, strict=True)
        ]
        views = degraded(rows, chosen, self.camera, self.rules.mask, rng)
        for row, view, add in zip(rows, views, corrupted, strict=True):
            yield replace(
                view, corruption=view.corruption if add else f"{row.corruption}+camera", view=VARIED
            )

    def _probes(self, rows: list[Sample], rng: np.random.Generator) -> list[Sample]:
        """Probes travel with the bundle, so they are blurred until no one in them could be recognised."""
        blur = Corruption("down", max(max(self.rules.shape[:2]) // _PROBE_CELLS, 1))
        for corruption in (blur, Corruption("noise", 8)):
            rows = degraded(rows, [corruption] * len(rows), (), self.rules.mask, rng)
        return rows
