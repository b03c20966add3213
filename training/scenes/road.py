"""The `road` scene: a lead vehicle seen by a forward camera, drawn with a pinhole model."""

import torch
from torch import Tensor

from .scene import Canvas, Scene, SceneFactor, hue_colour, inside

SIZE = 128
FOCAL = 160.0  # px
HORIZON = 56.0  # row
CAMERA_HEIGHT = 1.9  # m


def _band(offset: Tensor, half_width: Tensor) -> Tensor:
    return inside(offset + half_width) - inside(offset - half_width)


def _landscape(canvas: Canvas, daylight: Tensor, curve: Tensor) -> Tensor:
    rows = canvas.rows
    columns = canvas.columns
    rgb = canvas.rgb
    haze = torch.lerp(rgb(0.98, 0.66, 0.44), rgb(0.82, 0.90, 0.96), daylight)
    zenith = torch.lerp(rgb(0.20, 0.22, 0.46), rgb(0.27, 0.52, 0.88), daylight)
    light = torch.lerp(rgb(0.68, 0.58, 0.62), rgb(1.0, 1.0, 1.0), daylight)
    image = torch.lerp(zenith, haze, (rows / HORIZON).clamp(max=1) ** 1.5)
    for x, y, length in ((-34, 16, 17), (-22, 20, 14), (36, 25, 19)):
        cloud = torch.exp(-(((columns - x) / length) ** 2)) * torch.exp(-(((rows - y) / 3) ** 2))
        image = torch.lerp(image, haze * 0.4 + light * 0.6, cloud * 0.7)

    far = 12 + 5 * torch.sin(columns / 15 + 4) + 2.5 * torch.sin(columns / 6.3)
    near = 4 + 3 * torch.sin(columns / 21 + 0.5) + torch.sin(columns / 7.7 + 2)
    for ridge, colour, mist in ((far, rgb(0.30, 0.38, 0.55), 0.45), (near, rgb(0.17, 0.36, 0.27), 0.2)):
        image = torch.lerp(image, torch.lerp(colour * light, haze, mist), inside(rows - HORIZON + ridge))

    scale = (rows - HORIZON).clamp(min=0.5) / CAMERA_HEIGHT  # px per metre, on the ground
    depth = FOCAL / scale
    across = columns - curve * 22 * torch.exp(-scale / 7)  # px from the centre of the lane
    ground = torch.lerp(rgb(0.33, 0.53, 0.25), rgb(0.60, 0.56, 0.42), _band(across, 3.3 * scale))
    ground = torch.lerp(ground, rgb(0.35, 0.36, 0.39), _band(across, 2.9 * scale))
    lines = _band(across.abs() - 2.2 * scale, 0.09 * scale)
    ground = torch.lerp(ground, rgb(0.92, 0.92, 0.86), lines)
    ground = torch.lerp(ground * light, haze, 0.4 * (1 - torch.exp(-depth / 110)))
    return torch.lerp(image, ground, inside(rows - HORIZON))


def _draw(values: Tensor) -> Tensor:
    offset, distance, height, width, hue, brake, daylight, curve = values.T[:, :, None, None, None]
    canvas = Canvas(SIZE, values.device)
    rows = canvas.rows
    columns = canvas.columns
    rgb = canvas.rgb
    image = _landscape(canvas, daylight, curve)
    light = 0.75 + 0.25 * daylight
    scale = FOCAL / distance  # px per metre, at the vehicle's rear
    x = (columns / scale - offset).abs()  # m from its centre line
    y = CAMERA_HEIGHT - (rows - HORIZON) / scale  # m above the road
    half = width / 2

    def box(left: Tensor | float, right: Tensor | float, low: Tensor | float, high: Tensor | float) -> Tensor:
        across = inside((x - left) * scale) * inside((right - x) * scale)
        return across * (inside((y - low) * scale) * inside((high - y) * scale))

    shadow = inside(half + 0.1 - x, 0.08) * inside(0.24 - (y - 0.12).abs(), 0.05)
    image = image * (1 - 0.6 * shadow)
    image = torch.lerp(image, rgb(0.07, 0.07, 0.08), box(half - 0.40, half - 0.06, 0.0, 0.5))

    belt = 0.62 + 0.3 * height  # where the body ends and the cabin starts
    side = half - 0.2 * ((y - belt) / (height - belt)).clamp(0, 1) ** 1.3
    paint = hue_colour(hue) * light * (0.72 + 0.28 * (y / belt).clamp(0, 1))
    image = torch.lerp(image, paint, box(-1.0, side, 0.28, height))
    glass = rgb(0.13, 0.18, 0.25) * (1 + 0.6 * (y - belt).clamp(0, 1))
    image = torch.lerp(image, glass, box(-1.0, side - 0.15, belt + 0.04, height - 0.14))
    image = torch.lerp(image, rgb(0.17, 0.17, 0.19), box(-1.0, half, 0.26, 0.46))
    image = torch.lerp(image, rgb(0.9, 0.9, 0.85) * light, box(-1.0, 0.2, 0.54, 0.70))

    lit = brake / 100
    lamp = torch.lerp(rgb(0.26, 0.03, 0.05), rgb(1.0, 0.24, 0.18), lit)
    image = torch.lerp(image, lamp, box(half - 0.48, half - 0.05, belt - 0.34, belt - 0.07))
    glow = torch.exp(-(((x - half + 0.26) / 0.3) ** 2)) * torch.exp(-(((y - belt + 0.2) / 0.24) ** 2))
    return torch.lerp(image, rgb(1.0, 0.36, 0.26), 0.55 * lit * glow)


ROAD = Scene(
    size=SIZE,
    draw=_draw,
    factors=(
        SceneFactor("offset", -1.3, 1.3, "m", layer=0),
        SceneFactor("distance", 6.0, 16.0, "m", layer=0, limits=(0.0, None)),
        SceneFactor("height", 1.3, 2.4, "m", layer=2, limits=(0.0, None)),
        SceneFactor("width", 1.5, 2.3, "m", layer=2, limits=(0.0, None)),
        SceneFactor("paint", 20.0, 240.0, "deg hue", layer=6),
        SceneFactor("brake", 0.0, 100.0, "%", layer=9, limits=(0.0, 100.0)),
        SceneFactor("daylight", 0.0, 1.0, layer=8, reported=False),
        SceneFactor("curve", -1.0, 1.0, layer=3, reported=False),
    ),
)
