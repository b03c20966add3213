"""Boxes and batches on a GPU backend, through the fake CUDA runtime."""

import numpy as np
import pytest
from helpers import assert_alike

pytest.importorskip("tensorrt_rtx")

import fake_onnxruntime
import fake_tensorrt
from fake_cuda import DeviceArray

from semint.calibration import calibrate
from semint.runtime import EngineWarning, load

# Flat blocks of 2 x 2 pixels, and boxes of the encoder's size, so that every resize is exact.
FRAMES = np.random.default_rng(0).integers(0, 256, (19, 32, 48, 3), np.uint8).repeat(2, 1).repeat(2, 2)
BOXES = [(3 * i + 0.25, i, 32, 32) for i in range(19)]


def test_every_call_agrees_and_nothing_compiles_once_warm(tiny_copy, monkeypatch):
    cuda = fake_tensorrt.install(monkeypatch).cuda
    fake_onnxruntime.install(monkeypatch, cuda)
    calibrate(tiny_copy.folder, backend="cuda", precision="fp32", n=100)
    with load(tiny_copy.folder, backend="cuda").warm([(96, 64)], pictures=False) as model:
        on_gpu = [DeviceArray(cuda, frame) for frame in FRAMES]
        cuda.calls.clear()
        whole = [model.predict(frame) for frame in FRAMES]
        boxed = [model.predict(FRAMES[0], region=box) for box in BOXES]
        with pytest.warns(EngineWarning, match="one at a time"):
            from_iterator = model.predict_batch(iter(on_gpu))
        for found, expected in (
            (model.predict_batch(FRAMES), whole),
            (model.predict_batch(on_gpu), whole),
            (model.predict_batch([on_gpu[0], *FRAMES[1:3]]), whole[:3]),
            (from_iterator, whole),
            (list(model.stream(on_gpu)), whole),
            (model.predict_regions(FRAMES[0], BOXES), boxed),
            (model.predict_regions(on_gpu[0], BOXES), boxed),
        ):
            assert_alike(found, expected)
        assert "cudaGraphLaunch" in cuda.calls and "cudaStreamBeginCapture" not in cuda.calls

        cuda.calls.clear()
        model.predict_regions(on_gpu[0], BOXES[:7])
        assert cuda.calls.count("cudaGraphLaunch") == 1
