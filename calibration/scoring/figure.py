"""The paper's main figure: one picture at rising degradation, with a factor's two ends and its truth."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from ...data.dataset import Role
from ...data.degrade.corruptions import Corruption
from ...data.generated import generate
from ...data.pictures import load_rows
from ...data.samples import Purpose, Sample, degraded, named_corruptions
from ...runtime.bundle.factors import Factor
from ...runtime.bundle.folder import Location
from ...runtime.drawing.bars import LIGHT, Bar, Colour, font
from ...runtime.errors import InputError
from ...runtime.model import Model
from ...runtime.result import Interval, describe_interval, format_interval
from .evaluation import unseen_rows

_GREEN = (20, 140, 70)
_MARGIN = 16
_GAP = 4
_LINE = 22
_NAMES = 72
_SCALE = 300


def _original(model: Model, index: int, data: Location | None, seed: int) -> Sample:
    """A generated picture, or a labelled one: as clean as there is, and a test row if there is one."""
    if data is None:
        return next(generate(model.bundle, 1, seed, Purpose.EVALUATION, ["clean"], model.engine, camera=()))
    tests = unseen_rows(model.bundle, data)[0].rows_of(Role.TEST)
    rows = [row for row in tests if np.isfinite(row.truth[index])]
    if not rows:
        raise InputError(f"no test row of {data} has a label for {model.names[index]}")
    rows = [row for row in rows if row.corruption in ("", "clean")] or rows
    chosen = rows[np.random.default_rng(seed).integers(len(rows))]
    (sample,) = load_rows([chosen], model.bundle.manifest.preprocessing)
    return sample


def _rising(names: Sequence[str]) -> list[str]:
    """`clean`, and the levels of the kind of corruption that has most, mildest first."""
    known = [corruption for corruption in map(Corruption.named, names) if corruption.kind != "clean"]
    kinds = [corruption.kind for corruption in known]
    levels = [corruption for corruption in known if corruption.kind == max(kinds, key=kinds.count)]
    levels.sort(key=lambda corruption: -corruption.level if corruption.kind == "jpeg" else corruption.level)
    return ["clean", *(corruption.name for corruption in levels)]


class _Sheet:
    """The original at the left, and then a row of `columns` pictures and a scale for each corruption."""

    def __init__(self, rows: int, columns: int, shape: tuple[int, ...], notes: int) -> None:
        height = min(max(shape[0], 128), 256)
        self.tile = round(height * shape[1] / shape[0]), height
        self.scale = self.left(columns) + _MARGIN
        size = self.scale + _SCALE + 2 * _MARGIN, self.top(rows) + _LINE * notes + _MARGIN
        self.image = Image.new("RGB", size, LIGHT.paper)
        self.pen = ImageDraw.Draw(self.image)

    def left(self, column: int) -> int:
        return _MARGIN + self.tile[0] + _NAMES + column * (self.tile[0] + _GAP)

    def top(self, row: int) -> int:
        return _MARGIN + _LINE + row * (self.tile[1] + _GAP)

    def text(self, x: float, y: float, text: str, colour: Colour = LIGHT.ink, anchor: str = "la") -> None:
        self.pen.text((x, y), text, colour, font(14), anchor)

    def picture(self, x: int, row: int, picture: Image.Image) -> None:
        self.image.paste(picture.resize(self.tile), (x, self.top(row)))

    def bar(self, row: int, factor: Factor, interval: Interval, truth: float, warning: str) -> None:
        y = self.top(row) + self.tile[1] // 2
        bar = Bar(factor, self.scale, self.scale + _SCALE, y, 8)
        bar.draw(self.pen, interval, LIGHT, guaranteed=not warning)
        true = bar.place(truth)
        self.pen.polygon([(true, y - 9), (true - 7, y - 21), (true + 7, y - 21)], _GREEN)
        self.text(self.scale, y + 14, describe_interval(factor, interval))
        self.text(self.scale, y + 14 + _LINE, warning, LIGHT.warning)


def degradation_figure(
    model: Model,
    name: str | None = None,
    *,
    data: Location | None = None,
    corruptions: Sequence[str] = (),
    seed: int = 0,
    credit: str = "",
) -> Image.Image:
    """The factor `name` (by default the first) of a picture that `seed` chooses, under each of `corruptions`."""
    manifest = model.bundle.manifest
    name = name or model.names[0]
    if name not in model.names:
        raise InputError(f"no factor is named {name!r}: there are {', '.join(model.names)}")
    index = model.names.index(name)
    mask = manifest.preprocessing.mask
    levels = named_corruptions(corruptions or _rising(manifest.corruptions), mask)
    factor = manifest.reported[index]
    original = _original(model, index, data, seed)
    truth = float(original.truth[index])
    drawn = manifest.generator is not None
    headings = ["input", *(["lower end", "best guess", "upper end"] if drawn else [])]
    notes = credit.splitlines()
    if drawn and factor.kind == "label":
        notes.insert(
            0, "The ends are illustrations: the generator moves along a direction fitted to the labels."
        )
    sheet = _Sheet(len(levels), len(headings), original.frame.shape, len(notes))

    sheet.text(_MARGIN, _MARGIN, "original")
    sheet.picture(_MARGIN, 0, Image.fromarray(original.pixels))
    for column, heading in enumerate(headings):
        sheet.text(sheet.left(column), _MARGIN, heading)
    value = format_interval(factor, Interval(truth, truth, truth))[1]
    sheet.text(sheet.scale, _MARGIN, f"true {name}: {value} {factor.unit}", _GREEN)
    for row, level in enumerate(levels):
        # The same seed for each level, so that a heavier mask or noise adds to the lighter one.
        (sample,) = degraded([original], [level], (), mask, np.random.default_rng(seed))
        result = model.predict_prepared(sample.frame, sample.inputs)
        sheet.text(sheet.left(0) - 8, sheet.top(row) + sheet.tile[1] / 2, level.name, anchor="rm")
        for column, picture in enumerate(
            [Image.fromarray(sample.pixels), *(model.render(result, name) if drawn else ())]
        ):
            sheet.picture(sheet.left(column), row, picture)
        warning = "" if level.name in ("clean", *manifest.corruptions) else "not a calibrated corruption"
        sheet.bar(
            row, factor, result[name], truth, warning if result.in_domain else "out of domain: no guarantee"
        )
    for line, note in enumerate(notes):
        sheet.text(_MARGIN, sheet.top(len(levels)) + _GAP + line * _LINE, note, LIGHT.faint)
    return sheet.image
