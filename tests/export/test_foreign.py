"""Models as exporters really write them become encoders that compute the same points."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from helpers import damaged
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, parser
from torch import nn

from semint.export.editing import Examples, open_session, run_rows
from semint.export.foreign.encoder import Network
from semint.export.foreign.interface import ImageInput, Normalisation, choose_columns
from semint.export.foreign.opsets import opset_of
from semint.export.foreign.reading import read_model
from semint.export.half import in_fp16
from semint.export.lint import lint
from semint.export.quiet import quiet
from semint.runtime import CheckpointError, EngineError, InputError, SemintError
from semint.runtime.bundle.factors import BOX, SideInput

FRAMES = np.random.default_rng(0).integers(0, 256, (5, 12, 16, 3)) * np.linspace(0.2, 1, 15).reshape(
    5, 1, 1, 3
)
FRAMES = FRAMES.astype(np.uint8)
EXAMPLES = Examples(FRAMES, np.zeros((5, 0), np.float32))
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Convolutional(nn.Module):
    def __init__(self, channels=3, last=False):
        super().__init__()
        self.last, self.head = last, nn.Linear(8 * 12, 2)
        self.stem = nn.Sequential(nn.Conv2d(channels, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6())
        self.block, self.down = nn.Conv2d(8, 8, 3, 1, 1), nn.Conv2d(8, 8, 3, 2, 1)

    def forward(self, x):
        x = self.stem((x.permute(0, 3, 1, 2) if self.last else x).to(self.head.weight.dtype))
        x = nn.functional.interpolate(torch.relu(x + self.block(x))[..., ::2, :], size=(6, 8))
        return self.head(self.down(x).reshape(x.shape[0], -1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 1, 8))
        self.norm, self.qkv, self.mix, self.head = (
            nn.LayerNorm(8),
            nn.Linear(8, 24),
            nn.Linear(8, 8),
            nn.Linear(8, 2),
        )

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        q, k, v = self.qkv(self.norm(x)).reshape(len(x), 13, 3, 2, 4).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(x), 13, 8)
        point = self.head(nn.functional.gelu(self.mix(x))[:, 0])
        return point[:, 0].squeeze(), point[:, 1:]


def nchw(x):
    return x.permute(0, 3, 1, 2)


OLD = {"dynamo": False}
FREE = OLD | {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
# A network, the user's own preprocessing of uint8 RGB [n, H, W, 3], our options for it, the batch and the export.
CASES = {
    "plain": (Convolutional, lambda x: nchw((x / 255 - MEAN) / STD), {"pixels": "imagenet"}, 1, {}),
    "transformer": (Transformer, lambda x: nchw(x / 127.5 - 1), {"pixels": "-1-1"}, 1, {}),
    "batch of 3": (Transformer, lambda x: nchw(x / 255), {"pixels": "0-1"}, 3, OLD | {"opset_version": 17}),
    "opset 11": (
        Convolutional,
        lambda x: nchw(((x / 255 - MEAN) / STD).flip(3)),
        {"pixels": "imagenet", "channels": "bgr"},
        2,
        OLD | {"opset_version": 11, "keep_initializers_as_inputs": True},
    ),
    "any size": (Convolutional, lambda x: nchw(x / 255), {"pixels": "0-1"}, 1, FREE),
    "caffe": (
        lambda: Convolutional(last=True),
        lambda x: x.flip(3) - torch.tensor([104.0, 117, 123]),
        {"pixels": "0-255", "channels": "bgr", "mean": (104, 117, 123)},
        1,
        OLD,
    ),
    "bytes": (lambda: Convolutional(last=True), lambda x: x, {"pixels": None}, 1, OLD),
    "grey": (
        lambda: Convolutional(1),
        lambda x: (
            (
                (x.double() @ torch.tensor([0.299, 0.587, 0.114], dtype=float)).round()[:, None].float() / 255
                - 0.5
            )
            / 0.2
        ),
        {"pixels": "0-1", "mean": (0.5,), "std": (0.2,)},
        1,
        OLD,
    ),
    "half": (lambda: Convolutional().half(), lambda x: nchw(x / 255).half(), {"pixels": "0-1"}, 1, OLD),
}


def exported(module, example, path, **options):
    with quiet():
        torch.onnx.export(module.eval(), (example,), path, verbose=False, **options)
    return path


def opened(path, pixels="0-1", **options):
    network = Network.open(path, pixels, size=(16, 12), **options)
    network.check(EXAMPLES)
    assert network.summary_length
    return network


@pytest.mark.parametrize("case", CASES)
def test_the_encoder_gives_pytorchs_points(case, tmp_path):
    build, preprocess, options, batch, export = CASES[case]
    torch.manual_seed(0)
    module, rows = build().eval(), preprocess(torch.from_numpy(FRAMES))
    network = opened(exported(module, rows[:batch].contiguous(), tmp_path / "m.onnx", **export), **options)
    with torch.no_grad():
        expected = module(rows)
    expected = (torch.column_stack(expected) if isinstance(expected, tuple) else expected).float().numpy()
    encoder = network.graph([[0], [1]])
    onnx.checker.check_model(encoder, full_check=True)
    (found,) = run_rows(open_session(encoder), EXAMPLES, 4)
    slack = np.ptp(expected, axis=0).min() * (0.1 if case == "half" else 0.01)
    np.testing.assert_allclose(found[:, 2:4], expected, atol=slack, rtol=0)
    assert found.shape[1] == 6 + network.activation_count
    assert np.ptp(found[:, 6:], axis=0).max() > 0
    lint(case, encoder)
    assert opset_of(encoder) == (20 if case == "transformer" else 18)  # its Gelu needs 20


def small(body="y = Gemm(pooled, w)", inputs="float[1,3,12,16] x", weight=1.0, opset=17):
    return parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": {opset}, "mine": 1]>
        small ({inputs}) => (float[?,?] y) <float[3,2] w = {{{weight}, 0, 0, 1, 1, 1}}, int64[2] two = {{0, 1}}>
        {{ mean = GlobalAveragePool(x)  pooled = Flatten(mean)  {body} }}
    """)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (small(inputs="float[1,3,12,16] x, float[1] speed"), "one --input NAME for each"),
        (small(inputs="float[1,3,12,16] x, float[1] speed, float[1] gear"), "3 inputs"),
        (small(inputs="float[1,3,12,16] x, float[1,1,12,16] depth"), r"as \[n\] or"),
        (small(inputs="float[3,12,16] x"), "batch of pictures"),
        (small(inputs="float[1,4,12,16] x"), "neither 3 channels nor 1"),
        (small(inputs="float[1,3,12,3] x"), "--layout"),
        (small(inputs="float[n,c,h,w] x"), "--layout"),
        (small(inputs="float[1,3,24,32] x"), "leave out --size"),
        (
            small("q, scale, zero = DynamicQuantizeLinear(pooled)  y = DequantizeLinear(q, scale, zero)"),
            "float model",
        ),
        (small("y = mine.Head(pooled)"), "cannot run the model"),
        (small("z = Gemm(pooled, w)  noise = RandomNormalLike(z)  y = Add(z, noise)"), "random"),
        (
            small("m = ReduceMean<axes=[0]>(pooled)  c = Sub(pooled, m)  y = Gemm(c, w)"),
            "depends on its batch",
        ),
        (small("y = Gather<axis=1>(pooled, two)"), "no convolution or linear layer"),
        (small("z = Gemm(pooled, w)  y = Log(z)", weight=-9.0), "not finite"),
    ],
)
def test_what_cannot_be_wrapped_is_refused(model, cause, tmp_path):
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(SemintError, match=cause):
        opened(tmp_path / "m.onnx")


def test_size_and_scaling_are_never_guessed():
    model = small(inputs="float[n,3,h,w] x")
    with pytest.raises(InputError, match="--size"):
        ImageInput.of(model, None, None)
    with pytest.raises(InputError, match="--pixels"):
        Normalisation.of(ImageInput.of(model, None, (16, 12)), None, "rgb")
    assert not ImageInput.of(small(inputs="float[1,3,12,3] x"), "nhwc", None).channels_first


@pytest.mark.parametrize(
    ("widths", "outputs", "expected"),
    [
        ({"y": 2}, [], [[0], [1]]),
        ({"B": 1, "logits": 7, "a": 1}, [], [[8], [0]]),
        ({"upper": 2, "point": 2, "lower": 2}, [], [[4, 2, 0], [5, 3, 1]]),
        ({"lower": 2, "upper": 2}, [], [[0, 2], [1, 3]]),
        ({"y": 6}, ["0,1,2", "y:4"], [[0, 1, 2], [4]]),
        ({"Identity:0": 1, "Identity_1:0": 3}, ["Identity:0", "Identity_1:0:2"], [[0], [3]]),
        ({"y": 6}, [], "one --output for each"),
        ({"first": 1, "second": 1}, [], "one --output for each"),
        ({"y": 2}, ["0"], "one --output for each"),
        ({"y": 2}, ["0", "2"], "not one of the model's values"),
        ({"y": 2, "z": 1}, ["0", "y"], "not one of the model's values"),
    ],
)
def test_outputs_are_matched_to_factors_or_refused(widths, outputs, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            choose_columns(widths, ["a", "b"], outputs)
    else:
        assert choose_columns(widths, ["a", "b"], outputs) == expected


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    (tmp_path / "inside").mkdir()
    (tmp_path / "weights").write_bytes(np.arange(6, dtype="<f4").tobytes())
    (tmp_path / "inside" / "own").write_bytes((tmp_path / "weights").read_bytes())
    (tmp_path / "inside" / "link").symlink_to(tmp_path / "weights")

    def read(location, rows=3):
        model = small()
        weights = model.graph.initializer[0]
        weights.CopyFrom(
            TensorProto(name="w", dims=[rows, 2], data_type=1, data_location=TensorProto.EXTERNAL)
        )
        weights.external_data.add(key="location", value=location)
        (tmp_path / "inside" / "m.onnx").write_bytes(model.SerializeToString())
        return read_model(tmp_path / "inside" / "m.onnx")

    assert onnx.numpy_helper.to_array(read("own").graph.initializer[0]).sum() == 15
    for location in ("../weights", str(tmp_path / "weights"), "link", "gone"):
        with pytest.raises(CheckpointError, match="external data"):
            read(location)
    with pytest.raises(InputError, match="over the limit"):
        read("own", rows=1 << 40)


@pytest.mark.parametrize("shared", [False, True])
def test_a_model_in_a_cache_of_links_is_read_with_its_data(shared, tmp_path):
    repository = tmp_path / "hub" / "models--someone--steering"
    snapshot = repository / "snapshots" / "main" / "onnx"
    blobs = repository / "blobs"
    for folder in (snapshot, blobs, tmp_path / "hub" / "blobs"):
        folder.mkdir(parents=True)
    model = small()
    weights = np.arange(6, dtype="f4").reshape(3, 2)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, snapshot / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for name, blob in (("m.onnx", "a1"), ("m.data", "b2")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    if shared:
        (blobs / "b2").rename(tmp_path / "hub" / "blobs" / "c3")
        (blobs / "b2").symlink_to("../../blobs/c3")
    assert (onnx.numpy_helper.to_array(read_model(snapshot / "m.onnx").graph.initializer[0]) == weights).all()

    (blobs / "b2").resolve().rename(tmp_path / "private")
    (snapshot / "m.data").unlink()
    (snapshot / "m.data").symlink_to(tmp_path / "private")
    with pytest.raises(CheckpointError, match="external data"):
        read_model(snapshot / "m.onnx")


def old(body, opset, **weights):
    """`body` makes `z` from the picture `x`, and the model gives a linear function of all of `z`."""
    model = parser.parse_model(f"""
        <ir_version: 4, opset_import: ["": {opset}]>
        old (float[1,3,12,16] x) => (float[1,2] y) {{ {body}  flat = Flatten(z)  y = MatMul(flat, w) }}
    """)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()
    )
    return model


def points(model, tmp_path):
    onnx.save(model, tmp_path / "m.onnx")
    return run_rows(open_session(opened(tmp_path / "m.onnx").graph([[0], [1]])), EXAMPLES, 5)[0][:, 2:4]


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize("shape", [(3, 12, 16), (3,)])
def test_batch_norms_that_are_not_spatial_are_folded(shape, opset, tmp_path):
    rng = np.random.default_rng(0)
    statistics = dict(zip(("scale", "bias", "mean", "var"), rng.uniform(0.5, 2, (4, *shape)), strict=True))
    w = rng.normal(size=(3 * 12 * 16, 2))
    body = "z = BatchNormalization<spatial=0, epsilon=0.1>(x, scale, bias, mean, var)"
    scale, bias, mean, var = (part if len(shape) > 1 else part[:, None, None] for part in statistics.values())
    z = (FRAMES.transpose(0, 3, 1, 2) / 255 - mean) / np.sqrt(var + 0.1) * scale + bias
    found = points(old(body, opset, w=w, **statistics), tmp_path)
    np.testing.assert_allclose(found, z.reshape(5, -1) @ w, atol=1e-3)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("operator", "opset", "scale"), [("Resize", 10, 1.5), ("Resize", 10, 0.75), ("Upsample", 9, 2.5)]
)
def test_old_resizing_samples_where_it_did(operator, opset, scale, mode, tmp_path):
    w = np.random.default_rng(0).normal(size=(3 * int(12 * scale) * int(16 * scale), 2))
    model = old(f'z = {operator}<mode="{mode}">(x, scales)', opset, w=w, scales=[1, 1, scale, scale])
    session = open_session(model)
    pictures = np.float32(FRAMES.transpose(0, 3, 1, 2) / 255)
    expected = np.concatenate([session.run(None, {"x": picture[None]})[0] for picture in pictures])
    np.testing.assert_allclose(points(model, tmp_path), expected, atol=1e-3)


def test_a_newer_opset_is_lowered_as_far_as_its_operators_allow(tmp_path):
    onnx.save(small("z = Gelu(pooled)  y = Gemm(z, w)", opset=21), tmp_path / "m.onnx")
    graph = opened(tmp_path / "m.onnx").graph([[0], [1]])
    assert opset_of(graph) == 20
    lint("the model", graph)


@pytest.mark.parametrize("boxes", [False, True])
@pytest.mark.parametrize(
    ("inputs", "body", "names"),
    [
        ("float[1,3,12,16] x, float[1,2] s", "t = Identity(s)", ["speed", "gear"]),
        ("double[n,2] s, float[n,3,12,16] x", "t = Cast<to=1>(s)", ["speed", "gear"]),
        ("float[1,3,12,16] x, int64[1] s", "f = Cast<to=1>(s)  t = Flatten(f)", ["gear"]),
    ],
)
def test_a_second_input_gets_the_named_columns(inputs, body, names, boxes, tmp_path):
    onnx.save(small(f"{body}  z = Gemm(pooled, w)  y = Add(z, t)", inputs), tmp_path / "m.onnx")
    network = Network.open(tmp_path / "m.onnx", "0-1", input_names=names)
    sides = [SideInput(name=name, span=(0, 9)) for name in (*(BOX if boxes else ()), *names)]
    network = replace(network, inputs=sides)
    examples = Examples(FRAMES, np.random.default_rng(0).integers(1, 9, (5, len(sides))).astype("f4"))
    network.check(examples)
    session = open_session(network.graph([[0], [1]]))
    expected = FRAMES.mean((1, 2)) / 255 @ [[1, 0], [0, 1], [1, 1]] + examples.inputs[:, -len(names) :]
    np.testing.assert_allclose(run_rows(session, examples, 2)[0][:, 2:4], expected, atol=1e-4)
    assert np.abs(run_rows(session, Examples(FRAMES, examples.inputs * -1e30), 5)[0]).max() < 100


@given(st.data())
def test_a_damaged_model_is_read_or_refused(tmp_path, data):
    (tmp_path / "m.onnx").write_bytes(data.draw(damaged(small().SerializeToString())))
    try:
        assert opened(tmp_path / "m.onnx").original.widths
    except SemintError as error:
        assert "\n" not in str(error)


def test_fp16_keeps_the_head_in_fp32_and_is_refused_where_it_would_overflow(tmp_path):
    torch.manual_seed(0)
    path = exported(Convolutional(), torch.zeros(1, 3, 12, 16), tmp_path / "m.onnx", **OLD)
    exact = opened(path).graph([[0], [1]])
    half = in_fp16(exact, EXAMPLES)
    lint("fp16", half)
    kinds = {tensor.name: tensor.data_type for tensor in half.graph.initializer}
    layers = [kinds[node.input[1]] for node in half.graph.node if node.op_type in ("Conv", "Gemm")]
    assert layers == [TensorProto.FLOAT16] * 2 + [TensorProto.FLOAT] * 2
    np.testing.assert_allclose(*(run_rows(open_session(m), EXAMPLES, 5)[0] for m in (exact, half)), atol=2e-3)
    with pytest.raises(EngineError, match="too large"):
        in_fp16(opened(path, std=(1e-5,)).graph([[0], [1]]), EXAMPLES)
