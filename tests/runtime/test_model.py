"""The model as a host application uses it."""

import io
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import distance, encoded, ends, python
from PIL import Image, ImageSequence

from semint.calibration.scoring.measures import psnr
from semint.runtime import EngineError, EngineWarning, InputError, load
from semint.runtime.backends.engines import Engine, matching
from semint.runtime.inputs import prefetch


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


@pytest.fixture
def runs(monkeypatch):
    """The batch size of each run of an encoder on ONNX Runtime, and a 0 for each graph that is opened."""
    from semint.runtime.backends.onnxruntime import SessionRunner

    seen, run, create = [], SessionRunner.run, SessionRunner.__init__
    monkeypatch.setattr(SessionRunner, "run", lambda self: (seen.append(len(self.input)), run(self))[1])
    monkeypatch.setattr(SessionRunner, "__init__", lambda *given: (seen.append(0), create(*given))[1])
    return seen


FRAME = np.random.default_rng(1).integers(0, 256, (90, 160, 3), np.uint8)
BOXES = [(7 * i - 10.5, 3 * i - 4, 30 + i, 50.2 - i) for i in range(23)]


def test_regions_are_each_boxes_own_result(each):
    mask = np.zeros(FRAME.shape[:2], bool)
    mask[20:40, 30:90] = True
    png = encoded(Image.fromarray(FRAME), "PNG")
    for image, missing, boxes in ((FRAME, mask, np.array(BOXES)), (png, None, iter(BOXES))):
        for box, result in zip(BOXES, each.predict_regions(image, boxes, missing), strict=True):
            single = each.predict(FRAME, missing, region=box)
            np.testing.assert_array_equal(result.frame, single.frame)
            assert distance(each, result, single) < 1e-3
            assert result.p_value == pytest.approx(single.p_value, abs=0.01)
    assert each.predict_regions(FRAME, []) == each.predict_regions(FRAME, np.zeros((0, 4))) == []


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ((1, 2, 3, 4), "even one in a list"),
        (np.ones((2, 6)), r"\[n, 4\]"),
        (None, r"\[n, 4\]"),
        ([(1, 2, 3, 4), (1, 2, 3)], r"\[n, 4\]"),
        ([(1, 2, 3, 4), (200, 2, 3, 4)], r"\(200, 2, 3, 4\).*no part inside 160x90"),
        ([(1, 2, np.nan, 4)], "no part inside"),
    ],
)
def test_bad_boxes_name_their_cause(model, boxes, cause):
    with pytest.raises(InputError, match=cause):
        model.predict_regions(FRAME, boxes)


def test_a_warm_model_compiles_nothing_and_runs_whole_batches(tiny, runs):
    with load(tiny.folder, backend="onnxruntime").warm([(160, 90)]) as model:
        runs.clear()
        results = model.predict_regions(FRAME, BOXES)
        assert runs == [16, 4, 1, 1, 1]
        model.predict_regions(FRAME, BOXES[:8])
        assert runs[5:] == [4, 4]
        model.panel(results[0])
        assert 0 not in runs


def with_batch_entry(bundle, **changes):
    """Give fp32 on ONNX Runtime an entry of its own for batches of 16."""
    single = Engine("onnxruntime", "fp32").calibration(bundle.manifest)
    entry = single.model_copy(update={"batch": 16} | {name: f(single) for name, f in changes.items()})
    bundle.updated({}, calibrations=(single, entry))
    return load(bundle.folder, backend="onnxruntime", precision="fp32")


def test_a_batch_size_is_served_by_its_own_calibration(tiny_copy):
    with with_batch_entry(tiny_copy, lam=lambda entry: entry.lam / 2) as model:
        batch, single = model.predict_batch(IMAGES[[0] * 17])[-2:]
        np.testing.assert_allclose(batch.upper - batch.lower, (single.upper - single.lower) / 2, rtol=1e-3)


def test_a_batch_size_that_fails_its_probes_is_passed_over_with_a_warning(tiny_copy, runs):
    with with_batch_entry(tiny_copy, probes=lambda entry: entry.probes[::-1]) as model:
        with pytest.warns(EngineWarning, match="batches of 16 .* `semint calibrate"):
            model.warm()
        runs.clear()
        found = model.predict_batch(IMAGES[:16])
        assert runs == [4] * 4
        assert distance(model, found[-1], model.predict(IMAGES[15])) < 1e-3


def test_a_batch_takes_each_image_and_mask_before_the_next(model, scenes):
    pictures = [Image.fromarray(scene.pixels) for scene in scenes]
    pixels, mask = np.empty_like(scenes[0].pixels), np.empty((128, 128), bool)

    def camera():
        for scene in scenes:
            model.predict(scene.pixels)  # a source may call the model too
            pixels[...] = scene.pixels
            yield pixels

    def masks():
        for i in range(len(scenes)):
            mask[...] = np.arange(128) < i
            yield mask

    pages = Image.open(io.BytesIO(encoded(pictures[0], "TIFF", save_all=True, append_images=pictures[1:])))
    files = [encoded(picture, "PNG") for picture in pictures]
    mixed = [
        file if i % 3 else picture for i, (file, picture) in enumerate(zip(files, pictures, strict=True))
    ]
    expected = [model.predict(scene.pixels, each).frame for scene, each in zip(scenes, masks(), strict=True)]
    for images in (camera(), ImageSequence.Iterator(pages), iter(files), mixed):
        np.testing.assert_array_equal([r.frame for r in model.predict_batch(images, masks())], expected)
    with pytest.raises(InputError, match="masks end after 20"):
        model.predict_batch(files * 2, masks())


def test_a_frame_with_nothing_to_see_is_flagged_on_every_path(model, scenes, monkeypatch):
    model.warm(pictures=False)
    for _, calibrated in model._encoders._sizes.values():
        monkeypatch.setattr(
            calibrated.detector, "limit", 1e30
        )  # so that the domain check cannot be the cause
    pixels, everything = scenes[0].pixels, np.ones((128, 128), bool)
    clear = encoded(Image.fromarray(np.pad(pixels, ((0, 0), (0, 0), (0, 1)))), "PNG")
    results = [
        model.predict(clear),
        model.predict(pixels, everything),
        *model.predict_batch([clear, pixels] * 2, [None, everything] * 2),
        *model.stream([clear]),
        *model.stream([pixels], everything),
    ]
    assert not any(result.in_domain for result in results)
    left = everything & (np.arange(128) < 64)
    boxes = model.predict_regions(pixels, [(0, 0, 64, 64), (32, 0, 64, 64)] * 2, left)
    assert [result.in_domain for result in boxes] == [False, True] * 2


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
    assert not any(thread.name.startswith("semint") for thread in threading.enumerate())


def test_closing_a_stream_waits_until_its_source_is_left(model, scenes, monkeypatch):
    inside, freed = threading.Event(), threading.Event()

    def camera(exposure):
        yield scenes[0].pixels
        inside.set()
        exposure()
        inside.clear()
        yield scenes[0].pixels

    for _ in model.stream(camera(lambda: time.sleep(0.1))):
        inside.wait()
        break
    assert not inside.is_set()

    monkeypatch.setattr(prefetch, "PATIENCE", 0.01)
    results = model.stream(camera(freed.wait))
    next(results), inside.wait()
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
    busy, produced = threading.Semaphore(0), threading.Semaphore(0)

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
