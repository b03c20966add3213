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

from semint.export import freeze
from semint.export.editing import open_session
from semint.export.frozen import graph
from semint.export.lint import lint
from semint.runtime import EngineError, InputError, load
from semint.runtime.backends.engines import Engine
from semint.runtime.bundle.folder import Bundle
from semint.runtime.bundle.manifest import Preprocessing
from semint.runtime.guarantee.calibrated import Calibrated
from semint.runtime.guarantee.intervals import TOLERANCE
from semint.runtime.inputs.preprocess import prepare

ROOT = Path(__file__).parents[2]
SIZES = [(128, 128), (1920, 1080)]


@pytest.fixture(scope="module")
def exact():
    with load("road", backend="onnxruntime", precision="fp32") as model:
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


def assert_same(found, results):
    """`found` has a frozen file's outputs by name."""
    for i, result in enumerate(results):
        given = np.stack([found[name][i] for name in graph.ENDS])
        np.testing.assert_allclose(given, ends(result), rtol=2e-5, atol=2e-4)
        assert found["in_domain"][i] == result.in_domain
        for name in ("lower_open", "upper_open"):
            assert found[name][i].tolist() == [getattr(interval, name) for interval in result.intervals()]


def run(model, frames):
    session = open_session(model)
    return dict(
        zip(
            [output.name for output in session.get_outputs()],
            session.run(None, {"image": frames}),
            strict=True,
        )
    )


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


@pytest.mark.parametrize("fit", ["crop", "stretch"])
@pytest.mark.parametrize("frame", [(1080, 1920), (481, 643), (900, 131), (20, 30), (48, 64), (96, 128)])
def test_the_resize_is_the_runtimes_to_the_last_bit(fit, frame):
    rules = Preprocessing(width=64, height=48, mask=False, fit=fit)
    empty = onnx.helper.make_model(onnx.GraphProto(), opset_imports=[onnx.helper.make_opsetid("", 18)])
    editor = graph.Editor(empty, "test")
    resized = graph._resized(editor, editor.add("Cast", "image", to=1), rules, *frame)
    model = editor.finish({"image": (2, ["n", *frame, 3])}, {resized: (1, None)})
    frames = np.random.default_rng(1).integers(0, 256, (2, *frame, 3), np.uint8)
    np.testing.assert_array_equal(run(model, frames)[resized], [prepare(rules, frame) for frame in frames])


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
    found = run(graph.frozen_graph(encoder, manifest.preprocessing, calibrated, 128, 128, TOLERANCE), frames)
    assert_same(found, [calibrated.result(row, None) for row in raw])
    assert found["upper_open"].any() and not found["lower_open"].all()


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_int8_freezes_with_its_own_calibration(backend, tiny, tmp_path):
    """int8 magnifies one pixel that rounds the other way, so `freeze`'s own check is a strict one here."""
    if Engine(backend, "int8").obstacle():
        pytest.skip(f"{backend} does not run here")
    frozen = freeze(tiny.folder, tmp_path / "m.onnx", frame=(200, 120), backend=backend, precision="int8")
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
    monkeypatch.setattr(graph, "FLOOR", 0.1)
    with pytest.raises(EngineError, match="does not reproduce"):
        freeze("road", tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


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


def test_tensorrt_builds_it(frozen):
    pytest.importorskip("tensorrt_rtx")
    from semint.runtime.backends.gpu.plans import build_plan

    lint("the frozen model", onnx.load(frozen.model))
    shape = (frozen.frame[1], frozen.frame[0], 3)
    profile = {"image": ((1, *shape), (1, *shape), (2, *shape))}
    assert len(build_plan("road.onnx", frozen.model.read_bytes(), [profile])) > 100_000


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


def test_the_cpp_example_matches_predict(program, frozen, exact, scenes, tmp_path):
    frames = camera_frames(scenes, frozen.frame)
    frames.tofile(tmp_path / "frames.rgb")
    done = program(frozen.model, tmp_path / "frames.rgb")
    assert done.returncode == 0, done.stderr
    head, *printed, noise = re.split(r"frame \d+\n", done.stdout)
    assert "probes reproduced" in head and exact.guarantee in head and "OUT OF DOMAIN" in noise
    for text, frame in zip(printed, frames[:-1], strict=True):
        lines = re.findall(r"(\w+): (\S+) (.*), from (\S+)( \(open\))? to (\S+)( \(open\))?", text)
        for line, factor, interval in zip(
            lines, exact.factors, exact.predict(frame).intervals(), strict=True
        ):
            name, point, unit, lower, lower_open, upper, upper_open = line
            assert (name, unit) == (factor.name, factor.unit)
            assert (bool(lower_open), bool(upper_open)) == (interval.lower_open, interval.upper_open)
            slack = TOLERANCE * (interval.upper - interval.lower)
            assert tuple(map(float, (lower, point, upper))) == pytest.approx(interval, abs=slack)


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
