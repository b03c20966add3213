"""Latency, acceptance tests and the papers' experiments. Only baselines and experiments need PyTorch."""

from typing_extensions import Unpack

from ..calibration.promise import PromiseChanges
from ..runtime.bundle.folder import Bundle, Location
from .latency import bench
from .verify import Check, verify


def random_bundle(
    name: str, folder: Location, seed: int = 0, *, n: int | None = None, **changes: Unpack[PromiseChanges]
) -> Bundle:
    """A bundle at the paper's "faces" or "clevr" sizes with seeded random weights, for timing. Needs PyTorch."""
    from .networks import write_random_bundle

    return write_random_bundle(name, folder, seed, n, **changes)


__all__ = ["Check", "bench", "random_bundle", "verify"]
