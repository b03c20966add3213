"""Per-pixel intervals for a stochastic denoiser, on synthetic CT-like slices.

python examples/denoising.py out
"""

import sys
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from semint.calibration import krcps, rcps, sample_quantiles
from semint.calibration.plots import pixel_maps

SIZE, NOISE, SAMPLES = 48, 0.15, 19
rng = np.random.default_rng(0)


def slices(n):
    """[n, H, W]: a textured body with a few dense spots, in air."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, SIZE)] * 2, indexing="ij")

    def uniform(low, high):
        return rng.uniform(low, high, (n, 1, 1))

    body = (x / uniform(0.7, 0.8)) ** 2 + (y / uniform(0.5, 0.6)) ** 2 < 1
    spots = sum(
        np.hypot(x - uniform(-0.4, 0.4), y - uniform(-0.25, 0.25)) < uniform(0.05, 0.15) for _ in range(4)
    )
    return (body * (0.45 + rng.normal(0, 0.08, body.shape) + 0.35 * (spots > 0))).astype(np.float32)


def restore(noisy):
    """[n, H, W] -> m samples each, [n, m, H, W]. Put a diffusion model here: any sampler will do."""
    perturbed = noisy[:, None] + rng.normal(0, NOISE / 3, (len(noisy), SAMPLES, SIZE, SIZE))
    return gaussian_filter(perturbed.astype(np.float32), (0, 0, 1.2, 1.2))


def observed(n):
    truth = slices(n)
    return truth, *sample_quantiles(restore(truth + rng.normal(0, NOISE, truth.shape)), alpha=0.1)


out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)
calibrating, (truth, point, lower, upper) = observed(512), observed(256)


def report(name, low, high):
    print(
        f"{name:13} risk {np.mean((truth < low) | (truth > high)):.3f}, mean length {np.mean(high - low):.3f}"
    )


report("uncalibrated", lower, upper)
for method in (rcps, krcps):
    calibration = method(*calibrating, alpha=0.1, delta=0.1, scaling="additive")
    report(method.__name__, *calibration.apply(point, lower, upper))
    pixel_maps(calibration, point[0], lower[0], upper[0]).savefig(out / f"{method.__name__}.png")
