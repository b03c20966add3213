"""A frozen file's pixels are the runtime's, for every layout, box and engine."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from semint.export.editing import Editor, open_session
from semint.export.frozen.boxes import cut_boxes, shares_of
from semint.export.frozen.crops import box_frames
from semint.export.frozen.resize import Camera, Resizer, whole_frames
from semint.runtime import InputError
from semint.runtime.backends.engines import Engine
from semint.runtime.bundle.manifest import Preprocessing
from semint.runtime.inputs.frames import box_shares, fit_box
from semint.runtime.inputs.preprocess import prepare

TARGETS = ["onnxruntime", "openvino", "portable"]
CAMERAS = [
    ("crop", 1920, 1080, "rgb"),
    ("stretch", 643, 481, "rgb"),
    ("crop", 131, 900, "bgra"),
    ("stretch", 30, 20, "bgr"),
    ("crop", 128, 96, "rgb"),
    ("crop", 64, 48, "rgb"),
    ("stretch", 1242, 374, "nv12"),
    ("crop", 482, 366, "i420-709"),
    ("crop", 402, 301, "uyvy-full"),
]


def started(target, fit, mask=False):
    empty = onnx.helper.make_model(onnx.GraphProto(), opset_imports=[onnx.helper.make_opsetid("", 18)])
    editor = Editor(empty, "test")
    image = editor.add("Cast", "image", to=TensorProto.FLOAT) if target == "portable" else "image"
    return Resizer(editor, target, Preprocessing(width=64, height=48, mask=mask, fit=fit), exact=True), image


def run(resizer, inputs, outputs):
    """On the engine that the nodes are for."""
    outputs = [resizer.editor.add("Cast", output, to=TensorProto.FLOAT) for output in outputs]
    kinds = {name: (onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in inputs.items()}
    model = resizer.editor.finish(kinds, dict.fromkeys(outputs, (TensorProto.FLOAT, None)))
    if resizer.target != "openvino":
        return open_session(model).run(None, inputs)
    if Engine("openvino", "fp32").obstacle():
        pytest.skip("OpenVINO does not run here")
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    return core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)(inputs).to_tuple()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CAMERAS, ids=str)
def test_whole_frames(target, case):
    fit, *size = case
    camera = Camera(*size)
    resizer, image = started(target, fit, mask=camera.width % 3 == 0)
    frames = np.random.default_rng(1).integers(0, 256, (2, *camera.shape), np.uint8)
    outputs = [whole_frames(replace(resizer, exact=exact), image, camera) for exact in (True, False)]
    exact, quick = run(resizer, {"image": frames}, outputs)
    expected = np.array([prepare(resizer.rules, frame, layout=camera.layout) for frame in frames])
    np.testing.assert_array_equal(exact, expected)
    assert np.abs(quick - expected).max() <= 1
    assert np.mean(quick != expected) < 0.01


def awkward_boxes(rng, camera, count):
    """Overhanging and tiny ones, with edges in tenths, so that many are within a rounding of half a pixel."""
    size = np.array([camera.width, camera.height])
    boxes = np.hstack([rng.uniform(-0.2, 1, (count, 2)) * size, rng.random((count, 2)) ** 2 * size + 0.1])
    return np.vstack([boxes.round(1), [(-1e6, -1e6, 3e6, 3e6), (*(size - 0.1), 5, 5)]]).astype(np.float32)


def accepted(rules, camera, box):
    try:
        fit_box(rules, camera.height, camera.width, box)
    except InputError:
        return False
    return True


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CAMERAS[1::2] + CAMERAS[6::2], ids=str)
def test_boxes(target, case):
    fit, *size = case
    camera = Camera(*size, boxes=True)
    resizer, image = started(target, fit)
    rng = np.random.default_rng(2)
    frame = rng.integers(0, 256, camera.shape, np.uint8)
    boxes = np.array([box for box in awkward_boxes(rng, camera, 24) if accepted(resizer.rules, camera, box)])
    output = box_frames(resizer, image, cut_boxes(resizer.editor, "boxes", camera), camera)
    (found,) = run(resizer, {"image": frame[None], "boxes": boxes}, [output])
    expected = [prepare(resizer.rules, frame, layout=camera.layout, region=box) for box in boxes]
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("target", TARGETS[:2])
def test_boxes_are_cut_and_refused_as_in_python(target):
    camera = Camera(640, 360, boxes=True)
    resizer, _ = started(target, "crop")
    rng = np.random.default_rng(3)
    boxes = awkward_boxes(rng, camera, 5000)
    odd = [np.nan, np.inf, -np.inf, 0, -3, 0.5, -0.5, 0.49999997, 640, 3e38]
    boxes[np.arange(400), rng.integers(0, 4, 400)] = rng.choice(odd, 400)
    cut = cut_boxes(resizer.editor, "boxes", camera)
    shares, valid = run(resizer, {"boxes": boxes}, [shares_of(resizer.editor, cut, camera), cut.valid])
    good = np.array([accepted(resizer.rules, camera, box) for box in boxes])
    np.testing.assert_array_equal(valid, good)
    expected = [
        box_shares(box if ok else (0, 0, 1, 1), 360, 640) for box, ok in zip(boxes, good, strict=True)
    ]
    np.testing.assert_allclose(shares, expected, atol=0.01 / 640)
