"""The GPU paths on real hardware: `pytest -m gpu`. A backend that cannot run here is skipped, with the reason."""

import numpy as np
import pytest
from helpers import distance, ends

from semint.benchmarks import verify
from semint.calibration import build, calibrate
from semint.runtime import load
from semint.runtime.backends.engines import Engine, matching

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def bundle_for(tmp_path_factory):
    made = {}

    def make(backend):
        if reason := Engine(backend, "fp32").obstacle():
            pytest.skip(reason)
        if backend not in made:
            out = tmp_path_factory.mktemp(backend) / "bundle"
            made[backend] = (
                build("road", out) if backend == "tensorrt" else calibrate("road", out=out, backend="cuda")
            )
        return made[backend].folder

    return make


@pytest.mark.parametrize("engine", [engine for engine in matching() if engine.on_gpu], ids=str)
def test_acceptance(bundle_for, engine, scenes):
    folder = bundle_for(engine.backend)
    _, checks = verify(folder, backend=engine.backend, precision=engine.precision, budget_ms=1e6)
    assert all(check.passed for check in checks), checks
    with load(folder, backend=engine.backend, precision=engine.precision) as model:
        for scene, result in zip(
            scenes, model.predict_batch([scene.pixels for scene in scenes]), strict=True
        ):
            assert distance(model, result, model.predict(scene.pixels)) < 0.002


def test_graph_replay_reads_each_new_input(bundle_for, scenes, monkeypatch):
    folder = bundle_for("tensorrt")
    from semint.runtime.backends.gpu import cudart

    launches, call = [], cudart.call
    monkeypatch.setattr(cudart, "call", lambda name, *args: (launches.append(name), call(name, *args))[1])
    with load(folder, backend="tensorrt") as model:
        replayed = [ends(model.predict(scene.pixels)) for scene in scenes]
    assert launches.count("cudaGraphLaunch") >= len(scenes)
    monkeypatch.setattr(cudart.Resources, "captured", lambda *args: None)
    with load(folder, backend="tensorrt") as model:
        np.testing.assert_allclose(
            replayed, [ends(model.predict(scene.pixels)) for scene in scenes], atol=1e-3
        )


@pytest.mark.parametrize("layout", ["rgb", "bgr", "rgba", "nv12"])
def test_frames_on_the_gpu(bundle_for, scenes, layout):
    folder = bundle_for("tensorrt")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    pixels = np.pad(
        scenes[0].pixels.repeat(3, 0).repeat(3, 1), ((0, 0), (64, 64), (0, int(layout == "rgba")))
    )
    if layout == "nv12":
        pixels = np.concatenate([pixels[..., 1], pixels[::2, :, 2]])
    stream = torch.cuda.Stream()
    with load(folder, backend="tensorrt", precision="fp32") as model, torch.cuda.stream(stream):
        pitched = torch.from_numpy(np.concatenate([pixels, pixels], 1)).cuda()[:, : pixels.shape[1]]
        result = model.predict(pitched, layout=layout, stream=stream.cuda_stream)
        assert distance(model, result, model.predict(pixels, layout=layout)) < 0.005
