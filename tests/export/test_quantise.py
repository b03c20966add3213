"""The two int8 forms, on `road` and on networks laid out as other people's are."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import python
from onnx import numpy_helper

from semint.export.editing import Examples
from semint.export.int8.activations import observe_maps
from semint.export.int8.kernels import Kernels
from semint.export.lint import lint
from semint.export.quantise import quantise
from semint.runtime import EngineError
from semint.runtime.bundle.folder import Bundle

FRAMES = np.random.default_rng(0).integers(0, 256, (16, 8, 12, 3), np.uint8)
FRONTS = {
    "pixels": "x = Transpose<perm=[0,3,1,2]>(f)",
    "normalised first": "n = Mul(f, gain)\nm = Sub(n, gain)\nx = Transpose<perm=[0,3,1,2]>(m)",
    "normalised last": "t = Transpose<perm=[0,3,1,2]>(f)\nn = Mul(t, gain)\nx = Sub(n, gain)",
}


def network(body):
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 18]>
        network (uint8[batch,8,12,3] input) => (float[batch,N] output) <float gain = {{0.01}}> {{
            f = Cast<to=1>(input)
            {body}
        }}"""
    )
    rng = np.random.default_rng(1)
    shapes = {"stem": (8, 3, 3, 3), "wide": (8, 8, 3, 3), "head": (2, 8, 1, 1)}
    for node in model.graph.node:
        node.name = f"makes {node.output[0]}"
        if node.op_type == "Conv":
            weight = rng.normal(0, 0.2, shapes[node.input[1]]).astype(np.float32)
            model.graph.initializer.append(numpy_helper.from_array(weight, node.input[1]))
    return model


def pooled(front):
    return network(
        f"""{FRONTS[front]}
        a = Conv(x, stem)
        b = Relu(a)
        c = Conv<pads=[1,1,1,1]>(b, wide)
        d = Add(b, c)
        e = Relu(d)
        p = GlobalAveragePool(e)
        h = Conv(p, head)
        output = Flatten(h)"""
    )


def run(model, frames):
    return ort.InferenceSession(model.SerializeToString()).run(None, {"input": frames})[0]


def examples(frames):
    return Examples(frames, np.zeros((len(frames), 0), np.float32))


def quantised(model, frames, symmetric):
    return quantise(model, examples(frames))[symmetric]


def quantised_inputs(model, kind):
    """For each node of a kind, which of its first two inputs come from int8."""
    restored = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    return [[name in restored for name in n.input[:2]] for n in model.graph.node if n.op_type == kind]


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("front", FRONTS)
def test_a_users_network_keeps_its_head_in_fp32(front, symmetric):
    exact = pooled(front)
    model = quantised(exact, FRAMES, symmetric)
    onnx.checker.check_model(model)
    lint("int8", model, for_tensorrt=symmetric)
    assert [weight for _, weight in quantised_inputs(model, "Conv")] == [not symmetric, True, False]
    expected = run(exact, FRAMES)
    assert np.abs(run(model, FRAMES) - expected).max() < 0.03 * np.abs(expected).max()


def uneven():
    """Blocks with depthwise convolutions and a shortcut, whose channels differ a hundredfold in size."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        uneven (uint8[batch,8,12,3] input) => (float[batch,16] output) {
            f = Cast<to=1>(input)  x = Transpose<perm=[0,3,1,2]>(f)
            a = Conv(x, stem)  b = Relu(a)  c = Conv<group=8, pads=[1,1,1,1]>(b, depthwise)  d = Relu(c)
            e = Conv<group=2>(d, project)  g = Add(b, e)  h = Conv<group=8>(g, last)  i = Conv(h, head)
            both = Concat<axis=1>(i, h)  pooled = GlobalAveragePool(both)  output = Flatten(pooled)
        }""")
    rng = np.random.default_rng(0)
    sizes = np.geomspace(0.01, 1, 8)[:, None, None, None]
    weights = {
        "stem": rng.normal(0.1, 1, (8, 3, 3, 3)) * sizes,
        "depthwise": rng.normal(0.2, 0.3, (8, 1, 3, 3)) / sizes,
        "project": rng.normal(0, 0.3, (8, 4, 1, 1)) * sizes,
        "last": rng.normal(0, 0.3, (8, 1, 3, 3)) / sizes,
        "head": rng.normal(size=(8, 8, 1, 1)),
    }
    model.graph.initializer.extend(
        numpy_helper.from_array(np.float32(w), name) for name, w in weights.items()
    )
    for node in model.graph.node:
        node.name = f"makes {node.output[0]}"
    return model


def test_evening_out_channels_changes_no_output():
    exact = uneven()
    maps = observe_maps(exact, list("xabcdegh"), examples(FRAMES))
    kernels = Kernels(exact, set("abcdegh"), maps)
    kernels.equalise()
    assert np.ptp(np.log10(kernels.maps["g"].peaks)) < np.ptp(np.log10(maps["g"].peaks)) - 1
    expected = run(exact, FRAMES)
    np.testing.assert_allclose(
        run(kernels.model([], 64), FRAMES), expected, atol=1e-4 * np.abs(expected).max()
    )


@pytest.mark.parametrize("symmetric", [False, True])
def test_faint_channels_survive_int8(symmetric):
    """With one range for the map as it is, the faintest would get two or three levels."""
    exact = uneven()
    frames = np.uint8(FRAMES * np.random.default_rng(0).uniform(0.2, 1, (16, 1, 1, 3)))
    expected = run(exact, frames)
    errors = run(quantised(exact, frames, symmetric), frames) - expected
    assert (np.sqrt(np.square(errors).mean(0)) < 0.1 * expected.std(0)).all()


def test_a_shortcut_past_an_activation_keeps_its_negative_values():
    exact = network(
        f"""{FRONTS["pixels"]}
        a = Conv(x, stem)  b = Relu(a)  c = Conv<pads=[1,1,1,1]>(b, wide)  d = Add(a, c)
        p = GlobalAveragePool(d)  output = Flatten(p)"""
    )
    expected = run(exact, FRAMES)
    for model in quantise(exact, examples(FRAMES)):
        assert np.abs(run(model, FRAMES) - expected).max() < 0.03 * np.abs(expected).max()


def test_a_network_without_convolutions_is_refused():
    with pytest.raises(EngineError, match="no convolutional backbone"):
        quantised(network("output = Flatten(f)"), FRAMES, False)


@pytest.fixture(scope="module")
def road():
    bundle = Bundle.open("road")
    return onnx.load_from_string(bundle.read("encoder.fp32.onnx")), bundle.probes()


def test_no_pair_of_products_can_saturate_on_a_cpu_without_vnni(road):
    model = quantised(*road, symmetric=False)
    kernels = [
        numpy_helper.to_array(t) for t in model.graph.initializer if t.data_type == t.INT8 and t.dims[1:]
    ]
    assert len(kernels) == 20
    assert 2 * 255 * max(np.abs(kernel.astype(int)).max() for kernel in kernels) < 2**15


def test_tensorrt_gets_only_the_shortcut_of_a_residual_add_in_int8(road):
    model = quantised(*road, symmetric=True)
    assert quantised_inputs(model, "Add")[:8] == [[False, True]] * 8
    assert not any(first for (first,) in quantised_inputs(model, "Relu"))
    assert quantised_inputs(model, "Conv")[1:20] == [[True, True]] * 19


def test_quantising_needs_no_pytorch():
    python("import sys, semint.export.quantise, semint.export.lint; assert 'torch' not in sys.modules")
