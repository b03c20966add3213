"""Batches of clean pictures and their targets, drawn on the training device with fixed shapes."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...data.dataset import Row
from ...data.degrade.camera import resaving
from ...data.degrade.corruptions import Corruption, degrade
from ...data.degrade.filters import filtered
from ...data.pictures import load_rows, shuffled
from ...data.samples import Sample
from ...runtime.bundle.manifest import Preprocessing
from ...runtime.inputs.frames import fit_box
from ...runtime.inputs.resize import weights
from ...runtime.progress import track
from ..config import Config
from ..networks.stylegan import Generator
from .devices import compute_dtype, device, rank

CACHE_BYTES = 1 << 30
"""The most memory that decoded training pictures take."""


class TorchDraws:
    """`Draws` for a step that a CUDA graph replays: how many rows are chosen never varies, only which."""

    xp: Any = torch

    def __init__(self) -> None:
        self._device = device()
        self._tables = {}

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


class Degrader:
    """Gives uint8 pictures [n, H, W, C] a run's corruptions and camera variation, as the encoder's frames."""

    def __init__(self, config: Config, rules: Preprocessing) -> None:
        self._corruptions = [Corruption.named(name) for name in config.corruptions]
        self._camera = config.camera
        self._resaving = resaving(config.encoder.resave)
        self._mask = rules.mask
        self._draws = TorchDraws()

    @torch.no_grad()
    def __call__(self, pictures: Tensor) -> Tensor:
        rows = self._draws.partition(len(pictures), len(self._corruptions))
        groups = list(zip(self._corruptions, rows, strict=True))
        return degrade(pictures, groups, self._camera, self._draws, self._mask, self._resaving)


class GeneratedBatches:
    """Drawing a picture costs more than a step on it, so a pool keeps each for about `views` uses."""

    def __init__(
        self, generator: Generator, rules: Preprocessing, batch: int, views: int, steps: int, done: Tensor
    ) -> None:
        self._generator = generator
        self._batch = batch
        self._done = done
        side = generator.spec.resolution
        size = rules.shape[:2]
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
        generator = self._generator
        parts = []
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
        """uint8 pictures [n, H, W, 3], and their styles."""
        capacity = len(self._pictures)
        oldest = (self._done * self._fresh + torch.arange(self._fresh, device=device())) % capacity
        self._pictures[oldest], self._styles[oldest] = self._draw(self._fresh)
        if capacity == self._batch:
            return self._pictures, self._styles
        rows = torch.randint(capacity, (self._batch,), device=device())
        return self._pictures[rows], self._styles[rows]


class RowBatches:
    """Decoded frames in a cache. If they do not all fit, `refresh` moves the others through it."""

    def __init__(self, rows: Sequence[Row], rules: Preprocessing, batch: int, seed: int) -> None:
        self._batch = batch
        self._rules = rules
        capacity = min(len(rows), max(CACHE_BYTES // math.prod(rules.shape), batch))
        self._whole = capacity == len(rows)
        self._samples = enumerate(load_rows(rows, rules)) if self._whole else self._endless(rows, seed)
        self._pictures = torch.empty((capacity, *rules.shape), dtype=torch.uint8, device=device())
        self._numbers = torch.empty(capacity, dtype=torch.int64, device=device())
        self._next = 0
        for _ in track(range(capacity), "Reading frames", capacity):
            self._replace_oldest()
        self.masked = rules.mask and (any(row.mask for row in rows) or bool(self._pictures[..., 3].amax()))

    def _endless(self, rows: Sequence[Row], seed: int) -> Iterator[tuple[int, Sample]]:
        rng = np.random.default_rng([seed, rank()])
        numbers = {row: number for number, row in enumerate(rows)}
        while True:
            order = shuffled(rows, rng)
            yield from zip(map(numbers.__getitem__, order), load_rows(order, self._rules), strict=True)

    def _replace_oldest(self) -> None:
        number, sample = next(self._samples)
        self._pictures[self._next] = torch.from_numpy(sample.frame)
        self._numbers[self._next] = number
        self._next = (self._next + 1) % len(self._pictures)

    def refresh(self) -> None:
        """Runs on the host, between steps. Each frame is used about four times before it leaves."""
        for _ in range(0 if self._whole else -(-self._batch // 4)):
            self._replace_oldest()

    def __call__(self) -> tuple[Tensor, Tensor]:
        """uint8 frames [n, H, W, C], and their places among the rows."""
        chosen = torch.randint(len(self._pictures), (self._batch,), device=device())
        return self._pictures[chosen], self._numbers[chosen]
