"""Camera variation: the small changes that any real camera and video pipeline makes to a scene.

Each function changes every picture of a float32 batch [n, C, H, W], 0 to 255, by its own random amount.
Lengths are given for a 128 px picture, and scale with the size.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache

import numpy as np

from ...runtime.bundle.promise import CAMERA, CameraPart
from ...runtime.errors import InputError
from ...runtime.inputs.layouts import yuv_to_rgb
from .draws import Array, Draws
from .filters import Matrix, filtered, jpeg, ramp, recoloured, rescaled, video

_PALETTE_WORK = 1 << 21  # pixels times colours, so that large pictures get smaller palettes

Change = tuple[CameraPart, float, Callable[[Array, Draws], Array]]
"""The part that it belongs to, the share of frames that get it, and the change."""


def camera_without(parts: Collection[CameraPart], left_out: str | Collection[str]) -> tuple[CameraPart, ...]:
    left_out = [left_out] if isinstance(left_out, str) else left_out
    names = {name.strip().lower() for name in left_out}
    if unknown := names - {*CAMERA, "all"}:
        raise InputError(f"{min(unknown)!r} is no part of camera variation: use all, {', '.join(CAMERA)}")
    return tuple(part for part in parts if not names & {part, "all"})


def _each(pictures: Array, draws: Draws, low: float, high: float) -> Array:
    return draws.uniform(low, high, len(pictures), 1, 1, 1)


def _places(pictures: Array, draws: Draws) -> tuple[Array, Array]:
    """Rows [H, 1] and columns [W], in pixels from the centre."""
    down, across = (draws.table(ramp, length) - (length - 1) / 2 for length in pictures.shape[2:])
    return down[:, None], across


def _shift(pictures: Array, draws: Draws) -> Array:
    """Pitch and yaw. What comes into view repeats the edge, is black, or wraps around."""
    xp = draws.xp
    matrices = []
    whole = _each(pictures, draws, 0, 1) < 0.5
    border = _each(pictures, draws, 0, 3)
    for length in pictures.shape[2:]:
        shift = _each(pictures, draws, -0.04, 0.04) * length * (_each(pictures, draws, 0, 1) < 0.7)
        pixels = draws.table(ramp, length)
        source = pixels[:, None] + xp.where(whole, xp.round(shift), shift)
        source = xp.where(
            border < 1, source.clip(0, length - 1), xp.where(border < 2, source, source % length)
        )
        matrices.append((1 - abs(source - pixels)).clip(0, 1))
    return filtered(pictures, *matrices)


def _warp(pictures: Array, draws: Draws) -> Array:
    """Roll, and in some frames a lens's barrel or pincushion distortion."""
    xp = draws.xp
    n, channels, height, width = pictures.shape
    down, across = _places(pictures, draws)
    angle = _each(pictures, draws, -math.radians(3), math.radians(3)) * (_each(pictures, draws, 0, 1) < 0.75)
    bend = _each(pictures, draws, -0.12, 0.12) * (_each(pictures, draws, 0, 1) < 0.4)
    scale = 1 + bend * ((down**2 + across**2) / max(height, width) ** 2)
    rows = (xp.cos(angle) * down + xp.sin(angle) * across) * scale + (height - 1) / 2  # [n, 1, H, W]
    columns = (xp.cos(angle) * across - xp.sin(angle) * down) * scale + (width - 1) / 2
    y = rows.clip(0, height - 1.001)
    x = columns.clip(0, width - 1.001)
    shown = (abs(y - rows) + abs(x - columns) < 0.5) | (_each(pictures, draws, 0, 1) < 0.5)
    nearest = _each(pictures, draws, 0, 1) < 0.3
    below, right = (xp.where(nearest, xp.round(place % 1), place % 1) for place in (y, x))
    planes = draws.cast(draws.table(ramp, n * channels), "int64").reshape(n, channels, 1, 1) * (
        height * width
    )
    corner = planes + (draws.cast(y, "int64") * width + draws.cast(x, "int64"))
    flat = pictures.reshape(-1)
    top, bottom = (
        flat[start:].take(corner) * (1 - right) + flat[start + 1 :].take(corner) * right
        for start in (0, width)
    )
    return (top + (bottom - top) * below) * shown


def _smear(pictures: Array, draws: Draws, kernel: Callable[[Array, int], Array]) -> Array:
    """`kernel` weighs each distance along an axis."""
    matrices = []
    for axis, length in enumerate(pictures.shape[2:]):
        pixels = draws.table(ramp, length)
        matrix = kernel(abs(pixels[:, None] - pixels), axis)
        matrices.append(matrix / matrix.sum(-1)[..., None])
    return filtered(pictures, *matrices)


def _defocus(pictures: Array, draws: Draws) -> Array:
    """A Gaussian blur, or the sharpening that undoes a small one."""
    sharpen = _each(pictures, draws, 0, 1) < 0.2
    sigma = (0.4 + 4.2 * _each(pictures, draws, 0, 1) ** 1.5) * max(pictures.shape[2:]) / 128
    sigma = draws.xp.where(sharpen, sigma / 2, sigma)
    # The floor keeps the tails from being subnormal numbers, which slow a CPU's products many times.
    blurred = _smear(
        pictures, draws, lambda distance, _: draws.xp.exp(-((distance / sigma).clip(0, 7) ** 2) / 2)
    )
    return blurred + (pictures - blurred) * sharpen * _each(pictures, draws, 1, 2.2)


def _motion(pictures: Array, draws: Draws) -> Array:
    reach = _each(pictures, draws, 0, 5.5) * max(pictures.shape[2:]) / 128
    sideways = _each(pictures, draws, 0, 1) < 0.65
    return _smear(
        pictures, draws, lambda distance, axis: (1 + reach * (sideways == bool(axis)) - distance).clip(0, 1)
    )


def _denoised(pictures: Array, draws: Draws) -> Array:
    """Medians of three along each axis, which erase small things and keep edges."""
    xp = draws.xp
    fine = _each(pictures, draws, 0, 1) < 0.4
    for distance in (1, 2):
        result = pictures
        for axis in (2, 3):
            before = xp.roll(result, distance, axis)
            after = xp.roll(result, -distance, axis)
            result = xp.maximum(xp.minimum(before, after), xp.minimum(xp.maximum(before, after), result))
        pictures = result if distance == 1 else xp.where(fine, pictures, result)
    return pictures


def _exposure(pictures: Array, draws: Draws) -> Array:
    """A gain, and in some frames the darker corners of a lens."""
    down, across = _places(pictures, draws)
    radius = (down / len(down)) ** 2 + (across / len(across)) ** 2
    vignette = _each(pictures, draws, -1.2, 0.6).clip(0, 1)
    return pictures * (draws.xp.exp(_each(pictures, draws, -0.4, 0.3)) * (1 - vignette * radius))


def _gamma(pictures: Array, draws: Draws) -> Array:
    power = draws.xp.exp(_each(pictures, draws, -0.3, 0.3))
    return 255 * draws.xp.exp(draws.xp.log(pictures.clip(0.01, 255) / 255) * power)


@lru_cache(maxsize=1)
def _identity() -> Matrix:
    return np.eye(3, dtype=np.float32)


def _colour(pictures: Array, draws: Draws) -> Array:
    """White balance, saturation, and crosstalk that keeps greys grey."""
    n = len(pictures)
    identity = draws.table(_identity)

    def sometimes(reach: float, *shape: int) -> Array:
        return draws.uniform(-reach, reach, n, *shape) * (draws.uniform(0, 1, n, 1, 1) < 0.6)

    mixing = sometimes(0.14, 3, 3) + sometimes(0.11, 1, 1) * (1 - identity)
    mixing = identity + mixing - identity * mixing.sum(-1)[..., None]
    return recoloured(pictures, mixing * (1 + sometimes(0.1, 3, 1)))


@lru_cache(maxsize=1)
def _misreadings() -> Matrix:
    """Video encoded by BT.601 and decoded by BT.709, and the reverse."""
    old, new = (yuv_to_rgb(layout)[0].T for layout in ("nv12", "nv12-709"))
    return np.stack([new @ np.linalg.inv(old), old @ np.linalg.inv(new)])


def _misread(pictures: Array, draws: Draws) -> Array:
    return recoloured(pictures, draws.table(_misreadings)[draws.integers(2, len(pictures))])


def _haze(pictures: Array, draws: Draws) -> Array:
    """Contrast lost towards a grey, or gained: fog, flare, black level, and a video range misread."""
    share = _each(pictures, draws, -0.2, 0.27)
    return pictures * (1 - share) + (share * _each(pictures, draws, 80, 255) + _each(pictures, draws, -6, 6))


def _noise(pictures: Array, draws: Draws) -> Array:
    return pictures + draws.normal(*pictures.shape) * (28 * _each(pictures, draws, 0, 1) ** 2)


def patch(pictures: Array, draws: Draws) -> Array:
    """[n, 1, H, W]: a box, an ellipse or a band, as a distance that is under 1 inside it."""
    down, across = (
        abs(place / len(place) - _each(pictures, draws, -0.42, 0.42))
        / (
            _each(pictures, draws, 0.015, 0.15)
            * (1 + 30 * draws.cast(_each(pictures, draws, 0, 1) < 0.06, "float32"))
        )
        for place in _places(pictures, draws)
    )
    box = _each(pictures, draws, 0, 1) < 0.65
    return draws.xp.where(box, draws.xp.maximum(down, across), draws.xp.sqrt(down**2 + across**2))


def _occluder(pictures: Array, draws: Draws) -> Array:
    """Something in the way, with no mask to say so. Some have soft edges, like a smudge."""
    softness = _each(pictures, draws, -1.5, 0.8).clip(0.001, 1)
    cover = ((1 - patch(pictures, draws)) / softness + 0.5).clip(0, 1)
    colour = _each(pictures, draws, -130, 280).clip(0, 255) * draws.uniform(
        0.6, 1.2, len(pictures), 3, 1, 1
    ).clip(0, 1)
    return pictures + (colour - pictures) * cover


def _quantised(pictures: Array, draws: Draws) -> Array:
    """Fewer bits, or a fixed palette, whose cells lie along any axes of colour. Some are dithered."""
    xp = draws.xp
    n = len(pictures)
    identity = draws.table(_identity)
    step = 3 + 40 * _each(pictures, draws, 0, 1) ** 2
    # I + S with S strictly triangular has the exact inverse I - S + S @ S.
    slant = xp.triu(draws.uniform(-1, 1, n, 3, 3), 1) * (draws.uniform(0, 1, n, 1, 1) < 0.6)
    origin = draws.uniform(0, 1, n, 3, 1, 1)
    dither = draws.uniform(-0.5, 0.5, n, 1, *pictures.shape[2:]) * (_each(pictures, draws, 0, 1) < 0.25)
    cells = xp.round(recoloured(pictures, (identity + slant) / step[:, 0]) + (origin + dither)) - origin
    return recoloured(cells, (identity - slant + slant @ slant) * step[:, 0])


def _paletted(pictures: Array, draws: Draws) -> Array:
    """One round of k-means from random pixels: a palette in which, as in a GIF's, small things get few colours."""
    xp = draws.xp
    planes = pictures.reshape(len(pictures), 3, -1) - 128
    count = planes.shape[2]
    seeds = planes[:, :, draws.integers(count, min(max(_PALETTE_WORK // count, 16), 128))].swapaxes(1, 2)
    planes = xp.concatenate([planes, xp.ones_like(planes[:, :1])], 1)
    closeness = (
        xp.concatenate([seeds, -(seeds * seeds).sum(-1)[..., None] / 2], 2) @ planes
    )  # [n, colours, pixels]
    members = draws.cast(closeness == xp.amax(closeness, 1)[:, None], "float32")
    totals = planes @ members.swapaxes(1, 2)
    chosen = (
        totals / totals[:, 3:].clip(1, None)
    ) @ members  # a tie adds up several, which the last row counts
    errors = (chosen[:, :3] / chosen[:, 3:] + 128).reshape(pictures.shape) - pictures
    # A larger palette would differ only in leaving common colours nearly alone.
    return pictures + errors * (1 - 0.6 * draws.cast(abs(errors) < _each(pictures, draws, -3, 8), "float32"))


GEOMETRY: Sequence[Change] = (
    ("pose", 0.25, _shift),
    ("pose", 0.15, _warp),
    ("blur", 0.15, _defocus),
    ("blur", 0.08, _motion),
    ("blur", 0.04, _denoised),
    ("resampling", 0.07, lambda pictures, draws: rescaled(pictures, 2, draws, any_kernel=True)),
    ("resampling", 0.05, lambda pictures, draws: rescaled(pictures, 1.35, draws, any_kernel=True)),
)
"""These move a frame's mask along with its pixels."""

SENSOR: Sequence[Change] = (
    ("occluders", 0.14, _occluder),
    ("haze", 0.25, _haze),
    ("exposure", 0.3, _exposure),
    ("colour", 0.25, _colour),
    ("colour", 0.1, _misread),
    ("noise", 0.15, _noise),
    ("gamma", 0.2, _gamma),
)

STORAGE: Sequence[Change] = (
    ("compression", 0.12, lambda pictures, draws: jpeg(pictures, _each(pictures, draws, 20, 96), draws)),
    ("compression", 0.08, lambda pictures, draws: video(pictures, 4, draws)),
    ("compression", 0.08, lambda pictures, draws: video(pictures, 8, draws)),
    ("quantisation", 0.08, _quantised),
    ("quantisation", 0.04, _paletted),
)
"""These follow the corruption."""

MASKED_SHARE = 0.1
"""Of frames that get an occluder with a mask, if the encoder reads one."""


def resaving(share: float) -> list[Change]:
    """What a share of pictures suffer on being saved: enlarging, a good JPEG, or both."""
    changes: list[Change] = [
        (
            "resampling",
            share * 2 / 3,
            lambda pictures, draws: rescaled(pictures, 0.6, draws, any_kernel=True),
        ),
        (
            "compression",
            share * 2 / 3,
            lambda pictures, draws: jpeg(pictures, _each(pictures, draws, 75, 96), draws),
        ),
    ]
    return changes if share else []


def vary(pictures: Array, changes: Sequence[Change], parts: Collection[str], draws: Draws) -> None:
    """Apply each change to its own share of the pictures, in place."""
    for part, share, change in changes:
        if part in parts and len(rows := draws.some(len(pictures), share)):
            pictures[rows] = change(pictures[rows], draws)
