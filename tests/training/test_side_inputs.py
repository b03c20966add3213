"""Boxes and a user's column as side inputs, with the default backbone's architecture."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from semint.calibration import evaluate
from semint.calibration.deploy import wanted_plans
from semint.export import export
from semint.runtime import InputError, load
from semint.runtime.backends.engines import matching
from semint.training import open_run, train
from semint.training.networks.sides import fit_linear

FRAME = np.random.default_rng(0).integers(0, 256, (60, 120, 3), np.uint8)


def write_boxes(folder, count, seed):
    """Boxes of noise. `distance` is 400 over a box's height, to 3%, and `reach` is linear in `speed`."""
    rng = np.random.default_rng(seed)
    folder.mkdir()
    lines = ["file,box_left,box_top,box_width,box_height,speed,distance,reach"]
    for number in range(count):
        Image.fromarray(rng.integers(0, 256, FRAME.shape, np.uint8)).save(folder / f"{number}.png")
        for height in rng.integers(5, 45, 2):
            speed = rng.uniform(-10, 30)
            box = f"{rng.integers(2, 60)},{rng.integers(2, 12)},{rng.integers(10, 50)},{height}"
            labels = f"{400 / height * np.exp(0.03 * rng.normal())},{3 * speed + rng.normal()}"
            lines.append(f"{number}.png,{box},{speed},{labels}")
    (folder / "truth.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, timm_folder):
    folder = tmp_path_factory.mktemp("sides")
    backbone = timm_folder("mobilenetv4_conv_small")
    run = train(
        write_boxes(folder / "boxes", 150, 0),
        folder / "run",
        ["encoder.steps=40", "encoder.batch=16", "encoder.size=32"],
        factors=["distance", "reach"],
        inputs=["speed"],
        backbone=backbone,
    )
    shutil.rmtree(backbone)  # a finished run needs nothing but itself
    return export(run, folder / "bundle")


def test_side_inputs_alone_give_narrow_intervals_from_few_rows(bundle, tmp_path):
    found = evaluate(bundle.folder, data=write_boxes(tmp_path / "fresh", 150, 1), precision="int8")
    lower, upper = found.widen(found.rows.quantiles)
    # 90% of the noise spans 10% of a distance, and 3.3 of reach. So few clips may double that.
    assert np.median((upper - lower)[:, 0] / found.rows.truth[:, 0]) < 0.25
    assert np.median((upper - lower)[:, 1]) < 8
    assert all(score.risk < 0.1 + 2 * score.error for score in found.by_factor().values())
    assert open_run(bundle.folder.with_name("run")).encoder.spec.logs == (True, False)


def test_a_whole_frame_is_refused_and_a_wild_input_is_flagged(bundle):
    with load(bundle.folder) as model:
        with pytest.raises(InputError, match="box"):
            model.predict(FRAME, inputs={"speed": 5})
        usual, wild = model.predict_regions(FRAME, [(20, 5, 30, 20)] * 2, inputs={"speed": [5, -1e30]})
    assert usual["distance"].point == pytest.approx(20, rel=0.1)
    assert not wild.in_domain
    assert np.isfinite(wild["reach"].point)


def test_the_encoder_builds_as_a_tensorrt_plan_in_every_precision(bundle):
    pytest.importorskip("tensorrt_rtx")
    from semint.runtime.backends.gpu.plans import build_plan, read_graph

    wanted = wanted_plans(bundle, matching("tensorrt"))
    for graph in ("encoder.fp32.onnx", "encoder.fp16.onnx", "encoder.int8-symmetric.onnx"):
        assert len(build_plan(graph, read_graph(bundle, graph), wanted[graph][:1])) > 1000


def test_the_picture_is_trusted_where_it_tells_what_the_inputs_do_not(tmp_path, write_squares):
    squares = write_squares(tmp_path / "squares", 250)
    settings = ["encoder.depth=10", "encoder.size=32", "encoder.batch=32", "encoder.steps=80"]
    encoder = open_run(train(squares, tmp_path / "run", settings, factors=["place"], inputs=["luck"])).encoder
    frames = torch.zeros(2, 32, 32, 4, dtype=torch.uint8)
    frames[0, 10:22, 2:12, :3] = 200
    frames[1, 10:22, 19:29, :3] = 200
    inputs = torch.zeros(2, 1)
    left, right = encoder.unwarped(encoder(frames, inputs).point, inputs)
    assert right - left > 17 / 2


def test_the_linear_fit_finds_where_errors_are_large_and_skips_missing_labels():
    rng = np.random.default_rng(0)
    terms = rng.uniform(-1, 1, (600, 2))
    labels = 5 * terms[:, 0] + np.exp(terms[:, 1]) * rng.normal(size=600)
    labels[::7] = np.nan
    fit = fit_linear(terms, labels, np.arange(600).astype(str))
    assert fit.weights[:, 0] == pytest.approx([5, 0], abs=0.4)
    assert fit.weights[1, 1] > 0.4 > 2 * abs(fit.weights[0, 1])
