"""From an encoder's graphs to a calibrated bundle, with no PyTorch: quantise first, and calibrate second."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from ..calibration.procedure import calibrate_engines, runnable
from ..calibration.request import Request
from ..calibration.scoring.observe import draw
from ..data.samples import Purpose
from ..runtime.bundle.folder import PROBES, Bundle, encode_probes
from ..runtime.bundle.graphs import INPUT, OutputLayout
from ..runtime.errors import EngineError
from ..runtime.inputs.frames import Pixels
from .lint import lint
from .metadata import mark_uncalibrated
from .quantise import quantise

FP32_ERROR, FP16_ERROR, INT8_ERROR = 1e-4, 1e-2, 0.3
"""Limits on relative error. The last two only catch a broken graph: calibration absorbs rounding."""

Named = tuple[str, onnx.ModelProto]


def run_graph(model: onnx.ModelProto, rows: NDArray[Any]) -> NDArray[Any]:
    """The first row alone and the rest together, which tries the dynamic batch."""
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    parts = [session.run(None, {INPUT: part})[0] for part in (rows[:1], rows[1:]) if len(part)]
    return np.concatenate([np.asarray(part) for part in parts])


def check_values(name: str, found: NDArray[Any], expected: NDArray[Any], limit: float) -> None:
    error = np.linalg.norm(found.astype(float) - expected) / max(
        np.linalg.norm(expected.astype(float)), 1e-30
    )
    if not error <= limit:
        raise EngineError(f"{name} differs from its source by {error:.2g}, over the limit of {limit:g}")


def sample_frames(bundle: Bundle, request: Request, purpose: Purpose) -> Pixels:
    """[n, H, W, C], from rows that take no part in calibration."""
    return np.stack([sample.frame for sample in draw(request.sources(bundle, purpose), purpose, "Sampling")])


def narrow_encoders(
    bundle: Bundle, exact: onnx.ModelProto, half: onnx.ModelProto | None, int8: bool, frames: Pixels
) -> Iterator[Named]:
    """The encoder in fp16 and in both forms of int8, each checked against `exact` on some of `frames`."""
    layout, rows = OutputLayout.of(bundle.manifest), frames[:: len(frames) // 8 + 1]
    scales = np.ones(
        layout.width
    )  # so that a factor in large units does not hide the rest, nor an offset itself
    scales[layout.quantiles] = [
        max(factor.range, *map(abs, factor.span)) for factor in bundle.manifest.reported
    ]
    expected = run_graph(exact, rows) / scales

    def checked(name: str, model: onnx.ModelProto, limit: float) -> Named:
        check_values(name, run_graph(model, rows) / scales, expected, limit)
        return name, model

    if half is not None:
        yield checked("encoder.fp16.onnx", half, FP16_ERROR)
    if int8:
        yield checked("encoder.int8.onnx", quantise(exact, frames, symmetric=False), INT8_ERROR)
        yield checked("encoder.int8-symmetric.onnx", quantise(exact, frames, symmetric=True), INT8_ERROR)


def with_graph(bundle: Bundle, name: str, model: onnx.ModelProto, linted: bool = True) -> Bundle:
    """`bundle` with one more graph. A user's own need not be `linted`: only TensorRT could refuse it."""
    if linted:
        lint(name, model, for_tensorrt=name != "encoder.int8.onnx")
    if name.startswith("encoder."):
        mark_uncalibrated(model)
    return bundle.updated({name: model.SerializeToString()})


def calibrated(bundle: Bundle, request: Request, backend: str = "auto", precision: str = "auto") -> Bundle:
    """Add the probes to a bundle that has its graphs, and calibrate the matching engines that work here."""
    bundle = bundle.updated({PROBES: encode_probes(sample_frames(bundle, request, Purpose.PROBES))})
    return calibrate_engines(bundle, runnable(bundle, backend, precision), request)
