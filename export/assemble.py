"""From a network's graph to a calibrated bundle, with no PyTorch: quantise first, and calibrate second.

Trained and wrapped encoders take the same steps: `refit.with_fitted_head`, `with_encoders` and `calibrated`.
"""

import logging
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from ..calibration.procedure import calibrate_engines, runnable
from ..calibration.request import Request
from ..calibration.scoring.observe import draw
from ..data.samples import Purpose, Sample
from ..runtime.bundle.folder import PROBES, Bundle, encode_probes
from ..runtime.bundle.graphs import INPUT, OutputLayout
from ..runtime.errors import EngineError, SemintError
from ..runtime.progress import track
from .editing import Examples, open_session, refusing, run_rows
from .half import in_fp16
from .lint import lint
from .metadata import mark_uncalibrated
from .quantise import quantise

PRECISIONS = ("fp32", "fp16", "int8")

FP32_ERROR = 1e-4
"""The limit on a graph's relative error."""
_NARROW_ERRORS = {"fp16": 1e-2, "int8": 0.3}  # these only catch a broken graph: calibration absorbs rounding

Named = tuple[str, onnx.ModelProto]

log = logging.getLogger(__name__)


def run_graph(model: onnx.ModelProto, rows: NDArray[Any]) -> NDArray[Any]:
    """A graph of one input, on the first row alone and the rest together, which tries the dynamic batch."""
    session = open_session(model)
    return np.concatenate([session.run(None, {INPUT: part})[0] for part in (rows[:1], rows[1:]) if len(part)])


def run_encoder(model: onnx.ModelProto, examples: Examples) -> NDArray[Any]:
    """In one batch of all but the last row, and then a batch of one."""
    return run_rows(open_session(model), examples, max(len(examples) - 1, 1))[0]


def check_values(name: str, found: NDArray[Any], expected: NDArray[Any], limit: float) -> None:
    size = max(np.linalg.norm(expected.astype(float)), 1e-30)
    error = np.linalg.norm(found.astype(float) - expected) / size
    if not error <= limit:
        raise EngineError(f"{name} differs from its source by {error:.2g}, over the limit of {limit:g}")


def drawn(bundle: Bundle, request: Request, purpose: Purpose) -> list[Sample]:
    """For probes or quantisation, whose rows take no part in calibration."""
    return list(draw(request.sources(bundle, purpose), purpose, "Sampling"))


def with_graph(bundle: Bundle, name: str, model: onnx.ModelProto) -> Bundle:
    """`bundle` with one more graph."""
    if name.startswith("encoder."):
        mark_uncalibrated(model)
    return bundle.updated({name: model.SerializeToString()})


def with_encoders(
    bundle: Bundle, exact: onnx.ModelProto, examples: Examples, precisions: Collection[str] = PRECISIONS
) -> Bundle:
    """`bundle` with the fp32 encoder `exact`, and that in each of `precisions` that the network allows."""
    try:
        lint("the encoder", exact)
    except EngineError as error:
        log.warning("TensorRT may refuse what the CPU engines run: %s", error)
    bundle = with_graph(bundle, "encoder.fp32.onnx", exact)

    layout = OutputLayout.of(bundle.manifest)
    # So that a factor in large units does not hide the rest, nor an offset itself.
    scales = np.ones(layout.width)
    scales[layout.quantiles] = [max(each.range, *map(abs, each.span)) for each in bundle.manifest.reported]
    some = examples.some(8)
    expected = run_encoder(exact, some) / scales
    makers: dict[str, Callable[[], dict[str, onnx.ModelProto]]] = {
        "fp16": lambda: {"fp16": in_fp16(exact, examples.some(64))},
        "int8": lambda: dict(zip(("int8", "int8-symmetric"), quantise(exact, examples), strict=True)),
    }
    wanted = [precision for precision in makers if precision in precisions]
    for precision in track(wanted, "Lowering the precision", len(wanted)):
        try:
            with refusing("it cannot be converted"):
                graphs = makers[precision]()
                for form, graph in graphs.items():
                    check_values(form, run_encoder(graph, some) / scales, expected, _NARROW_ERRORS[precision])
        except SemintError as error:
            log.info("Going on without %s, since %s", precision, error)
            continue
        for form, graph in graphs.items():
            bundle = with_graph(bundle, f"encoder.{form}.onnx", graph)
    return bundle


def calibrated(bundle: Bundle, request: Request, backend: str = "auto", precision: str = "auto") -> Bundle:
    """Add the probes to a bundle that has its graphs, and calibrate the matching engines that work here."""
    probes = Examples.of(drawn(bundle, request, Purpose.PROBES))
    inputs = tuple(map(tuple, probes.inputs.tolist())) if probes.inputs.size else ()
    bundle = bundle.updated({PROBES: encode_probes(probes.frames)}, probe_inputs=inputs)
    return calibrate_engines(bundle, runnable(bundle, backend, precision), request)
