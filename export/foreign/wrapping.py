"""`wrap`: a user's ONNX image regressor and a labelled folder become an ordinary bundle."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, cast, get_args

import onnx
from typing_extensions import Unpack

from ...calibration.promise import LABELS_PROMISE, PromiseChanges, needs_of
from ...calibration.request import Request, with_promise
from ...calibration.scoring.observe import draw
from ...data.dataset import Columns, Role
from ...data.ledger import Ledger
from ...data.samples import Purpose
from ...data.sources import Locations, read_dataset
from ...data.spans import declared_factors, with_spans
from ...data.split import split
from ...runtime.backends.engines import matching
from ...runtime.bundle.atomic import new_folder
from ...runtime.bundle.factors import Factor
from ...runtime.bundle.folder import Bundle, Location
from ...runtime.bundle.manifest import Manifest, Outputs, Preprocessing
from ...runtime.bundle.promise import CAMERA
from ...runtime.errors import EngineError, InputError, SemintError
from ...runtime.inputs.frames import Pixels
from ..assemble import Named, calibrated, narrow_encoders, sample_frames, with_graph
from ..lint import lint
from .encoder import Network, middle_columns
from .half import in_fp16
from .interface import choose_columns
from .reading import refusing
from .tuning import PointError, Tuning

Fit = Literal["stretch", "crop"]
log = logging.getLogger(__name__)


class Wrapped(NamedTuple):
    bundle: Bundle
    errors: list[PointError]


def _manifest(path: Path, network: Network, factors: Sequence[Factor], fit: Fit) -> Manifest:
    image, rule = network.image, network.normalisation
    record = {
        "file": path.name,
        "centre": rule.centre.tolist(),
        "scale": rule.scale.tolist(),
        "mixing": rule.mixing.tolist(),
    }
    return Manifest(
        description=f"Wraps {path.name}.",
        preprocessing=Preprocessing(width=image.width, height=image.height, mask=False, fit=fit),
        outputs=Outputs(summary=network.summary_length),
        networks={"wrapped": record},
        factors=tuple(factors),
        corruptions=("clean",),
        promise=LABELS_PROMISE.model_copy(update={"camera": CAMERA}),
    )


def _report(
    network: Network, tuning: Tuning, errors: Sequence[PointError], columns: Sequence[Sequence[int]]
) -> None:
    """Said before the slow part. Wrong preprocessing costs width and not coverage, so it is no refusal."""
    for name, _, model, constant in errors:
        log.info("The mean error of %s is %.3g, where a constant guess has %.3g", name, model, constant)
        if model >= constant:
            log.warning(
                "%s is estimated no better than by a constant: check --pixels, --channels, --fit and the order "
                "of the factors, and that the model's outputs are in the labels' units",
                name,
            )
    truth, middles = tuning.truth[tuning.kept], middle_columns(columns)
    if better := network.original.better_options(tuning.frames, truth, middles, network.normalisation):
        log.warning("the model's error is clearly smaller with %s: was it trained that way?", better)


def _with_encoders(bundle: Bundle, exact: onnx.ModelProto, frames: Pixels) -> Bundle:
    """fp32, and each lower precision that this network allows."""
    try:
        lint("the model", exact)
    except EngineError as error:
        log.warning("TensorRT may refuse what the CPU engines run: %s", error)
    bundle = with_graph(bundle, "encoder.fp32.onnx", exact, linted=False)
    makers: dict[str, Callable[[], Iterable[Named]]] = {
        "fp16": lambda: narrow_encoders(bundle, exact, in_fp16(exact, frames[::8]), False, frames),
        "int8": lambda: narrow_encoders(bundle, exact, None, True, frames),
    }
    for precision, make in makers.items():
        try:
            with refusing("it cannot be converted"):
                graphs = list(make())
        except SemintError as error:
            log.info("Going on without %s, since %s", precision, error)
            continue
        for name, graph in graphs:
            bundle = with_graph(bundle, name, graph, linted=False)
    return bundle


def wrap(
    model: Location,
    out: Location,
    *,
    data: Locations,
    factors: Sequence[str],
    pixels: str | None = None,
    channels: str = "rgb",
    mean: Sequence[float] = (0,),
    std: Sequence[float] = (1,),
    layout: str | None = None,
    size: tuple[int, int] | None = None,
    fit: str = "stretch",
    outputs: Sequence[str] = (),
    units: Mapping[str, str] | None = None,
    limits: Mapping[str, tuple[float, float]] | None = None,
    backend: str = "auto",
    precision: str = "auto",
    seed: int = 0,
    unseen: bool = False,
    clip_frames: int | None = None,
    **changes: Unpack[PromiseChanges],
) -> Wrapped:
    """Calibrate the ONNX `model` on the labelled folder `data`, as a new bundle at `out`.

    The model must not have been trained on any row that `data` does not mark as `train`. With no
    `split` column, `unseen` must say that it was trained on none. `size` is
    (width, height). `backend` and `precision` narrow the CPU engines that are calibrated now, which is most
    of the work. Other keywords change the bundle's `Promise`, as in `calibrate`.
    """
    if all(engine.on_gpu for engine in matching(backend, precision)):
        raise InputError(
            "wrap calibrates CPU engines: for a GPU, run `semint build` or `semint calibrate` on its bundle"
        )
    if fit not in get_args(Fit):
        raise InputError(f"unknown fit {fit!r}: use stretch or crop")
    path, declared = (
        Path(model),
        declared_factors([factors] if isinstance(factors, str) else factors, units or {}, limits or {}),
    )
    with new_folder(Path(out)) as partial:
        network = Network.open(path, pixels, channels=channels, mean=mean, std=std, layout=layout, size=size)
        columns = choose_columns(network.original.widths, [factor.name for factor in declared], outputs)
        manifest = with_promise(_manifest(path, network, declared, cast(Fit, fit)), changes, with_data=True)
        dataset = read_dataset(data, Columns(declared, boxes=False), Ledger(), clip_frames=clip_frames)
        rows = split(dataset, Ledger(), needs_of(manifest.promise, manifest.names, "wrap", seed, unseen))
        spanned = with_spans(declared, rows.rows_of(Role.TRAIN, Role.TUNE))
        manifest = manifest.model_copy(update={"factors": tuple(spanned), "clip_frames": clip_frames})
        request = Request.on(manifest, rows, seed=seed)
        bundle = Bundle(partial, request.manifest)

        frames = sample_frames(bundle, request, Purpose.QUANTISATION)
        network.check(frames[:: len(frames) // 5 + 1])
        sources = request.sources(bundle, Purpose.TUNING)
        count = sum(source.count(Purpose.TUNING) for source in sources)
        tuning = Tuning.of(
            network, spanned, columns, draw(sources, Purpose.TUNING, "Trying the model"), count
        )
        errors = tuning.errors(spanned)
        _report(network, tuning, errors, columns)
        exact = network.encoder(spanned, columns, tuning.spreads(spanned, columns))
        calibrated(_with_encoders(bundle, exact, frames), request, backend, precision)
    return Wrapped(Bundle.open(Path(out)), errors)
