"""A camera's frame above its intervals, for an annotated video."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..inputs.frames import Pixels
from ..result import Result, describe_interval

_BACK, _TEXT, _TRACK = (22, 24, 28), (236, 237, 240), (66, 70, 78)
_BLUE, _RED = (96, 165, 250), (248, 96, 88)
_LEAST_WIDTH, _MOST_LINES = 640, 12

_font = cache(ImageFont.load_default)


def captioned(pixels: Pixels, result: Result) -> Pixels:
    """A small frame is enlarged so that the text fits. Each bar is its factor's known range."""
    if pixels.shape[1] < _LEAST_WIDTH:
        size = _LEAST_WIDTH, round(len(pixels) * _LEAST_WIDTH / pixels.shape[1])
        pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
    width = pixels.shape[1]
    line, shown = width // 32, list(zip(result.factors, result.intervals(), strict=True))[:_MOST_LINES]
    band = Image.new("RGB", (width, line * (len(shown) + 2)), _BACK)
    pen, font, colour = ImageDraw.Draw(band), _font(round(0.72 * line)), _BLUE if result.in_domain else _RED
    heading = "In domain" if result.in_domain else "OUT OF DOMAIN: no guarantee applies"
    if len(shown) < len(result.factors):
        heading += f" (the first {len(shown)} of {len(result.factors)} factors)"
    pen.text((line, line), heading, colour, font, "lm")
    left, right, half = 0.7 * width, width - line, line / 8
    for i, (factor, interval) in enumerate(shown):
        y = line * (i + 2)
        lower, point, upper = np.interp(interval, factor.span, (left, right)).tolist()
        pen.text((line, y), describe_interval(factor, interval), _TEXT, font, "lm")
        pen.rectangle((left, y - half, right, y + half), _TRACK)
        pen.rectangle((lower, y - half, upper, y + half), colour)
        pen.rectangle((point - half / 3, y - 2 * half, point + half / 3, y + 2 * half), _TEXT)
    return np.concatenate([pixels, np.asarray(band)])
