"""The command as a process: its version, its log, and how it ends."""

import logging
import signal
import subprocess
import sys
import time
from importlib.metadata import version

from semint.runtime import progress


def test_version(cli):
    assert cli("--version") == (0, f"semint {version('semint')}\n", "")


def test_a_log_gets_a_progress_line_now_and_then(monkeypatch, caplog):
    clock = iter(range(1000))  # each item takes a second
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with caplog.at_level(logging.INFO, "semint"):
        assert list(progress.track(range(70), "Resumed", 100, done=30)) == list(range(70))
        list(progress.track(range(29), "Short", 29))
        list(progress.track(range(40), "Endless", None))
    assert caplog.messages == [
        "Resumed: 60 of 100, about 0:00:40 left",
        "Resumed: 90 of 100, about 0:00:10 left",
        "Endless: 30 so far",
    ]


def test_sigterm_leaves_nothing_behind(tmp_path):
    command = [sys.executable, "-m", "semint.cli", "calibrate", "road", "-n", "500000", "--out", "new"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        while not list(tmp_path.glob(".*.partial/manifest.json")) and process.poll() is None:
            time.sleep(0.02)
        process.terminate()
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, list(tmp_path.iterdir())) == (128 + signal.SIGTERM, [])


def test_running_out_of_memory_is_named(cli, monkeypatch):
    monkeypatch.setattr("semint.runtime.bundle.folder.decode", lambda *_: bytes(1 << 62))
    status, _, err = cli("inspect", "road")
    assert (status, err.count("\n"), "out of memory" in err) == (1, 1, True)
