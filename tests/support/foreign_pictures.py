"""Outliers made with Pillow, so of another make than those that a domain check is fitted to."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter


def blank_frames(rng, count):
    """Black, white, grey, the green of zeroed YUV, a blue screen, and then any colours."""
    colours = [(0, 0, 0), (255, 255, 255), (128, 128, 128), (0, 135, 0), (0, 0, 255)]
    colours += map(tuple, rng.integers(0, 256, (count - len(colours), 3)).tolist())
    return [Image.new("RGB", (64, 64), colour) for colour in colours]


def noise_frames(rng, count):
    """Uniform noise in colour and in grey, smaller and larger than an encoder's input."""
    shapes = [
        (side, side, 3) if i % 2 else (side, side) for i, side in enumerate(rng.integers(32, 300, count))
    ]
    return [Image.fromarray(rng.integers(0, 256, shape, np.uint8)).convert("RGB") for shape in shapes]


def blobs(rng, count):
    """Blurred ellipses."""
    pictures = blank_frames(rng, count)
    for picture in pictures:
        for _ in range(12):
            corner = rng.integers(-10, 64, 2)
            box = [*corner, *(corner + rng.integers(8, 35, 2))]
            ImageDraw.Draw(picture).ellipse(box, tuple(rng.integers(0, 256, 3).tolist()))
    return [picture.filter(ImageFilter.GaussianBlur(rng.uniform(1, 4))) for picture in pictures]
