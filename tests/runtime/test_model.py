"""The model as a host application uses it."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import distance, encoded, ends, python
from PIL import Image

from semint.calibration.scoring.measures import psnr
from semint.runtime import EngineError, InputError, load
from semint.runtime.backends.engines import matching


@pytest.fixture(params=[engine for engine in matching() if not engine.on_gpu], ids=str)
def each(request, tiny):
    """Every CPU engine, on a bundle calibrated on this machine."""
    if not request.param.calibration(tiny.manifest):
        pytest.skip(request.param.obstacle())
    with load(tiny.folder, backend=request.param.backend, precision=request.param.precision) as model:
        yield model


IMAGES = np.random.default_rng(0).integers(0, 256, (35, 32, 32, 3), np.uint8)


def test_a_result(model, scenes):
    pixels = scenes[0].pixels
    result = model.predict(pixels)
    kept = ends(result), result.frame.copy(), result.features.copy()
    pixels[:] = 0
    model.predict(scenes[1].pixels)
    for found, expected in zip((ends(result), result.frame, result.features), kept, strict=True):
        np.testing.assert_array_equal(found, expected)
    assert (kept[0].dtype, kept[0].shape) == (np.float32, (3, 6))
    assert np.all(np.diff(kept[0], axis=0) >= 0)
    assert result["distance"] == tuple(kept[0][:, result.names.index("distance")])
    with pytest.raises(KeyError, match="there are offset"):
        result["speed"]


def test_batch_stream_and_single_calls_agree(each):
    single = [each.predict(image) for image in IMAGES]
    for results in (each.predict_batch(IMAGES), list(each.stream(iter(IMAGES)))):
        assert max(distance(each, *pair) for pair in zip(results, single, strict=True)) < 1e-3
    assert each.predict_batch([]) == []


def test_a_batch_that_fails_its_probes_runs_frame_by_frame(tiny, monkeypatch):
    with load(tiny.folder) as model:
        monkeypatch.setattr(model._calibrated, "reproduced_by", lambda runner: False)
        found = [ends(result) for result in model.predict_batch(IMAGES)]
        assert model._batch_encoder is model._encoder
        np.testing.assert_array_equal(found, [ends(model.predict(image)) for image in IMAGES])


def test_a_batch_must_be_a_batch(model, scenes):
    for one in (scenes[0].pixels, "a.png"):
        with pytest.raises(InputError, match="call predict"):
            model.predict_batch(one)
    with pytest.raises(InputError, match="1 images but 2 masks"):
        model.predict_batch([scenes[0].pixels], [None, None])


def test_eight_threads_give_one_threads_answers(each):
    def work(i):
        result = each.predict(IMAGES[i % len(IMAGES)])
        return ends(result).tobytes(), i % 9 or each.render(result, "metres").lower.tobytes()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(300))) == [work(i) for i in range(300)]


def test_render_moves_one_factor_or_one_group(tiny, tiny_run):
    import torch

    from semint.training import open_run
    from semint.training.pictures import draw

    trained, model = open_run(tiny_run), load(tiny.folder, precision="fp32")
    result = model.predict(IMAGES[0])
    best = trained.encoder.styles(trained.encoder(torch.from_numpy(result.frame)[None]).features)
    for name, members in {"first": [0], "pair": [0, 1], "metres": [2]}.items():
        pictures = model.render(result, name)
        for picture, values in zip(pictures, ends(result), strict=True):
            styles = best.clone()
            for i in members:
                factor = model.factors[i]
                styles[0, factor.channel] = (float(values[i]) - factor.offset) / factor.scale
            assert psnr(np.asarray(picture), draw(trained.generator, styles)[0]) > 60
        assert pictures.lower.tobytes() != pictures.upper.tobytes()
    with pytest.raises(InputError, match="pair"):
        model.render(result, "nothing")


def test_a_panel_shows_its_input_and_warns_out_of_domain(model, scenes, tiny):
    def red(panel):
        return np.all(np.asarray(panel) == (200, 40, 36), axis=2).sum()

    panel = model.panel(model.predict(scenes[0].pixels))
    np.testing.assert_array_equal(np.asarray(panel)[34:162, 16:144], scenes[0].pixels)
    assert red(model.panel(model.predict(IMAGES[0]))) > 100 > red(panel)
    with pytest.raises(InputError, match="another model"):
        model.panel(load(tiny.folder).predict(IMAGES[0]))


def test_stream_is_bounded_survives_a_reused_buffer_and_stops(model, scenes):
    buffer, read = np.empty_like(scenes[0].pixels), []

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
    for thread in threading.enumerate():
        if thread.name.startswith("semint"):
            thread.join(60)
            assert not thread.is_alive()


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


def test_closing(scenes):
    with load("road") as model:
        result = model.predict(scenes[0].pixels)
        model.panel(result)
    model.close()
    for call in (lambda: model.predict(scenes[0].pixels), lambda: model.panel(result)):
        with pytest.raises(EngineError, match="closed"):
            call()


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
        from semint.calibration.data.samples import Purpose, generate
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
