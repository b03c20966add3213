"""One picture of a result: input, reconstruction, and each factor's two ends above an interval bar."""

import math
import textwrap
from collections.abc import Callable
from functools import cache, lru_cache

from PIL import Image, ImageDraw, ImageFont

from ..bundle.factors import Factor, grouped
from ..inputs.frames import Pixels
from ..inputs.resize import resize
from ..result import Interval, Result, format_interval

_PAPER, _INK, _FAINT, _TRACK = (250, 250, 248), (28, 30, 36), (104, 108, 118), (222, 223, 226)
_BLUE, _RED = (38, 110, 214), (200, 40, 36)
_MARGIN, _GAP, _LINE, _BAR = 16, 4, 18, 36
_WARNING = (
    "OUT OF DOMAIN: this input is unlike the calibration data. No guarantee applies to these intervals."
)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


@lru_cache(maxsize=512)
def _stencil(text: str, size: int) -> Image.Image:
    """Laying out text costs more than drawing a picture, and most words recur."""
    stencil = Image.new("L", (math.ceil(_font(size).getlength(text)) + 1, size + 5))
    ImageDraw.Draw(stencil).text((0, 0), text, 255, _font(size))
    return stencil


class _Sheet:
    def __init__(self, width: int, height: int, tile: tuple[int, int]) -> None:
        self.image = Image.new("RGB", (width, height), _PAPER)
        self.pen = ImageDraw.Draw(self.image)
        self.tile = tile

    def text(
        self, x: int, y: int, text: str, colour: tuple[int, int, int], size: int = 13, align: float = 0
    ) -> None:
        stencil = _stencil(text, size)
        self.image.paste(colour, (x - int(align * stencil.width), y), stencil)

    def picture(self, x: int, y: int, pixels: Pixels) -> None:
        self.image.paste(Image.fromarray(resize(pixels, self.tile)), (x, y))

    def bar(self, x: int, y: int, factor: Factor, interval: Interval, colour: tuple[int, int, int]) -> None:
        width = 2 * self.tile[1] + _GAP - 1
        lower, point, upper = (
            x + round(width * min(max((value - factor.span[0]) / factor.range, 0), 1)) for value in interval
        )
        self.pen.rectangle((x, y + 8, x + width, y + 13), _TRACK)
        self.pen.rectangle((lower, y + 8, upper, y + 13), colour)
        self.pen.rectangle((point, y + 5, point + 1, y + 16), _INK)
        texts = format_interval(factor, interval)
        middle = f"{factor.name}: {texts[1]}" if factor.group else texts[1]
        self.text(x, y + 18, texts[0], colour)
        self.text(x + width // 2, y + 18, f"{middle} {factor.unit}".strip(), _INK, align=0.5)
        self.text(x + width, y + 18, texts[2], colour, align=1)


def _lines(text: str, width: int, size: int) -> list[str]:
    return textwrap.wrap(text, int(width / (0.54 * size)))


def compose(
    result: Result,
    guarantee: str,
    reconstruction: Pixels | None = None,
    ends: Callable[[list[int]], tuple[Pixels, Pixels]] | None = None,
) -> Image.Image:
    """`ends` draws a group's two pictures. They are asked for one group at a time, to bound memory.

    Without it and a `reconstruction`, the panel is the frame and the interval bars.
    """
    factors, intervals = result.factors, result.intervals()
    groups = list(grouped(factors).items())
    height, width = (128, 128) if result.frame is None else result.frame.shape[:2]
    across = min(max(width if reconstruction is None else len(reconstruction), 128), 256)
    tile = min(max(round(across * height / width), 32), 512), across
    columns = 2 if len(groups) in (1, 2, 4) else 3
    pitch, drawn = 2 * across + _GAP + _MARGIN, tile[0] if ends else 0
    rows = [groups[i : i + columns] for i in range(0, len(groups), columns)]
    heights = [_LINE + 2 + drawn + _BAR * max(len(members) for _, members in row) + _MARGIN for row in rows]
    note, colour, size = (guarantee, _FAINT, 12) if result.in_domain else (_WARNING, _RED, 17)
    left = _MARGIN + (pitch if ends else across + _MARGIN)
    lines = _lines(note, columns * pitch - left, size)
    y = _MARGIN + max(_MARGIN + _LINE + tile[0], len(lines) * (size + 4) + _MARGIN)
    sheet = _Sheet(_MARGIN + columns * pitch, y + sum(heights), tile)

    sheet.text(_MARGIN, _MARGIN - 2, "input" if result.frame is not None else "input (on the GPU)", _INK, 15)
    if result.frame is not None:
        sheet.picture(_MARGIN, _MARGIN + _LINE, result.frame[..., :3])
    if reconstruction is not None:
        sheet.text(_MARGIN + across + _GAP, _MARGIN - 2, "best guess", _INK, 15)
        sheet.picture(_MARGIN + across + _GAP, _MARGIN + _LINE, reconstruction)
    for i, line in enumerate(lines):
        sheet.text(left, _MARGIN + i * (size + 4), line, colour, size)

    for row, height in zip(rows, heights, strict=True):
        for column, (name, members) in enumerate(row):
            x, top = _MARGIN + column * pitch, y + _LINE + 2
            illustrated = ends is not None and factors[members[0]].kind == "label"
            sheet.text(x, y, name + " (illustration)" * illustrated, _INK, 15)
            for side, pixels in enumerate(ends(members) if ends else ()):
                sheet.picture(x + side * (across + _GAP), top, pixels)
            for i, member in enumerate(members):
                colour = _BLUE if result.in_domain else _RED
                sheet.bar(x, top + drawn + i * _BAR, factors[member], intervals[member], colour)
        y += height
    return sheet.image
