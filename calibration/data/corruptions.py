"""The corruptions that training, calibration and evaluation share, each known by its name."""

import io
import re
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ...runtime.errors import InputError
from ...runtime.inputs.frames import Mask, Pixels
from ...runtime.inputs.resize import resize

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

    def __call__(self, pixels: Pixels, rng: np.random.Generator) -> tuple[Pixels, Mask | None]:
        """Degrade a square picture. The result has the same size; missing pixels are black."""
        size = len(pixels)
        if self.kind == "down":
            return resize(resize(pixels, max(size // self.level, 1)), size), None
        if self.kind == "noise":
            noisy = pixels + rng.standard_normal(pixels.shape, np.float32) * self.level
            return np.rint(noisy).clip(0, 255).astype(np.uint8), None
        if self.kind == "jpeg":
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, "JPEG", quality=self.level)
            return np.asarray(Image.open(file)), None
        if self.masks:
            grid = _BLOB_GRID if self.kind == "mask" else size
            field = resize(rng.integers(0, 256, (grid, grid, 1), np.uint8), size)
            mask = field[..., 0] < 2.56 * self.level
            return pixels * ~mask[..., None], mask
        return pixels, None


def resaved(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """The picture as a user might have saved it: at another size, as a good JPEG, or both."""
    size, way = len(pixels), rng.integers(3)
    if way != 0:
        larger = int(size * rng.uniform(1.1, 2.2))
        pixels = np.asarray(Image.fromarray(pixels).resize((larger, larger), Image.Resampling.BICUBIC))
    if way != 1:
        pixels, _ = Corruption("jpeg", int(rng.integers(75, 96)))(pixels, rng)
    return resize(pixels, size)
