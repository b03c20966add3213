"""From trained networks to a calibrated bundle."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import onnx
import torch
from typing_extensions import Unpack

from ..calibration.promise import LABELS_PROMISE, PromiseChanges, changed_promise
from ..calibration.request import Request
from ..data.samples import Purpose
from ..data.sources import Locations, listed
from ..runtime.bundle.atomic import check_new_folder, new_folder
from ..runtime.bundle.folder import Bundle, Location
from ..runtime.bundle.manifest import GeneratorSizes, Manifest, Outputs
from ..runtime.bundle.promise import Promise
from ..runtime.errors import EngineError, InputError
from ..runtime.progress import track
from ..training.factors.invert import inverted_photos
from ..training.networks.encoder import Encoder
from ..training.networks.stylegan import Generator, StyledConv
from ..training.saved import Trained, open_run
from . import parity
from .assemble import (
    FP32_ERROR,
    PRECISIONS,
    Named,
    calibrated,
    check_values,
    drawn,
    run_encoder,
    run_graph,
    with_encoders,
    with_graph,
)
from .editing import Examples
from .lint import lint
from .modules import EncoderGraph, GeneratorGraph, HeadGraph, SamplerGraph, folded
from .refit import tuning_rows, with_fitted_head
from .trace import trace

log = logging.getLogger(__name__)


def _manifest(trained: Trained) -> Manifest:
    config = trained.config
    encoder = trained.encoder.spec
    sizes = None
    networks = {"encoder": asdict(encoder)}
    if trained.generator is not None:
        spec = trained.generator.spec
        noise = any(isinstance(layer, StyledConv) and layer.noisy for layer in trained.generator.layers)
        networks["generator"] = asdict(spec) | {"noise": noise}
        sizes = GeneratorSizes(z=spec.z_dim, styles=spec.style_dim, resolution=spec.resolution)
    return Manifest(
        description=trained.description,
        preprocessing=trained.rules,
        outputs=Outputs(summary=encoder.summary, features=encoder.features if sizes else 0),
        generator=sizes,
        networks=json.loads(json.dumps(networks)),
        factors=trained.factors,
        inputs=trained.inputs,
        needs_box=trained.needs_box,
        corruptions=trained.corruptions,
        promise=(LABELS_PROMISE if config.data else Promise()).model_copy(update={"camera": config.camera}),
        clip_frames=config.clip_frames if config.data else None,
    )


@torch.no_grad()
def _generator_graphs(generator: Generator, encoder: Encoder, half: bool) -> Iterator[Named]:
    random = torch.Generator().manual_seed(1)
    z = torch.randn(3, generator.spec.z_dim, generator=random)
    features = torch.randn(3, encoder.spec.features, generator=random)
    for name, module, rows in (
        ("sampler.onnx", SamplerGraph(generator), z),
        ("head.onnx", HeadGraph(encoder), features),
    ):
        model = trace(module, rows)
        check_values(name, run_graph(model, rows.numpy()), module(rows).numpy(), FP32_ERROR)
        yield name, model

    styles = generator.styles(z)
    count = generator.spec.style_dim
    exact = GeneratorGraph(generator, torch.float32)
    expected = torch.cat([exact(row) for row in styles.split(1)]).numpy()
    model = trace(exact, styles)
    parity.check_pictures("generator.fp32.onnx", run_graph(model, styles.numpy()), expected, parity.FP32_PSNR)
    yield "generator.fp32.onnx", model
    if half:
        far = (
            encoder.mean[:count]
            + 6 * encoder.deviation[:count] * torch.randn(2, count, generator=random).sign()
        )
        try:
            parity.check_half_range(generator, torch.cat([styles[:1], far]))
        except EngineError as error:
            log.warning("GPUs will draw pictures in fp32, since %s", error)
            return
        model = trace(GeneratorGraph(generator, torch.float16), styles)
        pictures = run_graph(model, styles[:1].numpy())
        parity.check_pictures("generator.fp16.onnx", pictures, expected[:1], parity.FP16_PSNR)
        yield "generator.fp16.onnx", model


@torch.no_grad()
def _encoder_graph(trained: Trained, examples: Examples) -> onnx.ModelProto:
    """In fp32, with the network's own spreads."""
    rows = [torch.from_numpy(part) for part in next(examples.batches(len(examples))).values()]
    model = trace(EncoderGraph(folded(trained.encoder), trained.factors), *rows)
    expected = EncoderGraph(trained.encoder, trained.factors)(*rows).numpy()
    check_values("encoder.fp32.onnx", run_encoder(model, examples), expected, FP32_ERROR)
    return model


def _check_precisions(precisions: Sequence[str]) -> None:
    if unknown := set(precisions) - set(PRECISIONS):
        raise InputError(
            f"unknown precision {min(unknown)!r}: use {', '.join(PRECISIONS)} (bf16 comes with fp32)"
        )


def _request(
    trained: Trained,
    data: Locations | None,
    clip_frames: int | None,
    n: int | None,
    seed: int,
    changes: PromiseChanges,
) -> Request:
    """With no `data`, a run of labels is calibrated on its own folders."""
    own = listed(trained.config.data.folder) if trained.config.data and not listed(data) else []
    for folder in own:
        if not folder.is_dir():
            raise InputError(
                f"the run's labelled folder {folder} is gone: say where it is now with --data DIR"
            )
    return Request.of(
        _manifest(trained),
        trained.ledger,
        changes,
        data=own or data,
        own_folder=bool(own),
        clip_frames=clip_frames,
        n=n,
        seed=seed,
    )


def write_bundle(
    trained: Trained,
    out: Location,
    *,
    precisions: Sequence[str] = PRECISIONS,
    data: Locations | None = None,
    clip_frames: int | None = None,
    n: int | None = None,
    seed: int = 0,
    **changes: Unpack[PromiseChanges],
) -> Bundle:
    """Export, check, quantise, and only then calibrate, on every CPU engine that works here."""
    _check_precisions(precisions)
    check_new_folder(Path(out))
    half = "fp16" in precisions
    request = _request(trained, data, clip_frames, n, seed, changes)
    with new_folder(Path(out)) as partial:
        bundle = Bundle(partial, request.manifest)
        if trained.generator is not None:
            graphs = _generator_graphs(trained.generator, trained.encoder, half)
            for name, model in track(graphs, "Exporting the generator", 4 if half else 3):
                lint(name, model)
                bundle = with_graph(bundle, name, model)
        examples = Examples.of(drawn(bundle, request, Purpose.QUANTISATION))
        exact = _encoder_graph(trained, examples.some(8))
        # Generated rows are never seen twice, so a network that learns from them has the spreads of new ones.
        if bundle.manifest.labelled and trained.config.encoder.refit:
            tuning = tuning_rows(request, exact, bundle.manifest.outputs)
            bundle, exact = with_fitted_head(bundle, request, exact, tuning)
        calibrated(with_encoders(bundle, exact, examples, precisions), request)
    return Bundle.open(Path(out))


def export(
    run: Location,
    out: Location,
    *,
    precisions: Sequence[str] = PRECISIONS,
    photos: Location | None = None,
    data: Locations | None = None,
    clip_frames: int | None = None,
    n: int | None = None,
    seed: int = 0,
    **changes: Unpack[PromiseChanges],
) -> Bundle:
    """A finished training run as a calibrated bundle at `out`. The other options are `write_bundle`'s.

    A generator that was learnt from real pictures does not draw all that they show, so its bundle is
    calibrated on real ones: unlabelled `photos`, or those that training held back. They are inverted
    once, into the run's folder. `source="generated"` makes a promise about generated pictures instead.
    """
    trained = open_run(run)
    generator = trained.config.generator
    chosen = changes.get("source") == "generated" or bool(listed(data))
    if photos is not None and (chosen or trained.config.data):
        raise InputError(
            "--photos would be ignored beside labels, --data or --source generated: leave one out"
        )
    if photos is not None or (generator and not generator.scene and not trained.config.data and not chosen):
        # Inversion is slow, so whatever would be refused after it is refused now.
        check_new_folder(Path(out))
        _check_precisions(precisions)
        promise = changed_promise(Promise(), changes, with_data=True)
        data = inverted_photos(trained, Path(run), photos, clip_frames, promise)
        # The inverted folder names its own clips.
        clip_frames = 1 if (clip_frames or trained.config.clip_frames) == 1 else None
    return write_bundle(
        trained, out, precisions=precisions, data=data, clip_frames=clip_frames, n=n, seed=seed, **changes
    )
