"""Exclusive use of engines, which are not safe to share among threads or to carry across a fork."""

import os
import threading
from collections.abc import Callable

from .errors import EngineError


class EngineLock:
    """A lock that refuses to be taken once it is closed, or in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._closed = False

    def __enter__(self) -> None:
        # Checked before the lock is taken: a fork may have copied it while another thread held it.
        if self._owner != os.getpid():
            raise EngineError(
                "this model was loaded before the process forked, and its threads did not come along: "
                "start workers with 'spawn', and call load() in each"
            )
        self._lock.acquire()
        if self._closed:
            self._lock.release()
            raise EngineError("this model is closed: call load() again")

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def close(self, free: Callable[[], None]) -> None:
        """Wait for the call in progress, then call `free`, once. A forked child frees nothing."""
        if self._owner == os.getpid():
            with self._lock:
                if not self._closed:
                    self._closed = True
                    free()
