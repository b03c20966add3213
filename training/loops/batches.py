"""Batches of clean pictures and their targets, drawn on the training device with fixed shapes."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...data.dataset import Row
from ...data.degrade.filters import filtered
from ...data.pictures import load_rows, shuffled
from ...data.samples import Sample
from ...runtime.bundle.manifest import Preprocessing
from ...runtime.inputs.frames import fit_box
from ...runtime.inputs.resize import weights
from ...runtime.progress import track
from ..networks.stylegan import Generator
from .devices import compute_dtype, device, rank

CACHE_BYTES = 1 << 30
"""The most memory that decoded training pictures take."""


class TorchDraws:
    """`Draws` for a step that a CUDA graph replays: how many rows are chosen never varies, only which."""

    xp: Any = torch

    def __init__(self) -> None:
        self._device, self._tables = device(), {}

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self._device).uniform_(low, high)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self._device)

    def integers(self, high: int, count: int) -> Tensor:
        return torch.randint(high, (count,), device=self._device)

    def _shuffled(self, count: int) -> Tensor:
        return torch.rand(count, device=self._device).argsort()

    def some(self, rows: int, share: float) -> Tensor:
        return self._shuffled(rows)[: max(round(share * rows), 1)]

    def partition(self, rows: int, count: int) -> list[Tensor]:
        """With fewer rows than groups, a row is in several."""
        return list((self._shuffled(max(rows, count)) % rows).tensor_split(count))

    def table(self, make: Callable[..., NDArray[Any]], *arguments: Any) -> Tensor:
        if (key := (make, arguments)) not in self._tables:
            self._tables[key] = torch.tensor(make(*arguments), device=self._device)
        return self._tables[key]

    def cast(self, values: Tensor, dtype: str) -> Tensor:
        return values.to(getattr(torch, dtype), memory_format=torch.contiguous_format)


class Batches(Protocol):
    def __call__(self) -> tuple[Tensor, Tensor]:
        """uint8 pictures [n, H, W, C], and their styles or labels."""
        ...


class GeneratedBatches:
    """Drawing a picture costs more than a step on it, so a pool keeps each for about `views` uses."""

    def __init__(
        self, generator: Generator, rules: Preprocessing, batch: int, views: int, steps: int, done: Tensor
    ) -> None:
        self._generator, self._batch, self._done = generator, batch, done
        side, size = generator.spec.resolution, rules.shape[:2]
        self._box = fit_box(rules, side, side)
        self._resizers = [
            torch.from_numpy(weights(part.stop - part.start, length)).to(device())
            for part, length in zip(self._box, size, strict=True)
        ]
        self._fresh = -(-batch // views)
        most = min(CACHE_BYTES // 4 // (3 * math.prod(size)), self._fresh * steps // 50)
        self._pictures, self._styles = self._draw(max(batch, most) if views > 1 else batch)

    @torch.no_grad()
    def _draw(self, count: int) -> tuple[Tensor, Tensor]:
        generator, parts = self._generator, []
        at_once = generator.spec.pictures_at_once  # a GPU takes many more, and a CPU's cache fewer
        styles = generator.styles(torch.randn(count, generator.spec.z_dim, device=device()))
        for part in styles.split(16 * at_once if styles.is_cuda else -(-at_once // 4)):
            pictures = (generator.synthesize(part, compute_dtype()) * 127.5 + 127.5).clamp(0, 255)
            pictures = pictures[(..., *self._box)]
            if any(matrix.shape[0] != matrix.shape[1] for matrix in self._resizers):
                pictures = filtered(pictures, *self._resizers)
            parts.append(pictures.round().to(torch.uint8).permute(0, 2, 3, 1))
        return torch.cat(parts), styles

    def __call__(self) -> tuple[Tensor, Tensor]:
        capacity = len(self._pictures)
        oldest = (self._done * self._fresh + torch.arange(self._fresh, device=device())) % capacity
        self._pictures[oldest], self._styles[oldest] = self._draw(self._fresh)
        if capacity == self._batch:
            return self._pictures, self._styles
        rows = torch.randint(capacity, (self._batch,), device=device())
        return self._pictures[rows], self._styles[rows]


class LabelledBatches:
    """Decoded frames in a cache. If they do not all fit, `refresh` moves the others through it."""

    def __init__(self, entries: Sequence[Row], rules: Preprocessing, batch: int, seed: int) -> None:
        self._batch, self._rules = batch, rules
        capacity = min(len(entries), max(CACHE_BYTES // math.prod(rules.shape), batch))
        self._whole = capacity == len(entries)
        self._samples = load_rows(entries, rules) if self._whole else self._endless(entries, seed)
        self._pictures = torch.empty((capacity, *rules.shape), dtype=torch.uint8, device=device())
        self._labels = torch.empty((capacity, len(entries[0].truth)), device=device())
        self._next = 0
        for _ in track(range(capacity), "Reading frames", capacity):
            self._replace_oldest()
        # A mask channel makes a batch slower to vary, so it is passed on only if some frame may have one.
        masks = rules.mask and (any(entry.mask for entry in entries) or bool(self._pictures[..., 3].amax()))
        self._channels = 3 + masks

    def _endless(self, entries: Sequence[Row], seed: int) -> Iterator[Sample]:
        rng = np.random.default_rng([seed, rank()])
        while True:
            yield from load_rows(shuffled(entries, rng), self._rules)

    def _replace_oldest(self) -> None:
        sample = next(self._samples)
        self._pictures[self._next] = torch.from_numpy(sample.frame)
        self._labels[self._next] = torch.from_numpy(sample.truth)
        self._next = (self._next + 1) % len(self._pictures)

    def refresh(self) -> None:
        """Runs on the host, between steps. Each frame is used about four times before it leaves."""
        for _ in range(0 if self._whole else -(-self._batch // 4)):
            self._replace_oldest()

    def __call__(self) -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(self._pictures), (self._batch,), device=device())
        return self._pictures[rows][..., : self._channels], self._labels[rows]
