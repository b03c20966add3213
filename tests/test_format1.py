"""Bundles and runs that the release of format 1 wrote open whole, and give its numbers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ends
from PIL import Image

from semint.benchmarks import verify
from semint.calibration import calibrate
from semint.export import export
from semint.runtime import load
from semint.runtime.bundle.graphs import OutputLayout, run_many
from semint.training import open_run, train

OLD = Path(__file__).with_name("data") / "format1"
EXPECTED = np.load(OLD / "expected.npz")
ONE = {"backend": "onnxruntime", "precision": "fp32"}


def test_a_bundle_gives_the_same_numbers_pictures_and_promise():
    model = load(OLD / "bundle", **ONE)
    results = [model.predict(Image.fromarray(image)) for image in EXPECTED["images"]]
    np.testing.assert_allclose([ends(result) for result in results], EXPECTED["ends"], rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose([result.p_value for result in results], EXPECTED["p"], atol=0.005)
    assert np.abs(np.stack(model.render(results[0], "colour")) - EXPECTED["pictures"].astype(int)).max() <= 1
    assert model.guarantee == EXPECTED["guarantee"]
    assert (results[0]["colour"].lower, results[0]["colour"].lower_open) == (0, True)


def test_a_bundle_keeps_its_own_mix_and_can_be_calibrated_again(tmp_path):
    assert all(check.passed for check in verify(OLD / "bundle", n=300, budget_ms=1e6, seconds=0.01)[1])
    manifest = calibrate(OLD / "bundle", out=tmp_path / "new", n=100, **ONE).manifest
    assert (manifest.format, manifest.promise.camera, len(manifest.calibrations)) == (3, (), 2)
    assert load(tmp_path / "new", backend="openvino").names == ("colour", "shape")


def test_a_run_exports_the_same_encoder(tmp_path):
    old = load(OLD / "bundle", **ONE)
    new = export(OLD / "run", tmp_path / "bundle", precisions=["fp32"], n=50)
    found, expected = (
        run_many(old.engine.open(b, "encoder"), old.bundle.probes()) for b in (new, old.bundle)
    )
    assert OutputLayout.of(new.manifest).width == expected.shape[1]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)
    assert new.manifest.factors == old.factors


@pytest.mark.parametrize("by", ["its configuration", "its folder"])
def test_an_unfinished_run_resumes(tmp_path, caplog, by):
    run = shutil.copytree(OLD / "run", tmp_path / "run", ignore=shutil.ignore_patterns("encoder.safetensors"))
    with caplog.at_level("INFO", "semint"):
        assert train(OLD / "run.toml" if by == "its configuration" else run, run)
    assert "resuming at step 20" in caplog.text
    trained = open_run(run)
    assert trained.config.camera == ()
    assert torch.equal(trained.generator.const, open_run(OLD / "run").generator.const)
