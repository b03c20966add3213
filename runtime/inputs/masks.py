"""What the values of a mask mean: which pixels are missing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .frames import Mask, Pixels

_SAME_COLOUR = 16  # levels by which compression may vary one flat colour


def _bright(level: NDArray[Any]) -> Mask:
    """The upper half of the range that `level` [H, W] uses: 0 to 1, 8 bits or 16 bits."""
    peak = level.max(initial=0)
    if level.dtype != np.uint8 and not np.all((level >= 0) & (level == np.rint(level))):
        raise InputError("the mask has negative or fractional values: make missing pixels 1, and others 0")
    if peak <= 1:
        return level >= 1
    for half in (1 << 7, 1 << 15):
        if half <= peak < 2 * half:
            return level >= half
    raise InputError(f"the mask's brightest value is {peak}: make missing pixels white, and others black")


def _layered(level: Pixels, alpha: Pixels) -> Mask:
    """A mask with transparency may be held in its colours or in its alpha, each [H, W]."""
    if not np.ptp(alpha):  # an empty layer, or a fourth channel that is only padding
        return _bright(level if np.ptp(level) or alpha.any() else alpha)
    painted = alpha > alpha.max() // 2  # a translucent brush counts in full
    shown = level[painted]
    if np.ptp(shown) > _SAME_COLOUR:
        if np.mean((shown > 32) & (shown < 224)) > 0.25:
            raise InputError(
                "the mask looks like a picture with transparent parts: give it as the image, with no mask"
            )
        return _bright(level * (alpha > 0))
    if shown.max() <= _SAME_COLOUR and level.max() >= 128:
        raise InputError(
            "the mask is black where opaque and white where transparent, so either could be the missing "
            "part: save it without transparency, with missing pixels white"
        )
    return painted


def missing_from(values: NDArray[Any]) -> Mask:
    """From a mask's values: [H, W] of any number type, or uint8 [H, W, 1, 3 or 4]."""
    if values.ndim == 2 or values.shape[2] == 1:
        return _bright(values.reshape(values.shape[:2]))
    level = np.maximum(np.maximum(values[..., 0], values[..., 1]), values[..., 2])
    return _bright(level) if values.shape[2] == 3 else _layered(level, values[..., 3])
