"""Streams read ahead within bounds, and let go of their source."""

import threading
import time

import numpy as np
import pytest
from helpers import encoded, python
from PIL import Image

from semint.runtime import InputError
from semint.runtime.inputs import prefetch


def test_stream_is_bounded_survives_a_reused_buffer_and_stops(model, scenes):
    buffer = np.empty_like(scenes[0].pixels)
    read = []

    def camera():
        while True:
            read.append(None)
            buffer[...] = scenes[(len(read) - 1) % 20].pixels[..., ::-1]
            yield buffer

    results = model.stream(camera(), layout="bgr", depth=3)
    for i in range(10):
        np.testing.assert_array_equal(next(results).frame, scenes[i].frame)
        time.sleep(0.005)
        assert len(read) <= i + 4
    results.close()
    assert not any(
        thread.name.startswith(("semint-read", "semint-decode")) for thread in threading.enumerate()
    )


def test_closing_a_stream_waits_until_its_source_is_left(model, scenes, monkeypatch):
    inside = threading.Event()
    freed = threading.Event()

    def camera(exposure):
        yield scenes[0].pixels
        inside.set()
        exposure()
        inside.clear()
        yield scenes[0].pixels

    results = model.stream(camera(freed.wait))
    next(results)
    inside.wait()
    threading.Timer(0.1, freed.set).start()
    results.close()
    assert not inside.is_set()
    freed.clear()

    monkeypatch.setattr(prefetch, "PATIENCE", 0.01)
    results = model.stream(camera(freed.wait))
    next(results)
    inside.wait()
    with pytest.warns(RuntimeWarning, match="still being read"):
        results.close()
    freed.set()


def test_a_stream_left_open_at_exit_leaves_its_source_first():
    done = python("""
        import threading, time
        from semint.runtime.inputs.prefetch import prefetch
        inside = threading.Event()
        def camera():
            yield 1
            inside.set(), time.sleep(0.3), print("left")
        frames = prefetch(camera(), int, 2, 1)
        next(frames), inside.wait()
    """)
    assert done.stdout == "left\n"


def test_a_live_stream_gives_the_newest_frame(model, scenes):
    busy = threading.Semaphore(0)
    produced = threading.Semaphore(0)

    def camera():
        yield scenes[0].pixels
        for first in (1, 8):
            busy.acquire()
            yield from (scene.pixels for scene in scenes[first : first + 7])
            produced.release()

    results = model.stream(camera(), drop_stale=True)
    for newest in (0, 7):
        np.testing.assert_array_equal(next(results).frame, scenes[newest].frame)
        busy.release(), produced.acquire()
    np.testing.assert_array_equal([result.frame for result in results], [scenes[14].frame])


def test_stream_gives_errors_in_their_place(model, scenes):
    good = encoded(Image.fromarray(scenes[0].pixels), "PNG")
    assert [isinstance(r, InputError) for r in model.stream([good, b"bad", good], errors="yield")] == [
        False,
        True,
        False,
    ]

    def failing():
        yield good
        raise ZeroDivisionError

    for frames, error in (([good, b"bad"], InputError), (failing(), ZeroDivisionError)):
        results = model.stream(frames)
        assert next(results).in_domain
        with pytest.raises(error):
            next(results)
