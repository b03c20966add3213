"""What the built-in bundle is said to do."""

import numpy as np
import pytest
import torch

from semint.calibration import evaluate
from semint.calibration.data.corruptions import Corruption
from semint.calibration.scoring.measures import psnr
from semint.runtime.backends.engines import Engine
from semint.runtime.bundle.folder import Bundle
from semint.runtime.bundle.graphs import run_many
from semint.training.networks.stylegan import to_pixels
from semint.training.scenes.road import ROAD

BUNDLE = Bundle.open("road")


@pytest.fixture(scope="module")
def found():
    return evaluate("road", n=3000, seed=11)


@pytest.fixture(scope="module")
def rendered():
    """z, the renderer's pictures for it, and their true factors."""
    z = torch.randn(600, 8, generator=torch.Generator().manual_seed(0))
    w = torch.erf(z / 2**0.5)
    pictures = torch.cat([to_pixels(ROAD.render(part)) for part in w.split(8)])
    return z.numpy(), pictures.numpy(), ROAD.values(w)[:, :6].numpy()


def test_risk_is_controlled_and_tight(found):
    assert 0.08 - 3 * found.overall.error < found.overall.risk < 0.1 + 3 * found.overall.error
    assert found.flagged <= 0.02


def test_intervals_adapt(found):
    widths = found.by_corruption()
    assert widths["down32"].width > 2.5 * widths["clean"].width
    assert max(score.width for score in found.by_factor("clean").values()) < 0.15


def test_low_precision_costs_under_five_percent():
    widths = [entry.relative_width for entry in BUNDLE.manifest.calibrations]
    assert len(widths) == 5
    assert max(widths) < 1.05


def test_the_generator_matches_the_renderer(rendered):
    sampler, generator = (
        Engine("onnxruntime", "fp32").open(BUNDLE, role) for role in ("sampler", "generator")
    )
    assert psnr(run_many(generator, run_many(sampler, rendered[0][:100])), rendered[1][:100]) > 35


def test_risk_on_the_renderers_own_pictures(model, rendered):
    rng, (_, pictures, truth) = np.random.default_rng(0), rendered
    names = rng.choice(BUNDLE.manifest.corruptions, len(pictures))
    results = [
        model.predict(*Corruption.named(name)(picture, rng))
        for name, picture in zip(names, pictures, strict=True)
    ]
    missed = [(t < r.lower) | (t > r.upper) for t, r in zip(truth, results, strict=True) if r.in_domain]
    assert len(missed) > 0.97 * len(results)
    assert np.mean(missed) < 0.15


def test_a_factors_two_ends_differ_in_it_and_in_no_other(model, scenes):
    """Each end's picture is read back by the encoder."""
    ranges, moves = np.array([factor.range for factor in model.factors]), []
    for scene in scenes[:8]:
        result = model.predict(*Corruption.named("down32")(scene.pixels, None))
        pictures = [model.render(result, name) for name in model.names]
        read = np.array([model.predict(p.upper).point - model.predict(p.lower).point for p in pictures])
        moves.append((read - np.diag(result.upper - result.lower)) / ranges)
    assert np.abs(moves).mean(0).max() < 0.06
