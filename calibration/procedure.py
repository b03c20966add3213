"""Calibrate a bundle's promise on engines of this machine, from those engines' own outputs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.backends.engines import Engine, matching
from ..runtime.bundle.atomic import new_folder
from ..runtime.bundle.folder import Bundle, Location, content_name
from ..runtime.bundle.graphs import OutputLayout, run_many
from ..runtime.bundle.manifest import EngineCalibration, Manifest
from ..runtime.bundle.promise import Promise
from ..runtime.errors import CalibrationError, EngineError, InputError
from ..runtime.guarantee.intervals import Floats, Widener
from ..runtime.progress import track
from .data.folder import Entry, fingerprint, load_entries
from .data.samples import Purpose, generate
from .detector import fit_detector
from .request import Request, certify
from .risk.control import rcps
from .scoring.observe import Observed, observe

ROWS = 5000
log = logging.getLogger(__name__)


def _tuning_width(manifest: Manifest, tuning: Observed) -> float:
    """The mean width at a fixed risk. Engines are chosen by it, so it owes nothing to the calibration rows."""
    lower, point, upper = tuning.quantiles
    lam = float(rcps(tuning.truth, point, lower, upper, bound="crc").lam)
    lower, upper = Widener(lam, Promise(), manifest.factors)(tuning.quantiles)
    return max(float(((upper - lower) / [factor.range for factor in manifest.factors]).mean()), 1e-30)


def _record(
    manifest: Manifest,
    request: Request,
    engine: Engine,
    probes: Floats,
    fitting: Observed | None,
    tuning: Observed,
    rows: Observed,
    relative_width: float,
) -> tuple[EngineCalibration, dict[str, bytes]]:
    promise, files, scores = request.promise, {}, ()
    quantiles, summaries = OutputLayout.of(manifest).split(probes)
    if fitting is not None:
        sources = np.unique(rows.source)
        detector = fit_detector(
            fitting.summaries, [tuning.summaries[tuning.source == source] for source in sources]
        )
        data = detector.encode()
        files[content_name(f"domain.{engine.backend}.{engine.precision}", data, ".npz")] = data
        scores = tuple(detector.score(row) for row in summaries)
        accepted = rows.accepted(detector)
        for kind in ["source"] * (promise.source == "both") + ["corruption"] * promise.per_corruption:
            for label in sorted(set(getattr(rows, kind)) - set(getattr(accepted, kind))):
                raise CalibrationError(
                    f"every row of {kind} {str(label)!r} is out of domain: add more such rows"
                )
        rows = accepted
    calibration = certify(manifest, promise, rows)
    entry = EngineCalibration(
        backend=engine.backend,
        precision=engine.precision,
        version=engine.describe(),
        lam=np.asarray(calibration.lam).tolist(),
        n=calibration.n,
        seed=calibration.seed,
        relative_width=relative_width,
        probes=quantiles.swapaxes(0, 1).tolist(),
        probe_scores=scores,
        detector=next(iter(files), None),
    )
    return entry, files


def calibrate_engines(
    bundle: Bundle, engines: Sequence[Engine], request: Request, threads: int | None = None
) -> Bundle:
    """Calibrate `engines` on the same rows, and update the bundle in one step."""
    manifest, promise = bundle.manifest, request.promise
    fitting, tuning, entries = request.split_entries()
    generated = 0 if promise.source == "data" else request.n
    exact = {engine: Engine(engine.backend, "fp32") for engine in engines}
    with ExitStack() as stack:
        runners = {
            engine: stack.enter_context(closing(engine.open(bundle, "encoder", threads)))
            for engine in dict.fromkeys([*engines, *exact.values()])
        }

        def rows(
            label: str, purpose: Purpose, count: int, listed: list[Entry], on: Sequence[Engine] = engines
        ) -> dict[Engine, Observed]:
            made = generate(bundle, count, request.seed, purpose, engine=engines[0]) if count else ()
            samples = track(chain(made, load_entries(listed, manifest)), label, count + len(listed))
            return dict(zip(on, observe(manifest, [runners[engine] for engine in on], samples), strict=True))

        # Generated rows help to fit the detector and to compare precisions, whatever the source.
        extra = min(max(request.n * 2 // 5, 20), 2000)
        calibrating = rows("Calibrating", Purpose.CALIBRATION, generated, entries)
        tuned = rows("Tuning", Purpose.TUNING, extra, tuning, list(runners))
        fitted = (
            rows("Fitting the domain check", Purpose.DETECTOR, extra, fitting) if promise.domain_check else {}
        )
        records = []
        for engine in engines:
            probes = run_many(runners[engine], bundle.probes())
            width = _tuning_width(manifest, tuned[engine]) / _tuning_width(manifest, tuned[exact[engine]])
            records.append(
                _record(
                    manifest,
                    request,
                    engine,
                    probes,
                    fitted.get(engine),
                    tuned[engine],
                    calibrating[engine],
                    width,
                )
            )

    data = fingerprint(request.entries)
    others = [
        entry for entry in manifest.calibrations if Engine(entry.backend, entry.precision) not in engines
    ]
    if others and (promise, data) != (manifest.promise, manifest.data):
        dropped = ", ".join(f"{entry.backend} {entry.precision}" for entry in others)
        log.warning("The promise or its data changed, which drops the calibration of: %s", dropped)
        others = []
    files = {name: content for _, made in records for name, content in made.items()}
    return bundle.updated(
        files, promise=promise, data=data, calibrations=(*others, *(entry for entry, _ in records))
    )


def runnable(bundle: Bundle, backend: str = "auto", precision: str = "auto") -> list[Engine]:
    """The engines that a request allows, that the bundle has graphs for, and that work here.

    `auto` means the CPU engines, and those GPU engines that the bundle has been calibrated on.
    """
    manifest, engines, reasons = bundle.manifest, [], []
    for engine in matching(backend, precision):
        if engine.on_gpu and backend == "auto" and not engine.calibration(manifest):
            continue
        graph = engine.file("encoder")
        reason = (
            engine.obstacle() if graph in manifest.files else f"the bundle has no {graph}: export it again"
        )
        if (
            reason is None
            and engine.backend == "tensorrt"
            and all(plan.graph != graph for plan in manifest.plans)
        ):
            reason = f"the bundle has no plan for {engine}: run `semint build {bundle.label} --out DEPLOYED`"
        if reason is None:
            engines.append(engine)
        else:
            reasons.append(reason)
    if not engines:
        raise EngineError(
            reasons[0] if reasons else f"{precision} needs a GPU: name its backend with --backend"
        )
    return engines


def rewrite(bundle: Bundle, out: Location | None, change: Callable[[Bundle], Bundle]) -> Bundle:
    """Apply `change` in place, or to a copy that appears at `out` only once it is complete."""
    if out is not None and Path(out).resolve() != bundle.folder.resolve():
        with new_folder(Path(out)) as partial:
            change(bundle.copied(partial))
        return Bundle.open(Path(out))
    if bundle.built_in:
        raise InputError(f"{bundle.label} is built in and is never changed: give --out for a copy")
    return change(bundle)


def calibrate(
    bundle: Location,
    *,
    data: Location | None = None,
    out: Location | None = None,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    n: int = ROWS,
    seed: int = 0,
    **promise: Any,
) -> Bundle:
    """Calibrate a bundle, in place or as a copy at `out`, on each matching engine that works here.

    Rows are `n` generated samples, the labelled folder `data`, or both. Other keywords change the
    fields of the bundle's `Promise`, which drops the calibrations of engines not calibrated now.
    Give the `threads` that you will serve with: bf16 rounds differently with another number.
    """
    opened = Bundle.open(bundle)
    opened.check()
    engines = runnable(opened, backend, precision)
    request = Request.of(opened.manifest, data, n, seed, promise)
    return rewrite(opened, out, lambda target: calibrate_engines(target, engines, request, threads))
