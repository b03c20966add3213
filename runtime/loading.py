"""`load`: choose the fastest engine whose calibration holds on this machine."""

import warnings

from .backends.engines import Engine, matching
from .bundle.folder import Bundle, Location
from .bundle.manifest import Manifest
from .errors import CalibrationError, EngineError, SemintError
from .guarantee.calibrated import Calibrated
from .model import Model

WIDTH_ALLOWANCE = 1.05


class EngineWarning(UserWarning):
    """`auto` passed over a GPU engine that the bundle holds."""


def too_wide(manifest: Manifest, engine: Engine) -> bool:
    """Whether lower precision costs over 5% in width, as judged on tuning rows."""
    entry = engine.calibration(manifest)
    return entry is not None and entry.relative_width > WIDTH_ALLOWANCE


def _mend(bundle: Bundle, engine: Engine, threads: int | None) -> str:
    """The command that calibrates this engine here."""
    data = "" if bundle.manifest.promise.source == "generated" else " --data DIR"
    if engine.backend == "tensorrt":
        return f"`semint build {bundle.label} --out DEPLOYED --precision {engine.precision}{data}`"
    options = f"{engine.options}{f' --threads {threads}' if threads else ''}{data}"
    return f"`semint calibrate {bundle.label} {options}{' --out BUNDLE' if bundle.built_in else ''}`"


def _start(bundle: Bundle, engine: Engine, threads: int | None) -> Model:
    engine.describe()
    entry = engine.calibration(bundle.manifest)
    if entry is None:
        raise CalibrationError(
            f"the bundle has no calibration for {engine}: run {_mend(bundle, engine, threads)}"
        )
    calibrated = Calibrated(bundle, entry)
    runner = engine.open(bundle, "encoder", threads)
    if not calibrated.reproduced_by(runner):
        runner.close()
        raise CalibrationError(
            f"{engine} gives other outputs here than when it was calibrated ({entry.version}): "
            f"run {_mend(bundle, engine, threads)}"
        )
    return Model(bundle, engine, runner, calibrated, threads)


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
    held = [engine for engine in allowed if engine.calibration(opened.manifest)]
    if precision == "auto":
        held.sort(key=lambda engine: too_wide(opened.manifest, engine))  # a last resort
    failures: dict[Engine, SemintError] = {}
    for engine in held or [next((e for e in allowed if e.obstacle() is None), allowed[0])]:
        try:
            model = _start(opened, engine, threads)
        except (EngineError, CalibrationError) as error:
            failures[engine] = error
            continue
        for passed, error in failures.items():
            if passed.on_gpu:
                warnings.warn(f"serving {engine}, not {passed}: {error}", EngineWarning, stacklevel=2)
        return model
    # A calibration that can be mended is more use to hear of than a library that is missing.
    raise min(failures.values(), key=lambda error: not isinstance(error, CalibrationError))
