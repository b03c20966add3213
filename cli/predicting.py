"""predict, for images and videos."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from . import options
from .printing import tell
from .results import ByFrame, Detection, Printer

if TYPE_CHECKING:
    from ..runtime import Model


def _panel_paths(files: Sequence[Path], folder: Path) -> list[Path]:
    """A name for each panel that is no other panel's, and no input's."""
    from ..runtime.inputs.video import is_video

    paths = []
    counts: dict[str, int] = {}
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


def _side_inputs(items: Sequence[str], model: "Model") -> dict[str, float]:
    """Repeated NAME=VALUE options."""
    from ..runtime import InputError

    names = [each.name for each in model.inputs]
    values: dict[str, float] = {}
    for item in items:
        name, _, text = (part.strip() for part in item.partition("="))
        if name not in names:
            raise InputError(
                f"no side input is named {name!r}: this bundle reads {', '.join(names) or 'none'}"
            )
        if name in values:
            raise InputError(f"--input {name} is given twice: for several values, list them in --boxes FILE")
        try:
            values[name] = float(text)
        except ValueError:
            values[name] = math.nan
        if not math.isfinite(values[name]):
            raise InputError(f"--input {item} is not a name and a finite number, such as {name}=8.5")
    return values


def _listed(paths: Sequence[Path], with_table: bool, printer: Printer) -> list[Path]:
    """A table picks among all the pictures and videos in a folder, at any depth."""
    from ..runtime import InputError
    from ..runtime.inputs.images import find_images
    from ..runtime.inputs.video import is_video

    files = []
    for path in paths:
        videos = sorted(filter(is_video, path.rglob("[!.]*"))) if with_table and path.is_dir() else []
        try:
            files += find_images([path], recursive=with_table)
        except InputError as error:
            if not videos:
                printer.fail(path, error)
        files += videos
    return files


def _table_rows(table: Path, files: Sequence[Path], given: Detection, model: "Model") -> dict[Path, ByFrame]:
    from ..runtime import InputError
    from .detections import read_detections

    columns = [each.name for each in model.inputs if each.name not in given.inputs]
    found = read_detections(table, files, columns)
    rows = [row for frames in found.values() for listed in frames.values() for row in listed]
    whole = [row.line for row in rows if row.box is None]
    if given.box is not None and len(whole) < len(rows):
        raise InputError(f"{table} has boxes, so leave out --region")
    advice = "give each in pixels, as box_left, box_top, box_width, box_height, or as xmin, ymin, xmax, ymax"
    if len(whole) == len(rows) and not columns:
        raise InputError(f"{table} has no boxes: {advice}")
    if whole and model.needs_box and given.box is None:
        raise InputError(
            f"{table}, line {whole[0]}: this bundle learnt from boxes, and this row has none: {advice}"
        )
    if unlisted := [file for file in files if file not in found]:
        tell(f"{len(unlisted)} of the {len(files)} files have no row in {table}, such as {unlisted[0]}")
    return found


def _check_without_table(given: Detection, model: "Model") -> None:
    from ..runtime import InputError

    if model.needs_box and given.box is None:
        raise InputError(
            "this bundle learnt from boxes, and has no answer for a whole frame: "
            "give --boxes FILE, or --region LEFT TOP WIDTH HEIGHT"
        )
    if missing := [each.name for each in model.inputs if each.name not in given.inputs]:
        raise InputError(
            f"the side input {', '.join(missing)} is missing: "
            f"give --input {missing[0]}=VALUE, or a column of that name in --boxes FILE"
        )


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
    boxes: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A table with a row for each result: its file or frame, its box if any, and its side inputs.",
        ),
    ] = None,
    side_inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="NAME=VALUE", help="A side input that is the same throughout. Repeatable."),
    ] = None,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Intervals for images and videos. A bad file is reported, the rest are done, and the exit status is 1."""
    from ..runtime import load
    from ..runtime.inputs.images import read_mask
    from .predictions import Predictor, Task

    with load(bundle, backend=backend, precision=precision, threads=threads) as model:
        printer = Printer(model, as_json)
        given = Detection(region, _side_inputs(side_inputs or (), model))
        if boxes is None:
            _check_without_table(given, model)
        missing = None if mask is None else read_mask(mask)
        files = _listed(inputs, boxes is not None, printer)
        panels = [None] * len(files) if panel is None else _panel_paths(files, panel)
        tasks = [Task(file, path, None) for file, path in zip(files, panels, strict=True)]
        if boxes is not None and files:
            rows = _table_rows(boxes, files, given, model)
            tasks = [Task(task.file, task.panel, rows[task.file]) for task in tasks if task.file in rows]
        if panel is not None and tasks:
            panel.mkdir(parents=True, exist_ok=True)
        Predictor(model, missing, given, printer).run(tasks)
        if printer.guaranteed and not as_json:
            print(model.guarantee)
    if printer.failed:
        raise Exit(1)
