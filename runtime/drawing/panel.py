"""One picture of a result: input, reconstruction, and each factor's two ends above an interval bar."""

import math
import textwrap
from collections.abc import Callable, Sequence
from functools import lru_cache

from PIL import Image, ImageDraw

from ..bundle.factors import BOX, Factor, SideInput, grouped
from ..inputs.frames import Pixels
from ..inputs.resize import resize
from ..result import Interval, Result, format_interval
from .bars import LIGHT, Bar, Colour, font

_MARGIN = 16
_GAP = 4
_LINE = 18
_BAR = 36
_WARNING = (
    "OUT OF DOMAIN: this input is unlike the calibration data. No guarantee applies to these intervals."
)


@lru_cache(maxsize=512)
def _stencil(text: str, size: int) -> Image.Image:
    """Laying out text costs more than drawing a picture, and most words recur."""
    stencil = Image.new("L", (math.ceil(font(size).getlength(text)) + 1, size + 5))
    ImageDraw.Draw(stencil).text((0, 0), text, 255, font(size))
    return stencil


class _Sheet:
    def __init__(self, width: int, height: int, tile: tuple[int, int]) -> None:
        self.image = Image.new("RGB", (width, height), LIGHT.paper)
        self.pen = ImageDraw.Draw(self.image)
        self.tile = tile

    def text(self, x: int, y: int, text: str, colour: Colour, size: int = 13, align: float = 0) -> None:
        stencil = _stencil(text, size)
        self.image.paste(colour, (x - int(align * stencil.width), y), stencil)

    def picture(self, x: int, y: int, pixels: Pixels) -> None:
        self.image.paste(Image.fromarray(resize(pixels, self.tile)), (x, y))

    def bar(self, x: int, y: int, factor: Factor, interval: Interval, in_domain: bool) -> None:
        width = 2 * self.tile[1] + _GAP - 1
        Bar(factor, x, x + width, y + 10.5, 5).draw(self.pen, interval, LIGHT, in_domain)
        lower, point, upper = format_interval(factor, interval)
        middle = f"{factor.name}: {point}" if factor.group else point
        self.text(x, y + 18, lower, LIGHT.of(in_domain))
        self.text(x + width // 2, y + 18, f"{middle} {factor.unit}".strip(), LIGHT.ink, align=0.5)
        self.text(x + width, y + 18, upper, LIGHT.of(in_domain), align=1)


def _describe_inputs(inputs: Sequence[SideInput], result: Result) -> str:
    """Such as "Side inputs: box_width 12.5%, speed 80 (far outside training)"."""
    parts = []
    for each, value in zip(inputs, [] if result.inputs is None else result.inputs.tolist(), strict=True):
        part = f"{each.name} {value:.1%}" if each.name in BOX else f"{each.name} {value:.4g}"
        least, most = each.allowed
        parts.append(part if least <= value <= most else f"{part} (far outside training)")
    return f"Side inputs: {', '.join(parts)}." if parts else ""


def _lines(text: str, width: int, size: int) -> list[str]:
    return textwrap.wrap(text, int(width / (0.54 * size)))


def compose(
    result: Result,
    guarantee: str,
    inputs: Sequence[SideInput],
    reconstruction: Pixels | None = None,
    ends: Callable[[list[int]], tuple[Pixels, Pixels]] | None = None,
) -> Image.Image:
    """`ends` draws a group's two pictures. They are asked for one group at a time, to bound memory.

    Without it and a `reconstruction`, the panel is the frame and the interval bars.
    """
    factors = result.factors
    intervals = result.intervals()
    groups = list(grouped(factors).items())
    height, width = (128, 128) if result.frame is None else result.frame.shape[:2]
    across = min(max(width if reconstruction is None else len(reconstruction), 128), 256)
    tile = min(max(round(across * height / width), 32), 512), across
    columns = 2 if len(groups) in (1, 2, 4) else 3
    pitch = 2 * across + _GAP + _MARGIN
    drawn = tile[0] if ends else 0
    rows = [groups[i : i + columns] for i in range(0, len(groups), columns)]
    heights = [_LINE + 2 + drawn + _BAR * max(len(members) for _, members in row) + _MARGIN for row in rows]
    note = guarantee if result.in_domain else _WARNING
    colour = LIGHT.faint if result.in_domain else LIGHT.warning
    size = 12 if result.in_domain else 17
    left = _MARGIN + (pitch if ends else across + _MARGIN)
    room = columns * pitch - left
    lines = _lines(note, room, size) + _lines(_describe_inputs(inputs, result), room, size)
    y = _MARGIN + max(_MARGIN + _LINE + tile[0], len(lines) * (size + 4) + _MARGIN)
    sheet = _Sheet(_MARGIN + columns * pitch, y + sum(heights), tile)

    sheet.text(
        _MARGIN, _MARGIN - 2, "input" if result.frame is not None else "input (on the GPU)", LIGHT.ink, 15
    )
    if result.frame is not None:
        sheet.picture(_MARGIN, _MARGIN + _LINE, result.frame[..., :3])
    if reconstruction is not None:
        sheet.text(_MARGIN + across + _GAP, _MARGIN - 2, "best guess", LIGHT.ink, 15)
        sheet.picture(_MARGIN + across + _GAP, _MARGIN + _LINE, reconstruction)
    for i, line in enumerate(lines):
        sheet.text(left, _MARGIN + i * (size + 4), line, colour, size)

    for row, height in zip(rows, heights, strict=True):
        for column, (name, members) in enumerate(row):
            x = _MARGIN + column * pitch
            top = y + _LINE + 2
            illustrated = ends is not None and factors[members[0]].kind == "label"
            sheet.text(x, y, f"{name} (illustration)" if illustrated else name, LIGHT.ink, 15)
            for side, pixels in enumerate(ends(members) if ends else ()):
                sheet.picture(x + side * (across + _GAP), top, pixels)
            for i, member in enumerate(members):
                sheet.bar(x, top + drawn + i * _BAR, factors[member], intervals[member], result.in_domain)
        y += height
    return sheet.image
