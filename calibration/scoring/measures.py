"""How close two pictures are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

PICTURE_PSNR = 40.0
"""The least that a picture in 16-bit arithmetic may score against fp32's, in dB."""


def psnr(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """Of uint8 pictures, in dB."""
    return float(10 * np.log10(255**2 / max(np.mean((found.astype(float) - expected) ** 2), 1e-10)))
