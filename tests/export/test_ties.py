"""What makes int8 the same on x86 and ARM. .ci/arm runs the result under emulation."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from semint.export.editing import Editor, open_session
from semint.export.floats import with_portable_floats
from semint.export.lint import lint
from semint.export.ties import avoid_ties
from semint.runtime.bundle.folder import Bundle

PAIRS = np.indices((256, 256), np.uint8).reshape(2, -1)


def new_editor():
    return Editor(
        onnx.helper.make_model(onnx.GraphProto(), opset_imports=[onnx.helper.make_opsetid("", 18)]), "t"
    )


def constants(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def quantised_sum(scales, zeros):
    editor = new_editor()
    terms = [editor.add("DequantizeLinear", *each) for each in zip("ab", scales, zeros, strict=False)]
    editor.add("QuantizeLinear", editor.add("Add", *terms), scales[2], zeros[2], out="sum")
    kind = TensorProto.UINT8, [PAIRS.shape[1]]
    return editor.finish({"a": kind, "b": kind}, {"sum": kind})


def scales_and_zeros(model):
    values = constants(model)
    nodes = [node for node in model.graph.node if node.op_type != "Add"]
    return np.array([[values[name] for name in node.input[1:]] for node in nodes], np.float64).T


def other_arithmetic_agrees(model):
    """Whether this CPU's kernel gives what 22-bit multipliers do, as on NEON, and what exact arithmetic does."""
    scales, zeros = scales_and_zeros(model)
    ratios = scales[:2] / scales[2]
    step = 2 ** (np.floor(np.log2(ratios.max())) - 21)
    found = open_session(model).run(None, dict(zip("ab", PAIRS, strict=True)))[0]
    sums = np.array([ratios, np.rint(ratios / step) * step]) @ (PAIRS - zeros[:2, None])
    return bool(np.all(found == np.clip(np.floor(sums + 0.5) + zeros[2], 0, 255)))


def test_every_pair_of_bytes_rounds_one_way():
    rng = np.random.default_rng(0)
    agreed_before = []
    for _ in range(40):
        scales = rng.lognormal(rng.uniform(-8, 2), 0.8, 3)
        model = quantised_sum(scales, rng.integers(0, 256, 3, np.uint8))
        agreed_before.append(other_arithmetic_agrees(model))
        avoid_ties(model)
        assert other_arithmetic_agrees(model)
        growth = scales_and_zeros(model)[0] - scales.astype(np.float32)
        assert np.all((growth >= 0) & (growth <= 0.004 * scales.max()))
    assert not all(agreed_before)


def test_biases_follow_their_scales():
    model = onnx.load_from_string(Bundle.open("road").read("encoder.int8.onnx"))
    producers = {node.output[0]: node for node in model.graph.node}
    layers = [
        [producers[name].input for name in node.input]
        for node in model.graph.node
        if node.op_type == "Conv" and all(name in producers for name in node.input)
    ][1:]
    for tensor in model.graph.initializer:
        if tensor.name in {source[1] for source, _, _ in layers}:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1.01), tensor.name)
            )
    before = constants(model)
    avoid_ties(model)
    after = constants(model)
    moved = [layer for layer in layers if after[layer[0][1]] != before[layer[0][1]]]
    assert moved
    for source, weights, bias in moved:
        np.testing.assert_allclose(after[bias[1]], after[source[1]] * after[weights[1]], rtol=1e-6)
        assert np.abs(after[bias[0]] - before[bias[0]] * before[source[1]] / after[source[1]]).max() < 0.51


def test_float_layers_keep_their_values_in_nodes_that_round_alike():
    rng = np.random.default_rng(1)
    editor = new_editor()
    add = editor.add
    x = add("HardSwish", add("BatchNormalization", "x", *rng.uniform(0.5, 2, (4, 6)), epsilon=0.1))
    gate = add("Conv", add("GlobalAveragePool", x), rng.normal(size=(6, 6, 1, 1)), rng.normal(size=6))
    x = add("Mul", x, add("HardSigmoid", gate))
    gate = add("Gemm", add("ReduceMean", x, [2, 3], keepdims=0), rng.normal(size=(6, 6)), transB=1)
    add("Mul", x, add("Unsqueeze", add("Sigmoid", gate), [2, 3]), out="gated")
    rounded = add("DequantizeLinear", add("QuantizeLinear", "gated", 0.1, np.uint8(128)), 0.1, np.uint8(128))
    add("GlobalAveragePool", rounded, out="head")
    maps = TensorProto.FLOAT, ["n", 6, 5, 5]
    model = editor.finish({"x": maps}, {"gated": maps, "head": (TensorProto.FLOAT, ["n", 6, 1, 1])})

    rewritten = with_portable_floats(model)
    lint("it", rewritten, for_tensorrt=False)
    kinds = [node.op_type for node in rewritten.graph.node]
    assert not {"BatchNormalization", "HardSwish", "HardSigmoid", "Conv", "GlobalAveragePool"} & set(
        kinds[:-1]
    )
    assert kinds[-1] == "GlobalAveragePool"
    inputs = {"x": rng.normal(0, 3, (4, 6, 5, 5)).astype(np.float32)}
    found, expected = (open_session(each).run(["gated"], inputs)[0] for each in (rewritten, model))
    np.testing.assert_allclose(found, expected, atol=1e-4)
