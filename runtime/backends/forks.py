"""Keep a forked child from hanging on exit.

An engine's destructor waits for its threads, which a fork does not copy. So a child never frees
the engines that it inherited.
"""

import ctypes
import os
import weakref

_engines: "weakref.WeakSet[object]" = weakref.WeakSet()


def never_free_after_fork(engine: object) -> None:
    _engines.add(engine)


def _abandon() -> None:
    for engine in _engines:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)
