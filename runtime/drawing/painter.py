"""Pictures of a result: the generator at the best guess, and at each interval's ends."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from ..backends.engines import ENGINES, Engine
from ..bundle.factors import Factor
from ..bundle.folder import Bundle
from ..bundle.graphs import run_one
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
        self._factors: Sequence[Factor] = bundle.manifest.factors
        self._head = Engine(encoder.backend, "fp32").open(bundle, "head", threads)
        self._generator = generator_engine(bundle, encoder).open(bundle, "generator", threads)

    def styles(self, result: Result) -> Floats:
        """The best guess at all styles, [D]."""
        return self._moved(run_one(self._head, result.features), range(len(self._factors)), result.point)

    def _moved(self, styles: Floats, indices: Sequence[int], values: Floats) -> Floats:
        """`styles` with some factors set to their entries in `values` [K], and the rest held."""
        styles = styles.copy()
        for i in indices:
            factor = self._factors[i]
            styles[factor.channel] = (values[i] - factor.offset) / factor.scale
        return styles

    def draw(self, styles: Floats) -> Pixels:
        return run_one(self._generator, styles)

    def ends(self, styles: Floats, indices: Sequence[int], result: Result) -> tuple[Pixels, Pixels]:
        lower, upper = (self._moved(styles, indices, end) for end in (result.lower, result.upper))
        return self.draw(lower), self.draw(upper)

    def close(self) -> None:
        self._head.close()
        self._generator.close()
