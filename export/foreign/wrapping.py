"""`wrap`: a user's ONNX image regressor and a labelled folder become an ordinary bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, cast, get_args

from typing_extensions import Unpack

from ...calibration.promise import LABELS_PROMISE, PromiseChanges, needs_of
from ...calibration.request import Request, with_promise
from ...data.dataset import Columns, Role
from ...data.ledger import Ledger
from ...data.samples import Purpose
from ...data.sources import Locations, read_dataset
from ...data.spans import check_inputs, declared_factors, needs_box, side_inputs, with_spans
from ...data.split import split
from ...runtime.backends.engines import matching
from ...runtime.bundle.atomic import new_folder
from ...runtime.bundle.factors import Factor
from ...runtime.bundle.folder import Bundle, Location
from ...runtime.bundle.manifest import Manifest, Outputs, Preprocessing
from ...runtime.bundle.promise import CAMERA
from ...runtime.errors import InputError
from ..assemble import calibrated, drawn, with_encoders
from ..editing import Examples
from ..refit import tuning_rows, with_fitted_head
from .checks import PointError, advise_on_preprocessing, point_errors
from .encoder import Network
from .interface import choose_columns

Fit = Literal["stretch", "crop"]


class Wrapped(NamedTuple):
    bundle: Bundle
    errors: list[PointError]


def _manifest(path: Path, network: Network, factors: Sequence[Factor], fit: Fit) -> Manifest:
    """Its side inputs and outputs are known only once the rows have their roles."""
    image = network.image
    rule = network.normalisation
    record = {
        "file": path.name,
        "centre": rule.centre.tolist(),
        "scale": rule.scale.tolist(),
        "mixing": rule.mixing.tolist(),
    }
    return Manifest(
        description=f"Wraps {path.name}.",
        preprocessing=Preprocessing(width=image.width, height=image.height, mask=False, fit=fit),
        outputs=Outputs(summary=1),
        networks={"wrapped": record},
        factors=tuple(factors),
        corruptions=("clean",),
        promise=LABELS_PROMISE.model_copy(update={"camera": CAMERA}),
    )


def wrap(
    model: Location,
    out: Location,
    *,
    data: Locations,
    factors: Sequence[str],
    inputs: Sequence[str] = (),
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

    The model must not have been trained on any row that `data` does not mark as `train`. With no `split` column,
    `unseen` must say that it was trained on none. `inputs` names the columns that are side inputs, in the order of
    the model's second input if it has one. `size` is (width, height). `backend` and `precision` narrow the CPU
    engines that are calibrated now, which is most of the work. Other keywords change the bundle's `Promise`.
    """
    if all(engine.on_gpu for engine in matching(backend, precision)):
        raise InputError(
            "wrap calibrates CPU engines: for a GPU, run `semint build` or `semint calibrate` on its bundle"
        )
    if fit not in get_args(Fit):
        raise InputError(f"unknown fit {fit!r}: use stretch or crop")
    path = Path(model)
    names = [factors] if isinstance(factors, str) else factors
    inputs = [inputs] if isinstance(inputs, str) else inputs
    declared = declared_factors(names, units or {}, limits or {})
    check_inputs(names, inputs)
    with new_folder(Path(out)) as partial:
        network = Network.open(
            path, pixels, channels=channels, mean=mean, std=std, layout=layout, size=size, input_names=inputs
        )
        columns = choose_columns(network.original.widths, names, outputs)
        manifest = with_promise(_manifest(path, network, declared, cast(Fit, fit)), changes, with_data=True)
        dataset = read_dataset(data, Columns(declared, inputs), Ledger(), clip_frames=clip_frames)
        rows = split(dataset, Ledger(), needs_of(manifest.promise, names, "wrap", seed, unseen))
        network = replace(network, inputs=side_inputs(rows))
        learnt = {
            "factors": tuple(with_spans(declared, rows.rows_of(Role.TRAIN, Role.TUNE))),
            "inputs": network.inputs,
            "needs_box": needs_box(rows),
            "outputs": Outputs(summary=network.summary_length),
            "clip_frames": clip_frames,
        }
        request = Request.on(manifest.model_copy(update=learnt), rows, seed=seed)
        bundle = Bundle(partial, request.manifest)

        training = drawn(bundle, request, Purpose.QUANTISATION)
        examples = Examples.of(training)
        network.check(examples.some(5))
        graph = network.graph(columns)
        tuning = tuning_rows(request, graph, Outputs(summary=network.activation_count))
        errors = point_errors(request.manifest.factors, tuning)
        advise_on_preprocessing(network, columns, request)
        bundle, exact = with_fitted_head(bundle, request, graph, tuning, training)
        calibrated(with_encoders(bundle, exact, examples), request, backend, precision)
    return Wrapped(Bundle.open(Path(out)), errors)
