"""A second core for the length of one call. Its thread sleeps between calls, and never spins."""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

Work = Callable[[], object]


class _Task:
    """Work that is done once, by whichever thread comes first. The other waits for it."""

    def __init__(self, work: Work) -> None:
        self._work: Work | None = work
        self._lock = threading.Lock()
        self.error: Exception | None = None

    def run(self) -> None:
        with self._lock:
            work = self._work
            self._work = None
            try:
                if work is not None:
                    work()
            except Exception as error:
                self.error = error


def _serve(tasks: "SimpleQueue[_Task | None]") -> None:
    for task in iter(tasks.get, None):
        task.run()


class Worker:
    """Safe to share among threads. A `ThreadPoolExecutor` would spend on its futures much of what this saves."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._tasks,), name="semint-worker", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._tasks.put, None)

    def both(self, here: Work, there: Work) -> None:
        """Do `here` while the worker does `there`. If it has not begun by then, that is done here too."""
        task = _Task(there)
        self._tasks.put(task)
        try:
            here()
        finally:
            task.run()
        if task.error is not None:
            raise task.error

    def close(self) -> None:
        self._stop()
        self._thread.join()
