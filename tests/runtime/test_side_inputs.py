"""Side inputs reach the encoder beside their own frame, through every call, on the CPU backends."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from helpers import encoded
from PIL import Image
from side_bundle import assert_read, side_bundle

from semint.runtime import InputError, load
from semint.runtime.backends.engines import Engine

FRAME = np.random.default_rng(0).integers(0, 256, (100, 200, 3), np.uint8)
BOXES = [(4 * i, i, 60 + i, 50) for i in range(23)]
SHARES = [(left / 200, top / 100, width / 200, height / 100) for left, top, width, height in BOXES]
WHOLE = (0, 0, 1, 1)
SPEEDS = np.linspace(0, 10, 23)
GOOD = {"speed": 5.0, "tilt": 0.5}


@pytest.fixture(scope="module")
def road():
    with load("road", precision="fp32") as model:
        yield model


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return side_bundle(tmp_path_factory.mktemp("side"))


@pytest.fixture(scope="module")
def sided(bundle):
    with load(bundle.folder) as model:
        yield model


def check(road, results, shares, speeds):
    expected = [(*box, speed, 0.5) for box, speed in zip(shares, speeds, strict=True)]
    assert_read(road, results, [result.frame for result in results], expected)


@pytest.mark.filterwarnings("error::semint.runtime.EngineWarning")
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_each_box_has_its_own_place_and_values(road, bundle, backend):
    if reason := Engine(backend, "fp32").obstacle():
        pytest.skip(reason)
    with load(bundle.folder, backend=backend).warm([(200, 100)], pictures=False) as model:
        each = model.predict_regions(FRAME, BOXES, inputs={"tilt": 0.5, "speed": SPEEDS})
        check(road, each, SHARES, SPEEDS)
        check(road, model.predict_regions(FRAME, BOXES[:5], inputs=GOOD), SHARES[:5], [5] * 5)
        check(road, [model.predict(FRAME, region=BOXES[3], inputs=GOOD)], SHARES[3:4], [5])
        check(road, [model.predict(FRAME, inputs=GOOD)], [WHOLE], [5])
        assert model.predict_regions(FRAME, [], inputs={"speed": [], "tilt": 0}) == []


def test_a_box_is_measured_on_the_upright_picture_once_cut_to_it(road, sided):
    exif = Image.Exif()
    exif[274] = 6
    sideways = encoded(Image.fromarray(np.rot90(FRAME)), "JPEG", exif=exif)
    for image, layout in (
        (sideways, "rgb"),
        (Image.fromarray(FRAME), "rgb"),
        (FRAME[..., 0], "rgb"),
        (np.full((150, 200), 128, np.uint8), "nv12"),
        (np.full((100, 400), 128, np.uint8), "yuyv"),
    ):
        result = sided.predict(image, layout=layout, region=(150.2, -10, 80, 50), inputs=GOOD)
        check(road, [result], [(0.75, 0, 0.25, 0.4)], [5])


def test_batches_and_streams_pair_each_frame_with_its_value(road, sided, scenes):
    stack = np.stack([scenes[i % 20].pixels for i in range(23)])
    files = [encoded(Image.fromarray(pixels), "PNG") for pixels in stack]
    for images, speeds in ((stack, SPEEDS), (stack, iter(SPEEDS)), (files, list(SPEEDS))):
        results = sided.predict_batch(images, inputs={"speed": speeds, "tilt": 0.5})
        check(road, results, [WHOLE] * 23, SPEEDS)
    streamed = sided.stream(files, region=(0, 32, 64, 64), inputs={"speed": itertools.count(), "tilt": 0.5})
    check(road, list(streamed), [(0, 0.25, 0.5, 0.5)] * 23, range(23))


def test_a_live_source_may_update_the_dict_and_call_the_model(road, sided):
    now = dict(GOOD)

    def camera():
        for now["speed"] in range(6):
            yield FRAME

    def speeds():
        for speed in range(20):
            sided.predict(FRAME, inputs=GOOD)
            yield speed

    check(road, list(sided.stream(camera(), inputs=now)), [WHOLE] * 6, range(6))
    results = sided.predict_batch([FRAME] * 20, inputs=GOOD | {"speed": speeds()})
    check(road, results, [WHOLE] * 20, range(20))


CALLS = {
    "predict": lambda model, inputs: model.predict(FRAME, inputs=inputs),
    "regions": lambda model, inputs: model.predict_regions(FRAME, BOXES[:2], inputs=inputs),
    "batch": lambda model, inputs: model.predict_batch([FRAME] * 2, inputs=inputs),
    "stack": lambda model, inputs: model.predict_batch(np.zeros((2, 128, 128, 3), np.uint8), inputs=inputs),
    "stream": lambda model, inputs: list(model.stream(iter([FRAME] * 2), inputs=inputs)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_bad_inputs_are_refused_by_name(sided, road, call):
    for inputs, cause in (
        (None, "speed, tilt is missing"),
        ({"speed": 1}, "tilt is missing"),
        (GOOD | {"Speed": 1}, "no side input is named 'Speed': this model reads speed, tilt"),
        (GOOD | {"box_left": 1}, "finds by itself"),
        ([5, 0.5], "give a dict"),
        *((GOOD | {"tilt": bad}, "tilt is .*finite") for bad in (np.nan, -np.inf, 1e39, 10**400, None, "1")),
        (GOOD | {"tilt": [1, 2, 3]}, "tilt has 3 values"),
        (GOOD | {"tilt": []}, "tilt has 0 values"),
        (GOOD | {"tilt": [1, np.nan]}, "tilt (has 2 values|is nan)"),
        (GOOD | {"tilt": np.ones((2, 2))}, "tilt (has 2 values|is .*finite)"),
    ):
        with pytest.raises(InputError, match=cause):
            call(sided, inputs)
    with pytest.raises(InputError, match="this model reads none"):
        call(road, GOOD)
    call(road, {})


def test_a_prepared_frame_never_gets_the_last_ones_inputs(road, sided):
    first = sided.predict(FRAME, region=BOXES[2], inputs=GOOD)
    check(road, [sided.predict_prepared(first.frame, first.inputs)], SHARES[2:3], [5])
    for inputs in (None, first.inputs[:1], first.inputs * np.nan):
        with pytest.raises(InputError, match="all 6 of its side inputs"):
            sided.predict_prepared(first.frame, inputs)


def test_a_panel_names_the_side_inputs(sided, scenes):
    results = [sided.predict(scenes[0].pixels, inputs=GOOD | {"speed": speed}) for speed in (3, 4)]
    other = replace(results[0], inputs=results[1].inputs)
    assert sided.panel(results[0]).tobytes() != sided.panel(other).tobytes()


def test_a_stream_can_go_on_past_a_bad_value(sided):
    results = sided.stream([FRAME] * 3, inputs=GOOD | {"speed": [1, np.nan, 3]}, errors="yield")
    assert [isinstance(result, InputError) for result in results] == [False, True, False]


def test_a_value_far_outside_training_is_out_of_domain(sided, scenes):
    pixels = scenes[0].pixels
    speeds = [0, 12, 100, -100]
    alone = [sided.predict(pixels, inputs=GOOD | {"speed": speed}) for speed in speeds]
    together = sided.predict_batch([pixels] * 4, inputs=GOOD | {"speed": speeds})
    assert [result.in_domain for result in alone + together] == [True, True, False, False] * 2


def test_a_model_of_boxes_refuses_a_whole_frame(road, tmp_path):
    with load(side_bundle(tmp_path, names=(), needs_box=True).folder) as model:
        assert model.needs_box and not model.inputs
        for name in ("predict", "batch", "stack", "stream"):
            with pytest.raises(InputError, match="learnt from boxes"):
                CALLS[name](model, None)
        with pytest.raises(InputError, match="no part inside"):
            model.predict(FRAME, region=(0, 0, np.nan, 5))
        results = [
            model.predict(FRAME, region=BOXES[1]),
            *model.predict_batch([FRAME], region=BOXES[1]),
            *model.stream([FRAME], region=BOXES[1]),
        ]
    assert_read(road, results, [result.frame for result in results], [SHARES[1]] * 3)
