"""What `discover` finds, and the pictures and scores that it works from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ...runtime.errors import InputError
from ...runtime.inputs.frames import Pixels
from ..networks.stylegan import Generator
from ..pictures import draw
from .latent import LatentSpace, Vector

Scorer = Callable[[Pixels], Mapping[str, ArrayLike]]
"""uint8 pictures [n, H, W, 3] -> a score [n] for each attribute's name."""

_VIEW = 256  # px at which pictures are scored and shown


@dataclass(frozen=True)
class Finding:
    """A style channel, by `layer` and `channel`, or a direction in w, by its `vector`.

    `effect` is what a move from 3 standard deviations below to 3 above (2 for a direction) does to
    `target`: a score's change in its own standard deviations, or else the RMS change in grey levels.
    `specificity` weighs that against everything else that changes. A principal direction has none.
    """

    target: str
    layer: int | None
    channel: int | None
    effect: float
    specificity: float | None
    vector: Vector | None = field(default=None, repr=False, compare=False)


class Lab:
    """A generator, and the typical pictures on which each candidate is tried."""

    def __init__(self, generator: Generator, samples: int, seed: int) -> None:
        self.generator = generator
        self.space = LatentSpace(generator)
        self.size = min(generator.spec.resolution, _VIEW)
        self.rng = np.random.default_rng([seed, 1])
        self.base = self.space.styles(self.space.typical(samples, self.rng))

    def moved(self, move: Tensor, rows: int | None = None) -> Pixels:
        """The first `rows` pictures, with `move` [D] added to their styles."""
        return draw(self.generator, self.base[:rows] + move, self.size)

    def scored_samples(self, scorer: Scorer) -> tuple[Tensor, Pixels, dict[str, NDArray[np.float64]]]:
        """The w, pictures and scores of fresh samples."""
        w = self.space.sample(32 * len(self.base), self.rng)
        pictures = draw(self.generator, self.space.styles(w), self.size)
        scores = checked_scores(scorer, pictures)
        for name, values in scores.items():
            if not values.std():
                raise InputError(f"the score {name!r} is the same for every generated picture")
        return w, pictures, scores


def checked_scores(scorer: Scorer, pictures: Pixels) -> dict[str, NDArray[np.float64]]:
    returned = scorer(pictures)
    named = returned.items() if isinstance(returned, Mapping) else ()
    scores = {str(name): np.asarray(values, np.float64) for name, values in named}
    if not scores or any(v.shape != (len(pictures),) or not np.isfinite(v).all() for v in scores.values()):
        raise InputError("the scoring function must return a dict of names to one finite number per picture")
    return scores


class ScoreTrial:
    """Measures what a move does to each score, and to the others and the picture."""

    def __init__(self, scorer: Scorer, pictures: Pixels, scores: Mapping[str, NDArray[np.float64]]) -> None:
        self._scorer = scorer
        self._spread = {name: values.std() for name, values in scores.items()}
        self._variety = np.sqrt(2 * pictures[:64].var(0).mean())  # the RMS difference of unrelated pictures

    def __call__(self, low: Pixels, high: Pixels) -> dict[str, tuple[float, float]]:
        """The effect and the specificity, for each score."""
        before = checked_scores(self._scorer, low)
        after = checked_scores(self._scorer, high)
        changes = np.stack([(after[name] - before[name]) / sd for name, sd in self._spread.items()])
        pixels = np.sqrt(np.mean((high.astype(np.float32) - low) ** 2)) / self._variety
        measured = {}
        for i, name in enumerate(self._spread):
            others = np.abs(np.delete(changes, i, 0)).sum() / max(changes.size - changes.shape[1], 1)
            effect = float(changes[i].mean())
            # The constant keeps moves that barely do anything from ranking first.
            measured[name] = effect, float(abs(effect) / (others + pixels + 0.25))
        return measured


def region_trial(low: Pixels, high: Pixels, region: NDArray[np.bool_]) -> tuple[float, float]:
    """The effect and the specificity of a move, for a region at the generator's size."""
    energy = np.mean((high.astype(np.float32) - low) ** 2, axis=(0, 3))
    share = region.reshape(len(energy), -1, len(energy), len(region) // len(energy)).mean((1, 3))
    inside, outside = (np.sqrt(np.average(energy, weights=weights)) for weights in (share, 1 - share))
    return float(inside), float(inside / (outside + 1))
