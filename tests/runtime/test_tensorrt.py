"""The TensorRT execution path, against the strict fake."""

import gc
import hashlib
import inspect
import threading
import warnings
from contextlib import closing

import numpy as np
import pytest
from helpers import assert_alike, ends

pytest.importorskip("tensorrt_rtx")

import fake_cuda
import fake_tensorrt
import tensorrt_rtx
from cuda.bindings import runtime as real_cudart
from fake_cuda import DeviceArray, Misuse

from semint.benchmarks import verify
from semint.calibration import build, calibrate
from semint.calibration.deploy import wanted_plans
from semint.runtime import BundleError, EngineError, EngineWarning, load
from semint.runtime.backends.engines import Engine
from semint.runtime.backends.gpu import cudart, plans
from semint.runtime.backends.gpu import runner as gpu_runner
from semint.runtime.bundle.folder import Bundle
from semint.runtime.doctor import examine

IMAGE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


@pytest.fixture
def trt(monkeypatch):
    fake = fake_tensorrt.install(monkeypatch)
    yield fake
    gc.collect()
    assert fake.cuda.leaks() == 0
    assert not fake.alive


@pytest.fixture(scope="module")
def deployed(tiny, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        fake = fake_tensorrt.install(patch)
        built = build(tiny.folder, tmp_path_factory.mktemp("board") / "deployed", n=600)
        assert fake.cuda.leaks() == 0
    return built


@pytest.fixture
def served(trt, deployed):
    with load(deployed.folder, backend="tensorrt", precision="fp32") as model:
        yield model


def test_the_fakes_names_are_the_real_bindings():
    for fake in (
        fake_tensorrt.IExecutionContext,
        fake_tensorrt.IRuntimeConfig,
        fake_tensorrt.ICudaEngine,
        fake_tensorrt.Runtime,
    ):
        assert {name for name in vars(fake) if not name.startswith("_")} <= set(
            dir(getattr(tensorrt_rtx, fake.__name__))
        )
    assert hasattr(tensorrt_rtx.ExecutionContextAllocationStrategy, "USER_MANAGED")
    for name, member in vars(fake_cuda.Cudart).items():
        if name.startswith("cuda"):
            real = getattr(real_cudart, name)
            if inspect.isclass(member):
                assert set(member.__members__) <= set(dir(real))
            elif callable(member):
                original = inspect.getclosurevars(member).nonlocals.get("function", member)
                assert len(inspect.signature(original).parameters) - 1 == len(
                    inspect.signature(real).parameters
                ), name


def test_build_records_and_calibrates_every_plan(deployed, tiny):
    manifest = deployed.manifest
    assert {c.precision for c in manifest.calibrations if c.backend == "tensorrt"} == {"fp32", "fp16", "int8"}
    assert manifest.calibrations[: len(tiny.manifest.calibrations)] == tiny.manifest.calibrations
    assert {plan.graph for plan in manifest.plans} == {
        n for n in tiny.manifest.files if n.endswith(".onnx")
    } - {"encoder.int8.onnx", "ingest.onnx"} | {"boxes.onnx"}
    for plan in manifest.plans:
        assert (plan.tensorrt, plan.gpu) == ("tensorrt 10.3.0", "Fake GPU (sm87)")
        assert plan.graph_sha256 == hashlib.sha256(plans.read_graph(deployed, plan.graph)).hexdigest()


def test_results_match_the_cpu_and_own_their_memory(served, tiny, trt):
    first = served.predict(IMAGE)
    trt.cuda.calls.clear()
    served.predict(IMAGE[::-1])
    assert [name for name in trt.cuda.calls if name != "cudaGetDevice"] == [
        "cudaGraphLaunch",
        "cudaStreamSynchronize",
    ]
    batch = served.predict_batch([IMAGE] * 17)
    picture = np.asarray(served.render(first, "pair").upper, int)
    served.close()
    with load(tiny.folder, backend="onnxruntime", precision="fp32") as cpu:
        expected = cpu.predict(IMAGE)
        assert np.abs(picture - np.asarray(cpu.render(first, "pair").upper)).max() <= 1
    assert_alike([first, *batch], [expected] * 18, points_only=True)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_verify_passes(trt, deployed, precision):
    engine, checks = verify(
        deployed.folder, backend="tensorrt", precision=precision, n=300, seconds=0.1, budget_ms=1e6
    )
    assert engine == Engine("tensorrt", precision)
    assert all(check.passed for check in checks), checks


def test_auto_prefers_the_gpu_and_a_dropped_model_frees_it(trt, deployed):
    model = load(deployed.folder)
    assert model.backend == "tensorrt"
    model.panel(model.predict(IMAGE))
    assert trt.cuda.leaks() > 0


def test_another_threads_device_is_left_as_it_was(served, trt):
    found = []

    def work():
        trt.cuda.cudaSetDevice(1)
        found.extend([served.predict(IMAGE), trt.cuda.cudaGetDevice()[1]])

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert found[1] == 1
    np.testing.assert_array_equal(ends(found[0]), ends(served.predict(IMAGE)))


def test_tensorrt_rtx_compiles_eagerly_and_keeps_the_config_that_says_so(trt, deployed):
    strategies = tensorrt_rtx.DynamicShapesKernelSpecializationStrategy
    trt.DynamicShapesKernelSpecializationStrategy = strategies
    with load(deployed.folder, backend="tensorrt") as model:
        model.predict(IMAGE)
        configs = [item for item in gc.get_objects() if type(item) is fake_tensorrt.IRuntimeConfig]
        assert [config.dynamic_shapes_kernel_specialization_strategy for config in configs] == [
            strategies.EAGER
        ]


def test_a_plan_that_cannot_be_captured_is_enqueued(trt, deployed):
    trt.capturable = False
    with load(deployed.folder, backend="tensorrt") as model:
        model.predict(IMAGE)
    assert "cudaGraphLaunch" not in trt.cuda.calls


@pytest.mark.parametrize(
    "name",
    [
        "cudaMalloc",
        "cudaHostAlloc",
        "cudaStreamCreateWithFlags",
        "cudaEventCreateWithFlags",
        "cudaMemcpyAsync",
        "cudaStreamBeginCapture",
        "cudaGraphInstantiate",
        "cudaGraphLaunch",
        "deserialize_cuda_engine",
        "create_execution_context",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_every_failure_is_an_error_and_leaks_nothing(trt, deployed, name):
    trt.failing = trt.cuda.failing = {name}
    with pytest.raises(EngineError, match=r"CUDA failed|TensorRT (could not|cannot)"):
        load(deployed.folder, backend="tensorrt", precision="fp32")


@pytest.mark.parametrize("name", ["infer_shapes", "set_optimization_profile_async", "execute_async_v3"])
def test_an_exception_of_tensorrts_own_is_an_engine_error(served, trt, monkeypatch, name):
    def fail(*args):
        raise RuntimeError("its own words")

    frame = DeviceArray(trt.cuda, IMAGE)
    monkeypatch.setattr(fake_tensorrt.IExecutionContext, name, fail)
    with pytest.raises(EngineError, match=r"TensorRT could not .* its own words"):
        served.predict(frame)
    trt.cuda.cudaStreamSynchronize(fake_cuda.LEGACY)
    frame.free()


@pytest.mark.parametrize("change", ["version", "gpu", "graph"])
def test_a_stale_plan_names_the_command(trt, deployed, tmp_path, change):
    bundle = deployed.copied(tmp_path)
    if change == "version":
        trt.__version__ = "11.4.1"
    elif change == "gpu":
        trt.cuda.name = b"Another GPU"
    else:
        bundle.updated(
            {}, plans=tuple(plan.model_copy(update={"graph_sha256": "0"}) for plan in bundle.manifest.plans)
        )
    with pytest.raises(EngineError, match=r"stale.*semint build"):
        load(tmp_path, backend="tensorrt")
    with pytest.warns(EngineWarning, match="semint build"), load(tmp_path) as model:
        assert not model.engine.on_gpu


def test_a_damaged_plan_is_mended_by_the_command_that_it_names(trt, deployed, tmp_path):
    bundle = deployed.copied(tmp_path)
    (tmp_path / bundle.manifest.plans[-1].file).write_bytes(b"damaged")
    with pytest.raises(BundleError, match="semint build"):
        load(tmp_path)
    mended = build(tmp_path, tmp_path, precision="fp16", n=300)
    assert {path.name for path in tmp_path.iterdir()} == {*mended.manifest.files, "manifest.json"}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert load(tmp_path).engine == Engine("tensorrt", "fp16")


def test_a_failed_build_changes_nothing(trt, tiny_copy, tmp_path):
    trt.failing = {"execute_async_v3"}
    for out in (tmp_path / "out", tiny_copy.folder):
        with pytest.raises(EngineError):
            build(tiny_copy.folder, out, precision="fp32", n=100)
    assert [path.name for path in tmp_path.iterdir()] == ["tiny"]
    assert Bundle.open(tiny_copy.folder).manifest == tiny_copy.manifest


def test_auto_goes_on_without_a_precision_that_does_not_build(trt, tiny, tmp_path, caplog):
    trt.failing = {"encoder.int8-symmetric.onnx"}
    with pytest.raises(EngineError, match="could not build"):
        build(tiny.folder, tmp_path / "out", precision="int8", n=100)
    built = build(tiny.folder, tmp_path / "out", n=100)
    assert {c.precision for c in built.manifest.calibrations if c.backend == "tensorrt"} == {"fp32", "fp16"}
    assert "Going on without tensorrt int8" in caplog.text


def test_a_tensorrt_that_cannot_load_its_own_plans_is_named(trt, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("semint.runtime.doctor.ENGINES", [Engine("tensorrt", "fp16")])
    assert examine()[0][0].works
    trt.failing = {"deserialize_cuda_engine"}
    (status,), _ = examine()
    assert not status.works and "cannot load them on Fake GPU" in status.detail
    with pytest.raises(EngineError, match="cannot load them on Fake GPU") as refusal:
        build(tiny.folder, tmp_path / "out", n=100)
    assert "semint build" not in str(refusal.value)


def test_a_bundle_with_no_plan_for_the_resize_is_refused_at_load(trt, deployed, tmp_path):
    others = tuple(plan for plan in deployed.manifest.plans if plan.graph != "boxes.onnx")
    deployed.copied(tmp_path).updated({}, plans=others)
    with pytest.raises(EngineError, match=r"boxes\.onnx: run `semint build"):
        load(tmp_path, backend="tensorrt")


def test_a_bundle_without_a_generator_needs_only_its_encoder(trt, tiny):
    bare = Bundle(tiny.folder, tiny.manifest.model_copy(update={"generator": None}))
    wanted = wanted_plans(bare, [Engine("tensorrt", "fp16")])
    assert set(wanted) == {"boxes.onnx", "encoder.fp16.onnx", "encoder.fp32.onnx"}


def test_load_and_calibrate_never_build(trt, tiny):
    with pytest.raises(Exception, match="semint build"):
        load(tiny.folder, backend="tensorrt")
    with pytest.raises(EngineError, match="semint build"):
        calibrate(tiny.folder, backend="tensorrt")


class TestTheFakeIsStrict:
    @pytest.fixture
    def runner(self, trt, deployed):
        with closing(Engine("tensorrt", "fp32").open(deployed, "encoder")) as opened:
            yield opened

    def test_a_missing_synchronise(self, runner, monkeypatch):
        stale = runner.run().copy()
        runner.input[...] = 200
        with monkeypatch.context() as patch:
            patch.setattr(gpu_runner, "call", lambda *args: None)
            assert np.array_equal(runner.run(), stale)
        with pytest.raises(Misuse, match="work is queued"):
            cudart.call("cudaFree", runner.device_input.address)
        assert not np.array_equal(runner.run(), stale)

    def test_a_reused_buffer(self, runner):
        cudart.upload(runner.device_input.address, runner.input, runner.stream)
        runner.input[...] = 9
        with pytest.raises(Misuse, match="reused"):
            cudart.call("cudaStreamSynchronize", runner.stream)

    def test_a_wrong_order(self, runner, trt):
        context = next(iter(trt.alive)).create_execution_context(None)
        with pytest.raises(Misuse, match="before it was set up"):
            context.execute_async_v3(runner.stream)

    def test_a_leak(self, trt):
        address = cudart.call("cudaMalloc", 8)
        assert trt.cuda.leaks() == 1
        cudart.call("cudaFree", address)
