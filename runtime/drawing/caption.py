"""A camera's frame with its boxes marked, above their intervals."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from ..inputs.frames import Pixels, Region, box_shares
from ..result import Result, describe_interval, format_interval
from .bars import DARK, Bar, font

_LEAST_WIDTH = 640
_MOST_LINES = 12

Found = tuple[Region | None, Result]
"""A box, or None for the whole frame, and its result."""


def _heading(found: Sequence[Found], damaged: bool, shown: int) -> str:
    flagged = [str(number) for number, (_, result) in enumerate(found, 1) if not result.in_domain]
    if damaged:
        text = "DAMAGED FRAME: no guarantee applies"
    elif not flagged:
        text = "In domain" if found else "Nothing to predict in this frame"
    elif len(flagged) == len(found):
        text = "OUT OF DOMAIN: no guarantee applies"
    else:
        text = f"OUT OF DOMAIN: no guarantee for box {', '.join(flagged)}"
    total = sum(len(result.factors) for _, result in found)
    return text if shown == total else f"{text} (the first {shown} of {total} intervals)"


def _band(width: int, found: Sequence[Found], lines: int, damaged: bool) -> Image.Image:
    line = width // (32 if lines <= 6 else 48)
    band = Image.new("RGB", (width, line * (lines + 2)), DARK.paper)
    pen = ImageDraw.Draw(band)
    face = font(round(0.72 * line))
    rows = [
        ("" if box is None else f"{number}  ", factor, interval, result.in_domain)
        for number, (box, result) in enumerate(found, 1)
        for factor, interval in zip(result.factors, result.intervals(), strict=True)
    ][:lines]
    sound = not damaged and all(result.in_domain for _, result in found)
    pen.text((line, line), _heading(found, damaged, len(rows)), DARK.of(sound), face, "lm")
    for i, (label, factor, interval, in_domain) in enumerate(rows):
        y = line * (i + 2)
        pen.text((line, y), label + describe_interval(factor, interval), DARK.ink, face, "lm")
        Bar(factor, 0.7 * width, width - line, y, line / 4).draw(pen, interval, DARK, in_domain)
    return band


def _mark(picture: Image.Image, found: Sequence[Found], size: tuple[int, ...]) -> None:
    """Outline each box of a frame of this `size`, and tag it with its number and its first factor's point."""
    pen = ImageDraw.Draw(picture)
    face = font(max(picture.width // 90, 11))
    for number, (box, result) in enumerate(found, 1):
        if box is None:
            continue
        left, top, width, height = np.multiply(box_shares(box, *size), picture.size * 2).tolist()
        colour = DARK.of(result.in_domain)
        pen.rectangle(
            (left, top, left + width, top + height), None, colour, picture.width // _LEAST_WIDTH + 1
        )
        factor = result.factors[0]
        tag = f" {number}: {format_interval(factor, result[factor.name])[1]} {factor.unit}".rstrip() + " "
        _, _, across, down = face.getbbox(tag)
        x = min(left, picture.width - across)
        y = max(top - down - 2, 0)
        pen.rectangle((x, y, x + across, y + down + 2), colour)
        pen.text((x, y), tag, DARK.paper, face)


def captioned(pixels: Pixels, found: Sequence[Found], lines: int, damaged: bool = False) -> Pixels:
    """The caption has room for `lines` intervals, up to a limit, so that a video's frames all have one size.

    A small frame is enlarged so that the text fits.
    """
    height, width = size = pixels.shape[:2]
    if width < _LEAST_WIDTH or any(box is not None for box, _ in found):
        picture = Image.fromarray(pixels)
        if width < _LEAST_WIDTH:
            height = max(round(height * _LEAST_WIDTH / width), 1)
            picture = picture.resize((_LEAST_WIDTH, height), Image.Resampling.BILINEAR)
        _mark(picture, found, size)
        pixels = np.asarray(picture)
    band = _band(pixels.shape[1], found, min(lines, _MOST_LINES), damaged)
    return np.concatenate([pixels, np.asarray(band)])
