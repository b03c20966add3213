"""The GPU paths on real hardware: `pytest -m gpu`. A backend that cannot run here is skipped, with the reason."""

import numpy as np
import pytest
from helpers import assert_alike, assert_resized_alike
from side_bundle import assert_read, on_gpu, side_bundle

from semint.benchmarks import verify
from semint.calibration import build, calibrate
from semint.runtime import load
from semint.runtime.backends.engines import Engine, matching
from semint.runtime.bundle.folder import Bundle
from semint.runtime.inputs.preprocess import prepare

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
    if not engine.calibration(Bundle.open(folder).manifest):
        pytest.skip(f"this TensorRT cannot build {engine}")
    _, checks = verify(folder, backend=engine.backend, precision=engine.precision, budget_ms=1e6)
    assert all(check.passed for check in checks), checks
    with load(folder, backend=engine.backend, precision=engine.precision) as model:
        pictures = [scene.pixels for scene in scenes]
        assert_alike(model.predict_batch(pictures), map(model.predict, pictures), engine.precision)


@pytest.fixture(params=["tensorrt", "cuda"])
def backend(request):
    return request.param


def test_graph_replay_reads_each_new_input(bundle_for, scenes, monkeypatch, backend):
    folder = bundle_for(backend)
    from semint.runtime.backends.gpu import cudart

    launches = []
    call = cudart.call
    monkeypatch.setattr(cudart, "call", lambda name, *args: (launches.append(name), call(name, *args))[1])
    with load(folder, backend=backend, precision="fp32") as model:
        replayed = [model.predict(scene.pixels) for scene in scenes]
    assert launches.count("cudaGraphLaunch") >= len(scenes)
    monkeypatch.setattr(cudart.Resources, "_captured", lambda *args: None)
    with load(folder, backend=backend, precision="fp32") as model:
        assert_alike(replayed, [model.predict(scene.pixels) for scene in scenes])


@pytest.fixture(scope="module", params=["tensorrt", "cuda"])
def served(request, bundle_for):
    with load(bundle_for(request.param), backend=request.param, precision="fp16") as model:
        yield model


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


def camera(scene, layout):
    """A scene at three times its size between black bars. For YUV, its green and blue stand in for the planes."""
    pixels = np.pad(scene.pixels.repeat(3, 0).repeat(3, 1), ((0, 0), (64, 64), (0, int(layout == "rgba"))))
    if layout in ("nv12", "i420-full"):
        return np.concatenate([pixels[..., 1], pixels[::2, :, 2]])
    return np.ascontiguousarray(pixels[..., 1:]) if layout == "uyvy" else pixels


@pytest.mark.parametrize("layout", ["rgb", "bgr", "rgba", "nv12", "i420-full", "uyvy"])
def test_frames_on_the_gpu(served, torch, scenes, layout):
    pixels = camera(scenes[0], layout)
    stream = torch.cuda.Stream()
    padded = pixels if layout.startswith("i420") else np.concatenate([pixels, pixels], 1)
    with torch.cuda.stream(stream):
        pitched = torch.from_numpy(padded).cuda()[:, : pixels.shape[1]]
        result = served.predict(pitched, layout=layout, stream=stream.cuda_stream)
        shown = served.predict(pitched, np.zeros((384, 512), bool), layout=layout, stream=stream.cuda_stream)
    assert_resized_alike(served, [result], [shown], [served.predict(pixels, layout=layout).frame])


def test_boxes_and_masks_on_the_gpu_give_the_hosts_pixels(served, torch, scenes):
    rng = np.random.default_rng(0)
    rules = served.bundle.manifest.preprocessing
    pixels = camera(scenes[0], "rgb")
    mask = np.tri(384, 512, -200, dtype=bool)
    boxes = np.hstack([rng.uniform(-20, 300, (19, 2)), rng.uniform(40, 400, (19, 2))])
    results = served.predict_regions(torch.from_numpy(pixels).cuda(), boxes, mask)
    for box, result in zip(boxes, results, strict=True):
        assert np.abs(result.frame.astype(int) - prepare(rules, pixels, mask, region=box)).max() <= 1


@pytest.mark.filterwarnings("error::semint.runtime.EngineWarning")
def test_a_list_of_gpu_frames_is_a_batch(served, torch, scenes):
    pictures = [camera(scene, "rgb") for scene in scenes]
    results = served.predict_batch([torch.from_numpy(pixels).cuda() for pixels in pictures])
    assert_alike(results, served.predict_batch(pictures), served.precision)


@pytest.mark.filterwarnings("error::semint.runtime.EngineWarning")
def test_side_inputs_reach_the_gpu(backend, torch, scenes, tmp_path):
    engine = Engine(backend, "fp32")
    if reason := engine.obstacle():
        pytest.skip(reason)
    frame = np.concatenate([scene.pixels for scene in scenes])
    boxes = [(0, 128 * i, 128, 128) for i in range(20)]
    speeds = np.linspace(0, 10, 20)
    bundle = on_gpu(side_bundle(tmp_path, names=["speed"]), [engine])
    with load(bundle.folder, backend=backend) as model, load("road", precision="fp32") as road:
        for image in (frame, torch.from_numpy(frame).cuda()):
            results = model.predict_regions(image, boxes, inputs={"speed": speeds})
            expected = [(0, i / 20, 1, 1 / 20, speed) for i, speed in enumerate(speeds)]
            # TensorRT may multiply fp32 as TF32, which has fp16's mantissa.
            assert_read(road, results, [scene.pixels for scene in scenes], expected, "fp16")
