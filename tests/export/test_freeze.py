"""A frozen file gives what `predict` does: under plain ONNX Runtime, and in the C++ example."""

import json
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import ends, python
from PIL import Image
from side_bundle import side_bundle

from semint.export import freeze
from semint.export.editing import open_session
from semint.export.frozen import boxes, calibration, graph
from semint.export.frozen.probes import _in_layout
from semint.export.frozen.resize import Camera
from semint.export.lint import lint
from semint.runtime import EngineError, InputError, load
from semint.runtime.backends.engines import Engine
from semint.runtime.bundle.folder import Bundle
from semint.runtime.guarantee.calibrated import Calibrated
from semint.runtime.guarantee.domain import Detector, Penalty
from semint.runtime.guarantee.intervals import TOLERANCE
from semint.runtime.inputs.preprocess import prepare

ROOT = Path(__file__).parents[2]
SIZES = [(128, 128), (1920, 1080)]
ONNXRUNTIME = {"backend": "onnxruntime", "precision": "fp32"}
BOXES = np.float32([(140, 0, 360, 360), (150.4, -9.5, 333.3, 400), (140, 0, 360, 360), (600, 20, 90, 31)])
SIDE = np.float32([(3, 0.5), (14.9, -1), (15.1, 0), (0, 0)])  # a speed of up to 15 is allowed


@pytest.fixture(scope="module")
def exact():
    with load("road", **ONNXRUNTIME) as model:
        yield model


@pytest.fixture(scope="module", params=SIZES, ids=str)
def frozen(request, tmp_path_factory):
    frame = None if request.param == SIZES[0] else request.param
    return freeze("road", tmp_path_factory.mktemp("frozen") / "road.onnx", frame=frame)


def camera_frames(scenes, size, count=4):
    """Scenes in the middle of grainy frames, and then pure noise."""
    width, height = size
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (count + 1, height, width, 3), np.uint8)
    for frame, scene in zip(frames[:count], scenes, strict=False):
        middle = frame[:, (width - height) // 2 :][:, :height]
        enlarged = np.asarray(Image.fromarray(scene.pixels).resize((height, height)))
        middle[...] = np.minimum(enlarged, 254) + middle % 2
    return frames


def assert_same(found, results, tolerance=TOLERANCE):
    """`found` has a frozen file's outputs by name."""
    for i, result in enumerate(results):
        given = np.stack([found[name][i] for name in graph.ENDS])
        width = np.nan_to_num(result.upper - result.lower, posinf=1)
        assert np.isclose(given, ends(result), rtol=2e-5, atol=2e-4 + tolerance * width).all()
        assert found["in_domain"][i] == result.in_domain
        for name in ("lower_open", "upper_open"):
            assert found[name][i].tolist() == [getattr(interval, name) for interval in result.intervals()]


def run(model, image, **others):
    session = open_session(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"image": image, **others}), strict=True))


def test_plain_onnxruntime_matches_predict(frozen, exact, scenes, tmp_path):
    frames = camera_frames(scenes, frozen.frame)
    np.save(tmp_path / "frames.npy", frames)
    code = """
        import json, sys
        sys.modules["semint"] = sys.modules["onnx"] = None
        import numpy as np, onnxruntime
        session = onnxruntime.InferenceSession(sys.argv[1])
        outputs = session.run(None, {"image": np.load("frames.npy")})
        np.savez("found.npz", **{output.name: value for output, value in zip(session.get_outputs(), outputs)})
        print(json.dumps(session.get_modelmeta().custom_metadata_map))
    """
    metadata = json.loads(python(code, frozen.model, cwd=tmp_path).stdout)
    results = [exact.predict(frame) for frame in frames]
    assert_same(np.load(tmp_path / "found.npz"), results)
    assert [result.in_domain for result in results] == [True] * 4 + [False]
    assert metadata["semint.names"].split("\t") == list(exact.names)
    assert metadata["semint.units"].split("\t") == [factor.unit for factor in exact.factors]
    assert (metadata["semint.engine"], metadata["semint.guarantee"]) == ("onnxruntime fp32", exact.guarantee)
    assert json.loads(metadata["semint.promise"])["alpha"] == exact.promise.alpha
    onnx.checker.check_model(frozen.model, full_check=True)


def on_engine(frozen, inputs):
    """Each output by name, from the engine that the file was frozen for."""
    if frozen.engine.backend == "onnxruntime":
        return run(onnx.load(frozen.model), **inputs)
    import openvino

    compiled = openvino.Core().compile_model(frozen.model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return {output.any_name: value for output, value in compiled(inputs).items()}


def as_nv12(frame):
    return _in_layout(frame, "nv12").reshape(-1, frame.shape[1])


@pytest.fixture(scope="module")
def sided(tmp_path_factory):
    """Reads boxes, `speed` and `tilt`."""
    with load(side_bundle(tmp_path_factory.mktemp("sided"), needs_box=True).folder, **ONNXRUNTIME) as model:
        yield model


@pytest.fixture(scope="module", params=["onnxruntime", "openvino"])
def frozen_boxes(request, sided, tmp_path_factory):
    if Engine(request.param, "fp32").obstacle():
        pytest.skip(f"{request.param} does not run here")
    path = tmp_path_factory.mktemp("boxes") / "m.onnx"
    return freeze(
        sided.bundle.folder, path, frame=(640, 360), layout="nv12", boxes=True, backend=request.param
    )


def test_boxes_and_side_inputs_match_predict_regions(frozen_boxes, sided, scenes):
    frame = as_nv12(camera_frames(scenes, (640, 360))[0])
    results = sided.predict_regions(
        frame, BOXES, layout="nv12", inputs={"speed": SIDE[:, 0], "tilt": SIDE[:, 1]}
    )
    assert_same(on_engine(frozen_boxes, {"image": frame[None], "boxes": BOXES, "inputs": SIDE}), results)
    assert [result.in_domain for result in results[:3]] == [True, True, False]


def test_what_python_refuses_is_out_of_domain_and_harms_no_other_row(frozen_boxes, scenes):
    frame = as_nv12(camera_frames(scenes, (640, 360))[0])
    rows = np.tile(np.concatenate([BOXES[0], SIDE[0]]), (8, 1))
    rows[np.arange(1, 8), [0, 0, 2, 2, 3, 4, 5]] = np.nan, 640, 0, np.inf, -360, np.nan, -np.inf
    inputs = {"image": frame[None], "boxes": rows[:, :4].copy(), "inputs": rows[:, 4:].copy()}
    found = on_engine(frozen_boxes, inputs)
    assert found["in_domain"].tolist() == [True] + [False] * 7
    assert all(np.isfinite(found[name]).all() for name in graph.ENDS)


def test_no_boxes_give_no_rows(frozen_boxes):
    inputs = {"image": np.zeros((1, 540, 640), np.uint8), "boxes": BOXES[:0], "inputs": SIDE[:0]}
    assert [len(rows) for rows in on_engine(frozen_boxes, inputs).values()] == [0] * 6


@pytest.mark.parametrize("reads_boxes", [False, True])
def test_whole_frames_take_side_inputs(reads_boxes, scenes, tmp_path):
    bundle = side_bundle(tmp_path / "bundle", boxes=reads_boxes).folder
    frozen = freeze(bundle, tmp_path / "m.onnx", frame=(300, 200), layout="bgr")
    frames = camera_frames(scenes, frozen.frame)[:4, ..., ::-1].copy()
    with load(bundle, **ONNXRUNTIME) as model:
        results = model.predict_batch(frames, layout="bgr", inputs={"speed": SIDE[:, 0], "tilt": SIDE[:, 1]})
    assert_same(on_engine(frozen, {"image": frames, "inputs": SIDE}), results)
    assert {p.key: p.value for p in onnx.load(frozen.model).metadata_props}["semint.inputs"] == "speed\ttilt"


def test_options_that_cannot_work_are_refused(sided, cli, tmp_path):
    for bundle, options, cause in (
        (sided.bundle.folder, ["--frame", "640x360"], "--boxes"),
        (sided.bundle.folder, [], "--boxes"),
        ("road", ["--boxes"], "--frame"),
        ("road", ["--frame", "641x360", "--layout", "nv12"], "even"),
        ("road", ["--portable", "--precision", "int8"], "--backend tensorrt"),
        ("road", ["--layout", "bayer"], "unknown layout"),
    ):
        status, _, err = cli("freeze", bundle, "--out", tmp_path / "m.onnx", *options)
        assert status != 0 and cause in err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "promise",
    [
        {"sides": "lower"},
        {"scaling": "additive", "domain_check": False, "factor_sides": {"height": "upper"}},
        {"factors": ("distance", "brake")},
    ],
    ids=str,
)
def test_every_kind_of_promise(promise, exact, scenes):
    """Narrow known ranges and few physical limits, so that open, endless and cut ends all occur."""
    manifest = exact.bundle.manifest
    factors = [
        f.model_copy(
            update={
                "span": (f.span[0], f.span[1] - f.range / 2),
                "limits": (f.span[0] if i % 2 else None, None),
            }
        )
        for i, f in enumerate(manifest.factors)
    ]
    changes = {"factors": tuple(factors), "promise": manifest.promise.model_copy(update=promise)}
    bundle = Bundle(exact.bundle.folder, manifest.model_copy(update=changes))
    entry = {"lam": tuple(3.0 + i for i in range(len(bundle.manifest.names)))}
    entry |= {} if bundle.manifest.promise.domain_check else {"detector": None}
    calibrated = Calibrated(bundle, exact.calibration.model_copy(update=entry))
    encoder = onnx.load_from_string(bundle.read("encoder.fp32.onnx"))
    frames = camera_frames(scenes, SIZES[0], 12)
    raw = open_session(encoder).run(
        None, {"input": np.stack([prepare(manifest.preprocessing, f) for f in frames])}
    )[0]
    options = {"target": "onnxruntime", "exact": True, "tolerance": TOLERANCE}
    found = run(graph.frozen_graph(encoder, manifest, calibrated, Camera(128, 128), **options), frames)
    assert_same(found, [calibrated.result(row, None) for row in raw], tolerance=0)
    assert found["upper_open"].any() and not found["lower_open"].all()


def test_the_domain_penalty(exact, scenes):
    """Random terms, and a limit that half of the frames pass."""
    manifest = exact.bundle.manifest
    encoder = onnx.load_from_string(exact.bundle.read("encoder.fp32.onnx"))
    frames = camera_frames(scenes, SIZES[0], 15)
    pixels = np.stack([prepare(manifest.preprocessing, frame) for frame in frames])
    calibrated = Calibrated(exact.bundle, exact.calibration)
    summaries = open_session(encoder).run(None, {"input": pixels})[0][:, calibrated.layout.summary]
    rng = np.random.default_rng(0)
    plain = calibrated.detector
    penalty = Penalty(rng.normal(size=(plain.whitening.shape[1], 9)), rng.normal(size=9), rng.random(9) / 20)
    detector = calibrated.detector = Detector(plain.mean, plain.whitening, [np.ones(1)], penalty)
    detector.limit = np.median(detector.score(summaries))
    options = {"target": "onnxruntime", "exact": True, "tolerance": TOLERANCE}
    found = run(graph.frozen_graph(encoder, manifest, calibrated, Camera(128, 128), **options), frames)
    np.testing.assert_array_equal(found["in_domain"], detector.score(summaries) <= detector.limit)
    assert (found["in_domain"] != (detector.distance(summaries) <= detector.limit)).any()


@pytest.mark.parametrize("tolerance", [None, 0.05])
def test_log_widening(tolerance, road_copy, scenes, tmp_path):
    factors = [
        f.model_copy(update={"widening": "log"}) if f.name == "distance" else f
        for f in road_copy.manifest.factors
    ]
    bundle = road_copy.updated({}, factors=tuple(factors)).folder
    frames = camera_frames(scenes, SIZES[0])[:-1]
    found = run(onnx.load(freeze(bundle, tmp_path / "m.onnx", tolerance=tolerance).model), frames)
    with load(bundle, **ONNXRUNTIME) as model:
        results = model.predict_batch(frames)
        k = model.names.index("distance")
    served = np.log([result.upper[k] / result.lower[k] for result in results])
    padded = (1 + 2 * (tolerance or TOLERANCE)) / (1 + 2 * TOLERANCE)
    np.testing.assert_allclose(
        np.log(found["upper"][:, k] / found["lower"][:, k]), served * padded, rtol=1e-3
    )


@pytest.mark.parametrize("with_boxes", [False, True])
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_int8_freezes_with_its_own_calibration(backend, with_boxes, tiny, tmp_path):
    """int8 magnifies one pixel that rounds the other way, so `freeze`'s own check is a strict one here."""
    if Engine(backend, "int8").obstacle():
        pytest.skip(f"{backend} does not run here")
    options = {"frame": (200, 120), "boxes": with_boxes, "backend": backend, "precision": "int8"}
    frozen = freeze(tiny.folder, tmp_path / "m.onnx", **options)
    model = onnx.load(frozen.model)
    assert {p.key: p.value for p in model.metadata_props}["semint.engine"] == f"{backend} int8"
    assert "QuantizeLinear" in {node.op_type for node in model.graph.node}


def test_a_wider_tolerance_is_paid_for_in_width(exact, scenes, tmp_path):
    frames = camera_frames(scenes, SIZES[0])[:-1]
    usual, wide = (
        run(onnx.load(freeze("road", tmp_path / "m.onnx", tolerance=t).model), frames) for t in (None, 0.05)
    )
    ratios = (wide["upper"] - wide["lower"]) / (usual["upper"] - usual["lower"])
    assert np.median(ratios) == pytest.approx(1.1 / (1 + 2 * TOLERANCE), rel=1e-3)
    with pytest.raises(InputError, match="tolerance must be"):
        freeze("road", tmp_path / "m.onnx", tolerance=0.0)


def test_a_graph_that_strays_from_predict_is_never_written(monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "FLOOR", 0.1)
    with pytest.raises(EngineError, match="does not reproduce"):
        freeze("road", tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["cut_boxes", "shares_of"])
def test_the_probes_see_a_box_that_is_one_pixel_out(fault, sided, monkeypatch, tmp_path):
    def moved(editor, cut):
        return cut._replace(firsts=editor.add("Relu", editor.add("Sub", cut.firsts, 1.0)))

    faults = {
        "cut_boxes": lambda editor, *rest: moved(editor, boxes.cut_boxes(editor, *rest)),
        "shares_of": lambda editor, cut, camera: boxes.shares_of(editor, moved(editor, cut), camera),
    }
    monkeypatch.setattr(graph, fault, faults[fault])
    bundle = "road" if fault == "cut_boxes" else sided.bundle.folder
    with pytest.raises(EngineError, match="does not reproduce"):
        freeze(bundle, tmp_path / "m.onnx", frame=(240, 160), boxes=True)


def test_only_an_earlier_frozen_file_is_replaced(cli, tmp_path):
    (tmp_path / "mine.onnx").write_text("a model")
    with pytest.raises(InputError, match="not a frozen model"):
        freeze("road", tmp_path / "mine.onnx")
    for frame in ("640x480", "320X240"):
        status, out, err = cli("freeze", "road", "--out", tmp_path / "new" / "m.onnx", "--frame", frame)
        assert (status, "With probability" in out, frame.lower() in err) == (0, True, True)
    for frame, cause in (("0x5", "empty"), ("99999x99999", "over the limit"), ("big", "1920x1080")):
        status, _, err = cli("freeze", "road", "--out", tmp_path / "bad.onnx", "--frame", frame)
        assert status != 0 and cause in err


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"frame": (1920, 1080), "portable": True},
        {"frame": (640, 360), "layout": "nv12", "boxes": True, "portable": True},
    ],
    ids=["plain", "frames", "boxes"],
)
def test_tensorrt_builds_it(options, sided, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    from semint.runtime.backends.gpu.plans import build_plan

    frozen = freeze(sided.bundle.folder if "boxes" in options else "road", tmp_path / "m.onnx", **options)
    model = onnx.load(frozen.model)
    lint("the frozen model", model)
    profile = {
        value.name: [[axis.dim_value or n for axis in value.type.tensor_type.shape.dim] for n in (1, 2, 4)]
        for value in model.graph.input
    }
    assert len(build_plan("m.onnx", frozen.model.read_bytes(), [profile], quick=True)) > 100_000


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not (shutil.which("cmake") and shutil.which("c++") and (spec := find_spec("openvino"))):
        pytest.skip("the C++ example needs CMake, a compiler and OpenVINO")
    build = tmp_path_factory.mktemp("cpp")
    found = f"-DOpenVINO_DIR={Path(spec.origin).with_name('cmake')}"
    strict = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    for arguments in (["-S", ROOT / "examples" / "cpp", "-B", build, found, strict], ["--build", build]):
        subprocess.run(["cmake", *arguments], check=True)
    return lambda *arguments: subprocess.run(
        [build / "intervals", *arguments], capture_output=True, text=True
    )


def assert_printed(text, result):
    if not result.in_domain:
        assert "OUT OF DOMAIN" in text
        return
    lines = re.findall(r"(\w+): (\S+) (.*), from (\S+)( \(open\))? to (\S+)( \(open\))?", text)
    for line, factor, interval in zip(lines, result.factors, result.intervals(), strict=True):
        name, point, unit, lower, lower_open, upper, upper_open = line
        assert (name, unit) == (factor.name, factor.unit)
        assert (bool(lower_open), bool(upper_open)) == (interval.lower_open, interval.upper_open)
        slack = TOLERANCE * (interval.upper - interval.lower)
        assert tuple(map(float, (lower, point, upper))) == pytest.approx(interval, abs=slack)


def test_the_cpp_example_matches_predict(program, frozen, exact, scenes, tmp_path):
    frames = camera_frames(scenes, frozen.frame)
    frames.tofile(tmp_path / "frames.rgb")
    done = program(frozen.model, tmp_path / "frames.rgb")
    assert done.returncode == 0, done.stderr
    head, *printed = re.split(r"frame \d+\n", done.stdout)
    assert "probes reproduced" in head and exact.guarantee in head
    for text, frame in zip(printed, frames, strict=True):
        assert_printed(text, exact.predict(frame))


def test_the_cpp_example_takes_nv12_boxes_and_side_inputs(program, frozen_boxes, sided, scenes, tmp_path):
    frames = np.array([as_nv12(frame) for frame in camera_frames(scenes, (640, 360))[:3]])
    frames.tofile(tmp_path / "frames.nv12")
    rows = np.column_stack([SIDE[:, 1], [0, 0, 0, 2], BOXES, SIDE[:, 0]])
    header = "tilt,frame,box_left,box_top,box_width,box_height,speed"
    np.savetxt(tmp_path / "rows.csv", rows, delimiter=",", header=header, comments="")
    done = program(frozen_boxes.model, tmp_path / "frames.nv12", tmp_path / "rows.csv")
    assert done.returncode == 0, done.stderr
    assert re.findall(r"frame (\d), box (\d)", done.stdout) == [
        ("0", "0"),
        ("0", "1"),
        ("0", "2"),
        ("2", "0"),
    ]
    for text, (tilt, number, *box, speed) in zip(
        re.split(r"frame \d, .*\n", done.stdout)[1:], rows, strict=True
    ):
        inputs = {"speed": speed, "tilt": tilt}
        assert_printed(text, sided.predict(frames[int(number)], layout="nv12", region=box, inputs=inputs))
    assert "ROWS.csv" in program(frozen_boxes.model, tmp_path / "frames.nv12").stderr


def test_the_cpp_example_refuses_what_was_not_calibrated(program, exact, tmp_path):
    frozen = freeze("road", tmp_path / "m.onnx")
    model = onnx.load(frozen.model)
    weights = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 4)
    weights.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights) * np.float32(1.02), weights.name)
    )
    onnx.save(model, frozen.model)
    for path, cause in (
        (frozen.model, "not reproduced"),
        (exact.bundle.folder / "encoder.fp32.onnx", "not calibrated"),
    ):
        done = program(path)
        assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True)
