"""Pictures of a result: the generator at the best guess, and at each interval's ends."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..backends.engines import ENGINES, Engine
from ..bundle.factors import Axes
from ..bundle.folder import Bundle
from ..bundle.graphs import generator_sizes, run_one
from ..guarantee.intervals import Floats
from ..inputs.frames import Pixels
from ..result import Result


class Pictures(NamedTuple):
    lower: Image.Image
    point: Image.Image
    upper: Image.Image


def generator_engine(bundle: Bundle, encoder: Engine) -> Engine:
    """Pictures use 16-bit arithmetic where the backend and the bundle have it, unless the encoder is in fp32."""
    half = Engine(encoder.backend, "fp16" if encoder.on_gpu else "bf16")
    if (
        encoder.precision != "fp32"
        and half in ENGINES
        and half.file("generator") in bundle.manifest.files
        and not half.obstacle()
    ):
        return half
    return Engine(encoder.backend, "fp32")


class Painter:
    def __init__(self, bundle: Bundle, encoder: Engine, threads: int | None) -> None:
        factors = bundle.manifest.reported
        self._axes = Axes.of(factors, generator_sizes(bundle.manifest).styles)
        self._readable = np.array([factor.kind != "label" for factor in factors])
        self._spans = np.array([factor.span for factor in factors], np.float32).T
        self._head = Engine(encoder.backend, "fp32").open(bundle, "head", threads)
        self._generator = generator_engine(bundle, encoder).open(bundle, "generator", threads)

    def styles(self, result: Result) -> Floats:
        """The best guess at all styles, [D], with each channel and direction at the result's point."""
        styles = run_one(self._head, result.features)
        gap = result.point - (self._axes.read @ styles + self._axes.offset)
        return styles + (gap * self._readable) @ self._axes.move

    def draw(self, styles: Floats) -> Pixels:
        return run_one(self._generator, styles)

    def moved(self, styles: Floats, indices: Sequence[int], result: Result, values: Floats) -> Pixels:
        """The picture with some factors moved from their points to their `values` [K], and the rest held."""
        chosen = list(indices)
        return self.draw(styles + (values - result.point)[chosen] @ self._axes.move[chosen])

    def ends(self, styles: Floats, indices: Sequence[int], result: Result) -> tuple[Pixels, Pixels]:
        """The free end of a one-sided bound is drawn at the edge of the known range."""
        lower, upper = (
            self.moved(styles, indices, result, np.where(np.isfinite(end), end, edge))
            for end, edge in zip((result.lower, result.upper), self._spans, strict=True)
        )
        return lower, upper

    def close(self) -> None:
        self._head.close()
        self._generator.close()
