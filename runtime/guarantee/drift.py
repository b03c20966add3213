"""Notice when a stream has drifted from the calibration data, with no labels and constant memory."""

from ..errors import InputError
from ..result import Result


class DriftMonitor:
    """A Shiryaev-Roberts test on the domain check's p-values.

    It reads one frame in every `gap`, and assumes that frames so far apart are independent. Neighbouring
    frames are not: set `gap` to the number of frames over which a scene changes completely. While
    the stream is like the calibration data, false alarms are then on average at least
    `frames_between_false_alarms` frames apart.
    """

    def __init__(self, frames_between_false_alarms: float = 1e7, gap: int = 30) -> None:
        if gap < 1 or not frames_between_false_alarms > gap:
            raise InputError("gap must be 1 or more, and frames_between_false_alarms larger than gap")
        self.gap = gap
        self._threshold = frames_between_false_alarms / gap
        self.reset()

    def reset(self) -> None:
        """Start again, after an alarm has been dealt with."""
        self.alarm = False
        self._evidence = 0.0
        self._wait = 0

    def update(self, result: Result | float) -> bool:
        """Take the next frame's result, or its p-value. Returns `alarm`, which stays set until `reset`."""
        p = result.p_value if isinstance(result, Result) else result
        if p is None or not 0 < p <= 1:
            raise InputError(
                "drift monitoring needs p-values in (0, 1]: calibrate the bundle with its domain check"
            )
        if self._wait == 0 and not self.alarm:
            # This bet has mean 1 for a uniform p, so evidence grows by at most one a reading on
            # average. It is the likelihood ratio for p-values that crowd towards zero.
            self._evidence = (self._evidence + 1) * 0.5 / p**0.5
            self.alarm = self._evidence >= self._threshold
        self._wait = (self._wait + 1) % self.gap
        return self.alarm
