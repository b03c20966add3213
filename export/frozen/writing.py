"""`freeze`: build the file, check it on its engine, and write it with its probes."""

import hashlib
import json
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from ...calibration import deploy
from ...runtime import Model, load
from ...runtime.backends import driver
from ...runtime.backends.engines import Engine
from ...runtime.bundle.atomic import write_file
from ...runtime.bundle.folder import Bundle, Location
from ...runtime.bundle.graphs import Graph
from ...runtime.bundle.manifest import Manifest, encode
from ...runtime.errors import EngineError, InputError
from ...runtime.guarantee.calibrated import Calibrated
from ...runtime.guarantee.intervals import TOLERANCE
from ...runtime.inputs.images import check_size
from ...runtime.inputs.layouts import Layout, buffer_shape
from ..metadata import describe
from .graph import frozen_graph, packed
from .probes import Probes, record
from .resize import Camera
from .sums import Target

_CANDIDATE = "encoder.frozen.onnx"
_GPU_TOLERANCE = 0.02  # two TensorRT plans of one fp16 network differed by 0.005 on an H100
_MOST_TOLERANCE = 0.1


class Frozen(NamedTuple):
    """The two files that were written, the `frame` (width, height) that they take, and the promise's engine."""

    model: Path
    probes: Path
    frame: tuple[int, int]
    engine: Engine
    guarantee: str


def _reproduces(frozen: onnx.ModelProto, model: Model, probes: Probes, camera: Camera) -> bool:
    """Replay the probes as a host will. The added nodes could lead an engine to choose other kernels."""
    graph = Graph(
        _CANDIDATE,
        model.engine.precision,
        (1, *camera.shape),
        np.uint8,
        (1, probes.bounds.shape[2]),
        np.float32,
        probes.boxes.shape[1] + probes.inputs.shape[1],
    )
    with tempfile.TemporaryDirectory() as folder:
        trial = Bundle(Path(folder), model.bundle.manifest)
        trial = trial.staged({_CANDIDATE: packed(frozen).SerializeToString()})
        if model.engine.backend == "tensorrt":
            trial = deploy.with_plan(trial, _CANDIDATE, [graph.profile])
        with closing(driver(model.engine.backend).open_runner(trial, graph, model.threads)) as runner:
            return probes.reproduced_by(runner, camera)


def _checked_graph(
    model: Model, camera: Camera, target: Target, tolerance: float
) -> tuple[onnx.ModelProto, Probes]:
    """The quickest graph that gives what `predict` does, and the probes that show it."""
    manifest = model.bundle.manifest
    calibrated = Calibrated(model.bundle, model.calibration)
    encoder = onnx.load_from_string(model.bundle.read(model.engine.file("encoder")))
    probes = record(model, calibrated, camera, tolerance)
    # Narrower arithmetic magnifies one pixel that rounds the other way, even where the probes have none.
    for exact in (False, True) if model.engine.precision == "fp32" else (True,):
        frozen = frozen_graph(
            encoder, manifest, calibrated, camera, target=target, exact=exact, tolerance=tolerance
        )
        if _reproduces(frozen, model, probes, camera):
            return frozen, probes
    raise EngineError(
        f"on {model.engine} the frozen graph does not reproduce `predict`, so the calibration would not "
        "apply to it: raise --tolerance, or use --precision fp32"
    )


def _camera(manifest: Manifest, frame: tuple[int, int] | None, layout: Layout, boxes: bool) -> Camera:
    if manifest.needs_box and not boxes:
        raise InputError(
            "this bundle learnt from boxes, and has no answer for a whole frame: "
            "freeze it with --boxes and --frame WIDTHxHEIGHT"
        )
    if boxes and frame is None:
        raise InputError("--boxes needs the size of the frame that they lie in: add --frame WIDTHxHEIGHT")
    width, height = frame or (manifest.preprocessing.width, manifest.preprocessing.height)
    check_size(max(width, 0), max(height, 0))
    buffer_shape(layout, width, height)  # refuses an unknown layout, and an odd side that it cannot have
    return Camera(width, height, layout, boxes)


def _target(engine: Engine, portable: bool, resizes: bool) -> Target:
    if engine.precision == "bf16" and resizes:
        raise InputError(
            "OpenVINO would resize in bf16 too, and give other pixels: use --precision int8 or fp32"
        )
    if portable and engine.precision == "int8" and not engine.on_gpu:
        raise InputError("TensorRT cannot build a CPU's int8: use --precision fp32, or --backend tensorrt")
    if portable or engine.on_gpu:
        return "portable"
    return "openvino" if engine.backend == "openvino" else "onnxruntime"


def _describe(frozen: onnx.ModelProto, model: Model, camera: Camera, probes: bytes, tolerance: float) -> None:
    engine = f"{model.engine} ({model.engine.describe()})"
    condition = (
        f"It was calibrated on {engine}. It holds only where `in_domain` is true, "
        "and only on a host that reproduces the .probes file that comes with this model."
    )
    frozen.producer_version = version("semint")
    properties = {
        "calibrated": "true",
        # Tabs, which no name or unit can hold, need no JSON parser.
        "names": "\t".join(model.names),
        "units": "\t".join(factor.unit for factor in model.factors),
        "inputs": "\t".join(each.name for each in model.bundle.manifest.user_inputs),
        "layout": camera.layout,
        "guarantee": model.guarantee,
        "promise": model.promise.model_dump_json(),
        "engine": str(model.engine),
        "engine_version": model.engine.describe(),
        "tolerance": str(tolerance),
        "fit": model.bundle.manifest.preprocessing.fit,
        "bundle": json.loads(encode(model.bundle.manifest))["checksum"],
        "probes": hashlib.sha256(probes).hexdigest(),
    }
    describe(frozen, f"{model.guarantee} {condition}", properties)


def freeze(
    bundle: Location,
    out: Location,
    *,
    frame: tuple[int, int] | None = None,
    layout: Layout = "rgb",
    boxes: bool = False,
    portable: bool = False,
    backend: str = "onnxruntime",
    precision: str = "fp32",
    tolerance: float | None = None,
    threads: int | None = None,
) -> Frozen:
    """Write one engine's encoder, calibration and domain check as an ONNX file, with a .probes file beside it.

    With `frame`, (width, height), the file also crops and resizes frames of that size and `layout`, or with
    `boxes` each of a detector's boxes in one. The resize's nodes suit the engine, unless they must be `portable`
    to TensorRT. The default engine is the one that other runtimes reproduce most closely. `tolerance` is how far
    a host may stray from that engine, as a share of an interval's width, and each end is padded by as much.
    """
    path = Path(out)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"{path} should be the name of a file that ends in .onnx")
    beside = path.with_suffix(".probes")
    if path.exists() and not beside.exists():
        raise InputError(
            f"{path} already exists and is not a frozen model: remove it or choose another --out"
        )
    if tolerance is not None and not TOLERANCE <= tolerance <= _MOST_TOLERANCE:
        raise InputError(
            f"the tolerance must be {TOLERANCE} to {_MOST_TOLERANCE}, as a share of an interval's width"
        )
    with load(bundle, backend=backend, precision=precision, threads=threads) as model:
        manifest = model.bundle.manifest
        camera = _camera(manifest, frame, layout, boxes)
        tolerance = tolerance or (_GPU_TOLERANCE if model.engine.on_gpu else TOLERANCE)
        target = _target(model.engine, portable, resizes=camera.needs_resize(manifest.preprocessing))
        frozen, probes = _checked_graph(model, camera, target, tolerance)
        _describe(frozen, model, camera, probes.encode(), tolerance)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(beside, probes.encode())
    write_file(path, frozen.SerializeToString())
    return Frozen(path, beside, (camera.width, camera.height), model.engine, model.guarantee)
