"""The `clevr` scene: one solid on a grey floor, in the manner of CLEVR (Johnson et al. 2017)."""

import torch
from torch import Tensor

from .scene import Canvas, Scene, SceneFactor, hue_colour, inside

SIZE = 128


def _draw(values: Tensor) -> Tensor:
    hue, shape, radius, shift = values.T[:, :, None, None, None]
    canvas = Canvas(SIZE, values.device)
    rows = canvas.rows
    columns = canvas.columns
    x = (columns - shift) / radius
    y = (rows - 88 + radius) / radius
    floor = 0.40 + 0.18 * rows / SIZE - 0.1 * (columns / SIZE).square()
    image = floor * (1 - 0.55 * torch.exp(-((x - 0.35) / 1.15).square() - ((y - 0.95) / 0.25).square()))
    # Shape 0 is a sphere, 1 a cylinder and 2 a cube: each axis of a superellipsoid squares off in turn.
    upright = shape.clamp(0, 1)
    flat = (shape - 1).clamp(0, 1)
    power = 2 / (1 - 0.55 * upright - 0.25 * flat)
    distance = (x.abs() ** power + y.abs() ** power) ** (1 / power)
    across = x.clamp(-1, 1) * (1 - flat)
    down = y.clamp(-1, 1) * (1 - upright)
    facing = (1.05 - across.square() - down.square()).clamp(min=0.05).sqrt()
    shade = 0.35 + 0.65 * (0.75 * facing - 0.45 * across - 0.45 * down).clamp(0, 1)
    shade = shade * (1 - 0.35 * flat * inside((x - 0.5) * radius))
    shade = torch.lerp(shade, shade.new_ones(()), upright * inside((-0.62 - y) * radius))
    return torch.lerp(image.expand(-1, 3, -1, -1), hue_colour(hue) * shade, inside((1 - distance) * radius))


CLEVR = Scene(
    size=SIZE,
    draw=_draw,
    factors=(
        SceneFactor("colour", 0.0, 300.0, "deg hue", layer=5),
        SceneFactor("shape", 0.0, 2.0, layer=2, limits=(0.0, 2.0)),
        SceneFactor("radius", 17.0, 24.0, "px", layer=0, reported=False),
        SceneFactor("shift", -10.0, 10.0, "px", layer=0, reported=False),
    ),
)
