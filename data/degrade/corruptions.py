"""The corruptions that training, calibration and evaluation share, each known by its name."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ...runtime.bundle.promise import CAMERA
from ...runtime.errors import InputError
from ...runtime.inputs.resize import weights
from .camera import GEOMETRY, MASKED_SHARE, SENSOR, STORAGE, Change, patch, vary
from .draws import Array, Draws
from .filters import filtered, jpeg, rescaled

_LEVELS = {"down": (2, 256), "mask": (1, 99), "speckle": (1, 99), "noise": (1, 128), "jpeg": (1, 100)}
_BLOB_GRID = 6


@dataclass(frozen=True)
class Corruption:
    """`clean`, or a kind and a level such as `down8`, `mask60`, `speckle30`, `noise25`, `jpeg15`."""

    kind: str
    level: int = 0

    @staticmethod
    def named(name: str) -> "Corruption":
        if name.lower() == "clean":
            return Corruption("clean")
        if match := re.fullmatch(r"([a-z]+)([0-9]{1,3})", name.lower()):
            low, high = _LEVELS.get(match[1], (1, 0))
            if low <= int(match[2]) <= high:
                return Corruption(match[1], int(match[2]))
        known = ", ".join(f"{kind}{low} to {kind}{high}" for kind, (low, high) in _LEVELS.items())
        raise InputError(f"unknown corruption {name!r}: use clean, {known}")

    @property
    def name(self) -> str:
        return f"{self.kind}{self.level or ''}"

    @property
    def masks(self) -> bool:
        return self.kind in ("mask", "speckle")

    def hidden(self, n: int, size: tuple[int, int], draws: Draws) -> Array:
        """For a kind that `masks`: [n, 1, H, W], true where pixels are missing."""
        if self.kind == "speckle":
            return draws.uniform(0, 100, n, 1, *size) < self.level
        enlarge = (draws.table(weights, _BLOB_GRID, length) for length in size)
        return filtered(draws.uniform(0, 100, n, 1, _BLOB_GRID, _BLOB_GRID), *enlarge) < self.level

    def changed(self, pictures: Array, draws: Draws, any_kernel: bool) -> Array:
        """For the other kinds, on float32 [n, 3, H, W]."""
        if self.kind == "down":
            return rescaled(pictures.clip(0, 255), self.level, draws, any_kernel)
        if self.kind == "noise":
            return pictures + draws.normal(*pictures.shape) * self.level
        return jpeg(pictures, draws.xp.full_like(pictures[:, :1, :1, :1], self.level), draws)


def degrade(
    frames: Array,
    groups: Sequence[tuple[Corruption, Array]],
    camera: Collection[str],
    draws: Draws,
    mask: bool,
    extra: Sequence[Change] = (),
) -> Array:
    """Give each group of rows its corruption, and every row the `camera`'s variation and `extra` changes.

    `frames` is uint8 [n, H, W, 3], or has a fourth channel if some pixels are missing already. The
    result is the encoder's input: with `mask`, a missing pixel is black and 255 in a fourth channel.
    """
    xp = draws.xp
    n, height, width, channels = frames.shape
    pictures = draws.cast(xp.moveaxis(frames, 3, 1), "float32")
    vary(pictures, GEOMETRY, camera, draws)
    missing = pictures[:, -1:] > 2 if channels == 4 else draws.cast(xp.zeros_like(pictures[:, :1]), "bool")
    pictures = pictures[:, :3]
    vary(pictures, SENSOR, camera, draws)
    for corruption, rows in groups:
        if len(rows) and corruption.masks:
            missing[rows] |= corruption.hidden(len(rows), (height, width), draws)
        elif len(rows) and corruption.level:
            pictures[rows] = corruption.changed(pictures[rows], draws, "resampling" in camera)
    vary(pictures, STORAGE, camera, draws)
    vary(pictures, extra, CAMERA, draws)
    if mask and "occluders" in camera and len(rows := draws.some(n, MASKED_SHARE)):
        missing[rows] |= patch(missing[rows], draws) < 1
    planes = draws.cast(pictures.clip(0, 255) + 0.5, "uint8")
    if mask:
        covered = draws.cast(missing, "uint8")
        planes = xp.concatenate([planes * (1 - covered), covered * 255], 1)
    return xp.stack([planes[:, channel] for channel in range(3 + mask)], 3)
