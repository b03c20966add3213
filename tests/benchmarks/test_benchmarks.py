"""The harness's bookkeeping. No test asserts a time."""

import json
from contextlib import closing

import numpy as np
import pytest

from semint.benchmarks import baselines, bench, random_bundle, timing, verify
from semint.benchmarks.contenders import interval_baselines
from semint.benchmarks.experiments import Study
from semint.benchmarks.stock import opencv_feed
from semint.benchmarks.timing import Timing, interleave
from semint.benchmarks.workload import Workload
from semint.calibration import sample
from semint.runtime import load
from semint.runtime.bundle.graphs import run_many


def test_percentiles_and_instability():
    steady = Timing.of([[0.001] * 49 + [0.002], [0.001] * 49 + [0.009]])
    assert steady == Timing(100, 1.0, 1.0, 9.0, 9.0, False)
    assert Timing.of([[0.001], [0.0013]]).unstable


def test_contenders_take_turns_and_a_camera_is_paced(monkeypatch):
    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    clock, order = Clock(), []
    monkeypatch.setattr(timing, "time", clock)
    contenders = {
        name: lambda i, name=name, cost=cost: (order.append(name), clock.sleep(cost))
        for name, cost in (("a", 0.002), ("b", 0.005))
    }
    found = interleave(contenders, 8, fps=10)
    assert [(t.count, round(t.p50, 6)) for t in found.values()] == [(80, 2), (80, 5)]
    assert "".join(order).count("ab") > 8


def test_bench_reports_every_engine_with_its_risk(tiny, tmp_path):
    from semint.benchmarks.plot import latency_chart

    report = json.loads(json.dumps(bench(tiny.folder, backend="onnxruntime", seconds=0.02, n=200)))
    assert set(report["intervals"]) == {"onnxruntime int8", "onnxruntime fp32"}
    for line in report["intervals"].values():
        assert 0 < line["p50"] <= line["p90"] <= line["p99"] <= line["max"]
        assert 0.03 < line["risk"] < 0.17
        assert line.keys() >= {"width", "load_ms", "first_call_ms", "peak_mb", "count"}
    assert list(report["stages"]) == ["preprocess", "engine", "intervals", "predict", "panel"]
    assert len(latency_chart(report).axes) == 2


@pytest.mark.parametrize(("layout", "boxes"), [("bgr", 0), ("rgb", 5), ("nv12", 0)])
def test_baselines_do_the_same_work(tiny, monkeypatch, layout, boxes):
    import torch

    def no_compiler(module):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", no_compiler)
    work, skipped = Workload.of(tiny, (640, 480), layout, boxes), {}
    ramp = np.add.outer(np.linspace(0, 30, len(work.image(1))), np.linspace(0, 30, 640)) + 90
    work.image(1)[...] = ramp if layout == "nv12" else ramp[..., None] * (0.5, 1, 1.5)
    with load(tiny.folder, precision="fp32") as model:
        calls, results = interval_baselines(model, work, skipped), work.on(model)(1)
        frames = np.stack([result.frame for result in (results if boxes else [results])])
        resized = opencv_feed(tiny.manifest.preprocessing, work, model.threads)(1)
        assert np.abs(resized.astype(int) - frames).max() <= 3
        with closing(model.engine.open(tiny, "encoder")) as runner:
            np.testing.assert_allclose(
                calls["OpenCV + stock ONNX Runtime"](1), run_many(runner, resized), atol=1e-3
            )
    assert skipped["OpenCV + torch.compile"] == "no compiler"
    assert len({call(1).shape for call in calls.values()}) == 1
    monkeypatch.setattr(
        baselines, "in_torch", lambda *_: np.asarray
    )  # the network's input is then the result
    assert np.abs(baselines.all_in_torch(tiny.manifest, work, False, 1)(1) - frames).max() <= 3


def test_the_command_times_frames_and_boxes(cli, tiny):
    options = "--backend", "onnxruntime", "--precision", "fp32", "--seconds", 0.01, "-n", 20
    status, out, _ = cli(
        "bench", tiny.folder, *options, "--frame", "320x240", "--layout", "NV12", "--boxes", 3
    )
    assert status == 0 and "320x240 nv12, 3 boxes" in out and "predict_regions" in out
    for wrong, cause in (
        ("--boxes=3", "frame size"),
        ("--layout=yuv", "unknown layout"),
        ("--frame=99999x99999", "limit"),
    ):
        status, _, error = cli("bench", tiny.folder, *options, wrong)
        assert status and cause in error


def test_verify_passes_a_sound_bundle_and_fails_each_fault(tiny_copy):
    def failed(**options):
        _, checks = verify(
            tiny_copy.folder,
            backend="onnxruntime",
            precision="fp32",
            n=400,
            seconds=0.02,
            **{"budget_ms": 1e6} | options,
        )
        return [check.name.split()[0] for check in checks if not check.passed]

    assert failed() == []
    assert failed(budget_ms=0) == ["p99"]
    narrowed = [entry.model_copy(update={"lam": entry.lam / 2}) for entry in tiny_copy.manifest.calibrations]
    tiny_copy.updated({}, calibrations=tuple(narrowed))
    assert failed() == ["held-out"]


def test_experiments_give_their_tables(tiny, tmp_path):
    sample(tiny.folder, 200, tmp_path / "data")
    study = Study(tmp_path, str(tiny.folder), tmp_path / "data", n=200)
    risk = study.run("risk")
    assert [row[0] for row in risk[1:]] == ["super-resolution", "inpainting"]
    assert all(
        0.02 < float(row[2]) < 0.11 for row in (*risk[1:], *(row[1:] for row in study.run("real")[1:3]))
    )
    assert [row[0] for row in study.run("size")[1:]] == list(tiny.manifest.corruptions)
    assert (tmp_path / "risk-inpainting.png").exists()


@pytest.mark.large
def test_experiments_train_their_own_encoders_on_one_generator(tmp_path):
    study = Study(tmp_path, n=100, settings=["generator.steps=2", "encoder.steps=2", "encoder.lpips=0"])
    _, eager, recipe, fast = study.run("fast")
    assert [row[0].partition(",")[0] for row in (eager, recipe, fast)] == ["ResNet-18", "ResNet-18", "fast"]
    first, second = ((tmp_path / run / "generator.safetensors").read_bytes() for run in ("clevr", "fast"))
    assert first == second


@pytest.mark.large
def test_random_bundle_has_the_papers_sizes(tmp_path):
    assert random_bundle("clevr", tmp_path / "clevr").manifest.sizes.styles == 204
    assert load(tmp_path / "clevr").predict(np.zeros((128, 128, 3), np.uint8)).point.shape == (34,)
