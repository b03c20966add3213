"""Follow labels that arrive while a model serves, and widen its intervals when they miss too often."""

import hashlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple, SupportsFloat

import numpy as np
from pydantic import ValidationError

from ..bundle.atomic import write_file
from ..bundle.folder import Location
from ..bundle.schema import Record, main_problem
from ..errors import CalibrationError, InputError
from ..model import Model
from ..result import Result, UnknownFactorError
from .online_tracker import Tally, Tracker

_RESULT_FIELDS = attrgetter(*(each.name for each in fields(Result)))


@dataclass(slots=True)
class _Receipt:
    """What `update` needs to know of a result. It travels with the result, so nothing is kept for a frame
    whose label never comes. Each list is [K], and a factor's `labels_then` becomes None once it is labelled.
    """

    issuer: object
    lower: list[float]
    upper: list[float]
    labels_then: list[int | None]


@dataclass(eq=False, repr=False, slots=True)
class OnlineResult(Result):
    """A `Result` from `OnlineCalibrator.apply`. Keep it until its truth arrives."""

    _receipt: _Receipt = field(kw_only=True)


class OnlineStatus(NamedTuple):
    """One factor's `misses` among its `labels`, and the `bound` that they cannot pass.

    `growth` is the share of the bundle's width that is now added, at most. It is infinite while every
    possible value is covered.
    """

    labels: int
    misses: int
    bound: float
    growth: float


class _Saved(Record):
    format: Literal[1] = 1
    calibration: str
    factors: dict[str, Tally]


class OnlineCalibrator:
    """Holds each factor's long-run miss rate, over the labelled frames, to its alpha, for any sequence.

    Intervals are never narrower than the bundle's. `path` is where `save` writes, and the calibrator
    goes on from that file if it exists. Safe to share among threads.
    """

    def __init__(self, model: Model, path: Location | None = None) -> None:
        calibration = model.bundle.manifest.model_dump_json(
            include={"factors", "promise", "calibrations"}, exclude_defaults=True
        )
        self.path = None if path is None else Path(path)
        self._calibration = hashlib.sha256(calibration.encode()).hexdigest()
        self._factors = model.factors
        self._columns = {name: i for i, name in enumerate(model.names)}
        tallies = self._restored()
        promise = model.promise
        self._trackers = [
            Tracker(
                factor, promise.alpha_of(factor.name), promise.sides_of(factor.name), tallies[factor.name]
            )
            for factor in model.factors
        ]
        self._identity = object()
        self._lock = threading.Lock()
        self._saving = threading.Lock()  # apart, so that no frame waits for the disk

    def _restored(self) -> dict[str, Tally]:
        if self.path is None or not self.path.exists():
            return {name: Tally() for name in self._columns}
        remedy = "remove it or name another file, to start afresh"
        try:
            saved = _Saved.model_validate_json(self.path.read_bytes())
        except ValidationError as error:
            raise CalibrationError(
                f"{self.path} is damaged, or is no online calibrator's state ({main_problem(error)}): {remedy}"
            ) from error
        if saved.calibration != self._calibration or saved.factors.keys() != self._columns.keys():
            raise CalibrationError(f"{self.path} was saved for another bundle or calibration: {remedy}")
        return saved.factors

    def apply(self, result: Result) -> OnlineResult:
        """The result to act on, in place of the one that the model gave."""
        if not isinstance(result, Result) or isinstance(result, OnlineResult):
            raise InputError("apply takes one result, as the model gave it: call it once for each")
        if result.factors != self._factors:
            raise InputError("this result is from another bundle: make an OnlineCalibrator for each model")
        lower = result.lower.tolist()
        point = result.point.tolist()
        upper = result.upper.tolist()
        labels_then: list[int | None] = []
        with self._lock:
            for i, tracker in enumerate(self._trackers):
                labels_then.append(tracker.tally.labels)
                if tracker.growth:
                    lower[i], upper[i] = tracker.widened(lower[i], point[i], upper[i])
        lower_ends = np.array(lower, np.float32)
        upper_ends = np.array(upper, np.float32)
        receipt = _Receipt(self._identity, lower_ends.tolist(), upper_ends.tolist(), labels_then)
        served = OnlineResult(*_RESULT_FIELDS(result), _receipt=receipt)
        served.lower = lower_ends
        served.upper = upper_ends
        return served

    def _checked(self, name: str, value: SupportsFloat) -> tuple[int, float]:
        """A label's column, and its value."""
        column = self._columns.get(name)
        if column is None:
            raise UnknownFactorError(f"no factor is named {name!r}: there are {', '.join(self._columns)}")
        try:
            truth = value.__float__()  # float() would also read text
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise InputError(
                f"the label for {name} must be one number, not {value!r}: leave out a factor that has none"
            ) from None
        tracker = self._trackers[column]
        if not tracker.least <= truth <= tracker.most:
            raise InputError(
                f"the label for {name} is {truth:g}, but must be finite and from {tracker.factor.least:g} to "
                f"{tracker.factor.most:g}: leave out a factor that has none"
            )
        return column, truth

    def update(self, served: Result, truth: Mapping[str, SupportsFloat]) -> None:
        """Count the true values of a result that `apply` returned: of any factors, at any later time.

        Each factor of a result takes one label. If any label is refused, none is counted.
        """
        if not isinstance(served, OnlineResult):
            raise InputError("update takes the result that apply returned, since that is what was served")
        receipt = served._receipt
        if receipt.issuer is not self._identity:
            raise InputError(
                "this result was served by another OnlineCalibrator, or before a restart: leave it unlabelled"
            )
        if not hasattr(truth, "items"):
            raise InputError(f"give true values by name, such as {{{self._factors[0].name!r}: 0.1}}")
        labels = [self._checked(name, value) for name, value in truth.items()]
        with self._lock:
            waiting = receipt.labels_then.copy()
            counts = []
            for column, value in labels:
                labels_then = waiting[column]
                if labels_then is None:
                    name = self._factors[column].name
                    raise InputError(f"this result already has a label for {name}: give each label once")
                waiting[column] = None
                counts.append((column, value, labels_then))
            receipt.labels_then = waiting
            for column, value, labels_then in counts:
                self._trackers[column].count(value, receipt.lower[column], receipt.upper[column], labels_then)

    @property
    def status(self) -> dict[str, OnlineStatus]:
        """By factor, over every label so far. Those in a restored state are included."""
        with self._lock:
            return {
                each.factor.name: OnlineStatus(each.tally.labels, each.tally.misses, each.bound, each.growth)
                for each in self._trackers
            }

    def save(self, path: Location | None = None) -> None:
        """Write the state in one step, so that a power cut leaves the old file or the new one."""
        target = self.path if path is None else Path(path)
        if target is None:
            raise InputError("there is no file to save to: give a path, here or to OnlineCalibrator")
        with self._saving:
            with self._lock:
                tallies = {each.factor.name: replace(each.tally) for each in self._trackers}
            saved = _Saved(calibration=self._calibration, factors=tallies)
            target.parent.mkdir(parents=True, exist_ok=True)
            write_file(target, saved.model_dump_json(indent=1).encode() + b"\n")
