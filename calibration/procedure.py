"""Calibrate a bundle's promise on engines of this machine, from those engines' own outputs."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from ..runtime.atomic import new_folder
from ..runtime.bundle import Bundle, Location, content_name
from ..runtime.calibrated import split_outputs
from ..runtime.engines import Engine, matching
from ..runtime.errors import CalibrationError, EngineError, InputError
from ..runtime.factors import grouped
from ..runtime.graphs import run_many
from ..runtime.intervals import Floats, Widener
from ..runtime.manifest import EngineCalibration, Manifest
from ..runtime.progress import track
from ..runtime.promise import Promise
from ..runtime.schema import main_problem
from .bounds import rows_needed
from .control import Calibration, krcps, rcps
from .detector import fit_detector
from .folder import Entry, fingerprint, load_entries, read_folder
from .observe import Observed, observe
from .samples import Purpose, Sample, generate

ROWS = 5000
log = logging.getLogger(__name__)

_HELD_BACK = 0.25  # of a folder's sequences, for the domain check
_LEAST_HELD_BACK = 20


def _group_labels(manifest: Manifest, promise: Promise) -> list[int] | None:
    """K-RCPS groups: the promise's, else the bundle's if it names any, else None to find them."""
    if not promise.groups and not any(factor.group for factor in manifest.factors):
        return None
    known = {name: [i] for i, name in enumerate(manifest.names)} | grouped(manifest.factors)
    labels = [-1] * len(manifest.factors)  # factors left unnamed form one more group
    for number, names in enumerate(promise.groups or [(name,) for name in grouped(manifest.factors)]):
        for name in names:
            if name not in known or any(labels[i] >= 0 for i in known[name]):
                raise InputError(
                    f"{name!r} is unknown, or in two groups: the factors are {', '.join(manifest.names)}"
                )
            for i in known[name]:
                labels[i] = number
    return labels


def secure(manifest: Manifest, promise: Promise, rows: Observed) -> Calibration:
    """Find the lambda that keeps `promise` on these rows."""
    strata = [rows.source] if promise.source == "both" else []
    strata += [rows.corruption] if promise.per_corruption else []
    lower, point, upper = rows.quantiles
    options: dict[str, Any] = {
        "bound": promise.bound,
        "scaling": promise.scaling,
        "sequences": rows.unit if len(np.unique(rows.unit)) < len(rows) else None,
        "strata": [" ".join(labels) for labels in zip(*strata, strict=True)] if strata else None,
        "units": [factor.range for factor in manifest.factors],
    }
    arrays = rows.truth, point, lower, upper, promise.alpha, promise.delta
    if promise.method == "rcps":
        return rcps(*arrays, control=promise.control, **options)
    return krcps(
        *arrays,
        k=promise.k,
        groups=_group_labels(manifest, promise),
        allocation=promise.allocation,
        **options,
    )


@dataclass(frozen=True)
class Request:
    """A checked request: the promise to keep, and the rows to keep it from."""

    promise: Promise
    entries: list[Entry]
    n: int
    seed: int

    @staticmethod
    def of(
        manifest: Manifest, data: Location | None, n: int, seed: int, changes: dict[str, Any]
    ) -> "Request":
        """The bundle's promise, with `changes`. Giving `data` to a generated-only promise moves it to that data."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if data is not None and manifest.promise.source == "generated":
            changes.setdefault("source", "data")
        if (
            changes.keys() & {"k", "groups", "allocation"}
            and changes.setdefault("method", "krcps") != "krcps"
        ):
            raise InputError("k, groups and allocation belong to K-RCPS: use method krcps, or leave them out")
        try:
            promise = Promise.model_validate(manifest.promise.model_dump() | changes)
        except ValidationError as error:
            raise CalibrationError(main_problem(error)) from error
        if data is None and promise.source != "generated":
            raise CalibrationError(
                "this promise rests on labelled pictures: give them with --data DIR, "
                "or change the promise with --source generated"
            )
        if data is not None and promise.source == "generated":
            raise InputError("--source generated would ignore --data: use data, both or pooled")
        _group_labels(manifest, promise)
        needed = rows_needed(
            promise.alpha,
            promise.delta,
            promise.bound,
            control=promise.control,
            factors=len(manifest.factors),
        )
        if promise.source != "data" and n < needed:
            raise CalibrationError(f"{n} rows are too few: this promise needs at least {needed}. Raise -n")
        return Request(promise, [] if data is None else read_folder(data, manifest), n, seed)

    def split_entries(self) -> tuple[list[Entry], list[Entry], list[Entry]]:
        """Detector, tuning and calibration entries. A sequence is never divided."""
        if not self.entries or not self.promise.domain_check:
            return [], [], self.entries
        clips: dict[object, list[Entry]] = {}
        for entry in self.entries:
            clips.setdefault(entry.sequence or entry.file, []).append(entry)
        units = list(clips.values())
        np.random.default_rng(self.seed).shuffle(units)
        held = min(max(int(_HELD_BACK * len(units)), _LEAST_HELD_BACK), 3000)
        needed = held + rows_needed(self.promise.alpha, self.promise.delta, self.promise.bound)
        if len(units) < needed:
            raise CalibrationError(
                f"{len(units)} labelled rows or sequences are too few: this promise needs at least {needed}, "
                f"of which {held} fit the domain check. Add some, or use --no-domain-check"
            )
        first, second, rest = units[: held // 2], units[held // 2 : held], units[held:]
        return list(chain(*first)), list(chain(*second)), list(chain(*rest))


def _record(
    manifest: Manifest,
    request: Request,
    engine: Engine,
    probes: Floats,
    fitting: Observed | None,
    tuning: Observed,
    rows: Observed,
) -> tuple[EngineCalibration, dict[str, bytes]]:
    promise, files, scores = request.promise, {}, ()
    quantiles, features = split_outputs(probes, len(manifest.factors))
    if fitting is not None:
        sources = np.unique(rows.source)
        detector = fit_detector(
            fitting.features, [tuning.features[tuning.source == source] for source in sources]
        )
        data = detector.encode()
        files[content_name(f"domain.{engine.backend}.{engine.precision}", data, ".npz")] = data
        scores = tuple(detector.score(row) for row in features)
        accepted = rows.accepted(detector)
        for kind in ["source"] * (promise.source == "both") + ["corruption"] * promise.per_corruption:
            for label in sorted(set(getattr(rows, kind)) - set(getattr(accepted, kind))):
                raise CalibrationError(
                    f"every row of {kind} {str(label)!r} is out of domain: add more such rows"
                )
        rows = accepted
    calibration = secure(manifest, promise, rows)
    # Engines are compared by this width, so it owes nothing to the calibration rows. It is found
    # at the lambda that gives the tuning rows a fixed risk, so that it is comparable across promises.
    common = rcps(tuning.truth, *tuning.quantiles[[1, 0, 2]], bound="crc")
    lower, upper = Widener(float(common.lam), "multiplicative", manifest.factors)(tuning.quantiles)
    entry = EngineCalibration(
        backend=engine.backend,
        precision=engine.precision,
        version=engine.describe(),
        lam=np.asarray(calibration.lam).tolist(),
        n=calibration.n,
        seed=calibration.seed,
        tuning_width=float(((upper - lower) / [factor.range for factor in manifest.factors]).mean()),
        probes=quantiles.swapaxes(0, 1).tolist(),
        probe_scores=scores,
        detector=next(iter(files), None),
    )
    return entry, files


def calibrate_engines(bundle: Bundle, engines: Sequence[Engine], request: Request) -> Bundle:
    """Calibrate `engines` on the same rows, and update the bundle in one step."""
    manifest, promise = bundle.manifest, request.promise
    fitting, tuning, entries = request.split_entries()
    generated = 0 if promise.source == "data" else request.n
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(engine.open(bundle, "encoder"))) for engine in engines]

        def rows(label: str, purpose: Purpose, count: int, listed: list[Entry]) -> list[Observed]:
            samples: Iterable[Sample] = (
                generate(bundle, count, request.seed, purpose, engine=engines[0]) if count else ()
            )
            samples = chain(samples, load_entries(listed, manifest))
            return observe(runners, track(samples, label, count + len(listed)))

        # Generated rows help to fit the detector and to compare precisions, whatever the source.
        extra = min(max(request.n * 2 // 5, 20), 2000)
        calibrating = rows("Calibrating", Purpose.CALIBRATION, generated, entries)
        tuned = rows("Tuning", Purpose.TUNING, extra, tuning)
        fitted = (
            rows("Fitting the domain check", Purpose.DETECTOR, extra, fitting)
            if promise.domain_check
            else [None] * len(engines)
        )
        probes = [run_many(runner, bundle.probes()) for runner in runners]
    records = [
        _record(manifest, request, *each)
        for each in zip(engines, probes, fitted, tuned, calibrating, strict=True)
    ]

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
    n: int = ROWS,
    seed: int = 0,
    **promise: Any,
) -> Bundle:
    """Calibrate a bundle, in place or as a copy at `out`, on each matching engine that works here.

    Rows are `n` generated samples, the labelled folder `data`, or both. Other keywords change the
    fields of the bundle's `Promise`, which drops the calibrations of engines not calibrated now.
    """
    opened = Bundle.open(bundle)
    opened.check()
    engines = runnable(opened, backend, precision)
    request = Request.of(opened.manifest, data, n, seed, promise)
    return rewrite(opened, out, lambda target: calibrate_engines(target, engines, request))
