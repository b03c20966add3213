"""The harness's bookkeeping. No test asserts a time."""

import json

import numpy as np
import pytest

from semint.benchmarks import bench, random_bundle, timing, verify
from semint.benchmarks.experiments import Study
from semint.benchmarks.timing import Timing, interleave
from semint.calibration import sample
from semint.runtime import load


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


def test_baselines_run_the_same_shapes(tiny, monkeypatch):
    import torch

    from semint.benchmarks.baselines import baseline_calls
    from semint.calibration.data.samples import Purpose, generate

    def no_compiler(module):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", no_compiler)
    skipped = {}
    encoders, pictures = baseline_calls(
        tiny.manifest, list(generate(tiny, 2, 0, Purpose.SAMPLE)), torch.get_num_threads(), False, skipped
    )
    assert skipped["torch.compile"] == "no compiler"
    np.testing.assert_allclose(encoders["eager PyTorch"](1), encoders["stock ONNX Runtime"](1)[0], atol=1e-3)
    assert pictures["eager PyTorch"](0).shape == (1, 32, 32, 3)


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
