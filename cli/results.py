"""What `predict` prints: a table for a picture, a line for a video's frame, or a line of JSON for either."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .printing import plain, print_error, print_json, print_table

if TYPE_CHECKING:
    from ..runtime import Model, Result
    from ..runtime.inputs.video import VideoFrame

_OUT_OF_DOMAIN = "OUT OF DOMAIN. No guarantee applies to these intervals."
_DAMAGED = "DAMAGED FRAME. No guarantee applies to these intervals."


class Detection(NamedTuple):
    """A `box`, or None for the whole picture, with its side `inputs` and the table's `line` that gave it."""

    box: tuple[float, float, float, float] | None
    inputs: dict[str, float]
    line: int | None = None


ByFrame = dict[int, list[Detection]]
"""A video's detections by frame number. A picture is its own frame 0."""


def print_result(title: str, result: "Result", truth: Sequence[float] = ()) -> None:
    from ..runtime.result import Interval, format_interval

    print(plain(title) + ("" if result.in_domain else f": {_OUT_OF_DOMAIN}"))
    header = ["factor", "unit", "lower", "point", "upper"]
    rows = [[f.name, f.unit, *format_interval(f, result[f.name])] for f in result.factors]
    if truth:
        header += ["truth", "covered"]
    for row, factor, value in zip(rows, result.factors, truth, strict=False):
        lower, _, upper = result[factor.name]
        row.append(format_interval(factor, Interval(value, value, value))[1])
        row.append("yes" if lower <= value <= upper else "no")
    print_table(header, rows, left=2)


@dataclass
class Printer:
    """Prints results and errors as they come, and remembers whether any has `failed` or is `guaranteed`."""

    model: "Model"
    as_json: bool
    failed: bool = False
    guaranteed: bool = False

    def fail(self, file: Path, error: object) -> None:
        print_error(error if str(file) in str(error) else f"{file}: {error}")
        self.failed = True

    def show(
        self,
        file: Path,
        detection: Detection,
        result: "Result",
        panel: Path | None,
        frame: "VideoFrame | None" = None,
    ) -> None:
        from ..runtime.result import describe_interval

        self.guaranteed |= result.in_domain
        if self.as_json:
            print_json(self._record(file, detection, result, panel, frame))
            return
        title = str(file) if frame is None else f"{file}, frame {frame.number} at {frame.time:.3f} s"
        if detection.box is not None:
            title += ", box " + " ".join(f"{side:g}" for side in detection.box)
        if frame is None:
            print_result(title, result)
            return
        parts = list(map(describe_interval, result.factors, result.intervals()))
        if not result.in_domain:
            parts.insert(0, _DAMAGED if frame.damaged else _OUT_OF_DOMAIN)
        print(plain(f"{title}:  {'  '.join(parts)}"))

    def _record(
        self,
        file: Path,
        detection: Detection,
        result: "Result",
        panel: Path | None,
        frame: "VideoFrame | None",
    ) -> dict[str, Any]:
        record: dict[str, Any] = {"file": str(file)}
        if frame is not None:
            record |= {"frame": frame.number, "time": round(frame.time, 6)}
            if frame.damaged:
                record["damaged"] = True
        record |= {name: value for name, value in detection._asdict().items() if value}
        record |= result.to_dict() | {"backend": self.model.backend, "precision": self.model.precision}
        if panel is not None:
            record["panel"] = str(panel)
        return record
