"""Progress of long work: a bar on a terminal, and otherwise an occasional log line."""

import logging
from collections.abc import Iterable, Iterator
from datetime import timedelta
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

LOG_SECONDS = 30
log = logging.getLogger(__name__)


def _logged(items: Iterable[T], label: str, total: int | None, done: int) -> Iterator[T]:
    started = last = monotonic()
    for count, item in enumerate(items, done + 1):
        yield item
        if (now := monotonic()) - last < LOG_SECONDS:
            continue
        last = now
        if total is None or count > total:
            log.info("%s: %d so far", label, count)
        else:
            left = timedelta(seconds=round((now - started) * (total - count) / (count - done)))
            log.info("%s: %d of %d, about %s left", label, count, total, left)


def track(items: Iterable[T], label: str, total: int | None, done: int = 0) -> Iterator[T]:
    """Yield `items`, which follow the `done` ones of an earlier run. `total` is None if it is unknown."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if not console.is_terminal:
        yield from _logged(items, label, total, done)
        return
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, completed=done)
        for item in items:
            yield item
            bar.advance(task)
