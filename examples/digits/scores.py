"""Attribute scores for `semint discover`, from the moments of each digit's ink."""

import numpy as np


def scores(pictures):
    """uint8 [n, H, W, 3] -> a dict of [n] arrays."""
    ink = (pictures.mean(3) / 255 * 2 - 0.5).clip(0, 1)  # a faint haze is not ink
    mass = ink.sum((1, 2), keepdims=True) + 1e-6

    def mean(values):
        return (ink * values).sum((1, 2), keepdims=True) / mass

    y, x = np.indices(ink.shape[1:])
    y, x = y - mean(y), x - mean(x)
    shear = mean(x * y) / (mean(y * y) + 1e-6)
    outline = np.hypot(*np.gradient(ink, axis=(1, 2))).sum((1, 2), keepdims=True)
    found = {
        "slant": -shear,
        "thickness": 2 * mass / (outline + 1e-6),
        "width": np.sqrt(mean((x - shear * y) ** 2)),
    }
    return {name: values.ravel() for name, values in found.items()}
