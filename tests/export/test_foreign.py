"""Models as exporters really write them become encoders that compute the same points."""

import numpy as np
import onnx
import pytest
import torch
from helpers import damaged
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, parser
from torch import nn

from semint.export.editing import Editor, open_session, run_rows
from semint.export.foreign.encoder import LEAST_SPREAD, Network
from semint.export.foreign.half import in_fp16
from semint.export.foreign.interface import ImageInput, Normalisation, choose_columns
from semint.export.foreign.reading import read_model
from semint.export.foreign.spreads import fit_spreads
from semint.export.lint import lint
from semint.export.quiet import quiet
from semint.runtime import CheckpointError, EngineError, Factor, InputError, SemintError

FRAMES = np.random.default_rng(0).integers(0, 256, (5, 12, 16, 3)) * np.linspace(0.2, 1, 15).reshape(
    5, 1, 1, 3
)
FRAMES = FRAMES.astype(np.uint8)
FACTORS = [Factor(name=name, span=(-1, 1)) for name in "ab"]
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
    network.check(FRAMES)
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
    encoder = network.encoder(FACTORS, [[0], [1]], None)
    onnx.checker.check_model(encoder, full_check=True)
    (found,) = run_rows(open_session(encoder), FRAMES, 4)
    slack = np.ptp(expected, axis=0).min() * (0.1 if case == "half" else 0.01)
    np.testing.assert_allclose(found[:, 2:4], expected, atol=slack, rtol=0)
    np.testing.assert_allclose(found[:, 4:6] - found[:, 2:4], 2 * LEAST_SPREAD, atol=1e-5)
    assert found.shape[1] == 6 + network.summary_length == 14
    assert np.ptp(found[:, 6:], axis=0).max() > 0
    if case != "transformer":  # whose Gelu needs opset 20
        lint(case, encoder)


def small(body="y = Gemm(pooled, w)", inputs="float[1,3,12,16] x", weight=1.0):
    return parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "mine": 1]>
        small ({inputs}) => (float[?,?] y) <float[3,2] w = {{{weight}, 0, 0, 1, 1, 1}}, int64[2] two = {{0, 1}}>
        {{ mean = GlobalAveragePool(x)  pooled = Flatten(mean)  {body} }}
    """)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (small(inputs="float[1,3,12,16] x, float[1] speed"), "2 inputs"),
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
    exact = opened(path).encoder(FACTORS, [[0], [1]], None)
    half = in_fp16(exact, FRAMES)
    lint("fp16", half)
    kinds = {tensor.name: tensor.data_type for tensor in half.graph.initializer}
    layers = [kinds[node.input[1]] for node in half.graph.node if node.op_type in ("Conv", "Gemm")]
    assert layers == [TensorProto.FLOAT16] * 2 + [TensorProto.FLOAT] * 2
    np.testing.assert_allclose(*(run_rows(open_session(m), FRAMES, 5)[0] for m in (exact, half)), atol=2e-3)
    with pytest.raises(EngineError, match="too large"):
        in_fp16(opened(path, std=(1e-5,)).encoder(FACTORS, [[0], [1]], None), FRAMES)


def test_spreads_adapt_only_where_that_helps():
    """The first factor's noise follows an activation, the second's is constant, and the third has quantiles."""
    rng = np.random.default_rng(0)

    def rows(n):
        difficulty, points = rng.normal(size=(n, 1)), 1000 + rng.normal(size=(n, 3))
        activations = [difficulty * np.ones(20) + 0.1 * rng.normal(size=(n, 20)), rng.normal(size=(n, 4))]
        truth = points + rng.normal(size=(n, 3)) * np.exp(difficulty * [0.8, 0, 0])
        return points, truth, activations

    points, truth, activations = rows(800)
    truth[::7, 0] = np.nan
    spreads = fit_spreads(points, truth, activations, np.arange(800), [True, True, False])
    assert spreads.gains[0] < 0.9 and spreads.gains[1:].tolist() == [1, 1]
    points, truth, activations = rows(4000)
    editor = Editor(small(), "test")
    inputs = {"p": points, "s": activations[0], "t": activations[1]}
    name = spreads.nodes(editor, "p", ["s", "t"])
    model = editor.finish(dict.fromkeys(inputs, (1, None)), {name: (1, None)})
    (sides,) = open_session(model).run(None, {key: value.astype("f4") for key, value in inputs.items()})
    below, above = sides[:, :3], sides[:, 3:]
    missed = ((truth < points - below) | (truth > points + above)).mean(0)
    assert missed[:2] == pytest.approx(0.1, abs=0.04)
    assert (below + above)[:, 0].mean() < 0.95 * 2 * np.quantile(np.abs(truth - points)[:, 0], 1 - missed[0])
    assert np.ptp(below[:, 1]) == 0 and not sides[:, 2::3].any()
