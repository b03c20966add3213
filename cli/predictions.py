"""The work of `predict`: each picture and video, whole or by its boxes."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from PIL import Image

from ..runtime import InputError, Model, Result
from ..runtime.drawing.caption import captioned
from ..runtime.inputs.frames import Mask, Pixels, fit_box
from ..runtime.inputs.images import read_image
from ..runtime.inputs.layouts import Layout, describe
from ..runtime.inputs.prefetch import prefetch
from ..runtime.inputs.video import is_video, read_video, video_writer
from .printing import tell
from .results import ByFrame, Detection, Printer

Found = list[tuple[Detection, Result]]


@dataclass(frozen=True)
class Task:
    """A file, where to draw its results, and its rows of the table, if there is a table."""

    file: Path
    panel: Path | None
    rows: ByFrame | None


@dataclass(frozen=True)
class Predictor:
    """`given` is what the options say of every frame. A table's rows add to it."""

    model: Model
    mask: Mask | None
    given: Detection
    printer: Printer

    def run(self, tasks: Sequence[Task]) -> None:
        def kind(task: Task) -> str:
            if is_video(task.file):
                return "video"
            return "boxes" if task.rows and (len(task.rows[0]) > 1 or task.rows[0][0].box) else "picture"

        handlers = {"video": self._videos, "boxes": self._boxed_pictures, "picture": self._pictures}
        for name, group in groupby(tasks, kind):
            handlers[name](list(group))

    def _detections(self, task: Task, frame: int = 0) -> list[Detection]:
        if task.rows is None:
            return [self.given]
        return [
            Detection(row.box or self.given.box, row.inputs | self.given.inputs, row.line)
            for row in task.rows.get(frame, ())
        ]

    def _columns(self, detections: Sequence[Detection]) -> dict[str, list[float]]:
        return {each.name: [row.inputs[each.name] for row in detections] for each in self.model.inputs}

    def _pictures(self, tasks: Sequence[Task]) -> None:
        """Those with one result each."""
        detections = [self._detections(task)[0] for task in tasks]
        files = [task.file for task in tasks]
        results = self.model.stream(
            files,
            self.mask,
            region=self.given.box,
            inputs=self._columns(detections),
            depth=16,
            errors="yield",
        )
        for task, detection, result in zip(tasks, detections, results, strict=True):
            if isinstance(result, InputError):
                self.printer.fail(task.file, result)
                continue
            if task.panel is not None:
                self.model.panel(result).save(task.panel, compress_level=1)
            self.printer.show(task.file, detection, result, task.panel)

    def _predict(
        self, file: Path, pixels: Pixels, layout: Layout, mask: Mask | None, detections: Sequence[Detection]
    ) -> Found:
        """A table's box that misses the frame is reported, and the others are done."""
        picture = describe(layout, pixels.shape)
        usable = []
        for detection in detections:
            try:
                fit_box(
                    self.model.bundle.manifest.preprocessing, picture.height, picture.width, detection.box
                )
                usable.append(detection)
            except InputError as error:
                if self.given.box is not None:
                    raise
                self.printer.fail(file, f"line {detection.line} of the table: {error}")
        boxes = [detection.box or (0, 0, picture.width, picture.height) for detection in usable]
        results = self.model.predict_regions(pixels, boxes, mask, layout=layout, inputs=self._columns(usable))
        return list(zip(usable, results, strict=True))

    def _captioned(self, pixels: Pixels, found: Found, boxes: int, damaged: bool = False) -> Pixels:
        marked = [(detection.box, result) for detection, result in found]
        return captioned(pixels, marked, boxes * len(self.model.factors), damaged)

    def _boxed_pictures(self, tasks: Sequence[Task]) -> None:
        def decode(file: Path) -> tuple[Pixels, Mask | None] | InputError:
            try:
                pixels, transparent = read_image(file)
            except InputError as error:
                return error
            if self.mask is None:
                return pixels, transparent
            if transparent is None or transparent.shape != self.mask.shape:
                return pixels, self.mask
            return pixels, self.mask | transparent

        threads = self.model.threads
        with closing(prefetch([task.file for task in tasks], decode, 2 * threads, threads)) as pictures:
            for task, picture in zip(tasks, pictures, strict=True):
                try:
                    if isinstance(picture, InputError):
                        raise picture
                    pixels, mask = picture
                    found = self._predict(task.file, pixels, "rgb", mask, self._detections(task))
                except InputError as error:
                    self.printer.fail(task.file, error)
                    continue
                if task.panel is not None:
                    Image.fromarray(self._captioned(pixels, found, len(found))).save(
                        task.panel, compress_level=1
                    )
                for detection, result in found:
                    self.printer.show(task.file, detection, result, task.panel)

    def _videos(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            try:
                self._video(task)
            except InputError as error:
                self.printer.fail(task.file, error)

    def _video(self, task: Task) -> None:
        most_boxes = 1 if task.rows is None else max(map(len, task.rows.values()))
        count = 0
        was_damaged = False
        with ExitStack() as stack:
            add = None
            for frame in stack.enter_context(closing(read_video(task.file))):
                count += 1
                if frame.damaged and not was_damaged:
                    cause = (
                        f"frame {frame.number} is damaged: no guarantee applies until the next good key frame"
                    )
                    self.printer.fail(task.file, cause)
                was_damaged = frame.damaged
                found: Found = []
                if detections := self._detections(task, frame.number):
                    found = self._predict(task.file, *frame.buffer(), self.mask, detections)
                if frame.damaged:
                    found = [(detection, replace(result, in_domain=False)) for detection, result in found]
                if task.panel is not None:
                    add = add or stack.enter_context(video_writer(task.panel))
                    add(frame.time, self._captioned(frame.rgb(), found, most_boxes, frame.damaged))
                for detection, result in found:
                    self.printer.show(task.file, detection, result, task.panel, frame)
        if task.rows is None:
            return
        if late := [rows[0] for number, rows in task.rows.items() if number >= count]:
            raise InputError(
                f"its frames count from 0 to {count - 1}, but the table has later ones, as on line {late[0].line}"
            )
        if len(task.rows) < count:
            tell(f"{count - len(task.rows)} of the {count} frames of {task.file} have no row in the table")
