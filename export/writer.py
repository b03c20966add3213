"""From trained networks to a calibrated bundle."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from ..calibration.data.samples import Purpose, generate
from ..calibration.procedure import ROWS, calibrate_engines, runnable
from ..calibration.request import Request
from ..runtime.bundle.atomic import new_folder
from ..runtime.bundle.folder import PROBES, Bundle, Location, encode_probes
from ..runtime.bundle.graphs import INGEST
from ..runtime.bundle.manifest import GeneratorSizes, Manifest, Outputs, Preprocessing
from ..runtime.errors import EngineError, InputError
from ..runtime.inputs.frames import Pixels
from ..runtime.progress import track
from ..training.networks.stylegan import StyledConv
from ..training.run import Trained, open_run
from . import parity
from .lint import lint
from .modules import EncoderGraph, GeneratorGraph, HeadGraph, IngestGraph, SamplerGraph, folded
from .quantise import quantise
from .trace import trace, trace_inputs

PRECISIONS = ("fp32", "fp16", "int8")
log = logging.getLogger(__name__)

_PROBES = 10
_Graphs = Iterator[tuple[str, onnx.ModelProto]]


def _manifest(trained: Trained) -> Manifest:
    generator, encoder = trained.generator.spec, trained.encoder.spec
    noise = any(isinstance(layer, StyledConv) and layer.noisy for layer in trained.generator.layers)
    return Manifest(
        description=trained.description,
        preprocessing=Preprocessing(width=encoder.size, height=encoder.size, mask=encoder.mask),
        outputs=Outputs(summary=encoder.summary, features=encoder.features),
        generator=GeneratorSizes(
            z=generator.z_dim,
            styles=generator.style_dim,
            resolution=generator.resolution,
        ),
        networks=json.loads(
            json.dumps({"generator": asdict(generator) | {"noise": noise}, "encoder": asdict(encoder)})
        ),
        factors=trained.factors,
        corruptions=trained.corruptions,
    )


@torch.no_grad()
def _generator_graphs(trained: Trained, half: bool) -> _Graphs:
    generator, encoder = trained.generator, trained.encoder
    random = torch.Generator().manual_seed(0)
    z = torch.randn(3, generator.spec.z_dim, generator=random)
    features = torch.randn(3, encoder.spec.features, generator=random)
    for name, module, rows in (
        ("sampler.onnx", SamplerGraph(generator), z),
        ("head.onnx", HeadGraph(encoder), features),
    ):
        model = trace(module, rows)
        parity.check_values(name, model, module, rows, parity.FP32_ERROR)
        yield name, model

    styles = generator.styles(z)
    exact = GeneratorGraph(generator, torch.float32)
    expected = torch.cat([exact(row) for row in styles.split(1)]).numpy()
    model = trace(exact, styles)
    parity.check_pictures("generator.fp32.onnx", parity.run_graph(model, styles), expected, parity.FP32_PSNR)
    yield "generator.fp32.onnx", model
    if half:
        signs = torch.randn(2, generator.spec.style_dim, generator=random).sign()
        try:
            parity.check_half_range(
                generator, torch.cat([styles[:1], encoder.mean + 6 * encoder.deviation * signs])
            )
        except EngineError as error:
            log.warning("GPUs will draw pictures in fp32, since %s", error)
            return
        model = trace(GeneratorGraph(generator, torch.float16), styles)
        parity.check_pictures(
            "generator.fp16.onnx", parity.run_graph(model, styles[:1]), expected[:1], parity.FP16_PSNR
        )
        yield "generator.fp16.onnx", model


def _encoder_graphs(trained: Trained, frames: Pixels, precisions: Sequence[str]) -> _Graphs:
    reference = EncoderGraph(trained.encoder, trained.factors)
    rows = torch.from_numpy(frames[:8])

    def checked(name: str, model: onnx.ModelProto, limit: float) -> tuple[str, onnx.ModelProto]:
        parity.check_values(name, model, reference, rows, limit)
        return name, model

    exact = trace(EncoderGraph(folded(trained.encoder, torch.float32), trained.factors), rows)
    yield checked("encoder.fp32.onnx", exact, parity.FP32_ERROR)
    if "fp16" in precisions:
        half = trace(EncoderGraph(folded(trained.encoder, torch.float16), trained.factors), rows)
        yield checked("encoder.fp16.onnx", half, parity.FP16_ERROR)
    if "int8" in precisions:
        yield checked("encoder.int8.onnx", quantise(exact, frames, symmetric=False), parity.INT8_ERROR)
        yield checked(
            "encoder.int8-symmetric.onnx", quantise(exact, frames, symmetric=True), parity.INT8_ERROR
        )

    size, _, channels = frames.shape[1:]
    inputs = {
        "pixels": (torch.zeros(7, 11, dtype=torch.uint8), {0: "height", 1: "bytes"}),
        "rows": (torch.zeros(2, size, 7), {0: "planes", 2: "height"}),
        "columns": (torch.zeros(2, 11, size * channels), {0: "planes", 1: "bytes"}),
        "overlay": (torch.zeros(2, size, size * channels), {}),
    }
    yield INGEST, trace_inputs(IngestGraph((size, size, channels)), inputs)


def _add(bundle: Bundle, graphs: _Graphs, label: str, count: int) -> Bundle:
    for name, model in track(graphs, label, count):
        lint(name, model, for_tensorrt=name != "encoder.int8.onnx")
        bundle = bundle.updated({name: model.SerializeToString()})
    return bundle


def write_bundle(
    trained: Trained,
    out: Location,
    *,
    precisions: Sequence[str] = PRECISIONS,
    data: Location | None = None,
    n: int = ROWS,
    seed: int = 0,
    **promise: Any,
) -> Bundle:
    """Export, check, quantise, and only then calibrate, on every CPU engine that works here."""
    if unknown := set(precisions) - set(PRECISIONS):
        raise InputError(
            f"unknown precision {min(unknown)!r}: use {', '.join(PRECISIONS)} (bf16 comes with fp32)"
        )
    manifest = _manifest(trained)
    request = Request.of(manifest, data, n, seed, promise)
    with new_folder(Path(out)) as partial:
        half = "fp16" in precisions
        bundle = _add(
            Bundle(partial, manifest), _generator_graphs(trained, half), "Exporting the generator", 3 + half
        )

        def frames(count: int, purpose: Purpose) -> Pixels:
            return np.stack(
                [sample.frame for sample in track(generate(bundle, count, seed, purpose), "Sampling", count)]
            )

        bundle = bundle.updated({PROBES: encode_probes(frames(_PROBES, Purpose.PROBES))})
        graphs = _encoder_graphs(trained, frames(min(max(n // 10, 8), 512), Purpose.QUANTISATION), precisions)
        bundle = _add(bundle, graphs, "Exporting the encoder", 2 + half + 2 * ("int8" in precisions))
        calibrate_engines(bundle, runnable(bundle), request)
    return Bundle.open(Path(out))


def export(run: Location, out: Location, **options: Any) -> Bundle:
    """A finished training run as a calibrated bundle at `out`. The options are `write_bundle`'s."""
    return write_bundle(open_run(run), out, **options)
