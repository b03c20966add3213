"""Calibrate a bundle's promise on engines of this machine, from those engines' own outputs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from ..data.folder import fingerprint
from ..data.labelled import bundle_ledger
from ..data.samples import Purpose
from ..data.split import encode_ledger
from ..runtime.backends.engines import Engine, matching
from ..runtime.bundle.atomic import new_folder, sole_writer
from ..runtime.bundle.folder import Bundle, Location, content_name
from ..runtime.bundle.graphs import BATCHES, OutputLayout, Runner, run_many
from ..runtime.bundle.manifest import EngineCalibration, Manifest
from ..runtime.bundle.promise import Promise
from ..runtime.errors import CalibrationError, EngineError, InputError
from ..runtime.guarantee.intervals import Floats, Widener
from .certify import certify, strata
from .detector import fit_detector
from .request import Request
from .risk.control import rcps
from .scoring.observe import Observed, draw, observe

log = logging.getLogger(__name__)

_Way = tuple[Engine, int]
"""An engine at a batch size."""


def _tuning_width(manifest: Manifest, tuning: Observed) -> float:
    """The mean width at a fixed risk. Engines are chosen by it, so it owes nothing to the calibration rows."""
    ranges, scaling = [factor.range for factor in manifest.reported], manifest.promise.scaling
    lower, point, upper = tuning.quantiles
    found = rcps(
        tuning.truth, point, lower, upper, bound="crc", scaling=scaling, known=tuning.known, units=ranges
    )
    widen = Widener(np.asarray(found.lam).tolist(), Promise(scaling=scaling), manifest.reported)
    lower, upper = widen(tuning.quantiles)
    return max(float(((upper - lower) / ranges).mean()), 1e-30)


def _alike(manifest: Manifest, probes: Floats, others: Floats) -> bool:
    """Whether one calibration serves for both, with most of the probes' tolerance to spare."""
    layout = OutputLayout.of(manifest)
    (expected, summaries), (found, moved) = layout.split(probes), layout.split(probes + 4 * (others - probes))
    close = np.allclose(moved, summaries, rtol=1e-3, atol=1e-3 * np.abs(summaries).mean())
    return close and Widener(1, Promise(), manifest.reported).agree(found, expected)


def _record(
    manifest: Manifest,
    way: _Way,
    probes: Floats,
    fitting: Observed | None,
    tuning: Observed,
    rows: Observed,
    relative_width: float,
) -> tuple[EngineCalibration, dict[str, bytes]]:
    (engine, batch), promise, files, scores, detector = way, manifest.promise, {}, (), None
    quantiles, summaries = OutputLayout.of(manifest).split(probes)
    if fitting is not None:
        views = [tuning[(tuning.view == view) & ~tuning.blank] for view in np.unique(rows.view)]
        detector = fit_detector(fitting.summaries, [(view.summaries, view.clip) for view in views])
        data = detector.encode()
        files[content_name(f"domain.{engine.backend}.{engine.precision}", data, ".npz")] = data
        scores = tuple(detector.score(row) for row in summaries)
    accepted, names = rows.in_domain(detector), strata(promise, rows)
    if lost := set(names.tolist()) - set(names[accepted].tolist()):
        raise CalibrationError(f"every {min(lost) or 'calibration'} row is out of domain: add more such rows")
    calibration = certify(manifest, promise, rows[accepted])
    entry = EngineCalibration(
        backend=engine.backend,
        precision=engine.precision,
        batch=batch,
        version=engine.describe(),
        lam=np.asarray(calibration.lam).tolist(),
        n=min(calibration.n, len(np.unique(rows.clip[accepted]))),
        seed=calibration.seed,
        relative_width=relative_width,
        probes=quantiles.swapaxes(0, 1).tolist(),
        probe_scores=scores,
        detector=next(iter(files), None),
    )
    return entry, files


def _open_ways(
    bundle: Bundle, engines: Sequence[Engine], threads: int | None, stack: ExitStack
) -> tuple[dict[_Way, Runner], dict[_Way, Floats]]:
    """Each engine on single frames, and at any batch size that rounds differently, with its probe outputs."""
    runners, probes, frames = {}, {}, bundle.probes()
    for engine in engines:
        for batch in BATCHES:
            with ExitStack() as trial:
                runner = trial.enter_context(closing(engine.open(bundle, "encoder", threads, batch)))
                outputs = run_many(runner, frames)
                if batch == 1 or not _alike(bundle.manifest, probes[engine, 1], outputs):
                    runners[engine, batch], probes[engine, batch] = runner, outputs
                    stack.push(trial.pop_all())
    return runners, probes


def calibrate_engines(
    bundle: Bundle, engines: Sequence[Engine], request: Request, threads: int | None = None
) -> Bundle:
    """Calibrate `engines` on the same rows, and update the bundle in one step."""
    before, bundle = bundle.manifest, request.applied(bundle)
    manifest = bundle.manifest
    with ExitStack() as stack:
        runners, probes = _open_ways(bundle, engines, threads, stack)
        exact = {engine: (Engine(engine.backend, "fp32"), 1) for engine in engines}
        for way in set(exact.values()) - runners.keys():
            runners[way] = stack.enter_context(closing(way[0].open(bundle, "encoder", threads)))

        def rows(label: str, purpose: Purpose, ways: Sequence[_Way]) -> dict[_Way, Observed]:
            samples = draw(request.sources(bundle, purpose, engines[0]), purpose, label)
            return dict(zip(ways, observe(manifest, [runners[way] for way in ways], samples), strict=True))

        calibrating = rows("Calibrating", Purpose.CALIBRATION, list(probes))
        tuned = rows("Tuning", Purpose.TUNING, list(runners))
        check = manifest.promise.domain_check
        fitted = rows("Fitting the domain check", Purpose.DETECTOR, list(probes)) if check else {}
    widths = {way: _tuning_width(manifest, found) for way, found in tuned.items()}
    entries, files = [], {}
    for way, outputs in probes.items():
        relative = widths[way] / widths[exact[way[0]]]
        entry, made = _record(manifest, way, outputs, fitted.get(way), tuned[way], calibrating[way], relative)
        entries.append(entry)
        files |= made

    data, ledger = fingerprint(request.entries), None
    others = [entry for entry in before.calibrations if Engine(entry.backend, entry.precision) not in engines]
    if others and (manifest.promise, data) != (before.promise, before.data):
        dropped = ", ".join(dict.fromkeys(f"{entry.backend} {entry.precision}" for entry in others))
        log.warning("The promise or its data changed, which drops the calibration of: %s", dropped)
        others = []
    if request.ledger:
        content = encode_ledger(request.ledger)
        files[ledger := content_name("ledger", content, ".npz")] = content
    return bundle.updated(files, data=data, ledger=ledger or before.ledger, calibrations=(*others, *entries))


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
    with sole_writer(bundle.folder):
        current = Bundle.open(bundle.folder)
        if bundle.manifest not in (current.manifest, current.without_plans().manifest):
            raise InputError(f"another command has just changed {bundle.folder}: run this one again")
        return change(bundle)


def calibrate(
    bundle: Location,
    *,
    data: Location | None = None,
    out: Location | None = None,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    n: int | None = None,
    seed: int = 0,
    **promise: Any,
) -> Bundle:
    """Calibrate a bundle, in place or as a copy at `out`, on each matching engine that works here.

    Rows are `n` generated samples (by default, enough for the promise), the labelled folder `data`, or
    both. Other keywords change the fields of the bundle's `Promise`, which drops the calibrations of
    engines not calibrated now; they may also be `without` and `clip_frames`. Give the `threads` that
    you will serve with: bf16 rounds differently with another number.
    """
    opened = Bundle.open(bundle)
    opened.check()
    engines = runnable(opened, backend, precision)
    request = Request.of(opened.manifest, data, n, seed, promise, bundle_ledger(opened))
    return rewrite(opened, out, lambda target: calibrate_engines(target, engines, request, threads))
