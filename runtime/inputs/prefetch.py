"""Read and decode ahead of inference, under a bounded queue."""

import atexit
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Ready = TypeVar("Ready")

PATIENCE = 10.0
"""Seconds that closing waits for a source to return. One that blocks for ever must not hang the program."""


def is_file(item: object) -> bool:
    """A path or encoded bytes: slow to prepare, and safe to keep while the source moves on."""
    return isinstance(item, str | bytes | os.PathLike)


class _Reader(Generic[Item, Ready]):
    def __init__(
        self,
        items: Iterable[Item],
        prepare: Callable[[Item], Ready],
        depth: int,
        workers: int,
        newest: bool,
        in_pool: Callable[[Item], bool],
    ) -> None:
        self._items = items
        self._prepare = prepare
        self._depth = depth
        self._newest = newest
        self._in_pool = in_pool
        self._ready: deque[Future[Ready]] = deque()
        self._changed = threading.Condition()
        self._end: BaseException | None = None
        self._stopped = False
        self._pool = ThreadPoolExecutor(workers, "semint-decode")
        self._thread = threading.Thread(target=self._read, name="semint-read", daemon=True)
        self._thread.start()

    def _has_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._newest or len(self._ready) < self._depth)
            return not self._stopped

    def _read(self) -> None:
        try:
            source = iter(self._items)
            while self._has_room():
                item = next(source)
                if self._in_pool(item):
                    future = self._pool.submit(self._prepare, item)
                else:
                    future = Future[Ready]()
                    future.set_result(self._prepare(item))
                with self._changed:
                    if self._newest and self._ready:
                        self._ready.pop().cancel()
                    self._ready.append(future)
                    self._changed.notify_all()
        except BaseException as end:
            with self._changed:
                self._end = end
                self._changed.notify_all()

    def take(self) -> Future[Ready] | None:
        """The next item, or None after the last. The source's own error is raised in its place."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._end is not None)
            self._changed.notify_all()
            if self._ready:
                return self._ready.popleft()
        if isinstance(self._end, StopIteration | None):
            return None
        raise self._end

    def stop(self) -> None:
        """Once this returns, the reader has left the source, which its owner may then release."""
        if self._stopped:
            return
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:  # the garbage collector may run on any thread
            self._thread.join(PATIENCE)
            if self._thread.is_alive():
                message = f"a closed stream's source is still being read: it gave no frame in {PATIENCE:g} s"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._pool.shutdown(cancel_futures=True)


def prefetch(
    items: Iterable[Item],
    prepare: Callable[[Item], Ready],
    depth: int,
    workers: int,
    newest: bool = False,
    in_pool: Callable[[Item], bool] = is_file,
) -> Generator[Ready, None, None]:
    """Yield `prepare(item)` in order, at most `depth` items ahead. Errors arrive in their place.

    Items for which `in_pool` is true are prepared on `workers` threads. Any other is prepared before the
    next is asked for, since a camera may reuse its buffer. With `newest`, the source is never held back,
    and each item replaces the one that is waiting.
    """
    reader = _Reader(items, prepare, depth, workers, newest, in_pool)
    atexit.register(reader.stop)  # a thread that is inside native code at exit aborts the process
    try:
        while (future := reader.take()) is not None:
            yield future.result()
    finally:
        atexit.unregister(reader.stop)
        reader.stop()
