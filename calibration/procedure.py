"""Calibrate a bundle's promise on engines of this machine, from those engines' own outputs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from typing_extensions import Unpack

from ..data.dataset import fingerprint
from ..data.ledger import Ledger
from ..data.samples import RECORDED, Purpose
from ..data.sources import Locations
from ..runtime.backends.engines import Engine, matching
from ..runtime.bundle.atomic import new_folder, sole_writer
from ..runtime.bundle.folder import Bundle, Location, content_name
from ..runtime.bundle.graphs import BATCHES, OutputLayout, Runner, run_many
from ..runtime.bundle.manifest import EngineCalibration, Manifest, Widths
from ..runtime.bundle.promise import Promise
from ..runtime.errors import CalibrationError, EngineError, InputError
from ..runtime.guarantee.domain import Detector
from ..runtime.guarantee.intervals import Floats, Widener
from .certify import certify, strata
from .domain_check import fit_domain_checks
from .promise import CalibrationChanges
from .request import Request
from .risk.control import Calibration
from .scoring.observe import Observed, draw, observe
from .yardstick import mean_widths, measure_widths

log = logging.getLogger(__name__)


class _Batched(NamedTuple):
    """An engine at a batch size."""

    engine: Engine
    batch: int


def _tuning_width(manifest: Manifest, tuning: Observed) -> float:
    """The mean width at a fixed risk. Engines are chosen by it, so it owes nothing to the calibration rows."""
    promise = Promise(bound="crc", scaling=manifest.promise.scaling, source="pooled")
    each_alone = replace(tuning, clip=np.arange(len(tuning)))
    lam = np.asarray(certify(manifest, promise, each_alone).lam).tolist()
    widths = mean_widths(each_alone, Widener(lam, promise, manifest.reported))
    return max(float(np.mean(widths / [factor.range for factor in manifest.reported])), 1e-30)


def _alike(manifest: Manifest, probes: Floats, others: Floats) -> bool:
    """Whether one calibration serves for both, with most of the probes' tolerance to spare."""
    layout = OutputLayout.of(manifest)
    expected, summaries = layout.split(probes)
    found, moved = layout.split(probes + 4 * (others - probes))
    close = np.allclose(moved, summaries, rtol=1e-3, atol=1e-3 * np.abs(summaries).mean())
    return close and Widener(1, Promise(), manifest.reported).agree(found, expected)


def _in_domain(
    promise: Promise, rows: Observed, detector: Detector | None, held_out: Sequence[str]
) -> Observed:
    accepted = rows.in_domain(detector)
    names = strata(promise, rows)
    if lost := set(names.tolist()) - set(names[accepted].tolist()):
        raise CalibrationError(f"every {min(lost) or 'calibration'} row is out of domain: add more such rows")
    for name in held_out:
        if (flagged := 1 - accepted[rows.recording == name].mean()) > 0.5:
            log.warning("%.0f%% of the recording %s is out of domain, so it says little", 100 * flagged, name)
    return rows[accepted]


def _widths(manifest: Manifest, rows: Observed, calibration: Calibration, held_out: Sequence[str]) -> Widths:
    recorded = rows.view == RECORDED
    if recorded.all() or not recorded.any():
        return measure_widths(manifest, rows, calibration.lam, calibration.lam)
    alone = calibration
    if manifest.promise.source == "data":
        alone = certify(manifest, manifest.promise, rows[recorded], held_out)
    return measure_widths(manifest, rows[recorded], calibration.lam, alone.lam)


def _entry(
    request: Request,
    batched: _Batched,
    probes: Floats,
    rows: Observed,
    detector: Detector | None,
    relative: float,
) -> tuple[EngineCalibration, dict[str, bytes]]:
    """One engine's calibration on `rows`, and the file of its domain check."""
    manifest = request.manifest
    engine = batched.engine
    held_out = request.split.held_out
    quantiles, summaries = OutputLayout.of(manifest).split(probes)
    files = {}
    scores = ()
    if detector is not None:
        data = detector.encode()
        files[content_name(f"domain.{engine.backend}.{engine.precision}", data, ".npz")] = data
        scores = tuple(detector.distance(summaries).tolist())
    rows = _in_domain(manifest.promise, rows, detector, held_out)
    calibration = certify(manifest, manifest.promise, rows, held_out)
    entry = EngineCalibration(
        backend=engine.backend,
        precision=engine.precision,
        batch=batched.batch,
        version=engine.describe(),
        lam=np.asarray(calibration.lam).tolist(),
        n=min(calibration.n, len(np.unique(rows.clip))),
        seed=calibration.seed,
        relative_width=relative,
        probes=quantiles.swapaxes(0, 1).tolist(),
        probe_scores=scores,
        detector=next(iter(files), None),
        split=request.split.digest,
        widths=_widths(manifest, rows, calibration, held_out),
    )
    return entry, files


def _open_runners(
    bundle: Bundle, engines: Sequence[Engine], threads: int | None, stack: ExitStack
) -> tuple[dict[_Batched, Runner], dict[_Batched, Floats]]:
    """Each engine on single frames, and at any batch size that rounds differently, with its probe outputs."""
    runners = {}
    probes = {}
    frames = bundle.probes()
    inputs = np.array(bundle.manifest.probe_inputs, np.float32)
    for engine in engines:
        for batch in BATCHES:
            with ExitStack() as trial:
                runner = trial.enter_context(closing(engine.open(bundle, "encoder", threads, batch)))
                outputs = run_many(runner, frames, inputs if inputs.size else None)
                if batch == 1 or not _alike(bundle.manifest, probes[_Batched(engine, 1)], outputs):
                    runners[_Batched(engine, batch)] = runner
                    probes[_Batched(engine, batch)] = outputs
                    stack.push(trial.pop_all())
    return runners, probes


def _still_valid(before: Manifest, request: Request, engines: Sequence[Engine]) -> list[EngineCalibration]:
    """The calibrations of other engines, unless the promise or its rows have changed under them."""
    others = [entry for entry in before.calibrations if Engine(entry.backend, entry.precision) not in engines]
    same_rows = before.split == request.split.digest and (before.data is None) == (not request.split.rows)
    if others and not (same_rows and before.promise == request.manifest.promise):
        dropped = ", ".join(dict.fromkeys(f"{entry.backend} {entry.precision}" for entry in others))
        log.warning("The promise or its rows changed, which drops the calibration of: %s", dropped)
        return []
    return others


def calibrate_engines(
    bundle: Bundle, engines: Sequence[Engine], request: Request, threads: int | None = None
) -> Bundle:
    """Calibrate `engines` on the same rows, and update the bundle in one step."""
    before = bundle.manifest
    bundle = request.applied(bundle)
    manifest = bundle.manifest
    request = replace(request, manifest=manifest)
    with ExitStack() as stack:
        runners, probes = _open_runners(bundle, engines, threads, stack)
        exact = {engine: _Batched(Engine(engine.backend, "fp32"), 1) for engine in engines}
        for batched in set(exact.values()) - runners.keys():
            runners[batched] = stack.enter_context(closing(batched.engine.open(bundle, "encoder", threads)))

        def rows(label: str, purpose: Purpose, chosen: Sequence[_Batched]) -> dict[_Batched, Observed]:
            samples = draw(request.sources(bundle, purpose, engines[0]), purpose, label)
            return dict(
                zip(chosen, observe(manifest, [runners[each] for each in chosen], samples), strict=True)
            )

        calibrating = rows("Calibrating", Purpose.CALIBRATION, list(probes))
        tuned = rows("Tuning", Purpose.TUNING, list(runners))
        detectors = {}
        if manifest.promise.domain_check:
            sources = request.sources(bundle, Purpose.DETECTOR, engines[0])
            fitted = fit_domain_checks(
                manifest,
                [runners[each] for each in probes],
                draw(sources, Purpose.DETECTOR, "Fitting the domain check"),
                [tuned[each] for each in probes],
                np.unique(calibrating[_Batched(engines[0], 1)].view).tolist(),
            )
            detectors = dict(zip(probes, fitted, strict=True))
    widths = {batched: _tuning_width(manifest, found) for batched, found in tuned.items()}
    entries = []
    files = {}
    for batched, outputs in probes.items():
        relative = widths[batched] / widths[exact[batched.engine]]
        entry, made = _entry(
            request, batched, outputs, calibrating[batched], detectors.get(batched), relative
        )
        entries.append(entry)
        files |= made
    ledger = None
    if request.split.ledger:
        content = request.split.ledger.encode()
        ledger = content_name("ledger", content, ".npz")
        files[ledger] = content
    return bundle.updated(
        files,
        data=fingerprint(request.split.rows),
        split=request.split.digest,
        ledger=ledger,
        calibrations=(*_still_valid(before, request, engines), *entries),
    )


def runnable(bundle: Bundle, backend: str = "auto", precision: str = "auto") -> list[Engine]:
    """The engines that a request allows, that the bundle has graphs for, and that work here.

    `auto` means the CPU engines, and those GPU engines that the bundle has been calibrated on.
    """
    manifest = bundle.manifest
    engines = []
    reasons = []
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
    data: Locations | None = None,
    clip_frames: int | None = None,
    out: Location | None = None,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    n: int | None = None,
    seed: int = 0,
    **changes: Unpack[CalibrationChanges],
) -> Bundle:
    """Calibrate a bundle, in place or as a copy at `out`, on each matching engine that works here.

    Rows are `n` generated samples (by default, enough for the promise), the labelled folder or folders
    `data`, or both. A change to the promise or to its rows drops the calibrations of engines that are
    not calibrated now. Give the `threads` that you will serve with: bf16 rounds differently with another number.
    """
    opened = Bundle.open(bundle)
    opened.check()
    engines = runnable(opened, backend, precision)
    request = Request.of(
        opened.manifest, Ledger.of(opened), changes, data=data, clip_frames=clip_frames, n=n, seed=seed
    )
    return rewrite(opened, out, lambda target: calibrate_engines(target, engines, request, threads))
