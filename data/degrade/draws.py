"""Random draws for degrading frames, so that one piece of code serves NumPy and PyTorch on any device."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = Any
"""A NumPy array or a tensor. Code that takes one keeps to what both libraries spell alike."""


class Draws(Protocol):
    xp: Any
    """The array library."""

    def uniform(self, low: float, high: float, *shape: int) -> Array: ...

    def normal(self, *shape: int) -> Array: ...

    def integers(self, high: int, count: int) -> Array: ...

    def some(self, rows: int, share: float) -> Array:
        """The indices of about this share of the rows."""
        ...

    def partition(self, rows: int, count: int) -> list[Array]:
        """The rows' indices, divided at random into so many groups."""
        ...

    def table(self, make: Callable[..., NDArray[Any]], *arguments: Any) -> Array:
        """`make(*arguments)`, a cached NumPy constant, as an array of this library."""
        ...

    def cast(self, values: Array, dtype: str) -> Array:
        """A contiguous array of the named type."""
        ...


class NumpyDraws:
    """Every row's draws are independent of every other's, as calibration needs."""

    xp: Any = np

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def uniform(self, low: float, high: float, *shape: int) -> Array:
        return self._rng.random(shape, np.float32) * (high - low) + low

    def normal(self, *shape: int) -> Array:
        return self._rng.standard_normal(shape, np.float32)

    def integers(self, high: int, count: int) -> Array:
        return self._rng.integers(high, size=count)

    def some(self, rows: int, share: float) -> Array:
        return np.flatnonzero(self._rng.random(rows) < share)

    def partition(self, rows: int, count: int) -> list[Array]:
        groups = self.integers(count, rows)
        return [np.flatnonzero(groups == group) for group in range(count)]

    def table(self, make: Callable[..., NDArray[Any]], *arguments: Any) -> Array:
        return make(*arguments)

    def cast(self, values: Array, dtype: str) -> Array:
        return np.ascontiguousarray(values, dtype)
