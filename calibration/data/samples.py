"""Degraded pictures with known factors, drawn by a bundle's own sampler and generator."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ...runtime.backends.engines import Engine, matching
from ...runtime.bundle.factors import Axes, Factor
from ...runtime.bundle.folder import Bundle
from ...runtime.bundle.graphs import run_one
from ...runtime.errors import EngineError, InputError
from ...runtime.guarantee.intervals import Floats
from ...runtime.inputs.frames import Mask, Pixels
from ...runtime.inputs.preprocess import prepare
from ...runtime.inputs.resize import resize
from .corruptions import Corruption, resaved

GENERATED, DATA = "generated", "data"
MAX_ROWS = 1_000_000


class Purpose(IntEnum):
    """Part of each row's seed, so that no seed can make two purposes share a row."""

    SAMPLE = 0
    PROBES = 1
    QUANTISATION = 2
    DETECTOR = 3
    TUNING = 4
    CALIBRATION = 5
    EVALUATION = 6


@dataclass(frozen=True)
class Sample:
    """An encoder's `frame`, and the `truth` [K] behind it."""

    frame: Pixels
    truth: Floats
    corruption: str
    source: str = GENERATED
    sequence: str | None = None

    @property
    def pixels(self) -> Pixels:
        return np.ascontiguousarray(self.frame[..., :3])

    @property
    def mask(self) -> Mask | None:
        return self.frame[..., 3] > 0 if self.frame[..., 3:].any() else None


def factor_values(factors: Sequence[Factor], styles: Floats) -> Floats:
    """[..., D] -> float32 [..., K], in each factor's unit."""
    return Axes.of(factors, styles.shape[-1]).values(styles)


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
) -> Iterator[Sample]:
    """`n` independent samples, each from its own latent and one of `corruptions` (by default the bundle's).

    Probes take the corruptions in turn. The detector's rows include pictures saved in other ways.
    They are drawn on the CPU, unless the `engine` that they are meant for is on a GPU.
    """
    if not 1 <= n <= MAX_ROWS or seed < 0:
        raise InputError(f"the number of samples must be 1 to {MAX_ROWS:,}, and the seed 0 or more")
    manifest, rules = bundle.manifest, bundle.manifest.preprocessing
    choices = [Corruption.named(name) for name in corruptions or manifest.corruptions]
    if not rules.mask and any(choice.masks for choice in choices):
        raise InputError(
            f"this bundle was trained without masks: its corruptions are {', '.join(manifest.corruptions)}"
        )
    exact = _drawing_engine(engine)

    def draw() -> Iterator[Sample]:
        with (
            closing(exact.open(bundle, "sampler")) as sampler,
            closing(exact.open(bundle, "generator")) as generator,
        ):
            for i in range(n):
                rng = np.random.default_rng([purpose, i, seed])
                styles = run_one(sampler, rng.standard_normal(manifest.generator.z, np.float32))
                corruption = choices[
                    i % len(choices) if purpose is Purpose.PROBES else rng.integers(len(choices))
                ]
                pixels, mask = corruption(resize(run_one(generator, styles), rules.size), rng)
                if purpose is Purpose.DETECTOR and mask is None and rng.random() < 0.25:
                    pixels = resaved(pixels, rng)
                yield Sample(
                    prepare(rules, pixels, mask), factor_values(manifest.factors, styles), corruption.name
                )

    return draw()
