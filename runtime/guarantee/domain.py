"""The out-of-domain check: how unusual a frame's summary is, as a calibrated p-value."""

import io
import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..bundle.factors import SideInput
from ..errors import BundleError
from ..inputs.frames import Pixels
from .intervals import Floats

LEVEL = 0.01
"""A frame is flagged when its p-value is at most this."""

_ZERO = np.zeros((), np.float32)  # NumPy would convert a Python number on every call


def limit_rank(count: int) -> int:
    """Which of `count` reference scores is the limit, from the largest as 1.

    Format 1 may hold under 99. No p-value is then as small as the level, so the largest is the limit.
    """
    return max(int(LEVEL * (count + 1)), 1)


def _times(rows: Floats, matrix: Floats) -> Floats:
    """[G] or [n, G] @ [G, J], row by row. One product would leave a BLAS thread spinning on the engine's core."""
    return rows.dot(matrix) if rows.ndim == 1 else (rows[:, None] @ matrix)[:, 0]


class Penalty(NamedTuple):
    """The sum of J terms, `relu(white @ weights + bias - |white|^2 * curvature)`, of a whitened summary.

    A term is 0 but near known outliers: inside a ball, or beyond a plane if it has no curvature.
    """

    weights: Floats
    bias: Floats
    curvature: Floats


class Detector:
    """A Mahalanobis distance plus a `penalty`, ranked among held-out rows' scores.

    `references` holds those scores for each data source. A frame need resemble only one source.
    """

    def __init__(
        self, mean: Floats, whitening: Floats, references: Sequence[Floats], penalty: Penalty | None = None
    ) -> None:
        self.mean = mean.astype(np.float32)
        self.whitening = whitening.astype(np.float32)
        self.penalty = None if penalty is None else Penalty(*(part.astype(np.float32) for part in penalty))
        self._ones = np.ones(0 if penalty is None else len(penalty.bias), np.float32)  # for the quickest sum
        self._references: list[list[float]] = [np.sort(scores).tolist() for scores in references]
        self.limit = max((scores[-limit_rank(len(scores))] for scores in self._references), default=np.inf)

    def whitened(self, summaries: Floats) -> Floats:
        return _times(summaries - self.mean, self.whitening)

    def distance(self, summaries: Floats) -> Floats:
        """The score less its penalty, which would magnify an engine's rounding."""
        return np.linalg.norm(self.whitened(summaries), axis=-1)

    def score(self, summaries: Floats) -> Floats:
        """[G] -> one score, or [n, G] -> [n]."""
        white = self.whitened(summaries)
        squared = white.dot(white) if white.ndim == 1 else np.einsum("ng,ng->n", white, white)
        if self.penalty is None:
            return squared**0.5
        weights, bias, curvature = self.penalty
        terms = _times(white, weights) + bias - squared[..., None] * curvature
        return squared**0.5 + np.maximum(terms, _ZERO).dot(self._ones)

    def p_value(self, score: float) -> float:
        """For an in-domain frame, the chance of a p-value of at most p is at most p."""
        largest = 0.0
        for scores in self._references:
            largest = max(largest, 1 - bisect_left(scores, score) / (len(scores) + 1))
        return largest

    def encode(self) -> bytes:
        file = io.BytesIO()
        references = [np.array(scores, np.float32) for scores in self._references]
        named = {} if self.penalty is None else self.penalty._asdict()
        np.savez(file, self.mean, self.whitening, *references, **named)
        return file.getvalue()

    @staticmethod
    def decode(data: bytes, length: int) -> "Detector":
        try:
            arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
            penalty = Penalty(*map(arrays.pop, Penalty._fields)) if "weights" in arrays else None
            mean, whitening, *references = arrays.values()
            detector = Detector(mean, whitening, references, penalty)
            detector.score(np.zeros(length, np.float32))
            if not references:
                raise ValueError("no reference scores")
        except MemoryError:
            raise
        except Exception as error:  # NumPy and zipfile raise many types on damaged data
            raise BundleError(
                "the bundle's domain check does not fit its encoder: calibrate again"
            ) from error
        return detector


class Exclusions:
    """What is out of domain whatever the encoder makes of it, and with no `Detector` too.

    `allowed` is float32 [S, 2]: the least and the largest value of each side input.
    """

    def __init__(self, inputs: Sequence[SideInput]) -> None:
        self.allowed = np.array([each.allowed for each in inputs], np.float32).reshape(-1, 2)
        self._allowed: list[list[float]] = self.allowed.tolist()

    def __call__(self, frame: Pixels | None, inputs: Floats | None) -> bool:
        """Whether `frame` is wholly masked, or one of `inputs` [S] is beyond what is allowed."""
        if self._allowed and inputs is not None:
            for value, (least, most) in zip(inputs.tolist(), self._allowed, strict=True):
                if not least <= value <= most:
                    return True
        return frame is not None and frame.shape[2] == 4 and frame.item(3) > 0 and bool(frame[..., 3].all())


def verdict(detector: Detector | None, score: float, excluded: bool) -> tuple[bool, float | None]:
    """Whether a row with this `score` is in domain, and its p-value."""
    if detector is None:
        return not excluded, None
    if excluded or math.isnan(score):  # a summary may be so large that its square overflows
        score = math.inf
    return score <= detector.limit, detector.p_value(score)


def domain_scores(detector: Detector | None, summaries: Floats) -> Floats:
    """With no detector, no row is more unusual than another."""
    return np.zeros(summaries.shape[:-1]) if detector is None else detector.score(summaries)
