"""`bench`'s lines for a GPU engine, against the strict fakes."""

import gc
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

pytest.importorskip("tensorrt_rtx")

import fake_onnxruntime
import fake_tensorrt
from side_bundle import side_bundle

from semint.benchmarks import contenders, latency
from semint.benchmarks.recipes import opencv_feed
from semint.benchmarks.workload import Workload
from semint.runtime import load
from semint.runtime.backends.engines import Engine
from semint.runtime.backends.gpu.cudart import Resources
from semint.runtime.bundle.graphs import INPUT, OUTPUT, SIDE_INPUT
from semint.runtime.guarantee.intervals import TOLERANCE


@pytest.fixture
def trt(monkeypatch):
    trt = fake_tensorrt.install(monkeypatch)
    fake_onnxruntime.install(monkeypatch, trt.cuda)
    yield trt
    gc.collect()
    assert trt.cuda.leaks() == 0


@pytest.fixture
def model(trt, tmp_path):
    """The fakes compute on ONNX Runtime's CPU provider, so its calibration is theirs too."""
    bundle = side_bundle(tmp_path / "side", names=["speed"])
    entry = Engine("onnxruntime", "fp32").calibration(bundle.manifest)
    bundle.updated({}, calibrations=(entry.model_copy(update={"backend": "cuda"}),))
    with load(bundle.folder, backend="cuda") as model:
        yield model


def add_default_build(trt, monkeypatch):
    """What TensorRT's samples call, and semint does not: a builder, and a context that owns its memory."""
    graphs = []
    profile = {}
    network = SimpleNamespace(get_output=lambda _: SimpleNamespace(name=OUTPUT))
    builder = SimpleNamespace(
        create_network=lambda _: network,
        create_builder_config=lambda: SimpleNamespace(add_optimization_profile=lambda _: None),
        create_optimization_profile=lambda: SimpleNamespace(
            set_shape=lambda name, *shapes: profile.update({name: shapes})
        ),
        build_serialized_network=lambda *_: trt.build_plan("stock", graphs[-1], [profile]),
    )
    trt.Builder = lambda _: builder
    trt.OnnxParser = lambda *_: SimpleNamespace(parse=lambda graph: graphs.append(graph) or True)

    def create_execution_context(engine):
        context = fake_tensorrt.IExecutionContext(engine)
        context.set_device_memory(scratch.memory(1000), 1000)
        return context

    scratch = Resources()
    monkeypatch.setattr(fake_tensorrt.ICudaEngine, "create_execution_context", create_execution_context)
    return scratch


def test_frames_give_the_same_results_from_every_kind_of_memory(model):
    work = Workload.of(model.bundle, (192, 108), "nv12", 3)
    with ExitStack() as stack:
        found = {name: call(1) for name, call in latency._own_calls([model], work, stack).items()}
    assert list(found) == ["cuda fp32", "cuda fp32, page-locked frames", "cuda fp32, GPU frames"]
    for host, *others in zip(*found.values(), strict=True):
        for other in others:
            assert np.all(np.abs(other.point - host.point) <= 0.05 * (host.upper - host.lower))


def test_stock_tensorrt_is_fed_by_each_recipe_with_its_side_inputs(model, trt, monkeypatch):
    monkeypatch.setattr(contenders, "_eager", lambda *_: np.asarray)
    scratch = add_default_build(trt, monkeypatch)
    manifest = model.bundle.manifest
    work = Workload.of(model.bundle, (640, 480), boxes=2)
    skipped = {}
    calls = contenders.interval_baselines(model, work, skipped)
    session = ort.InferenceSession(model.bundle.read("encoder.fp32.onnx"))
    side = np.array([manifest.probe_inputs[0]] * 2, np.float32)
    for name, averaging in (("halvings", True), ("default resize", False)):
        frames = opencv_feed(manifest.preprocessing, work, 1, averaging)(1)
        (expected,) = session.run(None, {INPUT: frames, SIDE_INPUT: side})
        np.testing.assert_allclose(
            calls[f"{name} + stock TensorRT"](1), expected, atol=TOLERANCE * expected.std()
        )
    scratch.close()
    # A session that fell back to the CPU is no GPU baseline.
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        assert "could not start CUDA" in skipped["stock ONNX Runtime CUDA"]
