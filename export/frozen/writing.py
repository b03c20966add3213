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
from ...runtime.bundle.graphs import INPUT, Graph, run_one
from ...runtime.bundle.manifest import encode
from ...runtime.errors import EngineError, InputError
from ...runtime.guarantee.calibrated import Calibrated
from ...runtime.guarantee.intervals import TOLERANCE
from ...runtime.inputs.images import check_size
from ..metadata import describe
from .graph import frozen_graph, packed
from .probes import Probes, enlarged, record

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


def _check(frozen: onnx.ModelProto, model: Model, probes: Probes, height: int, width: int) -> None:
    """Replay the probes as a host will. The added nodes could lead an engine to choose other kernels."""
    shape = 1, height, width, 3
    graph = Graph(_CANDIDATE, model.engine.precision, shape, np.uint8, (1, probes.least.shape[1]), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        trial = Bundle(Path(folder), model.bundle.without_plans().manifest)
        trial = trial.staged({_CANDIDATE: packed(frozen).SerializeToString()})
        if model.engine.backend == "tensorrt":
            trial = deploy.with_plan(trial, _CANDIDATE, [{INPUT: (shape, shape, shape)}])
        with closing(driver(model.engine.backend).open_runner(trial, graph, model.threads)) as runner:
            found = np.array([run_one(runner, frame) for frame in enlarged(probes.pictures, height, width)])
    if not np.all((probes.least <= found) & (found <= probes.most)):
        raise EngineError(
            f"on {model.engine} the frozen graph does not reproduce `predict`, so the calibration would not "
            "apply to it: raise --tolerance, or use --precision fp32"
        )


def _describe(frozen: onnx.ModelProto, model: Model, probes: bytes, tolerance: float) -> None:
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
    backend: str = "onnxruntime",
    precision: str = "fp32",
    tolerance: float | None = None,
    threads: int | None = None,
) -> Frozen:
    """Write one engine's encoder, calibration and domain check as an ONNX file, with a .probes file beside it.

    With `frame`, (width, height), the file also crops and resizes frames of that size. The default engine
    is the one that other runtimes reproduce most closely. `tolerance` is how far a host may stray from that
    engine, as a share of an interval's width, and each end is padded by as much.
    """
    path = Path(out)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"{path} should be the name of a file that ends in .onnx")
    beside = path.with_suffix(".probes")
    if path.exists() and not beside.exists():
        raise InputError(
            f"{path} already exists and is not a frozen model: remove it or choose another --out"
        )
    if frame is not None:
        check_size(*(max(side, 0) for side in frame))
    if tolerance is not None and not TOLERANCE <= tolerance <= _MOST_TOLERANCE:
        raise InputError(
            f"the tolerance must be {TOLERANCE} to {_MOST_TOLERANCE}, as a share of an interval's width"
        )
    with load(bundle, backend=backend, precision=precision, threads=threads) as model:
        rules, calibrated = model.bundle.manifest.preprocessing, Calibrated(model.bundle, model.calibration)
        tolerance = tolerance or (_GPU_TOLERANCE if model.engine.on_gpu else TOLERANCE)
        width, height = frame or (rules.width, rules.height)
        encoder = onnx.load_from_string(model.bundle.read(model.engine.file("encoder")))
        frozen = frozen_graph(encoder, rules, calibrated, height, width, tolerance)
        probes = record(model, calibrated, height, width, tolerance)
        _check(frozen, model, probes, height, width)
        _describe(frozen, model, probes.encode(), tolerance)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(beside, probes.encode())
    write_file(path, frozen.SerializeToString())
    return Frozen(path, beside, (width, height), model.engine, model.guarantee)
