"""A second core does each piece of work once, and leaves no thread behind."""

import gc
import threading
from contextlib import closing

import pytest

from semint.runtime import InputError, load
from semint.runtime.worker import Worker


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "semint-worker"}


def test_both_run_at_once_and_an_error_reaches_the_caller():
    meeting = threading.Barrier(2, timeout=60)

    def refuse():
        meeting.wait()
        raise InputError("there")

    with closing(Worker()) as worker:
        with pytest.raises(InputError, match="there"):
            worker.both(meeting.wait, refuse)
        worker.both(meeting.wait, meeting.wait)


def test_work_that_a_busy_worker_has_not_begun_is_done_once_by_the_caller():
    done = []
    finished = threading.Event()
    meeting = threading.Barrier(2, timeout=60)

    def stall():
        meeting.wait()
        finished.wait(60)

    def call_again():
        meeting.wait()
        worker.both(lambda: None, lambda: done.append(threading.current_thread()))
        finished.set()

    with closing(Worker()) as worker:
        worker.both(call_again, stall)
    assert done == [threading.current_thread()]


def test_the_thread_ends_with_its_owner_and_one_thread_means_one():
    before = workers()
    worker = Worker()
    (thread,) = workers() - before
    del worker
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
    with load("road", backend="onnxruntime", threads=1):
        assert workers() <= before
    load("road", backend="onnxruntime").close()
    assert workers() <= before
