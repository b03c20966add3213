"""What the built-in bundle is said to do."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from foreign_pictures import blobs
from PIL import Image, ImageOps

from semint.calibration import evaluate
from semint.calibration.scoring.measures import psnr
from semint.data.degrade.corruptions import Corruption
from semint.data.generated import generate
from semint.data.samples import Purpose, Sample, degraded
from semint.runtime import Interval
from semint.runtime.backends.engines import Engine
from semint.runtime.bundle.folder import Bundle
from semint.runtime.bundle.graphs import run_many
from semint.runtime.bundle.promise import CAMERA
from semint.training.networks.stylegan import to_pixels
from semint.training.scenes.road import ROAD

BUNDLE = Bundle.open("road")


@pytest.fixture(scope="module")
def found():
    return evaluate("road", n=1500, seed=11)


@pytest.fixture(scope="module")
def rendered():
    """z, the renderer's pictures for it, and their true factors."""
    z = torch.randn(300, 8, generator=torch.Generator().manual_seed(0))
    w = torch.erf(z / 2**0.5)
    pictures = torch.cat([to_pixels(ROAD.render(part)) for part in w.split(8)])
    return z.numpy(), pictures.numpy(), ROAD.values(w)[:, :6].numpy()


def corrupted(pictures, names):
    clean = [Sample(picture, np.zeros(6), "clean") for picture in pictures]
    return degraded(clean, [Corruption.named(name) for name in names], (), True, np.random.default_rng(0))


def test_the_strong_promise_holds_and_is_not_loose(found):
    promise = BUNDLE.manifest.promise
    assert (promise.control, promise.per_corruption, promise.camera) == ("factor", True, CAMERA)
    checks = found.checks()
    assert len(checks) == 61
    assert [check for check in checks if not check.passed] == []
    assert found.overall.risk > 0.035
    assert found.overall.width < 0.29
    assert found.flagged <= 0.02


def test_intervals_adapt(found):
    widths = found.by_corruption()
    assert widths["down32"].width > 2.5 * widths["clean"].width
    assert max(score.width for score in found.by_factor("clean").values()) < 0.15


def test_low_precision_costs_under_five_percent():
    exact, narrow = (evaluate("road", precision=each, n=200, domain_check=False) for each in ("fp32", "int8"))
    assert narrow.engine.precision == "int8"
    assert narrow.overall.width < 1.05 * exact.overall.width


def test_the_generator_matches_the_renderer(rendered):
    sampler, generator = (
        Engine("onnxruntime", "fp32").open(BUNDLE, role) for role in ("sampler", "generator")
    )
    assert psnr(run_many(generator, run_many(sampler, rendered[0][:100])), rendered[1][:100]) > 35


def test_risk_on_the_renderers_own_pictures(model, rendered):
    rng = np.random.default_rng(0)
    (_, pictures, truth) = rendered
    names = rng.choice(BUNDLE.manifest.corruptions, len(pictures))
    results = [model.predict(sample.pixels, sample.mask) for sample in corrupted(pictures, names)]
    missed = [(t < r.lower) | (t > r.upper) for t, r in zip(truth, results, strict=True) if r.in_domain]
    assert len(missed) > 0.97 * len(results)
    assert np.mean(missed) < 0.1


def test_a_factors_two_ends_differ_in_it_and_in_no_other(model, scenes):
    """Each end's picture is read back by the encoder."""
    ranges = np.array([factor.range for factor in model.factors])
    moves = []
    for scene in scenes[:8]:
        result = model.predict(corrupted([scene.pixels], ["down32"])[0].pixels)
        pictures = [model.render(result, name) for name in model.names]
        read = np.array([model.predict(p.upper).point - model.predict(p.lower).point for p in pictures])
        moves.append((read - np.diag(result.upper - result.lower)) / ranges)
    assert np.abs(moves).mean(0).max() < 0.06


CHANGES = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "camera_changes.py"))["COVERED"]


@pytest.fixture(scope="module")
def plain():
    return list(generate(BUNDLE, 60, 5, Purpose.SAMPLE, ["clean"], camera=()))


@pytest.mark.parametrize("change", CHANGES)
def test_ordinary_camera_changes_are_covered(model, plain, change):
    """Made by other libraries. The limit is the documented 0.12, and the sampling error of 60 scenes."""
    results = model.predict_batch(CHANGES[change](Image.fromarray(scene.pixels)) for scene in plain)
    pairs = [(scene.truth, r) for scene, r in zip(plain, results, strict=True) if r.in_domain]
    assert len(pairs) >= 54
    assert np.mean([(truth < r.lower) | (truth > r.upper) for truth, r in pairs]) < 0.15


@pytest.mark.parametrize("change", [ImageOps.invert, ImageOps.flip, lambda picture: picture.rotate(180)])
def test_inverted_and_upside_down_pictures_are_flagged(model, rendered, change):
    """Under every corruption that leaves the whole picture."""
    names = [name for name in BUNDLE.manifest.corruptions if not Corruption.named(name).masks]
    samples = corrupted(rendered[1], np.resize(names, len(rendered[1])))
    results = model.predict_batch(change(Image.fromarray(sample.pixels)) for sample in samples)
    assert np.mean([result.in_domain for result in results]) <= 0.05


def test_blobs_are_flagged(model):
    results = model.predict_batch(blobs(np.random.default_rng(0), 200))
    assert np.mean([result.in_domain for result in results]) <= 0.05


def test_a_vehicle_nearer_than_any_known_gets_an_open_end(model):
    values = ROAD.values(torch.rand(24, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1)
    for distance, is_open in ((5, True), (9, False)):
        values[:, 1] = distance
        results = model.predict_batch(to_pixels(ROAD.draw(values) * 2 - 1).numpy())
        ends = [result["distance"] for result in results if result.in_domain]
        assert {(end.lower_open, end.lower < 6, end.upper_open) for end in ends} == {
            (is_open, is_open, False)
        }


def test_an_end_at_a_physical_limit_is_cut_and_closed(model, scenes):
    mask = np.ones((128, 128), bool)
    mask[:6] = False  # only sky is left
    result = model.predict(scenes[0].pixels, mask)
    brake = model.factors[5]
    assert brake.limits == (0, 100)
    assert 0 <= result["brake"].lower < result["brake"].upper <= 100
    assert not Interval.of(brake, 0, 50, 100).lower_open
