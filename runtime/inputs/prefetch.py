"""Read and decode ahead of inference, under a bounded queue."""

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Ready = TypeVar("Ready")


def prefetch(
    items: Iterable[Item], prepare: Callable[[Item], Ready], depth: int, workers: int
) -> Generator[Ready, None, None]:
    """Yield `prepare(item)` in order, at most `depth` items ahead. Errors arrive in their place.

    Files are decoded on `workers` threads. Anything else is prepared before the next item is asked
    for, since a camera may reuse its buffer.
    """
    ready: queue.SimpleQueue[Future[Ready] | None] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(depth), threading.Event()
    pool = ThreadPoolExecutor(workers, "semint-decode")

    def produce() -> None:
        try:
            source = iter(items)
            while room.acquire() and not stopped.is_set():
                item = next(source)
                if isinstance(item, str | os.PathLike | bytes):
                    ready.put(pool.submit(prepare, item))
                else:
                    done: Future[Ready] = Future()
                    done.set_result(prepare(item))
                    ready.put(done)
        except StopIteration:
            ready.put(None)
        except BaseException as error:
            failed: Future[Ready] = Future()
            failed.set_exception(error)
            ready.put(failed)

    # A daemon, because a source that blocks for ever must not keep the process alive.
    threading.Thread(target=produce, name="semint-read", daemon=True).start()
    try:
        while (future := ready.get()) is not None:
            room.release()
            yield future.result()
    finally:
        stopped.set()
        room.release()
        pool.shutdown(cancel_futures=True)
