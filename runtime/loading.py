"""`load`: choose the fastest engine whose calibration holds on this machine."""

import warnings

from .backends.engines import Engine, matching
from .bundle.folder import Bundle, Location
from .bundle.manifest import Manifest
from .errors import CalibrationError, EngineError, EngineWarning, SemintError
from .inputs.resize import compiled
from .model import Model

WIDTH_ALLOWANCE = 1.05


def too_wide(manifest: Manifest, engine: Engine) -> bool:
    """Whether lower precision costs over 5% in width, as judged on tuning rows."""
    entry = engine.calibration(manifest)
    return entry is not None and entry.relative_width > WIDTH_ALLOWANCE


def load(
    bundle: Location, *, backend: str = "auto", precision: str = "auto", threads: int | None = None
) -> Model:
    """Open a built-in name or a bundle folder.

    `backend` is auto, onnxruntime, openvino, cuda or tensorrt, and `precision` is auto, fp32, fp16,
    bf16 or int8. What is asked for by name is served, or an error says why not. `threads` defaults to
    the CPUs that this process may use.
    """
    allowed = matching(backend, precision)
    opened = Bundle.open(bundle)
    opened.check()
    compiled()
    held = [engine for engine in allowed if engine.calibration(opened.manifest)]
    if precision == "auto":
        held.sort(key=lambda engine: too_wide(opened.manifest, engine))  # a last resort
    failures: dict[Engine, SemintError] = {}
    for engine in held or [next((e for e in allowed if e.obstacle() is None), allowed[0])]:
        try:
            model = Model(opened, engine, threads)
        except (EngineError, CalibrationError) as error:
            failures[engine] = error
            continue
        for passed, error in failures.items():
            # A CPU engine that this machine simply lacks is no news. One that is here and fails is.
            if passed.on_gpu or passed.obstacle() is None:
                warnings.warn(f"serving {engine}, not {passed}: {error}", EngineWarning, stacklevel=2)
        return model
    # A calibration that can be mended is more use to hear of than a library that is missing.
    raise min(failures.values(), key=lambda error: not isinstance(error, CalibrationError))
