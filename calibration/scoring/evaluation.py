"""`evaluate`: run held-out rows through the engine that a bundle serves here."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ...data.dataset import Columns, Role, fingerprint
from ...data.degrade.camera import camera_without
from ...data.generated import MAX_ROWS, Generated
from ...data.labelled import Labelled
from ...data.ledger import Ledger
from ...data.needs import Needs
from ...data.samples import RECORDED, ROWS, Purpose
from ...data.sources import Locations, listed, read_dataset
from ...data.split import Split, split
from ...runtime.bundle.folder import Bundle, Location
from ...runtime.bundle.manifest import Manifest
from ...runtime.errors import CalibrationError, InputError
from ...runtime.guarantee.calibrated import Calibrated
from ...runtime.loading import load
from ...runtime.model import Model
from .observe import draw, observe_model
from .replay import Schedule, replay
from .scores import rows_by
from .table import Evaluation, main_view

log = logging.getLogger(__name__)


def unseen_rows(bundle: Bundle, data: Locations, clip_frames: int | None = None) -> tuple[Split, int, bool]:
    """The rows to test on, how many the bundle has seen, and whether those are left out: they stay if they are all."""
    manifest = bundle.manifest
    ledger = Ledger.of(bundle)
    dataset = read_dataset(
        data, Columns.of(manifest), ledger, clip_frames=clip_frames, usual_clip_frames=manifest.clip_frames
    )
    rows = split(dataset, ledger, Needs("evaluate"))
    tests = rows.rows_of(Role.TEST)
    # Format 1 kept no ledger, and knew its folder only as a whole.
    if tests and (ledger or fingerprint(tests) != manifest.data):
        return rows, len(rows.rows) - len(tests), True
    return split(dataset, Ledger(), Needs("evaluate")), len(rows.rows), False


def _enough_rows(manifest: Manifest) -> int:
    """So that a risk of alpha shows as some misses in every stratum."""
    promise = manifest.promise
    count = len(manifest.corruptions) if promise.per_corruption else 1
    return min(max(ROWS, math.ceil(5 * count / min(map(promise.alpha_of, manifest.names)))), MAX_ROWS)


def _labelled(
    manifest: Manifest, rows: Split, seed: int, corruptions: Sequence[str], without: Collection[str]
) -> Labelled:
    source = Labelled.promised(manifest, rows, seed)
    camera = camera_without(manifest.promise.camera if source.camera else (), without)
    if not corruptions:
        return replace(source, camera=camera, recorded=True)
    if all(row.corruption for row in rows.rows_of(Role.TEST)):
        raise InputError("--corruption degrades pictures, but these name corruptions of their own")
    unchanged = set(corruptions) == {"clean"} and not camera
    return replace(source, camera=camera, corruptions=corruptions, recorded=unchanged)


def evaluate_model(
    model: Model,
    data: Locations | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    corruptions: Sequence[str] = (),
    without: Collection[str] = (),
    clip_frames: int | None = None,
    domain_check: bool = True,
    schedule: Schedule | None = None,
) -> Evaluation:
    """`evaluate`, for a model that is loaded. With a `schedule`, the recordings are replayed online too."""
    bundle = model.bundle
    manifest = bundle.manifest
    folders = listed(data)
    if schedule and (corruptions or not folders):
        raise InputError(
            "--online replays labelled frames as they were recorded: give --data, and no --corruption"
        )
    pictures = []
    if folders:
        rows, seen, held_out = unseen_rows(bundle, folders, clip_frames)
        source = _labelled(manifest, rows, seed, corruptions, without)
        pictures = [(row.file, row.frame) for row in rows.rows_of(Role.TEST)]
    else:
        seen = 0
        held_out = True
        camera = camera_without(manifest.promise.camera, without)
        count = _enough_rows(manifest) if n is None else n
        source = Generated(bundle, count, seed, corruptions, model.engine, camera)
    views = observe_model(model, draw([source], Purpose.EVALUATION, "Evaluating"))
    calibrated = Calibrated(bundle, model.calibration)
    accepted = views.in_domain(calibrated.detector if domain_check else None)
    main = main_view(views)
    flagged = ~accepted[main]
    if flagged.all():
        raise CalibrationError(
            "every row is out of domain, so nothing is promised of them: calibrate with --data"
        )
    replays = []
    if schedule:
        replays = replay(model, calibrated.widen, views[views.view == RECORDED], pictures, schedule)
    recordings = rows_by(views.recording[main])
    return Evaluation(
        bundle=bundle,
        engine=model.engine,
        threads=model.threads,
        calibration=model.calibration,
        widen=calibrated.widen,
        source=source,
        folders=folders,
        seed=seed,
        views=views[accepted],
        flagged=float(np.mean(flagged)),
        flagged_in={name: float(np.mean(flagged[places])) for name, places in recordings.items() if name},
        seen=seen,
        held_out=held_out,
        schedule=schedule,
        replays=replays,
    )


def evaluate(
    bundle: Location,
    *,
    data: Locations | None = None,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    n: int | None = None,
    seed: int = 0,
    corruptions: Sequence[str] = (),
    without: Collection[str] = (),
    clip_frames: int | None = None,
    domain_check: bool = True,
    online: bool = False,
    delay: int = 0,
    label_every: int = 1,
) -> Evaluation:
    """Score the engine that `load` would choose, on one or more labelled folders, or on `n` fresh samples.

    Generated rows never overlap those of calibration, whatever the `seed`. `corruptions` replace the
    bundle's mix, and `without` names parts of the camera variation to leave out. With `domain_check`
    false, rows that it would flag are scored too. `online` also replays each recording through an
    `OnlineCalibrator`, which gets the labels of one frame in `label_every`, `delay` frames late.
    """
    schedule = Schedule(delay, label_every)
    if not online and schedule != Schedule():
        raise InputError("--delay and --label-every belong to the online replay: add --online")
    with load(bundle, backend=backend, precision=precision, threads=threads) as model:
        found = evaluate_model(
            model,
            data,
            n=n,
            seed=seed,
            corruptions=corruptions,
            without=without,
            clip_frames=clip_frames,
            domain_check=domain_check,
            schedule=schedule if online else None,
        )
    if not found.held_out:
        log.warning("The bundle has seen all of these rows, so their risk is no check: use other pictures")
    if found.unchecked:
        log.warning("Not checked: %s", found.unchecked)
    return found
