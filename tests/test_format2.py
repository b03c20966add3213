"""Bundles and runs that the release of format 2 wrote open whole, and give its numbers."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ends
from PIL import Image

from semint.calibration import calibrate, evaluate
from semint.data.ledger import Ledger
from semint.export import export
from semint.runtime import InputError, load
from semint.runtime.bundle.graphs import run_many
from semint.training import train

OLD = Path(__file__).with_name("data") / "format2"
EXPECTED = np.load(OLD / "expected.npz")
ONE = {"backend": "onnxruntime", "precision": "fp32"}


@pytest.fixture
def frames(tmp_path):
    return runpy.run_path(OLD / "scenes.py")["write"](tmp_path / "frames")


def test_a_bundle_gives_the_same_numbers_and_promise():
    model = load(OLD / "bundle", **ONE)
    results = [model.predict(image) for image in EXPECTED["images"]]
    np.testing.assert_allclose([ends(result) for result in results], EXPECTED["ends"], rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose([result.p_value for result in results], EXPECTED["p"], atol=0.005)
    assert model.guarantee.startswith(EXPECTED["guarantee"].item())


def test_a_bundle_knows_its_rows_and_keeps_their_roles(frames, tmp_path):
    found = evaluate(OLD / "bundle", data=frames, domain_check=False, **ONE)
    assert (found.seen, found.overall.risk) == (EXPECTED["seen"], EXPECTED["risk"])
    again = calibrate(OLD / "bundle", data=frames, out=tmp_path / "new", **ONE)
    assert again.manifest.format == 3
    assert Ledger.of(again) == Ledger.of(found.bundle)
    # Format 2 did not record its clips and roles, so its other engines' calibrations cannot be trusted to match.
    assert len(again.manifest.calibrations) == 1


def test_a_run_exports_the_same_encoder(frames, tmp_path):
    old = load(OLD / "bundle", **ONE)
    new = export(OLD / "run", tmp_path / "bundle", data=frames, precisions=["fp32"])
    found, expected = (
        run_many(old.engine.open(b, "encoder"), old.bundle.probes()) for b in (new, old.bundle)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)
    assert new.manifest.factors == old.factors
    assert Ledger.of(new) == Ledger.of(old.bundle)


def test_an_unfinished_run_resumes_on_the_same_pictures_alone(frames, tmp_path, caplog):
    run = shutil.copytree(OLD / "run", tmp_path / "run", ignore=shutil.ignore_patterns("encoder.safetensors"))
    changed = shutil.copytree(frames, tmp_path / "changed")
    Image.new("RGB", (32, 32)).save(changed / "0-0.bmp")
    with pytest.raises(InputError, match="have changed since"):
        train(run, run, data=changed)
    with caplog.at_level("INFO", "semint"):
        assert train(run, run, data=frames)
    assert "resuming at step 20" in caplog.text
