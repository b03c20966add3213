"""A labelled folder's pictures as rows: as they were recorded, and degraded as the promise describes."""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from ..runtime.backends.engines import usable_cpus
from ..runtime.bundle.folder import Bundle, Location
from ..runtime.bundle.manifest import Manifest, Preprocessing
from ..runtime.errors import InputError
from ..runtime.inputs.prefetch import prefetch
from ..runtime.inputs.preprocess import prepare_regions
from .degrade.corruptions import Corruption
from .folder import Entry, Role, read_folder
from .generated import PROBE_COUNT
from .samples import CHUNK, RECORDED, VARIED, Purpose, Sample, degraded, named_corruptions
from .split import Ledger, decode_ledger

_ROLES = {Purpose.TUNING: Role.TUNE, Purpose.CALIBRATION: Role.CALIBRATE, Purpose.EVALUATION: Role.TEST}
_MOST = {Purpose.PROBES: PROBE_COUNT, Purpose.QUANTISATION: 256, Purpose.DETECTOR: 2000, Purpose.TUNING: 3000}
_PROBE_CELLS = 12


def read_labels(folder: Location, manifest: Manifest, clip_frames: int | None = None) -> list[Entry]:
    """A folder's entries for a bundle's factors, in clips of its length unless another is given."""
    limits = {factor.name: (factor.least, factor.most) for factor in manifest.reported}
    return read_folder(folder, limits, manifest.clip_frames if clip_frames is None else clip_frames)


def bundle_ledger(bundle: Bundle) -> Ledger:
    return {} if bundle.manifest.ledger is None else decode_ledger(bundle.read(bundle.manifest.ledger))


def load_entries(entries: Sequence[Entry], rules: Preprocessing) -> Generator[Sample, None, None]:
    """Decode pictures exactly as serving would, in order. Neighbouring boxes share one decoding."""
    runs = [list(run) for _, run in groupby(entries, lambda entry: (entry.file, entry.mask))]

    def load(key: str) -> list[Sample]:
        run = runs[int(key)]
        file: Path = run[0].file
        try:
            frames = list(prepare_regions(rules, file, [entry.box for entry in run], run[0].mask))
        except InputError as error:
            raise InputError(str(error) if str(file) in str(error) else f"{file}: {error}") from error
        return [
            Sample(frame, entry.truth, entry.corruption or RECORDED, RECORDED, entry.clip)
            for frame, entry in zip(frames, run, strict=True)
        ]

    # Text stands for a file, so that these are loaded on every thread.
    with closing(prefetch(map(str, range(len(runs))), load, 16, usable_cpus())) as loaded:
        for samples in loaded:
            yield from samples


@dataclass(frozen=True)
class Labelled:
    """A `Source` of `entries` that have their roles.

    Each gives its picture as `recorded`, and a varied view if there is anything to vary: the `camera`,
    and one of `corruptions` (or `every` one) unless the row names a corruption of its own.
    """

    rules: Preprocessing
    entries: Sequence[Entry]
    seed: int
    corruptions: Sequence[str]
    camera: Collection[str]
    recorded: bool = True
    every: bool = False

    @staticmethod
    def promised(manifest: Manifest, entries: Sequence[Entry], seed: int) -> "Labelled":
        """The views that a promise is about. Only a model that learnt from labels has seen them corrupted."""
        promise, corruptions = manifest.promise, manifest.corruptions if manifest.labelled else ()
        source = Labelled(manifest.preprocessing, entries, seed, corruptions, promise.camera)
        return replace(
            source, recorded=promise.source != "pooled" or not source._varies, every=promise.per_corruption
        )

    @property
    def _varies(self) -> bool:
        return bool(self.camera or set(self.corruptions) - {"clean"})

    def _chosen(self, purpose: Purpose) -> list[Entry]:
        entries = [entry for entry in self.entries if entry.role is _ROLES.get(purpose, Role.TRAIN)]
        kept = np.random.default_rng([purpose, self.seed]).permutation(len(entries))[: _MOST.get(purpose)]
        return [entries[i] for i in np.sort(kept)]

    def _turns(self, purpose: Purpose) -> int:
        """How many varied views a row gets."""
        every = self.every and purpose in (Purpose.CALIBRATION, Purpose.EVALUATION)
        return self._varies * (max(len(self.corruptions), 1) if every else 1)

    def count(self, purpose: Purpose) -> int:
        views = 1 if purpose is Purpose.PROBES else self.recorded + self._turns(purpose)
        return len(self._chosen(purpose)) * views

    def samples(self, purpose: Purpose) -> Iterator[Sample]:
        rng, clean = np.random.default_rng([purpose, self.seed, 1]), Corruption("clean")
        choices, turns = named_corruptions(self.corruptions, self.rules.mask), self._turns(purpose)
        with closing(load_entries(self._chosen(purpose), self.rules)) as loaded:
            if purpose is Purpose.PROBES:
                yield from self._probes(list(loaded), rng)
            while part := list(islice(loaded, CHUNK)):
                yield from part if self.recorded else ()
                for turn in range(turns):
                    rows = [row for row in part if turn == 0 or row.corruption == RECORDED]
                    ours = [bool(choices) and row.corruption == RECORDED for row in rows]
                    picks = (
                        [turn] * len(rows) if turns > 1 else rng.integers(len(choices) or 1, size=len(rows))
                    )
                    chosen = [choices[pick] if add else clean for pick, add in zip(picks, ours, strict=True)]
                    views = degraded(rows, chosen, self.camera, self.rules.mask, rng) if rows else []
                    for row, view, add in zip(rows, views, ours, strict=True):
                        name = view.corruption if add else f"{row.corruption}+camera"
                        yield replace(view, corruption=name, view=VARIED)

    def _probes(self, rows: list[Sample], rng: np.random.Generator) -> list[Sample]:
        """Probes travel with the bundle, so they are blurred until no one in them could be recognised."""
        blur = Corruption("down", max(max(self.rules.shape[:2]) // _PROBE_CELLS, 1))
        for corruption in (blur, Corruption("noise", 8)):
            rows = degraded(rows, [corruption] * len(rows), (), self.rules.mask, rng)
        return rows
