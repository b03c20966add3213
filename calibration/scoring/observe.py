"""Run labelled samples through engines, and keep what statistics need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.bundle.graphs import OutputLayout, Runner, run_many
from ...runtime.bundle.manifest import Manifest
from ...runtime.guarantee.calibrated import check_finite
from ...runtime.guarantee.domain import Detector
from ...runtime.guarantee.intervals import Floats
from ..data.samples import Sample

_CHUNK = 64  # frames at a time, so that each engine's weights stay in the cache for a while


@dataclass(frozen=True)
class Observed:
    """The `truth` [n, K], one engine's `ends` [n, 3, K] and `summaries` [n, G], and [n] labels.

    Rows of one `unit` are dependent.
    """

    truth: Floats
    ends: Floats
    summaries: Floats
    corruption: NDArray[np.str_]
    source: NDArray[np.str_]
    unit: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.truth)

    def __getitem__(self, rows: NDArray[Any]) -> "Observed":
        return Observed(*(column[rows] for column in vars(self).values()))

    @property
    def quantiles(self) -> Floats:
        """[3, n, K]: lower, point, upper."""
        return self.ends.swapaxes(0, 1)

    def accepted(self, detector: Detector | None) -> "Observed":
        """The rows that serving would call in-domain."""
        if detector is None:
            return self
        return self[np.array([detector.score(row) <= detector.limit for row in self.summaries], bool)]


def observe(manifest: Manifest, runners: Sequence[Runner], samples: Iterable[Sample]) -> list[Observed]:
    """Each encoder's outputs on the same samples, of which there must be at least one."""
    kept: list[list[tuple[Floats, Floats]]] = [[] for _ in runners]
    labels, units = [], {}
    remaining = iter(samples)
    while part := list(islice(remaining, _CHUNK)):
        for runner, pieces in zip(runners, kept, strict=True):
            outputs = run_many(runner, [sample.frame for sample in part])
            check_finite(outputs.reshape(-1))
            quantiles, summaries = OutputLayout.of(manifest).split(outputs)
            pieces.append((quantiles.swapaxes(0, 1).copy(), summaries.copy()))
        for sample in part:
            unit = units.setdefault(sample.sequence or len(labels), len(units))
            labels.append((sample.truth, sample.corruption, sample.source, unit))
    truth, *columns = (np.array(column) for column in zip(*labels, strict=True))
    return [Observed(truth, *map(np.concatenate, zip(*pieces, strict=True)), *columns) for pieces in kept]
