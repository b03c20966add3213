"""Damaged bundles, and the choice of engine."""

import json
import sys
from contextlib import suppress

import numpy as np
import pytest
from helpers import damaged
from hypothesis import given
from hypothesis import strategies as st

from semint.calibration import calibrate, evaluate
from semint.runtime import BundleError, CalibrationError, EngineError, InputError, Promise, SemintError, load
from semint.runtime.backends.engines import Engine, matching
from semint.runtime.bundle.folder import Bundle
from semint.runtime.bundle.manifest import _digest, decode
from semint.runtime.guarantee.intervals import TOLERANCE, Widener

ROAD = Bundle.open("road")
TEXT = (ROAD.folder / "manifest.json").read_bytes()


def signed(content):
    content.pop("checksum", None)
    return json.dumps(content | {"checksum": _digest(content)})


@pytest.mark.parametrize("name", ["encoder.int8.onnx", "generator.fp32.onnx", "probes.png"])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_a_damaged_file_is_named(road_copy, name, harm):
    path, data = road_copy.folder / name, bytearray(road_copy.read(name))
    data[len(data) // 2] ^= 1
    path.unlink() if harm == "remove" else path.write_bytes(data[: -100 if harm == "cut" else None])
    with pytest.raises(BundleError, match=f"{name} is (damaged|missing): copy or export"):
        load(road_copy.folder)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT[:500], "damaged"),
        (b"[]", "not a semint manifest"),
        (b"[" * 100_000, "damaged"),
        (TEXT.replace(b'"alpha": 0.1', b'"alpha": 0.01'), "checksum"),
        (TEXT.replace(b'"format": 3', b'"format": 4'), "upgrade semint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_manifest_is_named(road_copy, text, cause):
    (road_copy.folder / "manifest.json").write_bytes(text)
    with pytest.raises(BundleError, match=cause):
        load(road_copy.folder)


@pytest.mark.parametrize("name", ["../secret", "/secret", "a/b", "..", "c:\\secret", "a\n"])
def test_a_manifest_cannot_name_a_file_outside(name):
    content = json.loads(TEXT)
    content["files"][name] = {"size": 1, "sha256": ""}
    with pytest.raises(BundleError, match="invalid"):
        decode(signed(content).encode(), "manifest")


def test_a_link_cannot_lead_outside(road_copy, tmp_path):
    (road_copy.folder / "head.onnx").rename(tmp_path / "elsewhere")
    (road_copy.folder / "head.onnx").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(BundleError, match="outside"):
        load(road_copy.folder)


def test_what_is_not_a_bundle(tmp_path):
    for place in (tmp_path, tmp_path / "missing", "raod"):
        with pytest.raises(BundleError, match=r"not a bundle.*road"):
            load(place)


@given(damaged(TEXT))
def test_fuzz_manifest_bytes(data):
    with suppress(BundleError):
        assert decode(data, "manifest") == ROAD.manifest


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70_000) | st.floats() | st.text(max_size=6),
    st.lists,
    max_leaves=3,
)


@pytest.mark.filterwarnings("ignore")
@given(data=st.data())
def test_fuzz_manifest_fields(road_copy, scenes, data):
    """Even with a valid checksum, a wrong field gives a result or a SemintError."""
    node = content = json.loads(TEXT)
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5))):
            break
        node = node[key]
    node[key] = data.draw(JSON)
    (road_copy.folder / "manifest.json").write_text(signed(content))
    with suppress(SemintError), load(road_copy.folder, backend="onnxruntime") as model:
        result = model.predict(scenes[0].pixels)
        assert np.all(result.lower <= result.upper)


def altered(bundle, backend, precision, change):
    entries = [
        entry.model_copy(update=change(entry))
        if (entry.backend, entry.precision) == (backend, precision)
        else entry
        for entry in bundle.manifest.calibrations
    ]
    return bundle.updated({}, calibrations=tuple(entries))


@pytest.mark.parametrize(
    "change",
    [
        lambda entry: {"probes": (np.array(entry.probes) + 0.01).tolist()},
        lambda entry: {"probe_scores": (np.array(entry.probe_scores) + 2).tolist()},
    ],
    ids=["quantiles", "domain scores"],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_probes_that_disagree_are_never_served(tiny_copy, change):
    first = load(tiny_copy.folder).engine
    altered(tiny_copy, first.backend, first.precision, change)
    assert load(tiny_copy.folder).engine != first
    with pytest.raises(CalibrationError, match=f"semint calibrate .* {first.options}"):
        load(tiny_copy.folder, backend=first.backend, precision=first.precision)


def test_an_engine_can_be_mended_for_a_number_of_threads(road_copy):
    """bf16, where the CPU has it, is the engine whose rounding depends on them."""
    engine = next(e for e in (*matching(precision="bf16"), *matching("onnxruntime")) if not e.obstacle())
    road_copy.updated({}, calibrations=())
    with pytest.raises(CalibrationError, match=f"{engine.options} --threads 1"):
        load(road_copy.folder, **vars(engine), threads=1)
    calibrate(road_copy.folder, **vars(engine), threads=1, n=50, per_corruption=False)
    assert evaluate(road_copy.folder, threads=1, n=20).engine == engine


def test_auto_takes_the_fastest_engine_that_is_not_too_wide(tiny_copy):
    entries = tuple(
        entry.model_copy(update={"relative_width": 1.04}) for entry in tiny_copy.manifest.calibrations
    )
    bundle = tiny_copy.updated({}, calibrations=entries)
    fastest, second, *_ = (engine for engine in matching() if engine.calibration(bundle.manifest))
    assert load(bundle.folder).engine == fastest
    altered(bundle, fastest.backend, fastest.precision, lambda entry: {"relative_width": 1.06})
    assert load(bundle.folder).engine == second
    assert load(bundle.folder, backend=fastest.backend, precision=fastest.precision).engine == fastest


def test_nothing_uncalibrated_is_served(road_copy):
    road_copy.updated({}, calibrations=())
    with pytest.raises(CalibrationError, match="semint calibrate"):
        load(road_copy.folder)


@pytest.mark.parametrize("missing", ["openvino", "onnxruntime"])
def test_one_engine_is_enough(monkeypatch, missing):
    if Engine("openvino", "fp32").obstacle():
        pytest.skip("only one CPU engine is installed")
    monkeypatch.setitem(sys.modules, f"semint.runtime.backends.{missing}", None)
    assert load("road").backend != missing
    with pytest.raises(EngineError, match=f"pip install {missing}"):
        load("road", backend=missing)


@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_a_gpu_request_never_runs_on_the_cpu(backend):
    with pytest.raises((EngineError, CalibrationError)):
        load("road", backend=backend)


def test_the_cuda_providers_silent_fallback_is_caught():
    from types import SimpleNamespace

    from semint.runtime.backends.gpu import cuda

    if Engine("cuda", "fp32").obstacle() is None:
        pytest.skip("CUDA works here")
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"), pytest.raises(EngineError):
        cuda.SessionBinding(ROAD.read("head.onnx"), {}, {}, SimpleNamespace(device=0), 0, {}, {})


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "gpu"},
        {"precision": "int4"},
        {"backend": "onnxruntime", "precision": "bf16"},
        {"threads": 0},
    ],
)
def test_impossible_requests(options):
    with pytest.raises(InputError):
        load("road", **options)


@given(st.integers(0, 10_000), st.sampled_from(["multiplicative", "additive"]))
def test_padding_covers_whatever_the_probes_let_through(seed, scaling):
    rng, factors = (
        np.random.default_rng(seed),
        [f.model_copy(update={"limits": (None, None)}) for f in ROAD.manifest.factors],
    )
    recorded = np.sort(rng.normal(size=(3, 1, 6)), 0).astype(np.float32)
    widen = Widener(1.0 if scaling == "multiplicative" else 0.0, Promise(scaling=scaling), factors)
    width = recorded[2] - recorded[0]
    for share, agrees in ((0.98, True), (1.1, False)):
        moved = (recorded + rng.choice([-1, 1], (1, 6)) * share * TOLERANCE * width).astype(np.float32)
        assert widen.agree(moved, recorded) == agrees
        lower, upper = widen(moved)
        assert np.all((lower <= recorded[0]) & (upper >= recorded[2])) == agrees


def test_a_local_bundle_named_like_a_built_in_is_the_one_loaded(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "road").mkdir()
    assert Bundle.open("road").built_in  # a folder of that name that is no bundle
    tiny.copied(tmp_path / "road")
    assert load("road").names == tiny.manifest.names
