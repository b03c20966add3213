"""The out-of-domain check: how unusual a frame's summary is, as a calibrated p-value."""

import io
import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from ..bundle.factors import SideInput
from ..errors import BundleError
from ..inputs.frames import Pixels
from .intervals import Floats

LEVEL = 0.01
"""A frame is flagged when its p-value is at most this."""


class Detector:
    """A Mahalanobis distance, `|(summary - mean) @ whitening|`, ranked among held-out rows' distances.

    `references` holds those distances for each data source. A frame need resemble only one source.
    """

    def __init__(self, mean: Floats, whitening: Floats, references: Sequence[Floats]) -> None:
        self.mean = mean.astype(np.float32)
        self.whitening = whitening.astype(np.float32)
        self._ones = np.ones(whitening.shape[1], np.float32)  # a dot product is NumPy's quickest sum
        self._references: list[list[float]] = [np.sort(scores).tolist() for scores in references]
        # Format 1 may hold under 99 distances. No p-value is then as small as the level, so the largest is the limit.
        self.limit = max(
            (scores[-max(int(LEVEL * (len(scores) + 1)), 1)] for scores in self._references), default=np.inf
        )

    def score(self, summaries: Floats) -> Floats:
        """[..., G] -> [...]."""
        white = (summaries - self.mean).dot(self.whitening)
        return (white * white).dot(self._ones) ** 0.5

    def p_value(self, score: float) -> float:
        """For an in-domain frame, the chance of a p-value of at most p is at most p."""
        return max(1 - bisect_left(scores, score) / (len(scores) + 1) for scores in self._references)

    def encode(self) -> bytes:
        file = io.BytesIO()
        np.savez(
            file, self.mean, self.whitening, *(np.array(scores, np.float32) for scores in self._references)
        )
        return file.getvalue()

    @staticmethod
    def decode(data: bytes, length: int) -> "Detector":
        try:
            mean, whitening, *references = np.load(io.BytesIO(data), allow_pickle=False).values()
            detector = Detector(mean, whitening, references)
            detector.p_value(float(detector.score(np.zeros(length, np.float32))))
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
    if excluded:
        score = math.inf
    return score <= detector.limit, detector.p_value(score)


def domain_scores(detector: Detector | None, summaries: Floats) -> Floats:
    """[..., G] -> [...]. With no detector, no row is more unusual than another."""
    return np.zeros(summaries.shape[:-1]) if detector is None else detector.score(summaries)
