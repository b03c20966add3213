"""predict, for images and videos."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from . import options
from .printing import plain, print_error, print_json, print_table

if TYPE_CHECKING:
    from ..runtime import Model, Result

_OUT_OF_DOMAIN = "OUT OF DOMAIN. No guarantee applies to these intervals."


def print_result(title: str, result: "Result", truth: Sequence[float] = ()) -> None:
    from ..runtime.result import Interval, format_interval

    print(plain(title) + ("" if result.in_domain else f": {_OUT_OF_DOMAIN}"))
    rows = [[f.name, f.unit, *format_interval(f, result[f.name])] for f in result.factors]
    for row, factor, value in zip(rows, result.factors, truth, strict=False):
        lower, _, upper = result[factor.name]
        row += [
            format_interval(factor, Interval(value, value, value))[1],
            "yes" if lower <= value <= upper else "no",
        ]
    print_table(
        ["factor", "unit", "lower", "point", "upper", *["truth", "covered"] * bool(truth)], rows, left=2
    )


def _panel_paths(files: Sequence[Path], folder: Path) -> list[Path]:
    """A name for each panel that is no other panel's, and no input's."""
    from ..runtime.inputs.video import is_video

    paths, counts = [], {}
    taken = {
        file.name.casefold()
        for file in files
        if ".panel." in file.name and file.parent.resolve() == folder.resolve()
    }
    for file in files:
        suffix = ".panel.mp4" if is_video(file) else ".panel.png"
        name = file.stem + suffix
        while name.casefold() in taken:
            counts[file.stem] = counts.get(file.stem, 1) + 1
            name = f"{file.stem}-{counts[file.stem]}{suffix}"
        taken.add(name.casefold())
        paths.append(folder / name)
    return paths


@dataclass
class _Job:
    """One run of the command: what it does with each input, and how things have gone so far."""

    model: "Model"
    mask: Path | None
    region: tuple[float, float, float, float] | None
    as_json: bool
    failed: bool = False
    guaranteed: bool = False

    def _fail(self, file: Path, error: Exception) -> None:
        print_error(error if str(file) in str(error) else f"{file}: {error}")
        self.failed = True

    def _print_json(self, file: Path, result: "Result", panel: Path | None, **place: Any) -> None:
        engine = {"backend": self.model.backend, "precision": self.model.precision}
        drawn = {} if panel is None else {"panel": str(panel)}
        print_json({"file": str(file), **place, **result.to_dict(), **engine, **drawn})

    def images(self, inputs: Sequence[tuple[Path, Path | None]]) -> None:
        from ..runtime import InputError

        files = [file for file, _ in inputs]
        results = self.model.stream(files, self.mask, region=self.region, depth=16, errors="yield")
        for (file, panel), result in zip(inputs, results, strict=True):
            if isinstance(result, InputError):
                self._fail(file, result)
                continue
            if panel is not None:
                self.model.panel(result).save(panel, compress_level=1)
            if self.as_json:
                self._print_json(file, result, panel)
            else:
                print_result(str(file), result)
            self.guaranteed |= result.in_domain

    def videos(self, inputs: Sequence[tuple[Path, Path | None]]) -> None:
        from ..runtime import InputError

        for file, copy in inputs:
            try:
                self._video(file, copy)
            except InputError as error:
                self._fail(file, error)

    def _video(self, file: Path, copy: Path | None) -> None:
        from ..runtime.drawing.caption import captioned
        from ..runtime.inputs.images import read_mask
        from ..runtime.inputs.video import read_video, video_writer
        from ..runtime.result import describe_interval

        mask = None if self.mask is None else read_mask(self.mask)
        with ExitStack() as stack:
            add = None
            for frame in stack.enter_context(closing(read_video(file))):
                pixels, layout = frame.buffer()
                result = self.model.predict(pixels, mask, layout=layout, region=self.region)
                if copy is not None:
                    add = add or stack.enter_context(video_writer(copy))
                    add(frame.time, captioned(pixels if layout == "rgb" else frame.rgb(), result))
                if self.as_json:
                    self._print_json(file, result, copy, frame=frame.number, time=round(frame.time, 6))
                else:
                    parts = [] if result.in_domain else [_OUT_OF_DOMAIN]
                    parts += map(describe_interval, result.factors, result.intervals())
                    print(plain(f"{file}, frame {frame.number} at {frame.time:.3f} s:  {'  '.join(parts)}"))
                self.guaranteed |= result.in_domain


def predict(
    bundle: options.BundleName,
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT...", help="Image files, folders of them, or video files.")
    ],
    as_json: options.Json = False,
    panel: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Also draw each result as NAME.panel.png, and annotate each video as NAME.panel.mp4.",
        ),
    ] = None,
    mask: Annotated[
        Path | None, Option(metavar="FILE", help="White where pixels are missing, for every input.")
    ] = None,
    region: Annotated[
        tuple[float, float, float, float] | None,
        Option(metavar="LEFT TOP WIDTH HEIGHT", help="Read only this part."),
    ] = None,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Intervals for images and videos. A bad file is reported, the rest are done, and the exit status is 1."""
    from ..runtime import InputError, load
    from ..runtime.inputs.images import find_images
    from ..runtime.inputs.video import is_video

    files, failed = [], False
    for path in inputs:
        try:
            files += find_images([path])
        except InputError as error:
            print_error(error)
            failed = True
    with load(bundle, backend=backend, precision=precision, threads=threads) as model:
        job = _Job(model, mask, region, as_json, failed)
        panels: Sequence[Path | None] = [None] * len(files)
        if panel is not None and files:
            panel.mkdir(parents=True, exist_ok=True)
            panels = _panel_paths(files, panel)
        for video, run in groupby(zip(files, panels, strict=True), lambda pair: is_video(pair[0])):
            (job.videos if video else job.images)(list(run))
        if job.guaranteed and not as_json:
            print(model.guarantee)
    if job.failed:
        raise Exit(1)
