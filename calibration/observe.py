"""Run labelled samples through engines, and keep what statistics need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.calibrated import split_outputs
from ..runtime.domain import Detector
from ..runtime.errors import EngineError
from ..runtime.graphs import Runner, run_many
from ..runtime.intervals import Floats
from .samples import Sample

_CHUNK = 64  # frames at a time, so that each engine's weights stay in the cache for a while


@dataclass(frozen=True)
class Observed:
    """One engine's `outputs` [n, 3K + F], the `truth` [n, K], and [n] labels. Rows of one `unit` are dependent."""

    truth: Floats
    outputs: Floats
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
        return split_outputs(self.outputs, self.truth.shape[1])[0]

    @property
    def features(self) -> Floats:
        return split_outputs(self.outputs, self.truth.shape[1])[1]

    def without_features(self) -> "Observed":
        return replace(self, outputs=self.outputs[:, : 3 * self.truth.shape[1]].copy())

    def accepted(self, detector: Detector | None) -> "Observed":
        """The rows that serving would call in-domain."""
        if detector is None:
            return self
        return self[np.array([detector.score(row) <= detector.limit for row in self.features], bool)]


def observe(runners: Sequence[Runner], samples: Iterable[Sample]) -> list[Observed]:
    """Each runner's outputs on the same samples, of which there must be at least one."""
    outputs: list[list[Floats]] = [[] for _ in runners]
    labels, units = [], {}
    remaining = iter(samples)
    while part := list(islice(remaining, _CHUNK)):
        for runner, collected in zip(runners, outputs, strict=True):
            collected.append(run_many(runner, [sample.frame for sample in part]))
            if not np.isfinite(collected[-1]).all():
                raise EngineError("the encoder's output is not finite: use a wider precision, such as fp32")
        for sample in part:
            unit = units.setdefault(sample.sequence or len(labels), len(units))
            labels.append((sample.truth, sample.corruption, sample.source, unit))
    truth, *columns = (np.array(column) for column in zip(*labels, strict=True))
    return [Observed(truth, np.concatenate(collected), *columns) for collected in outputs]
