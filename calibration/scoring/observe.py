"""Run labelled samples through engines, and keep what statistics need."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data.samples import Purpose, Sample, Source
from ...runtime.bundle.graphs import OutputLayout, Runner, run_many
from ...runtime.bundle.manifest import Manifest
from ...runtime.guarantee.calibrated import check_finite
from ...runtime.guarantee.domain import Detector, Exclusions, domain_scores, verdict
from ...runtime.guarantee.intervals import Floats
from ...runtime.model import Model
from ...runtime.progress import track

_CHUNK = 64  # frames at a time, so that each engine's weights stay in the cache for a while


@dataclass(frozen=True)
class Observed:
    """The `truth` [n, K], one engine's `ends` [n, 3, K] and `summaries` [n, G], and [n] facts about each row.

    Rows of one `clip` are dependent. An `excluded` row is one that `Exclusions` rules out. `inputs` is [n, S].
    """

    truth: Floats
    ends: Floats
    summaries: Floats
    corruption: NDArray[np.str_]
    view: NDArray[np.str_]
    clip: NDArray[np.intp]
    excluded: NDArray[np.bool_]
    inputs: Floats
    recording: NDArray[np.str_]

    def __len__(self) -> int:
        return len(self.truth)

    def __getitem__(self, rows: NDArray[Any]) -> "Observed":
        return Observed(*(column[rows] for column in vars(self).values()))

    @property
    def quantiles(self) -> Floats:
        """[3, n, K]: lower, point, upper."""
        return self.ends.swapaxes(0, 1)

    @property
    def known(self) -> NDArray[np.bool_]:
        """[n, K]: false where a label is missing."""
        return ~np.isnan(self.truth)

    def by_recording(self) -> "Observed":
        """The same rows, with each recording as one clip."""
        return replace(self, clip=np.unique(self.recording, return_inverse=True)[1])

    def in_domain(self, detector: Detector | None) -> NDArray[np.bool_]:
        """[n]: what serving would say."""
        rows = zip(domain_scores(detector, self.summaries).tolist(), self.excluded.tolist(), strict=True)
        return np.array([verdict(detector, score, excluded)[0] for score, excluded in rows], bool)


def draw(sources: Sequence[Source], purpose: Purpose, label: str) -> Iterable[Sample]:
    """Every source's samples for a purpose, with progress shown."""
    samples = chain.from_iterable(source.samples(purpose) for source in sources)
    return track(samples, label, sum(source.count(purpose) for source in sources))


def observe(manifest: Manifest, runners: Sequence[Runner], samples: Iterable[Sample]) -> list[Observed]:
    """Each encoder's outputs on the same samples, of which there must be at least one."""
    layout = OutputLayout.of(manifest)
    excludes = Exclusions(manifest.inputs)
    kept: list[list[tuple[Floats, Floats]]] = [[] for _ in runners]
    facts = []
    clips = {}
    remaining = iter(samples)
    while part := list(islice(remaining, _CHUNK)):
        frames = [sample.frame for sample in part]
        inputs = np.array([sample.inputs for sample in part], np.float32) if manifest.inputs else None
        for runner, pieces in zip(runners, kept, strict=True):
            outputs = run_many(runner, frames, inputs)
            check_finite(outputs.ravel())
            quantiles, summaries = layout.split(outputs)
            pieces.append((quantiles.swapaxes(0, 1), summaries.copy()))
        for sample in part:
            clip = clips.setdefault(sample.clip or len(facts), len(clips))
            excluded = excludes(sample.frame, sample.inputs)
            facts.append(
                (
                    sample.truth,
                    sample.corruption,
                    sample.view,
                    clip,
                    excluded,
                    sample.inputs,
                    sample.recording,
                )
            )
    truth, *columns = (np.array(column) for column in zip(*facts, strict=True))
    return [Observed(truth, *map(np.concatenate, zip(*pieces, strict=True)), *columns) for pieces in kept]


def observe_model(model: Model, samples: Iterable[Sample]) -> Observed:
    """The outputs of the engine that a loaded model serves."""
    with closing(model.engine.open(model.bundle, "encoder", model.threads)) as runner:
        return observe(model.bundle.manifest, [runner], samples)[0]
