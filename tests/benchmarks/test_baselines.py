"""The baselines do the work that semint does, and the headline is against the fastest of them."""

from contextlib import closing

import numpy as np
import pytest

from semint.benchmarks.contenders import interval_baselines
from semint.benchmarks.recipes import default_resize, halvings, opencv_feed
from semint.benchmarks.table import leads
from semint.benchmarks.workload import Workload
from semint.runtime import load
from semint.runtime.bundle.folder import Bundle
from semint.runtime.bundle.graphs import OutputLayout, run_many
from semint.runtime.bundle.manifest import Preprocessing
from semint.runtime.guarantee.intervals import TOLERANCE
from semint.runtime.inputs.preprocess import planes_of, prepare_regions


def smooth(work):
    """A ramp in each channel of the second frame, on which every resize agrees."""
    for i, plane in enumerate(planes_of(work.image(1), work.layout)[0]):
        rows, columns, channels = plane.values.shape
        ramp = np.add.outer(np.linspace(0, 20, rows), np.linspace(0, 20, columns))
        levels = np.arange(channels) + i
        if work.layout in ("yuyv", "uyvy"):  # whose two samples of luma must be alike
            levels %= 2
        plane.values[...] = 100 + ramp[..., None] + 10 * levels
    return work


@pytest.mark.parametrize("averaging", [True, False])
@pytest.mark.parametrize("layout", ["rgb", "bgr", "bgra", "nv12", "nv21", "i420", "yuyv", "uyvy"])
def test_each_recipe_makes_semints_frames(layout, averaging):
    for boxes, rules in (
        (0, Preprocessing(width=64, height=64, mask=True)),
        (5, Preprocessing(width=45, height=23, mask=False, fit="stretch")),
    ):
        work = smooth(Workload.of(Bundle.open("road"), (640, 480), layout, boxes))
        frames = list(prepare_regions(rules, work.image(1), work.regions(1), layout=layout))
        assert np.abs(opencv_feed(rules, work, 1, averaging)(1).astype(int) - frames).max() <= 4


def test_halvings_average_what_the_default_resize_aliases():
    noise = np.random.default_rng(0).integers(0, 256, (1080, 1080, 3), np.uint8)
    out = np.empty((128, 128, 3), np.uint8)
    halvings(noise, out)
    assert out.std() < noise.std() / 8
    default_resize(noise, out)
    assert out.std() > noise.std() / 2


def test_each_engine_is_fed_by_each_recipe_and_one_that_fails_is_reported(monkeypatch):
    def no_torch(*_):
        raise ImportError("no torch")

    monkeypatch.setattr("semint.benchmarks.contenders._eager", no_torch)
    skipped = {}
    with load("road", backend="onnxruntime", precision="fp32") as model:
        work = Workload.of(model.bundle, (640, 480), "bgr", 3)
        calls = interval_baselines(model, work, skipped)
        with closing(model.engine.open(model.bundle, "encoder")) as runner:
            for name, averaging in (("halvings", True), ("default resize", False)):
                expected = run_many(
                    runner, opencv_feed(model.bundle.manifest.preprocessing, work, 1, averaging)(1)
                )
                found = calls[f"{name} + stock ONNX Runtime"](1)
                np.testing.assert_allclose(found, expected, atol=TOLERANCE * expected.std())
    assert skipped["eager PyTorch"] == "no torch"


def test_pytorch_runs_a_network_of_the_bundles_shape():
    import torch

    from semint.benchmarks.baselines import in_torch

    road = Bundle.open("road")
    forward = in_torch(road.manifest, "encoder", False, torch.get_num_threads())
    assert forward(road.probes()[:2].copy()).shape == (2, OutputLayout.of(road.manifest).width)


def test_a_lead_is_over_the_fastest_baseline_and_the_fastest_that_averages():
    times = {"halvings + a": 8, "default resize + a": 3, "halvings + b": 6, "default resize + b": 1}
    table = {"own": {"p50": 2, "baseline": False}, "other own": {"p50": 0.1, "baseline": False}}
    assert leads(table) == []
    table |= {name: {"p50": p50, "baseline": True} for name, p50 in times.items()}
    assert leads(table) == [
        {"baseline": "default resize + b", "aliases": True, "ratio": 0.5},
        {"baseline": "halvings + b", "aliases": False, "ratio": 3},
    ]
    table["halvings + a"]["p50"] = 0.5
    assert leads(table) == [{"baseline": "halvings + a", "aliases": False, "ratio": 0.25}]
