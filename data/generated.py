"""Degraded pictures with known factors, drawn by a bundle's own sampler and generator."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ..runtime.backends.engines import Engine, matching
from ..runtime.bundle.factors import Axes
from ..runtime.bundle.folder import Bundle
from ..runtime.bundle.graphs import generator_sizes, run_one
from ..runtime.errors import EngineError, InputError
from ..runtime.inputs.preprocess import prepare
from .samples import CHUNK, Purpose, Sample, degraded, named_corruptions

MAX_ROWS = 1_000_000
PROBE_COUNT = 10


def _drawing_engine(served: Engine | None) -> Engine:
    """Always fp32, so that the data do not depend on the precision being calibrated."""
    if served is not None and served.on_gpu:
        return Engine(served.backend, "fp32")
    for engine in matching(precision="fp32"):
        if not engine.on_gpu and engine.obstacle() is None:
            return engine
    raise EngineError("no CPU engine is installed: run `pip install onnxruntime`")


def generate(
    bundle: Bundle,
    n: int,
    seed: int,
    purpose: Purpose,
    corruptions: Sequence[str] = (),
    engine: Engine | None = None,
    camera: Collection[str] | None = None,
) -> Iterator[Sample]:
    """`n` independent samples, each from its own latent and one of `corruptions`, under the `camera`'s
    variation. Both are the bundle's by default.

    They are drawn on the CPU, unless the `engine` that they are meant for is on a GPU.
    """
    if not 1 <= n <= MAX_ROWS or seed < 0:
        raise InputError(f"the number of samples must be 1 to {MAX_ROWS:,}, and the seed 0 or more")
    manifest = bundle.manifest
    rules = bundle.manifest.preprocessing
    if manifest.labelled:
        raise InputError(
            "this bundle's factors are labels, which no generator knows: give labelled pictures with --data DIR"
        )
    choices = named_corruptions(corruptions or manifest.corruptions, rules.mask)
    parts = manifest.promise.camera if camera is None else camera
    sizes = generator_sizes(manifest)
    exact = _drawing_engine(engine)
    axes = Axes.of(manifest.reported, sizes.styles)
    # Where each corruption is calibrated by itself, or probed, each must get its share of the rows.
    in_turn = purpose is Purpose.PROBES or (
        purpose is Purpose.CALIBRATION and manifest.promise.per_corruption
    )

    def draw() -> Iterator[Sample]:
        with (
            closing(exact.open(bundle, "sampler")) as sampler,
            closing(exact.open(bundle, "generator")) as generator,
        ):
            for start in range(0, n, CHUNK):
                clean = []
                chosen = []
                for i in range(start, min(start + CHUNK, n)):
                    rng = np.random.default_rng([purpose, i, seed])
                    styles = run_one(sampler, rng.standard_normal(sizes.z, np.float32))
                    chosen.append(choices[i % len(choices) if in_turn else rng.integers(len(choices))])
                    clean.append(
                        Sample(prepare(rules, run_one(generator, styles)), axes.values(styles), "clean")
                    )
                yield from degraded(
                    clean, chosen, parts, rules.mask, np.random.default_rng([purpose, start, seed, 1])
                )

    return draw()


@dataclass(frozen=True)
class Generated:
    """A `Source` of `n` rows to calibrate or evaluate on, and fewer for the other purposes."""

    bundle: Bundle
    n: int
    seed: int
    corruptions: Sequence[str] = ()
    engine: Engine | None = None
    camera: Collection[str] | None = None

    def count(self, purpose: Purpose) -> int:
        tuning = min(max(self.n * 2 // 5, 20), 2000)
        return {
            Purpose.PROBES: PROBE_COUNT,
            Purpose.QUANTISATION: min(max(self.n // 10, 8), 512),
            Purpose.DETECTOR: tuning,
            Purpose.TUNING: tuning,
        }.get(purpose, self.n)

    def samples(self, purpose: Purpose) -> Iterator[Sample]:
        count = self.count(purpose)
        return generate(self.bundle, count, self.seed, purpose, self.corruptions, self.engine, self.camera)
