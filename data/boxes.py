"""The boxes in a table, under any of their usual column names."""

import math
import re
from collections import defaultdict

from ..runtime.bundle.factors import BOX
from ..runtime.errors import InputError
from .table import Table

Box = tuple[float, float, float, float]
"""Left, top, width and height, in pixels."""

_PARTS = {
    "left": ("left", "xmin", "minx", "x1", "x0", "xtl"),
    "top": ("top", "ymin", "miny", "y1", "y0", "ytl"),
    "right": ("right", "xmax", "maxx", "x2", "xbr"),
    "bottom": ("bottom", "ymax", "maxy", "y2", "ybr"),
    "width": ("width", "w"),
    "height": ("height", "h"),
    "centre x": ("cx", "xc", "xcenter", "xcentre", "centerx", "centrex"),
    "centre y": ("cy", "yc", "ycenter", "ycentre", "centery", "centrey"),
    "x": ("x",),
    "y": ("y",),
}
_PREFIXES = ("box", "bbox", "bb", "bndbox", "boundingbox", "roi", "")
_SPELLINGS = {
    prefix + spelling: (prefix, part)
    for prefix in _PREFIXES
    for part, spellings in _PARTS.items()
    for spelling in spellings
}
# Corners come first, since Pascal VOC has the picture's own width and height beside them.
_CORNERS = ("left", "top", "right", "bottom")
_SIZED = ("left", "top", "width", "height")
_CENTRED = ("centre x", "centre y", "width", "height")
_ADVICE = f"name its columns {', '.join(BOX)}, or xmin, ymin, xmax, ymax"


def _parts_by_prefix(table: Table) -> dict[str, dict[str, str]]:
    """For each prefix, the column that holds each part of a box."""
    spelt = {re.sub(r"[\W_]+(px|pixels)\W*$|[\W_]", "", name): name for name in table.columns}
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for spelling, name in spelt.items():
        if spelling in _PREFIXES[:-1] and any(
            len(re.findall(r"[\d.]+", cell)) >= 4 for cell in table.columns[name]
        ):
            raise InputError(f"{table.path} has a whole box in its column {name!r}: split it, and {_ADVICE}")
        if spelling in _SPELLINGS:
            prefix, part = _SPELLINGS[spelling]
            if part in ("left", "top") and spelling.endswith("1") and f"{spelling[:-1]}0" in spelt:
                part = "right" if part == "left" else "bottom"  # x0, y0, x1, y1
            found[prefix][part] = name
    return {prefix: found[prefix] for prefix in _PREFIXES if prefix in found}


def _box_columns(table: Table) -> tuple[tuple[str, ...], list[str]] | None:
    """The form in which the table gives boxes, and its four columns."""
    for prefix, parts in _parts_by_prefix(table).items():
        for form in (_CORNERS, _SIZED, _CENTRED):
            if parts.keys() >= set(form):
                return form, [parts[part] for part in form]
        named = ", ".join(parts.values())
        if parts.keys() >= {"x", "y", "width", "height"}:
            raise InputError(
                f"{table.path} has the columns {named}, where x and y may be a box's corner or its centre: "
                f"{_ADVICE}, or cx, cy, w, h. If they are no box, rename them"
            )
        if prefix or len(parts.keys() & set(_CORNERS)) > 2:
            raise InputError(f"{table.path} has only some columns of a box ({named}): {_ADVICE}")
    return None


def read_boxes(table: Table) -> list[Box | None]:
    """Each row's box. A row with four empty cells has none, and neither has a table with no such columns."""
    if (found := _box_columns(table)) is None:
        return [None] * len(table.lines)
    form, columns = found
    values = table.numbers(columns)
    empty = [sum(map(math.isnan, row)) for row in values.tolist()]
    if form == _CORNERS:
        values[:, 2:] -= values[:, :2]
    elif form == _CENTRED:
        values[:, :2] -= values[:, 2:] / 2
    boxes: list[Box | None] = []
    for row, (left, top, width, height) in enumerate(values.tolist()):
        if empty[row] == 4:
            boxes.append(None)
        elif empty[row] or min(width, height) < 1:
            raise table.problem(
                row, f"a box is {', '.join(columns)}, in pixels, with a width and a height of 1 or more"
            )
        else:
            boxes.append((left, top, width, height))
    return boxes
