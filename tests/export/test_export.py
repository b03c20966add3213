"""Parity between PyTorch and every engine, and the graph lint."""

import numpy as np
import onnx
import pytest
import torch
from onnx import parser
from onnx.reference import ReferenceEvaluator

from semint.benchmarks.networks import random_generator
from semint.calibration.scoring.measures import psnr
from semint.data.generated import generate
from semint.data.samples import Purpose
from semint.export import export, parity
from semint.export.assemble import FP32_ERROR, check_values, run_graph
from semint.export.lint import lint
from semint.export.modules import GeneratorGraph, SamplerGraph
from semint.export.trace import trace
from semint.runtime import EngineError, InputError
from semint.runtime.backends.engines import matching
from semint.runtime.bundle.folder import Bundle
from semint.runtime.bundle.graphs import run_many
from semint.training import load_generator, open_run
from semint.training.networks.stylegan import GeneratorSpec
from semint.training.pictures import draw


@pytest.mark.parametrize("engine", [engine for engine in matching() if not engine.on_gpu], ids=str)
@pytest.mark.parametrize("batch", [1, 4])
def test_engines_agree_with_pytorch(tiny, tiny_run, engine, batch):
    if reason := engine.obstacle():
        pytest.skip(reason)
    trained = open_run(tiny_run)
    frames = np.stack([sample.frame for sample in generate(tiny, 6, 0, Purpose.SAMPLE)])
    estimate, encoder = trained.encoder(torch.from_numpy(frames)), trained.encoder
    standard = torch.stack(
        [estimate.point - estimate.below, estimate.point, estimate.point + estimate.above], 1
    )
    styles = (standard * encoder.deviation[encoder.channels] + encoder.mean[encoder.channels]).numpy()
    # Sorting swaps the ends of the factors whose scale is negative.
    expected = np.sort(styles * [f.scale for f in trained.factors] + [f.offset for f in trained.factors], 1)
    found = run_many(engine.open(tiny, "encoder", batch=batch), frames)[:, :9].reshape(-1, 3, 3)
    tolerance = {"fp32": 1e-5, "bf16": 0.01, "int8": 0.03}[engine.precision]
    assert np.abs((found - expected) / [f.range for f in trained.factors]).mean() < tolerance
    if engine.precision != "int8":
        best = encoder.styles(estimate.features)
        pictures = run_many(engine.open(tiny, "generator", batch=batch), best.numpy())
        assert psnr(pictures, draw(trained.generator, best)) > {"fp32": 70, "bf16": 35}[engine.precision]


class Synthesis(SamplerGraph):
    def forward(self, z):
        styles = self.generator.styles(z)
        return torch.cat([styles, self.generator.synthesize(styles).flatten(1)], 1)


@pytest.mark.parametrize("name", ["nvidia_ada.pkl", "rosinality.pt", "psp.pt"])
def test_each_reference_file_survives_export(data, name):
    expected = np.load(data / "expected.npz")
    z = torch.tensor(expected["z"]).float()
    styles, image = np.split(
        run_graph(trace(Synthesis(load_generator(data / name)), z), z.numpy()),
        [expected["styles"].shape[1]],
        1,
    )
    check_values("styles", styles, expected["styles"], 1e-4)
    check_values("image", image, expected["image"].reshape(len(z), -1), 1e-4)


@pytest.mark.parametrize("which", ["road", "tiny"])
def test_fp16_graphs_stay_finite_in_real_half_arithmetic(tiny, which):
    """ONNX's reference evaluator keeps every tensor in the type that the graph gives it."""
    bundle, rng = Bundle.open("road") if which == "road" else tiny, np.random.default_rng(0)
    sampler, exact = (
        matching("onnxruntime", "fp32")[0].open(bundle, role) for role in ("sampler", "generator")
    )
    usual = run_many(sampler, rng.normal(size=(300, bundle.manifest.generator.z)))
    styles = np.stack(
        [usual[0], usual.mean(0) + 6 * usual.std(0) * rng.choice([-1, 1], usual.shape[1])]
    ).astype(np.float32)
    for name, rows in (
        ("generator", styles),
        ("encoder", bundle.probes()[:2] | np.uint8([[[[0]]], [[[255]]]])),
    ):
        evaluator = ReferenceEvaluator(
            onnx.load_from_string(bundle.read(f"{name}.fp16.onnx")), new_ops=[Conv, ConvTranspose]
        )
        tensors = evaluator.run(None, {"input": rows}, intermediate=True)
        floats = [t for t in tensors.values() if isinstance(t, np.ndarray) and t.dtype.kind == "f"]
        assert sum(t.dtype == np.float16 for t in floats) > 20
        assert all(np.isfinite(t).all() for t in floats)
        if name == "generator":
            assert min(map(psnr, tensors["output"], run_many(exact, styles))) > 40


class _Convolution(onnx.reference.op_run.OpRun):
    """Accumulates in fp32 and rounds to the input's type, as tensor cores do. The stock ones are very slow."""

    op_domain = ""

    def _run(self, x, weight, bias=None, group=1, pads=None, strides=None, **_):
        tensors = (None if a is None else torch.tensor(a).float() for a in (x, weight, bias))
        return (
            self.function(*tensors, stride=strides, padding=pads[:2], groups=group).numpy().astype(x.dtype),
        )


class Conv(_Convolution):
    function = staticmethod(torch.nn.functional.conv2d)


class ConvTranspose(_Convolution):
    function = staticmethod(torch.nn.functional.conv_transpose2d)


def test_kernels_of_the_widest_layers_are_constants():
    generator = random_generator(GeneratorSpec((512, 512), 8, 8, 1))
    model = trace(GeneratorGraph(generator, torch.float32), generator.styles(torch.randn(2, 8)))
    constants = {tensor.name for tensor in model.graph.initializer}
    assert {node.input[1] for node in model.graph.node if node.op_type.startswith("Conv")} <= constants


def test_the_checks_can_fail(data):
    generator, z = load_generator(data / "psp.pt"), torch.randn(3, 32)
    model = trace(SamplerGraph(generator), z)
    generator.affine.bias += 0.01
    with pytest.raises(EngineError, match="differs from its source"):
        check_values("sampler", run_graph(model, z.numpy()), generator.styles(z).numpy(), FP32_ERROR)
    generator.const *= 1e5
    with pytest.raises(EngineError, match="overflows"):
        parity.check_half_range(generator, generator.styles(z))


def graph(body, inputs="float[1,1,4,4] x", output="float", opset=18, weights=""):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "own" : 1]>'
    return parser.parse_model(f"{header} g ({inputs}) => ({output}[?,?,?,?] y) {weights} {{ {body} }}")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (graph("k = Relu(x)\ny = Conv(x, k)"), "computed kernel"),
        (graph("y = RandomNormalLike(x)"), "random node"),
        (graph("y = own.upfirdn2d(x)"), "custom operator"),
        (graph("y = Relu(x)", opset=21), "opset 21"),
        (graph("y = Relu(x)", "double[1,1,4,4] x", "double"), "float64"),
        (graph("y = Transpose(x)", "uint8[1,1,4,4] x", "uint8"), "uint8 in Transpose"),
        (graph("y = Cast<to=6>(x)", "uint8[1,1,4,4] x", "int32"), "uint8 in Cast"),
        (graph("u = Cast<to=2>(x)\ny = Cast<to=1>(u)"), "uint8 in Cast"),
        (graph("h = Cast<to=10>(x)\ny = Mul(x, h)"), "mismatched types"),
        (
            graph('y = Resize<antialias=1, mode="linear">(x, , s)', weights="<float[4] s = {1,1,0.5,0.5}>"),
            "antialiased",
        ),
        (
            graph(
                "q = QuantizeLinear(x, s, z)\ny = DequantizeLinear(q, s, z)",
                weights="<float s = {1}, uint8 z = {128}>",
            ),
            "not symmetric",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_lint_refuses(model, cause):
    with pytest.raises(EngineError, match=cause):
        lint("graph", model)


def test_a_bundle_holds_no_pickle_and_no_path(tiny):
    for bundle in (tiny, Bundle.open("road")):
        assert {path.suffix for path in bundle.folder.iterdir()} == {".onnx", ".json", ".png", ".npz"}
        assert not any(
            b".py" in path.read_bytes()[:3000] or b"site-packages" in path.read_bytes()
            for path in bundle.folder.glob("*.onnx")
        )


def test_export_never_overwrites(tiny_run, tiny):
    with pytest.raises(InputError, match="already exists"):
        export(tiny_run, tiny.folder)
