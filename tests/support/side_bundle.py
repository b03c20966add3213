"""`road` with side inputs whose effect is known, so that a test can see which ones the encoder was given."""

from contextlib import closing

import numpy as np
import onnx
from helpers import WIDTHS_APART
from onnx import helper, numpy_helper

from semint.calibration.deploy import wanted_plans, with_plan
from semint.runtime.backends.engines import Engine
from semint.runtime.bundle.factors import BOX, SideInput
from semint.runtime.bundle.folder import Bundle
from semint.runtime.bundle.graphs import OUTPUT, SIDE_INPUT, OutputLayout, run_many
from semint.runtime.bundle.manifest import EngineCalibration

SPANS = {"speed": (0.0, 10.0), "tilt": (-1.0, 1.0)}


def _moved(graph, weights):
    model = onnx.load_from_string(graph)
    for node in model.graph.node:
        node.output[:] = ["unmoved" if name == OUTPUT else name for name in node.output]
    model.graph.input.append(
        helper.make_tensor_value_info(SIDE_INPUT, onnx.TensorProto.FLOAT, ["batch", len(weights)])
    )
    model.graph.initializer.append(numpy_helper.from_array(weights, "side_weights"))
    model.graph.node.append(helper.make_node("MatMul", [SIDE_INPUT, "side_weights"], ["moves"]))
    model.graph.node.append(helper.make_node("Add", ["unmoved", "moves"], [OUTPUT]))
    return model.SerializeToString()


def side_bundle(folder, names=("speed", "tilt"), boxes=True, needs_box=False):
    """Side input i is added to the three quantiles of factor i. The calibrations are road's, in fp32."""
    folder.mkdir(exist_ok=True)
    road = Bundle.open("road")
    inputs = [SideInput(name=name, span=(0, 1)) for name in BOX if boxes]
    inputs += [SideInput(name=name, span=SPANS[name]) for name in names]
    layout = OutputLayout.of(road.manifest)
    weights = np.zeros((len(inputs), layout.width), np.float32)
    for i, row in enumerate(weights):
        row[layout.quantiles[:, i]] = 1
    probe_inputs = np.random.default_rng(0).random((len(road.probes()), len(inputs)), np.float32)
    moves = (probe_inputs @ weights)[:, layout.quantiles]
    entries = [
        EngineCalibration(**entry.model_dump() | {"probes": (entry.probes + moves).tolist()})
        for entry in road.manifest.calibrations
        if entry.precision == "fp32" and entry.batch == 1
    ]
    return road.copied(folder).updated(
        {"encoder.fp32.onnx": _moved(road.read("encoder.fp32.onnx"), weights)},
        inputs=tuple(inputs),
        needs_box=needs_box,
        probe_inputs=tuple(map(tuple, probe_inputs.tolist())),
        calibrations=tuple(entries),
    )


def on_gpu(bundle, engines):
    """The bundle for fp32 GPU `engines`, with the CPU's lambda and domain check, and probes of their own."""
    if any(engine.backend == "tensorrt" for engine in engines):
        wanted = wanted_plans(bundle, [])
        for graph in ("encoder.fp32.onnx", "boxes.onnx"):
            bundle = with_plan(bundle, graph, wanted[graph])
    manifest = bundle.manifest
    entry = Engine("onnxruntime", "fp32").calibration(manifest).model_dump()
    entries = []
    for engine in engines:
        with closing(engine.open(bundle, "encoder")) as runner:
            outputs = run_many(runner, bundle.probes(), manifest.probe_inputs)
        probes = outputs[:, OutputLayout.of(manifest).quantiles].tolist()
        entries.append(EngineCalibration(**entry | {"backend": engine.backend, "probes": probes}))
    return bundle.updated({}, calibrations=tuple(entries))


def assert_read(road, results, frames, expected, precision="fp32"):
    """The encoder had these side inputs [n, S] beside each of `frames`. `road` is the plain model, in fp32."""
    expected = np.array(expected, np.float32)
    np.testing.assert_array_equal([result.inputs for result in results], expected)
    for result, frame, inputs in zip(results, frames, expected, strict=True):
        plain = road.predict(frame[..., :3])
        moves = np.pad(inputs, (0, len(plain.point) - len(inputs)))
        assert np.all(
            np.abs(result.point - plain.point - moves)
            <= WIDTHS_APART[precision] * (plain.upper - plain.lower)
        )
