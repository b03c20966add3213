"""Side inputs on both GPU backends, against the strict fakes."""

import gc

import numpy as np
import pytest

pytest.importorskip("tensorrt_rtx")

import fake_onnxruntime
import fake_tensorrt
from fake_cuda import LEGACY, DeviceArray, DlpackArray
from side_bundle import assert_read, on_gpu, side_bundle

from semint.calibration.deploy import wanted_plans
from semint.runtime import EngineWarning, InputError, load
from semint.runtime.backends.engines import Engine
from semint.runtime.backends.gpu.plans import build_plan

RNG = np.random.default_rng(0)
# Boxes have the encoder's size, so that the GPU's resize is exact.
FRAME = RNG.integers(0, 256, (160, 192, 3), np.uint8)
BOXES = [(3 * i, i, 128, 128) for i in range(19)]
CROPS = [FRAME[top : top + 128, left : left + 128] for left, top, _, _ in BOXES]
SPEEDS = RNG.uniform(0, 10, 37)
ROWS = [(left / 192, top / 160, 128 / 192, 0.8, SPEEDS[i]) for i, (left, top, _, _) in enumerate(BOXES)]
ENCODER = "encoder.fp32.onnx"


@pytest.fixture(scope="module")
def road():
    with load("road", precision="fp32") as model:
        yield model


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    bundle = side_bundle(tmp_path_factory.mktemp("side"), names=["speed"])
    with pytest.MonkeyPatch.context() as patch:
        fake_onnxruntime.install(patch, fake_tensorrt.install(patch).cuda)
        return on_gpu(bundle, [Engine("tensorrt", "fp32"), Engine("cuda", "fp32")])


@pytest.fixture
def cuda(monkeypatch):
    fake = fake_tensorrt.install(monkeypatch).cuda
    fake_onnxruntime.install(monkeypatch, fake)
    yield fake
    gc.collect()
    assert fake.leaks() == 0


@pytest.fixture(params=["tensorrt", "cuda"])
def served(request, cuda, deployed):
    with load(deployed.folder, backend=request.param) as model:
        yield model


@pytest.mark.filterwarnings("error::semint.runtime.EngineWarning")
def test_every_call_replays_a_graph_with_its_own_values(served, cuda, road):
    served.warm([(192, 160)], pictures=False)
    frame = DeviceArray(cuda, FRAME, padding=5)
    cuda.calls.clear()

    def check(results, chosen):
        assert_read(road, results, [CROPS[i] for i in chosen], [ROWS[i] for i in chosen])

    for image, count in ((DlpackArray(frame), 19), (frame, 3), (FRAME, 19), (FRAME, 3)):
        check(served.predict_regions(image, BOXES[:count], inputs={"speed": SPEEDS[:count]}), range(count))
    for image, i in ((frame, 4), (FRAME, 5)):
        check([served.predict(image, region=BOXES[i], inputs={"speed": SPEEDS[i]})], [i])
    for images in ([FRAME] * 37, [frame] * 17, [frame, frame, FRAME]):
        speeds = SPEEDS[: len(images)]
        results = served.predict_batch(images, region=BOXES[0], inputs={"speed": speeds})
        assert_read(road, results, CROPS[:1] * len(images), [(*ROWS[0][:4], speed) for speed in speeds])
    check(list(served.stream([frame], region=BOXES[2], inputs={"speed": SPEEDS[2:3]})), [2])
    with pytest.warns(EngineWarning, match="one at a time"):
        check(served.predict_batch(iter([frame]), region=BOXES[2], inputs={"speed": SPEEDS[2]}), [2])
    assert "cudaGraphLaunch" in cuda.calls
    assert not {"cudaMalloc", "cudaStreamBeginCapture"} & set(cuda.calls)
    frame.free()


def test_a_gpu_frame_is_refused_or_flagged_as_a_host_frame_is(served, cuda, scenes):
    frame = DeviceArray(cuda, scenes[0].pixels)
    cuda.cudaStreamSynchronize(LEGACY)
    for inputs in (None, {"speed": np.nan}, {"speed": 1, "tilt": 0}):
        with pytest.raises(InputError, match="side input"):
            served.predict(frame, inputs=inputs)
    assert [served.predict(frame, inputs={"speed": speed}).in_domain for speed in (5, 500)] == [True, False]
    frame.free()


def test_an_encoder_with_side_inputs_builds_as_a_real_plan(deployed):
    assert len(build_plan(ENCODER, deployed.read(ENCODER), wanted_plans(deployed, [])[ENCODER], True)) > 1000
