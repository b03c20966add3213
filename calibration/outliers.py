"""Inputs that no model should call familiar, made from nothing or from familiar frames."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from ..data.degrade.filters import filtered
from ..data.samples import Sample
from ..runtime.bundle.factors import BOX
from ..runtime.guarantee.intervals import Floats
from ..runtime.inputs.frames import Pixels
from ..runtime.inputs.resize import weights

ALWAYS = ("blank frames", "noise")
"""The kinds that every domain check is made to flag."""

SHAPES = {"narrow boxes": "box_width", "flat boxes": "box_height"}
"""The kinds that only a bundle that reads boxes has, and the side that each shortens."""

# What failed cameras and decoders give: any grey, a pure colour, or the green of zeroed YUV.
_FAULTS = [*((level,) * 3 for level in range(256)), *product((0, 255), repeat=3), (0, 135, 0)]


def _log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return low * (high / low) ** rng.random()


def _colour(picture: Pixels, rng: np.random.Generator) -> Floats:
    """Any colour, but most often those that familiar pictures come near: greyish ones, and their own."""
    choice = rng.random()
    if choice < 0.3:
        return rng.uniform(-30, 285, 3)
    if choice < 0.55:
        return rng.uniform(-10, 265) + rng.normal(0, _log_uniform(2, 30, rng), 3)
    return picture[::4, ::4].mean((0, 1)) * _log_uniform(0.5, 1.5, rng) + rng.normal(0, 10, 3)


def _blank(picture: Pixels, rng: np.random.Generator) -> Floats:
    """A few have a faint grain, or are what a covered lens gives at full gain: nearly black, and noisy."""
    if rng.random() < 0.15:
        shape = *picture.shape[:2], rng.choice([1, 3])
        return _log_uniform(2, 40, rng) + _log_uniform(1, 8, rng) * rng.standard_normal(shape, np.float32)
    colour = _colour(picture, rng)[None, None]
    if rng.random() < 0.2:
        return colour + rng.uniform(0, 2) * rng.standard_normal(picture.shape, np.float32)
    return colour


def _noise(picture: Pixels, rng: np.random.Generator) -> Floats:
    """In colour or grey. A frame larger than the encoder's loses contrast, and a smaller one gets coarse."""
    grain = _log_uniform(1, 4, rng) if rng.random() < 0.5 else 1
    height, width = (max(round(side / grain), 1) for side in picture.shape[:2])
    noise = rng.standard_normal((height, width, rng.choice([1, 3])), np.float32)
    choice = rng.random()
    if choice < 0.4:
        return 127.5 + rng.uniform(50, 90) * noise  # as of random bytes
    if choice < 0.65:
        return 127.5 + _log_uniform(3, 200, rng) * noise
    return _colour(picture, rng) + _log_uniform(20, 100, rng) * noise


def _blobs(_: Pixels, rng: np.random.Generator) -> Floats:
    cells = round(_log_uniform(2, 32, rng))
    return rng.uniform(0, 255, (cells, cells, rng.choice([1, 3, 3])))


# From a familiar picture [H, W, 3] to an outlier of any size, with one channel or three.
_PICTURES: dict[str, Callable[[Pixels, np.random.Generator], Floats | Pixels]] = {
    "blank frames": _blank,
    "noise": _noise,
    "blobs": _blobs,
    "inverted pictures": lambda picture, _: 255 - picture,
    "upside-down pictures": lambda picture, rng: picture[::-1, :: rng.choice([1, -1])],
    "sideways pictures": lambda picture, rng: np.rot90(picture, rng.choice([1, -1])),
    "pictures with red and blue swapped": lambda picture, _: picture[..., ::-1],
}


def _cut_box(sample: Sample, side: str, rng: np.random.Generator) -> tuple[Pixels, Floats]:
    """The picture and the side inputs of a strip of the sample's box."""
    share = _log_uniform(0.17, 0.4, rng)
    start = rng.uniform(0, 1 - share)
    place = BOX.index(side)
    inputs = sample.inputs.copy()
    inputs[place - 2] += start * inputs[place]  # its left or top edge
    inputs[place] *= share
    axis = 1 if side == "box_width" else 0
    length = sample.frame.shape[axis]
    return sample.pixels.take(range(int(start * length), int((start + share) * length) + 1), axis), inputs


def _stretched(picture: Floats | Pixels, like: Pixels) -> Pixels:
    """An encoder's input of the shape of `like`, with no pixel marked as missing."""
    height, width, _ = like.shape
    if picture.shape[:2] not in ((1, 1), (height, width)):
        planes = picture.transpose(2, 0, 1).astype(np.float32)
        planes = filtered(planes, weights(len(picture), height), weights(picture.shape[1], width))
        picture = planes.transpose(1, 2, 0)
    frame = np.zeros_like(like)
    frame[..., :3] = picture.round().clip(0, 255)
    return frame


def outliers(
    familiar: Sequence[Sample], counts: Mapping[str, int], rng: np.random.Generator
) -> Iterator[Sample]:
    """So many samples of each kind, which is named as their `corruption`.

    Where there is room, the blank frames start with the colours of common faults.
    """
    for kind, count in counts.items():
        for i in range(count):
            sample = familiar[i % len(familiar)]
            inputs = sample.inputs
            if kind in SHAPES:
                picture, inputs = _cut_box(sample, SHAPES[kind], rng)
            elif kind == "blank frames" and count > len(_FAULTS) > i:
                picture = np.array([[_FAULTS[i]]], np.uint8)
            else:
                picture = _PICTURES[kind](sample.frame[..., :3], rng)
            yield replace(sample, frame=_stretched(picture, sample.frame), corruption=kind, inputs=inputs)
