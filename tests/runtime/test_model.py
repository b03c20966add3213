"""The model as a host application uses it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import ends

from semint.runtime import EngineError, EngineWarning, load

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


def test_an_engine_that_fails_its_probes_is_passed_over_with_the_command_that_mends_it(road_copy):
    entries = [
        entry.model_copy(update={"probes": entry.probes[::-1]}) if entry.precision == "int8" else entry
        for entry in road_copy.manifest.calibrations
        if entry.backend == "onnxruntime"
    ]
    road_copy.updated({}, calibrations=tuple(entries))
    command = "semint calibrate .* --backend onnxruntime --precision int8"
    with pytest.warns(EngineWarning, match=f"serving onnxruntime fp32, not onnxruntime int8: .*{command}"):
        load(road_copy.folder).close()


@pytest.mark.filterwarnings("error::semint.runtime.EngineWarning")
def test_an_engine_that_is_not_installed_is_passed_over_in_silence(monkeypatch):
    monkeypatch.setitem(sys.modules, "semint.runtime.backends.openvino", None)
    with load("road") as model:
        assert str(model.engine) == "onnxruntime int8"


def test_eight_threads_give_one_threads_answers(each):
    def work(i):
        result = each.predict(IMAGES[i % len(IMAGES)])
        return ends(result).tobytes(), i % 9 or each.render(result, "metres").lower.tobytes()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(300))) == [work(i) for i in range(300)]


def test_closing(scenes):
    with load("road") as model:
        result = model.predict(scenes[0].pixels)
        model.panel(result)
    model.close()
    for call in (lambda: model.predict(scenes[0].pixels), lambda: model.panel(result)):
        with pytest.raises(EngineError, match="closed"):
            call()
