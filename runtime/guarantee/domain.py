"""The out-of-domain check: how unusual a frame's summary is, as a calibrated p-value."""

import io
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from ..errors import BundleError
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
        self._references: list[list[float]] = [np.sort(scores).tolist() for scores in references]
        # Format 1 may hold under 99 distances. No p-value is then as small as the level, so the largest is the limit.
        self.limit = max(
            (scores[-max(int(LEVEL * (len(scores) + 1)), 1)] for scores in self._references), default=np.inf
        )

    def score(self, summary: Floats) -> float:
        white = (summary - self.mean).dot(self.whitening)
        return float(white.dot(white)) ** 0.5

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
            detector.p_value(detector.score(np.zeros(length, np.float32)))
        except MemoryError:
            raise
        except Exception as error:  # NumPy and zipfile raise many types on damaged data
            raise BundleError(
                "the bundle's domain check does not fit its encoder: calibrate again"
            ) from error
        return detector
