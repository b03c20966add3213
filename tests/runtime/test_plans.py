"""Real TensorRT plans, from the production build code. TensorRT-RTX builds them with no GPU."""

import pytest

pytest.importorskip("tensorrt_rtx")

from semint.benchmarks import random_bundle
from semint.calibration.deploy import wanted_plans
from semint.runtime import EngineError
from semint.runtime.backends.engines import matching
from semint.runtime.backends.gpu.plans import build_plan, read_graph, trt
from semint.runtime.bundle.folder import Bundle


def build_all(bundle):
    wanted = wanted_plans(bundle, matching("tensorrt"))
    wanted["generator.fp16.onnx"] = wanted["generator.fp32.onnx"]  # wanted only where there is a GPU
    assert len(wanted) == 8
    for graph, profiles in wanted.items():
        assert len(build_plan(graph, read_graph(bundle, graph), profiles)) > 1000, graph


def test_road_builds_in_every_precision():
    build_all(Bundle.open("road"))


def test_a_fresh_export_builds_in_every_precision(tiny):
    build_all(tiny)


@pytest.mark.large
def test_the_faces_size_builds_in_every_precision(tmp_path):
    build_all(random_bundle("faces", tmp_path / "faces", n=30))


def test_a_graph_that_tensorrt_rejects_is_an_error(tiny):
    with pytest.raises(EngineError, match=r"TensorRT (cannot read|could not build) encoder\.int8"):
        build_plan("encoder.int8.onnx", tiny.read("encoder.int8.onnx"), [{"input": ((1, 32, 32, 4),) * 3}])
    with pytest.raises(EngineError, match="could not build"):
        build_plan("head.onnx", tiny.read("head.onnx"), [])


@pytest.mark.parametrize("kind", [ValueError, RuntimeError])  # from TensorRT-RTX, and from 10.3 and 11
def test_a_profile_that_tensorrt_rejects_is_an_error(monkeypatch, kind):
    def refuse(*args):
        raise kind("shapes are invalid")

    monkeypatch.setattr(trt.IOptimizationProfile, "set_shape", refuse)
    with pytest.raises(EngineError, match=r"could not use the profile .* shapes are invalid"):
        build_plan("head.onnx", Bundle.open("road").read("head.onnx"), [{"input": ((1, 1),) * 3}])
