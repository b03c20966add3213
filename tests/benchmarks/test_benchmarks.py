"""The harness's bookkeeping. No test asserts a time."""

import json

import numpy as np
import pytest
from side_bundle import side_bundle

from semint.benchmarks import bench, jobs, random_bundle, timing, verify
from semint.benchmarks.experiments import Study
from semint.benchmarks.timing import Timing, interleave
from semint.calibration import sample
from semint.runtime import load


def test_percentiles_and_instability():
    steady = Timing.of([[0.001] * 49 + [0.002], [0.001] * 49 + [0.009]])
    assert steady == Timing(100, 1.0, 1.0, 9.0, 9.0, False)
    assert Timing.of([[0.001], [0.0013]]).unstable


def test_contenders_alternate_and_a_camera_is_paced(monkeypatch):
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


def test_the_command_times_frames_and_boxes(cli, tiny):
    options = "--backend", "onnxruntime", "--precision", "fp32", "--seconds", 0.01, "-n", 20
    status, out, _ = cli(
        "bench", tiny.folder, *options, "--frame", "320x240", "--layout", "NV12", "--boxes", 3
    )
    assert status == 0 and "320x240 nv12, 3 boxes" in out and "predict_regions" in out
    for wrong, cause in (
        ("--boxes=1001", "1 to 1000"),
        ("--layout=yuv", "unknown layout"),
        ("--frame=99999x99999", "limit"),
    ):
        status, _, error = cli("bench", tiny.folder, *options, wrong)
        assert status and cause in error


def test_bench_and_verify_serve_a_bundle_of_boxes_and_side_inputs(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("semint.benchmarks.contenders._eager", lambda *_: np.asarray)
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    bundle = side_bundle(tmp_path / "side", needs_box=True)
    sample("road", 60, tmp_path / "data", corruptions=["clean"])
    table = tmp_path / "data" / "truth.csv"
    header, *rows = table.read_text().splitlines()
    lines = [f"{header},xmin,ymin,xmax,ymax,speed,tilt", *(f"{row},0,0,128,128,0,0" for row in rows)]
    table.write_text("\n".join(lines))
    options = bundle.folder, "--backend", "onnxruntime", "--data", tmp_path / "data", "--json"

    status, out, error = cli("bench", *options, "--seconds", 0.01, "--fps", 1000, "--baselines")
    assert status == 0, error
    report = json.loads(out)
    assert report["frame"] == {"width": 1920, "height": 1080, "layout": "rgb", "boxes": 1}
    assert report["intervals"]["halvings + stock ONNX Runtime"]["baseline"]
    assert report["intervals"]["onnxruntime fp32"]["rows"] > 50

    _, out, _ = cli("verify", *options, "--budget-ms", 1e6, "--clip-frames", 2)
    passed = {check["name"].split()[0]: check["passed"] for check in json.loads(out)["checks"]}
    assert passed["quantiles'"] and passed["p99"]


def test_each_job_is_timed_at_two_sizes(monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(jobs, "_PHOTOS", ((64, 48), (128, 96)))
    monkeypatch.setattr(jobs, "_VIDEO", (64, 48))
    monkeypatch.setattr(jobs, "_SCALES", (1, 2))
    with load("road", backend="onnxruntime") as model:
        found = jobs.time_jobs(model, 0.001)
    names = [line["job"] for line in found]
    assert names[::2] == names[1::2]
    assert {"predict_regions", "online apply and update", "semint predict, 720p video"} <= set(names)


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
    assert random_bundle("clevr", tmp_path / "clevr").manifest.generator.styles == 204
    assert load(tmp_path / "clevr").predict(np.zeros((128, 128, 3), np.uint8)).point.shape == (34,)
