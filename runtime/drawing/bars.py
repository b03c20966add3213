"""What every picture of a result shares: its colours, its font, and an interval drawn as a bar."""

from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import ImageDraw, ImageFont

from ..bundle.factors import Factor
from ..result import Interval

Colour = tuple[int, int, int]


class Palette(NamedTuple):
    paper: Colour
    ink: Colour
    faint: Colour
    track: Colour
    guaranteed: Colour
    warning: Colour

    def of(self, guaranteed: bool) -> Colour:
        return self.guaranteed if guaranteed else self.warning


LIGHT = Palette(
    (250, 250, 248), (28, 30, 36), (104, 108, 118), (222, 223, 226), (38, 110, 214), (200, 40, 36)
)
DARK = Palette((22, 24, 28), (236, 237, 240), (150, 154, 164), (66, 70, 78), (96, 165, 250), (248, 96, 88))

font = cache(ImageFont.load_default)


class Bar(NamedTuple):
    """A track from `left` to `right` that stands for a factor's known range, `height` thick around `y`."""

    factor: Factor
    left: float
    right: float
    y: float
    height: float

    def place(self, value: float) -> float:
        """A value beyond the range is at the track's end."""
        return float(np.interp(value, self.factor.span, (self.left, self.right)))

    def draw(self, pen: ImageDraw.ImageDraw, interval: Interval, palette: Palette, guaranteed: bool) -> None:
        lower, point, upper = map(self.place, interval)
        top = self.y - self.height / 2
        bottom = self.y + self.height / 2
        pen.rectangle((self.left, top, self.right, bottom), palette.track)
        pen.rectangle((lower, top, upper, bottom), palette.of(guaranteed))
        half = self.height / 8
        pen.rectangle((point - half, self.y - self.height, point + half, self.y + self.height), palette.ink)
