"""Boxes and batches give each frame its own result."""

import io
from contextlib import closing

import numpy as np
import pytest
from helpers import assert_alike, encoded
from PIL import Image, ImageSequence
from side_bundle import side_bundle

from semint.runtime import EngineWarning, InputError, load
from semint.runtime.backends.engines import Engine
from semint.runtime.bundle.graphs import run_many
from semint.runtime.guarantee.calibrated import SCORE_TOLERANCE, Calibrated
from semint.runtime.guarantee.intervals import TOLERANCE

IMAGES = np.random.default_rng(0).integers(0, 256, (35, 32, 32, 3), np.uint8)


def test_batch_stream_and_single_calls_agree(each):
    single = [each.predict(image) for image in IMAGES]
    for results in (each.predict_batch(IMAGES), list(each.stream(iter(IMAGES)))):
        assert_alike(results, single, each.precision)
    assert each.predict_batch([]) == []


@pytest.fixture
def runs(monkeypatch):
    """The batch size of each run of an encoder on ONNX Runtime, and a 0 for each graph that is opened."""
    from semint.runtime.backends.onnxruntime import SessionRunner

    seen = []
    run = SessionRunner.run
    create = SessionRunner.__init__
    monkeypatch.setattr(SessionRunner, "run", lambda self: (seen.append(len(self.input)), run(self))[1])
    monkeypatch.setattr(SessionRunner, "__init__", lambda *given: (seen.append(0), create(*given))[1])
    return seen


@pytest.fixture
def two_cpus(monkeypatch):
    monkeypatch.setattr("semint.runtime.backends.engines.usable_cpus", lambda: 2)


FRAME = np.random.default_rng(1).integers(0, 256, (90, 160, 3), np.uint8)
BOXES = [(7 * i - 10.5, 3 * i - 4, 30 + i, 50.2 - i) for i in range(23)]


def test_regions_are_each_boxes_own_result(each):
    mask = np.zeros(FRAME.shape[:2], bool)
    mask[20:40, 30:90] = True
    png = encoded(Image.fromarray(FRAME), "PNG")
    for image, missing, boxes in ((FRAME, mask, np.array(BOXES)), (png, None, iter(BOXES))):
        results = each.predict_regions(image, boxes, missing)
        singles = [each.predict(FRAME, missing, region=box) for box in BOXES]
        np.testing.assert_array_equal([r.frame for r in results], [r.frame for r in singles])
        assert_alike(results, singles, each.precision)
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


@pytest.mark.parametrize(
    ("threads", "brief", "expected"),
    [(1, False, [16, 4, 1, 1, 1]), (2, False, [4, 4, 4, 4, 4, 1, 1, 1]), (2, True, [4] * 6)],
)
def test_a_warm_model_compiles_nothing_and_runs_whole_batches(
    runs, two_cpus, monkeypatch, threads, brief, expected
):
    monkeypatch.setattr("semint.runtime.encoders.is_brief", lambda _: brief)
    with load("road", backend="onnxruntime", threads=threads).warm([(160, 90)]) as model:
        runs.clear()
        results = model.predict_regions(FRAME, BOXES)
        assert runs == expected
        model.predict_regions(FRAME, BOXES[:8])
        assert runs[len(expected) :] == [4, 4]
        model.panel(results[0])
        assert 0 not in runs


@pytest.mark.parametrize("brief", [False, True])
def test_any_number_of_boxes_keep_their_own_side_inputs(tmp_path, two_cpus, monkeypatch, brief):
    monkeypatch.setattr("semint.runtime.encoders.may_be_brief", lambda *_: brief)
    monkeypatch.setattr("semint.runtime.encoders.is_brief", lambda _: brief)
    with load(side_bundle(tmp_path, names=["speed"]).folder, backend="onnxruntime") as model:
        singles = [model.predict(FRAME, region=box, inputs={"speed": i / 3}) for i, box in enumerate(BOXES)]
        for count in range(1, 18):
            speeds = {"speed": np.arange(count) / 3}
            assert_alike(model.predict_regions(FRAME, BOXES[:count], inputs=speeds), singles[:count])
            batch = model.predict_batch([FRAME] * count, region=BOXES[0], inputs=speeds)
            assert [result.inputs[-1] for result in batch] == [
                single.inputs[-1] for single in singles[:count]
            ]


def with_batch_entry(bundle, batch=16, threads=1, **changes):
    """Give fp32 on ONNX Runtime an entry of its own for this batch size."""
    single = Engine("onnxruntime", "fp32").calibration(bundle.manifest)
    entry = single.model_copy(update={"batch": batch} | {name: f(single) for name, f in changes.items()})
    bundle.updated({}, calibrations=(single, entry))
    return load(bundle.folder, backend="onnxruntime", precision="fp32", threads=threads)


@pytest.mark.parametrize(("size", "threads"), [(16, 1), (4, 2)])
def test_a_batch_size_is_served_by_its_own_calibration(tiny_copy, two_cpus, size, threads):
    with with_batch_entry(tiny_copy, size, threads, lam=lambda entry: entry.lam * 2) as model:
        batch, single = model.predict_batch(IMAGES[[0] * 17])[-2:]
    # Each of the two ends may move by the tolerance.
    np.testing.assert_allclose(
        batch.upper - batch.lower, 2 * (single.upper - single.lower), rtol=2 * TOLERANCE
    )


def test_boxes_are_judged_by_the_domain_check_as_single_frames_are(model, scenes):
    frame = np.concatenate([scene.pixels for scene in scenes[:19]] + [scenes[0].pixels[::-1]])
    boxes = [(0, 128 * i, 128, 128) for i in range(20)]
    calibrated = Calibrated(model.bundle, model.calibration)
    detector = calibrated.detector
    with closing(model.engine.open(model.bundle, "encoder")) as runner:
        outputs = run_many(runner, [model.predict(frame, region=box).frame for box in boxes])
    scores = detector.score(calibrated.layout.split(outputs)[1]).tolist()
    for score, result in zip(scores, model.predict_regions(frame, boxes), strict=True):
        slack = SCORE_TOLERANCE * (score + detector.limit)
        assert detector.p_value(score + slack) <= result.p_value <= detector.p_value(score - slack)
    assert not result.in_domain


def test_fewer_threads_are_used_only_if_they_reproduce_the_probes(two_cpus, monkeypatch):
    open_graph = Engine.open
    opened = []

    def open_with_a_fault(engine, bundle, role, threads=None, batch=1):
        runner = open_graph(engine, bundle, role, threads, batch)
        opened.append((threads, batch))
        if threads == 1:
            run = runner.run
            runner.run = lambda: run() + 1
        return runner

    with load("road", backend="onnxruntime", threads=1) as model:
        expected = [model.predict(image) for image in IMAGES[:17]]
    monkeypatch.setattr(Engine, "open", open_with_a_fault)
    monkeypatch.setattr("semint.runtime.lanes._BRIEF", 1e6)
    with load("road", backend="onnxruntime", threads=2) as model:
        assert_alike(model.predict_batch(IMAGES[:17]), expected, model.precision)
    assert opened == [(1, 1), (2, 1), (1, 4), (1, 4), (2, 16)]


def test_a_batch_size_that_fails_its_probes_is_passed_over_with_a_warning(tiny_copy, runs):
    with with_batch_entry(tiny_copy, probes=lambda entry: entry.probes[::-1]) as model:
        with pytest.warns(EngineWarning, match="batches of 16 .* `semint calibrate"):
            model.warm()
        runs.clear()
        found = model.predict_batch(IMAGES[:16])
        assert runs == [4] * 4
        assert_alike(found, map(model.predict, IMAGES[:16]))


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
