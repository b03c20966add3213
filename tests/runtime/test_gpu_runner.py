"""The GPU runner and the ingest graph, under both backends, against the strict fakes."""

import gc
import inspect
from contextlib import closing
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import assert_alike, assert_resized_alike

pytest.importorskip("tensorrt_rtx")

import fake_onnxruntime
import fake_tensorrt
from fake_cuda import LEGACY, DeviceArray, DlpackArray

from semint.calibration import build, calibrate
from semint.export.ingest_graph import ingest_graph
from semint.export.lint import lint
from semint.runtime import InputError, load
from semint.runtime.backends.engines import Engine
from semint.runtime.backends.gpu import cuda as cuda_backend
from semint.runtime.backends.gpu import ingest
from semint.runtime.backends.gpu.cudart import Resources
from semint.runtime.backends.gpu.runner import GpuRunner
from semint.runtime.bundle.graphs import Graph
from semint.runtime.bundle.manifest import Preprocessing
from semint.runtime.inputs.preprocess import prepare

IMAGE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
SQUARE = Preprocessing(width=32, height=32, mask=True)
WIDE = Preprocessing(width=40, height=24, mask=False, fit="stretch")
TALL = Preprocessing(width=15, height=27, mask=True)


@pytest.fixture
def fakes(monkeypatch):
    trt = fake_tensorrt.install(monkeypatch)
    provider = fake_onnxruntime.install(monkeypatch, trt.cuda)
    yield provider
    gc.collect()
    assert trt.cuda.leaks() == 0
    assert not trt.alive and not provider.alive


@pytest.fixture
def cuda(fakes):
    return fakes.cuda


@pytest.fixture(scope="module")
def deployed(tiny, tmp_path_factory):
    """Calibrated on both backends, in fp32."""
    with pytest.MonkeyPatch.context() as patch:
        fake_onnxruntime.install(patch, fake_tensorrt.install(patch).cuda)
        built = build(tiny.folder, tmp_path_factory.mktemp("board") / "deployed", precision="fp32", n=100)
        return calibrate(built.folder, backend="cuda", precision="fp32", n=100)


@pytest.fixture(params=["tensorrt", "cuda"])
def served(request, fakes, deployed):
    with load(deployed.folder, backend=request.param) as model:
        yield model


def mirror(rules, batch):
    """A runner whose encoder gives back its input, as floats."""
    shape = ",".join(map(str, rules.shape))
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 18]>
        mirror (uint8[batch,{shape}] input) => (float[batch,{shape}] output) {{ output = Cast<to=1>(input) }}"""
    )
    graph = Graph("mirror", "fp32", (batch, *rules.shape), np.uint8, (batch, *rules.shape), np.float32)
    binding = cuda_backend.SessionBinding
    return closing(
        GpuRunner(
            rules,
            graph,
            lambda _: partial(binding, model.SerializeToString(), {"input": ("batch",)}, {}),
            lambda _: partial(binding, ingest.GRAPH.read_bytes(), ingest.AXES, {}),
        )
    )


def assert_like_the_host(found, rules, pixels, mask, layout, regions):
    difference = found - np.stack([prepare(rules, pixels, mask, layout, box) for box in regions], dtype=int)
    assert np.abs(difference).max() <= 1
    assert np.abs(difference).mean() < 0.1  # near a tie, fp16 can round the other way


def test_the_packaged_graph_is_the_one_that_its_script_writes():
    assert ingest.GRAPH.read_bytes() == ingest_graph().SerializeToString()
    lint(ingest.GRAPH.name, ingest_graph())


def test_the_fakes_calls_are_onnxruntimes():
    for fake in (fake_onnxruntime.IOBinding, fake_onnxruntime.InferenceSession):
        for name, member in vars(fake).items():
            if not name.startswith("_"):
                real = getattr(getattr(ort, fake.__name__), name)
                assert list(inspect.signature(member).parameters) == list(inspect.signature(real).parameters)


CAMERAS = [
    ("rgb", (75, 131, 3), (75, 131)),
    ("rgb", (50, 70), (50, 70)),
    ("bgr", (270, 480, 3), (270, 480)),
    ("rgba", (131, 75, 4), (131, 75)),
    ("bgra", (9, 11, 4), (9, 11)),
    ("nv12", (108, 130), (72, 130)),
    ("nv21-709-full", (162, 192), (108, 192)),
    ("i420-709", (105, 130), (70, 130)),
    ("yuyv-full", (71, 130, 2), (71, 130)),
    ("uyvy", (71, 260), (71, 130)),
]


@pytest.mark.parametrize("rules", [SQUARE, WIDE, TALL], ids=["square", "wide stretch", "tall crop"])
@pytest.mark.parametrize(("layout", "shape", "size"), CAMERAS)
def test_any_boxes_of_any_layout_match_the_host(cuda, rules, layout, shape, size):
    rng = np.random.default_rng(1)
    span = np.array(size[::-1])
    mask = np.zeros(size, bool)
    mask[: size[0] // 2, : size[1] // 2] = True
    with mirror(rules, 4) as runner:
        for count, masked, on_host in (
            (6, False, False),
            (3, True, False),
            (1, False, False),
            (5, False, True),
        ):
            pixels = rng.integers(0, 256, shape, np.uint8)
            missing = mask if masked and rules.mask else None
            corners = rng.uniform(-0.1, 0.9, (count, 2)) * span
            sides = rng.uniform(0.2, 1, (count, 2)) * span
            regions = [None] if count == 1 else np.hstack([corners, sides])
            frame = DeviceArray(cuda, pixels, padding=0 if layout.startswith("i420") else 13)
            cuda.cudaStreamSynchronize(LEGACY)
            outputs, frames = runner.run_frame(frame.host if on_host else frame, missing, layout, regions)
            frame.free()
            assert_like_the_host(outputs, rules, pixels, missing, layout, regions)
            assert np.array_equal(frames, outputs) if on_host or missing is not None else frames is None


def test_a_frame_of_the_encoders_size_is_exact_and_a_large_one_is_close(cuda):
    large = np.random.default_rng(2).integers(0, 256, (1080, 1920, 3), np.uint8)
    with mirror(SQUARE, 1) as runner:
        assert np.array_equal(runner.run_frame(IMAGE, None, "rgb", [None])[1][0], prepare(SQUARE, IMAGE))
        runner.warm(large.shape, "rgb")
        cuda.host_bytes = 0
        assert_like_the_host(
            runner.run_frame(large, None, "rgb", [None])[0], SQUARE, large, None, "rgb", [None]
        )
        assert cuda.host_bytes < 0.6 * large.nbytes  # only the crop was uploaded


def test_after_warming_no_box_or_smaller_frame_compiles_or_allocates(cuda, fakes):
    rng = np.random.default_rng(3)
    with mirror(SQUARE, 4) as runner:
        runner.warm((200, 300, 3), "bgr")
        sessions = len(fakes.opened)
        cuda.calls.clear()
        for height, width in ((200, 300), (40, 50), (200, 41), (199, 300)):
            pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
            regions = [None, (3, 5, *rng.integers(5, 40, 2))]
            assert_like_the_host(
                runner.run_frame(pixels, None, "bgr", regions)[0], SQUARE, pixels, None, "bgr", regions
            )
        assert len(fakes.opened) == sessions
        assert cuda.calls.count("cudaGraphLaunch") == 4 and "cudaMalloc" not in cuda.calls


def test_gpu_frames_of_several_sizes_share_one_run_of_the_encoder(cuda):
    rng = np.random.default_rng(5)
    pictures = [
        rng.integers(0, 256, (*size, 3), np.uint8) for size in ((50, 70), (50, 70), (90, 140), (40, 60))
    ]
    masks = [None, np.tri(50, 70, dtype=bool), None, None]
    frames = [DeviceArray(cuda, pixels) for pixels in pictures]
    with mirror(SQUARE, 5) as runner:
        cuda.cudaStreamSynchronize(LEGACY)
        outputs, _ = runner.run_frames(list(zip(frames, masks, strict=True)), "bgr", (2, 3, 60, 40))
        assert runner.run_frames([(frames[0], None)] * 7, "bgr", None)[0].shape[0] == 5
    for found, pixels, mask, frame in zip(outputs, pictures, masks, frames, strict=True):
        assert_like_the_host(found, SQUARE, pixels, mask, "bgr", [(2, 3, 60, 40)])
        frame.free()


def test_growing_frames_do_not_accumulate(cuda):
    held = set()
    with mirror(SQUARE, 1) as runner:
        for side in range(40, 400, 70):
            runner.run_frame(np.zeros((side, side, 3), np.uint8), None, "rgb", [None])
            held.add(cuda.leaks())
    assert len(held) == 1


def test_a_host_frame_is_uploaded_for_many_boxes_or_from_page_locked_memory(cuda):
    large = np.zeros((1080, 1920, 3), np.uint8)
    many = [None] * 32
    with mirror(SQUARE, 1) as runner, closing(Resources()) as resources:
        assert runner.takes(resources.pinned(large.shape, np.uint8), "rgb") and not runner.takes(large, "rgb")
        assert not runner.takes(resources.pinned(IMAGE.shape, np.uint8), "rgb")
        assert runner.takes(large, "rgb", many) and runner.takes(large[4:, 8:], "bgr", many)
        assert runner.takes(np.zeros((1620, 1920), np.uint8), "i420", many)
        padded = np.zeros((1620, 2048), np.uint8)[:, :1920]
        wide = np.zeros((200, 9000, 3), np.uint8)
        assert not runner.takes(padded, "i420", many)
        for image in (large[..., ::-1], large[::-1], large.astype(np.int8), wide, "frame.png"):
            assert not runner.takes(image, "rgb", many)


@pytest.mark.parametrize("count", [1, 3, 8, 9, 35])
def test_boxes_give_the_hosts_results_and_compile_nothing_once_warm(served, cuda, count):
    rng = np.random.default_rng(count)
    pixels = rng.integers(0, 256, (60, 90, 3), np.uint8)
    boxes = np.hstack([rng.uniform(-5, 40, (count, 2)), rng.uniform(20, 60, (count, 2))])
    frame = DeviceArray(cuda, pixels)
    cuda.cudaStreamSynchronize(LEGACY)
    served.warm([(90, 60)], pictures=False)
    cuda.calls.clear()
    frames = [served.predict(pixels, region=box).frame for box in boxes]
    for image in (frame, pixels):
        shown = served.predict_regions(image, boxes, np.zeros((60, 90), bool))
        assert_resized_alike(served, served.predict_regions(image, boxes), shown, frames)
    assert "cudaMemcpy2DAsync" in cuda.calls and "cudaMalloc" not in cuda.calls
    frame.free()


def test_a_frame_over_the_limit_needs_a_region(cuda, monkeypatch):
    monkeypatch.setattr("semint.runtime.backends.gpu.runner.MAX_SIDE", 128)
    monkeypatch.setattr(ingest, "MAX_SIDE", 128)
    pixels = np.random.default_rng(4).integers(0, 256, (200, 300, 3), np.uint8)
    frame = DeviceArray(cuda, pixels)
    regions = [(170, 70, 128, 128)]
    with mirror(SQUARE, 1) as runner:
        assert_like_the_host(
            runner.run_frame(frame, None, "rgb", regions)[0], SQUARE, pixels, None, "rgb", regions
        )
        with pytest.raises(InputError, match="give a region"):
            runner.run_frame(frame, None, "rgb", [None])
    frame.free()


@pytest.mark.parametrize("protocol", [lambda array: array, DlpackArray], ids=["interface", "dlpack"])
def test_gpu_frames_wait_for_their_stream_and_stay_on_the_gpu(served, cuda, protocol):
    rng = np.random.default_rng(1)
    rules = served.bundle.manifest.preprocessing
    camera = cuda.cudaStreamCreateWithFlags(1)[1]
    caller = cuda.cudaStreamCreateWithFlags(1)[1]
    for stream in (None, caller, 0, camera):
        pixels = rng.integers(0, 256, (75, 131, 3), np.uint8)
        frame = DeviceArray(cuda, pixels, padding=13, stream=camera)
        cuda.host_bytes = 0
        result = served.predict(protocol(frame), layout="bgr", region=(7, 3, 100, 61), stream=stream)
        sent = cuda.host_bytes
        shown = served.predict(frame, np.zeros((75, 131), bool), layout="bgr", region=(7, 3, 100, 61))
        served.predict(frame, layout="bgr")  # uploads zeros over the mask, which the next count must not see
        frame.free()
        assert_resized_alike(
            served, [result], [shown], [prepare(rules, pixels, None, "bgr", (7, 3, 100, 61))]
        )
        assert result.frame is None
    assert sent < np.prod(rules.shape)  # the box and the outputs
    served.panel(result)
    cuda.cudaStreamDestroy(camera)
    cuda.cudaStreamDestroy(caller)


def test_a_call_is_one_graph_launch_and_matches_the_cpu(served, cuda, tiny):
    cuda.calls.clear()
    result = served.predict(IMAGE)
    assert [name for name in cuda.calls if name != "cudaGetDevice"] == [
        "cudaGraphLaunch",
        "cudaStreamSynchronize",
    ]
    with load(tiny.folder, backend="onnxruntime", precision="fp32") as cpu:
        assert_alike([result], [cpu.predict(IMAGE)], points_only=True)


def test_a_long_batch_gives_each_frames_own_result(served):
    images = np.random.default_rng(7).integers(0, 256, (275, 32, 32, 3), np.uint8)
    results = served.predict_batch(images)
    assert np.array_equal([result.frame[..., :3] for result in results], images)
    edges = [0, 15, 16, 255, 256, 274]
    assert_alike([results[i] for i in edges], map(served.predict, images[edges]))


@pytest.mark.parametrize("count", [1, 4, 5, 13])
def test_each_batch_is_read_while_the_last_one_runs(cuda, count):
    rows = np.random.default_rng(6).integers(0, 256, (count, *SQUARE.shape), np.uint8)
    busy = []

    def source():
        for row in rows:
            busy.append(bool(cuda.streams[runner.stream]))
            yield row, None

    with mirror(SQUARE, 4) as runner:
        assert np.array_equal(runner.run_rows(source()), rows)
    assert busy == [index >= 4 for index in range(count)]


def test_asking_whether_cuda_works_leaves_the_current_device(cuda):
    cuda.cudaSetDevice(1)
    assert Engine("cuda", "fp32").obstacle() is None
    assert cuda.cudaGetDevice()[1] == 1


def test_cuda_turns_tf32_off_only_where_that_keeps_the_tensor_cores(fakes, tiny):
    for precision in ("fp32", "fp16"):
        Engine("cuda", precision).open(tiny, "encoder").close()
    assert [settings["use_tf32"] for settings in fakes.opened] == ["0", "1"]


@pytest.mark.parametrize("protocol", [lambda array: array, DlpackArray], ids=["interface", "dlpack"])
def test_a_frame_on_another_gpu_is_refused(served, cuda, protocol):
    frame = DeviceArray(cuda, IMAGE)
    cuda.elsewhere.add(frame.host.ctypes.data)
    with pytest.raises(InputError, match="frame is on GPU 1, but the model is on GPU 0"):
        served.predict(protocol(frame))
    cuda.cudaStreamSynchronize(LEGACY)
    frame.free()


def test_ambiguous_gpu_frames_are_refused(served, cuda, model):
    frame = DeviceArray(cuda, IMAGE)
    with pytest.raises(InputError, match="tensorrt"):
        model.predict(frame)
    for change, layout, cause in (
        ({"typestr": "<f4"}, "rgb", "float32"),
        ({"strides": (192, 6, 1)}, "rgb", "contiguous"),
        ({"shape": (3, 32, 32)}, "rgb", "channels first"),
        ({"shape": (30, 32), "strides": (96, 1)}, "i420", "contiguous"),
        ({}, "nv12", "NV12 frame is"),
    ):
        broken = type("Frame", (), {"__cuda_array_interface__": frame.__cuda_array_interface__ | change})()
        with pytest.raises(InputError, match=cause):
            served.predict(broken, layout=layout)
    served.predict(frame)
    frame.free()
