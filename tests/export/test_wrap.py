"""A user's model and folder become a bundle that keeps its promise, with no PyTorch."""

import json

import numpy as np
import onnx
import pytest
from helpers import python
from onnx import numpy_helper
from PIL import Image

from semint.calibration import build
from semint.data.dataset import Columns, Role
from semint.data.ledger import Ledger
from semint.data.sources import read_dataset
from semint.export import freeze, wrap
from semint.runtime import SemintError, load
from semint.runtime.bundle.folder import Bundle

QUICK = {"backend": "onnxruntime", "precision": "fp32", "without": ["all"]}


def scenes(count, seed):
    """Red shows the level, and green how noisy its label is."""
    rng = np.random.default_rng(seed)
    colours = rng.uniform(30, 225, (count, 3))
    pictures = (colours[:, None, None] + rng.normal(0, 4, (count, 12, 16, 3))).round().astype(np.uint8)
    return pictures, colours[:, 0] / 25.5 + rng.normal(size=count) * np.exp(colours[:, 1] / 60 - 3.5)


def save_model(path, offsets=(0,)):
    """Ten times the mean of red, plus each of `offsets`, from pixels of 0 to 1 in a fixed batch of one."""
    kernel = np.zeros((8, 8, 3, 3))
    kernel[..., 1, 1] = np.eye(8)
    first = kernel[:, :3].copy()
    first[3:, :, 1, 1] = np.random.default_rng(0).uniform(0, 0.3, (5, 3))
    weights = {
        "first": first,
        "next": kernel,
        "head": np.eye(8)[:, [0] * len(offsets)] * 10,
        "bias": np.array(offsets),
    }
    model = onnx.parser.parse_model(f"""
        <ir_version: 7, opset_import: ["": 13]>
        user (float[1,3,12,16] input) => (float[1,{len(offsets)}] output) <int64[2] flat = {{1, 8}}> {{
            a = Conv<pads=[1,1,1,1]>(input, first)  b = Relu(a)  c = Conv<pads=[1,1,1,1]>(b, next)  d = Relu(c)
            e = Conv<pads=[1,1,1,1]>(d, next)  f = GlobalAveragePool(e)  g = Reshape(f, flat)
            output = Gemm(g, head, bias)
        }}
    """)
    model.graph.initializer.extend(
        numpy_helper.from_array(w.astype("f4"), name) for name, w in weights.items()
    )
    onnx.save(model, path, save_as_external_data=True)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Training rows have labels with no noise, as if the model had learnt them by heart."""
    folder, lines = tmp_path_factory.mktemp("labelled"), ["file,level,split"]
    splits = ["train"] * 100 + ["tune"] * 200 + ["calibrate"] * 400 + ["test"] * 100
    for i, (picture, label, split) in enumerate(zip(*scenes(len(splits), 0), splits, strict=True)):
        Image.fromarray(picture).save(folder / f"{i}.png")
        lines.append(f"{i}.png,{picture[..., 0].mean() / 25.5 if split == 'train' else label},{split}")
    (folder / "truth.csv").write_text("\n".join(lines))
    save_model(folder / "user.onnx")
    return folder


@pytest.fixture(scope="module")
def wrapped(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("wrapped") / "bundle"
    code = """
        import sys
        sys.modules.update(torch=None, onnx_ir=None, onnxscript=None)
        from semint.cli import main
        main()
    """
    options = "--factor level --unit level=m --limits level=-20: --pixels 0-1"
    options += "".join(f" --without {part}" for part in ("exposure", "colour", "gamma", "haze", "occluders"))
    done = python(
        code, "wrap", folder / "user.onnx", "--data", folder, "--out", out, *options.split(), timeout=300
    )
    python(code, "freeze", out, "--out", out.with_name("frozen.onnx"), "--frame", "640x480")
    return Bundle.open(out), done


def served(bundle, **engine):
    """On fresh scenes: whether each in-domain one is missed, its width, and its picture."""
    pictures, labels = scenes(1500, 1)
    with load(bundle.folder, **engine) as model:
        results = model.predict_batch(pictures)
    kept = np.array([result.in_domain for result in results])
    lower, _, upper = np.array([result["level"] for result in results]).T
    assert kept.mean() > 0.95
    return ((labels < lower) | (labels > upper))[kept], (upper - lower)[kept], pictures[kept]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_promise_holds_with_widths_that_follow_the_noise(wrapped, precision):
    missed, widths, pictures = served(wrapped[0], precision=precision)
    green = pictures[..., 1].mean((1, 2))
    assert 0.02 < missed.mean() < 0.11
    assert widths[green > 180].mean() > 3 * widths[green < 80].mean()


def test_it_says_the_point_error_and_keeps_training_rows_out(wrapped, folder):
    bundle, done = wrapped
    name, unit, own, constant = done.stdout.splitlines()[1].split()
    assert (name, unit) == ("level", "m") and float(own) < 0.5 < 1.5 < float(constant)
    # These scenes are nearly blank, so the domain check is right to warn that it lets blank frames pass.
    assert all("domain check" in line for line in done.stderr.splitlines() if "warning" in line)
    ledger = Ledger.of(bundle)
    rows = read_dataset(folder, Columns.of(bundle.manifest), ledger).rows
    assert {ledger.role_of(row) for row in rows[:100]} == {Role.TRAIN}
    assert all(entry.n <= 400 for entry in bundle.manifest.calibrations)
    assert bundle.manifest.factors[0].limits == (-20, None)


def test_it_is_an_ordinary_bundle(wrapped, folder, cli):
    place = wrapped[0].folder
    assert "no generator" in cli("inspect", place)[1]
    assert json.loads(cli("predict", place, folder / "799.png", "--json")[1])["in_domain"]
    horizon = np.zeros((12, 16, 3), np.uint8)
    horizon[:6] = 255
    assert not load(place).predict(horizon).in_domain
    for command in (["evaluate"], ["verify", "--budget-ms", 1e6], ["bench", "--seconds", 0.01]):
        status, out, err = cli(command[0], place, "--data", folder, *command[1:])
        assert status == 0, out + err
    graphs = sorted(place.glob("encoder.*.onnx"))
    assert len(graphs) == 4
    for graph in graphs:
        assert {p.key: p.value for p in onnx.load(graph).metadata_props}["semint.calibrated"] == "false"


def test_tensorrt_builds_every_precision(wrapped):
    pytest.importorskip("tensorrt_rtx")
    from semint.runtime.backends.gpu.plans import build_plan

    for name in ("encoder.fp32.onnx", "encoder.fp16.onnx", "encoder.int8-symmetric.onnx"):
        assert build_plan(name, wrapped[0].read(name), [{"input": ((16, 12, 16, 3),) * 3}])


def test_it_deploys_and_freezes_on_the_fake_gpu(wrapped, folder, monkeypatch, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    import fake_tensorrt

    fake = fake_tensorrt.install(monkeypatch)
    deployed = build(wrapped[0].folder, tmp_path / "deployed", precision="fp16", data=folder)
    frozen = freeze(
        deployed.folder, tmp_path / "m.onnx", frame=(64, 48), backend="tensorrt", precision="fp16"
    )
    metadata = {p.key: p.value for p in onnx.load(frozen.model).metadata_props}
    assert (metadata["semint.engine"], metadata["semint.tolerance"]) == ("tensorrt fp16", "0.02")
    assert fake.cuda.leaks() == 0


@pytest.mark.parametrize("outputs", ["0,1,2", "0,2"])
def test_a_models_own_quantiles_are_refitted(outputs, folder, tmp_path):
    model = save_model(tmp_path / "m.onnx", (-0.02, 0, 0.02))
    made = wrap(
        model,
        tmp_path / "b",
        data=folder,
        factors=["level"],
        pixels="0-1",
        outputs=[outputs],
        alpha=0.2,
        **QUICK,
    )
    missed, widths, _ = served(made.bundle)
    assert 0.12 < missed.mean() < 0.22 and widths.mean() > 0.5
    assert 0.7 < np.ravel(made.bundle.manifest.calibrations[0].lam)[0] < 1.4


def test_quantiles_in_the_wrong_order_are_refused(folder, tmp_path):
    model = save_model(tmp_path / "m.onnx", (0, -0.02, 0.02))
    with pytest.raises(SemintError, match="mostly crossed"):
        wrap(model, tmp_path / "b", data=folder, factors=["level"], pixels="0-1", outputs=["0,1,2"], **QUICK)


def test_a_box_and_a_second_input_reach_the_intervals(tmp_path):
    """The model adds `speed` to what it reads from a crop, and is blind to the box's height, which matters."""
    rng = np.random.default_rng(0)
    model = onnx.load(save_model(tmp_path / "m.onnx"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("speed", onnx.TensorProto.FLOAT, [1, 1]))
    model.graph.node[-1].output[0] = "seen"
    model.graph.node.append(onnx.helper.make_node("Add", ["seen", "speed"], ["output"]))
    onnx.save(model, tmp_path / "second.onnx")

    def scene():
        picture = (rng.uniform(60, 200, 3) + rng.normal(0, 4, (64, 64, 3))).astype(np.uint8)
        box = [int(rng.integers(2, 12)), int(rng.integers(2, 12)), 30, int(rng.integers(10, 50))]
        return picture, box, rng.uniform(0, 5), 800 / box[3] * np.exp(rng.normal(0, 0.05))

    lines = ["file,box_left,box_top,box_width,box_height,speed,distance"]
    for i in range(400):
        picture, box, speed, distance = scene()
        Image.fromarray(picture).save(tmp_path / f"{i}.png")
        lines.append(",".join(map(str, [f"{i}.png", *box, speed, distance])))
    (tmp_path / "truth.csv").write_text("\n".join(lines))
    options = {"data": tmp_path, "factors": ["distance"], "pixels": "0-1", "unseen": True}
    with pytest.raises(SemintError, match="one --input NAME for each"):
        wrap(tmp_path / "second.onnx", tmp_path / "b", **options)
    bundle = wrap(
        tmp_path / "second.onnx", tmp_path / "b", inputs=["speed"], as_recorded=True, **options
    ).bundle
    assert bundle.manifest.factors[0].widening == "log" and len(list(bundle.folder.glob("encoder.*"))) == 4

    for precision in ("fp32", "int8"):
        with load(bundle.folder, precision=precision) as loaded:
            fresh = [scene() for _ in range(300)]
            results = [
                loaded.predict_regions(p, [box], inputs={"speed": speed})[0] for p, box, speed, _ in fresh
            ]
            picture, box, *_ = fresh[0]
            assert not loaded.predict_regions(picture, [box], inputs={"speed": -1e30})[0].in_domain
            with pytest.raises(SemintError, match="box"):
                loaded.predict(picture, inputs={"speed": 1})
        lower, _, upper = np.array([result["distance"] for result in results]).T
        truth = np.array([distance for *_, distance in fresh])
        assert ((truth < lower) | (truth > upper)).mean() < 0.15
        assert np.median(upper / lower) < 1.35  # the labels' noise alone gives 1.18


def test_wrong_preprocessing_shows_with_its_remedy(folder, tmp_path, caplog):
    made = wrap(
        folder / "user.onnx",
        tmp_path / "b",
        data=folder,
        factors=["level"],
        pixels="imagenet",
        channels="bgr",
        **QUICK,
    )
    assert made.errors[0].model > made.errors[0].constant
    assert "no better than by a constant" in caplog.text and "--pixels=0-1 --channels=rgb" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pixels": None}, "--pixels"),
        ({"factors": ["speed"]}, "speed"),
        ({"factors": ["level", "speed"]}, "--output"),
        ({"factors": ["file"]}, "is taken"),
        ({"units": {"speed": "m"}}, "not among the factors"),
        ({"limits": {"level": (5, 6)}}, "outside its limits"),
        ({"alpha": 0.001}, "too few"),
        ({"backend": "tensorrt"}, "semint build"),
        ({"model": "truth.csv"}, "as an ONNX model"),
        ({"model": "gone.onnx"}, "No such file"),
    ],
    ids=str,
)
def test_a_refusal_names_its_cause_and_leaves_nothing(options, cause, folder, tmp_path):
    options = {"factors": ["level"], "pixels": "0-1"} | options
    with pytest.raises(SemintError, match=cause):
        wrap(folder / options.pop("model", "user.onnx"), tmp_path / "b", data=folder, **options)
    assert not list(tmp_path.iterdir())
