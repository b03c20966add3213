"""What a model does to the process that hosts it: forks, threads, files, sockets and memory."""

import os
import shutil

import pytest
from helpers import python

linux = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")


@linux
def test_a_fork_gets_an_error_and_not_a_hang():
    done = python("""
        import os, sys, numpy as np
        from semint.runtime import load, EngineError
        model, image = load("road"), np.zeros((9, 9, 3), np.uint8)
        if os.fork() == 0:
            try:
                model.predict(image)
            except EngineError as error:
                print(error)
            print(load("road").predict(image).in_domain)
            sys.exit(0)
        assert os.wait()[1] == 0
        model.predict(image)
    """)
    assert "forked" in done.stdout
    assert done.stdout.endswith("False\n")


@linux
def test_threads_follow_the_affinity_mask():
    python("""
        import os
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        from semint.runtime import load
        assert load("road").threads == load("road", threads=64).threads == 1
        assert len(os.sched_getaffinity(0)) == 1
    """)


def test_a_run_is_light_silent_and_writes_nothing(road_copy, tmp_path):
    """No PyTorch, no socket, and no write to the bundle, the working folder or a home folder."""
    before = sorted(tmp_path.rglob("*"))
    for path in (*before, tmp_path):
        path.chmod(0o555)
    env = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name} | {
        "HOME": str(tmp_path / "none")
    }
    code = """
        import sys
        network = ("socket.connect", "socket.getaddrinfo", "socket.sendto")
        sys.addaudithook(lambda event, args: event in network and print(event))
        import numpy as np
        from semint.runtime import load
        for backend in ("auto", "onnxruntime"):
            with load(sys.argv[1], backend=backend) as model:
                model.panel(model.predict(np.zeros((99, 99, 3), np.uint8)))
        print({"torch", "scipy", "matplotlib", "onnx"} & set(sys.modules))
    """
    try:
        done = python(code, road_copy.folder, env=env, cwd=tmp_path)
    finally:
        for path in (tmp_path, *before):
            path.chmod(0o755)
    assert (done.stdout, done.stderr) == ("set()\n", "")
    assert sorted(tmp_path.rglob("*")) == before


@linux
def test_native_code_opens_no_internet_socket(tmp_path):
    import subprocess
    import sys

    if shutil.which("strace") is None:
        pytest.skip("needs strace")
    env = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and name != "CI"}
    trace = ["strace", "-f", "-e", "trace=socket,connect,execve", "-o", tmp_path / "trace"]
    for command in (["demo"], ["predict", "road", "semint-demo", "--backend", "onnxruntime"]):
        subprocess.run(
            [*trace, sys.executable, "-m", "semint.cli", *command],
            env=env,
            cwd=tmp_path,
            check=True,
            capture_output=True,
        )
        calls = (tmp_path / "trace").read_text()
        assert "execve" in calls
        assert "AF_INET" not in calls


@linux
@pytest.mark.large
def test_a_million_frames_do_not_grow_memory():
    """With -s it also prints each tenth's p99, and the CPU time of an idle second."""
    done = python(
        """
        import re, time, numpy as np
        from semint.data.generated import generate
        from semint.data.samples import Purpose
        from semint.runtime import DriftMonitor, load
        model, monitor = load("road"), DriftMonitor()
        samples = [(s.pixels, s.mask) for s in generate(model.bundle, 64, 0, Purpose.SAMPLE)]
        times, sizes = np.ones(100_000), []
        for tenth in range(11):
            for i in range(len(times) if tenth else 1000):
                start = time.perf_counter()
                monitor.update(model.predict(*samples[i % 64]))
                times[i] = time.perf_counter() - start
            p99 = 1000 * np.percentile(times, 99)
            sizes.append(int(re.search(r"VmRSS:\\s+(\\d+)", open("/proc/self/status").read())[1]))
            print(f"p99 {p99:.3f} ms" if tenth else "warm")
        start = time.process_time()
        time.sleep(1)
        print(f"idle: {1000 * (time.process_time() - start):.2f} ms of CPU; growth in kB: {sizes[-1] - sizes[0]}")
        """,
        timeout=3000,
    )
    print(done.stdout)
    assert int(done.stdout.split()[-1]) < 5000
