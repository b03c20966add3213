"""Latency, acceptance tests and the papers' experiments. Only baselines and experiments need PyTorch."""

from typing import Any

from ..runtime.bundle.folder import Bundle, Location
from .latency import bench
from .verify import Check, verify


def random_bundle(name: str, folder: Location, seed: int = 0, **options: Any) -> Bundle:
    """A bundle at the paper's "faces" or "clevr" sizes with seeded random weights, for timing. Needs PyTorch."""
    from .networks import write_random_bundle

    return write_random_bundle(name, folder, seed, **options)


__all__ = ["Check", "bench", "random_bundle", "verify"]
