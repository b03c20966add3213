"""How many clips each role gets, for each use of a dataset. Only `split` calls this."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from .dataset import Role
from .needs import LEAST_HELD_BACK, LEAST_TRAINING, TEST_SHARE, Needs
from .shares import Clip, are_consecutive, by_recording, leave_gaps, settle, share_out, take_recordings

_CALIBRATION_SHARE = 0.25  # of all clips
_TUNING_SHARE = 0.1  # of those that are left for training
_MOST_TUNING = 300
_MOST_HELD_BACK = 1500
_AMPLE_CALIBRATION = 8  # times the fewest clips that a promise needs
_LEAST_RECORDINGS = 3
_SPARE_FOR_MISSING_LABELS = 1.3
_PHOTO_SHARE = 0.15
LEAST_PHOTOS = 80
_MOST_PHOTOS = 1000

log = logging.getLogger(__name__)


def _open(clips: Sequence[Clip]) -> list[Clip]:
    return [clip for clip in clips if clip.open]


def _count(clips: Sequence[Clip], role: Role) -> int:
    return sum(clip.role is role for clip in clips)


def _open_recordings(clips: Sequence[Clip]) -> dict[str, list[Clip]]:
    """The open clips of each recording that has no other clip with a part in training."""
    return {
        name: _open(recording)
        for name, recording in by_recording(clips).items()
        if name and _open(recording) and all(clip.open or clip.role >= Role.CALIBRATE for clip in recording)
    }


def _set_recordings_aside(clips: Sequence[Clip], needs: Needs, rng: np.random.Generator) -> list[Clip]:
    """The clips of the recordings that only calibrate and test: enough to be the unit, or else a third."""
    recordings = _open_recordings(clips)
    count = len({clip.recording for clip in clips} - {""})
    if count < _LEAST_RECORDINGS:
        return []
    if len(recordings) >= 2 * needs.recordings > 0:
        return take_recordings(recordings, max(round(_CALIBRATION_SHARE * count), needs.recordings), rng)
    # What is left must still train, tune and test.
    spare = len(_open(clips)) * (1 - TEST_SHARE) - LEAST_TRAINING - LEAST_HELD_BACK
    return take_recordings(recordings, count // _LEAST_RECORDINGS, rng, min(spare, len(clips) / 2))


def _tune_on_spare_calibration(clips: Sequence[Clip], needed: int, rng: np.random.Generator) -> None:
    """Where few clips tune and many calibrate, moving some narrows the spreads more than it loosens the bound."""
    calibrating = [clip for clip in clips if clip.role is Role.CALIBRATE and clip.new and not clip.recording]
    spare = min(len(calibrating) // 8, len(calibrating) - _AMPLE_CALIBRATION * needed)
    if (count := min(_MOST_TUNING - _count(clips, Role.TUNE), spare)) > 0:
        log.info("There are more than enough to calibrate, so %d of those will tune instead", count)
        share_out(calibrating, {Role.TUNE: count}, rng)


def _for_encoder(
    clips: Sequence[Clip],
    given: Collection[Role | None],
    in_clips: bool,
    needs: Needs,
    rng: np.random.Generator,
) -> None:
    needed = needs.calibrating(in_clips)
    rarest = max(np.sum([clip.labels for clip in clips], 0).min(), 1)
    if rarest < len(clips):
        needed = math.ceil(needed * _SPARE_FOR_MISSING_LABELS * len(clips) / rarest)
    tests = Role.TEST not in given and None in given
    counts = {Role.TUNE: 0, Role.CALIBRATE: 0, Role.TEST: 0}
    if Role.CALIBRATE not in given or None in given:
        wanted = max(round(_CALIBRATION_SHARE * (len(clips) - _count(clips, Role.TEST))), needed)
        aside = _set_recordings_aside(clips, needs, rng)
        settle(aside, Role.CALIBRATE)
        if len(by_recording(aside)) >= needs.recordings > 0:
            wanted = 0
            if tests:
                recordings = _open_recordings(clips)
                settle(
                    take_recordings(recordings, round(TEST_SHARE * len(by_recording(clips))), rng), Role.TEST
                )
        elif aside:
            if tests and len(aside) >= 2 * needed:
                share_out(aside, {Role.TEST: round(TEST_SHARE * len(aside))}, rng)
            # These still calibrate if the domain check flags the recordings that were set aside.
            wanted = max(wanted, _count(clips, Role.CALIBRATE) + min(needed, len(_open(clips)) // 6))
        counts[Role.CALIBRATE] = max(wanted - _count(clips, Role.CALIBRATE), 0)
    if tests:
        counts[Role.TEST] = max(round(TEST_SHARE * len(clips)) - _count(clips, Role.TEST), 0)
    pool = _open(clips)
    training = len(pool) - sum(counts.values())
    tuning = min(
        max(round(_TUNING_SHARE * training), min(training // 6, 3 * LEAST_HELD_BACK), LEAST_HELD_BACK),
        _MOST_TUNING,
    )
    least = LEAST_HELD_BACK if Role.TUNE in given and None not in given else tuning
    counts[Role.TUNE] = max(least - _count(clips, Role.TUNE), 0)
    share_out(pool, counts, rng)
    if Role.TUNE not in given:
        _tune_on_spare_calibration(clips, needed, rng)
    if are_consecutive(pool):
        left = len(_open(clips))
        leave_gaps(clips, min(left - LEAST_TRAINING, left // 5))


def _for_generator(clips: Sequence[Clip], rng: np.random.Generator) -> None:
    if len(clips) >= 3 * LEAST_PHOTOS:
        count = min(max(round(_PHOTO_SHARE * len(clips)), LEAST_PHOTOS), _MOST_PHOTOS)
        share_out(_open(clips), {Role.CALIBRATE: count - _count(clips, Role.CALIBRATE)}, rng)


def _for_calibration(clips: Sequence[Clip], needs: Needs, rng: np.random.Generator) -> None:
    """An eighth of the new clips fit the domain check, and an eighth tune."""
    if needs.use == "wrap" and not _count(clips, Role.CALIBRATE):
        log.info("No row is marked `calibrate`, so most of those marked `test` will calibrate")
        tests = [clip for clip in clips if clip.role is Role.TEST]
        for clip in tests:
            clip.role = Role.CALIBRATE
            clip.open = True
        share_out(tests, {Role.TEST: len(tests) // 4}, rng)
    if not needs.hold_back:
        return
    share = min(len(_open(clips)) // 8, _MOST_HELD_BACK)
    if needs.use == "wrap":
        settle(_set_recordings_aside(clips, needs, rng), Role.CALIBRATE)
    held = Counter(clip.role for clip in clips)
    marked = Counter(clip.role for clip in clips if clip.new)
    counts = {
        role: max(share - marked[role], LEAST_HELD_BACK - held[role]) for role in (Role.TRAIN, Role.TUNE)
    }
    pool = _open(clips)
    if len(pool) < sum(max(count, 0) for count in counts.values()):
        pool = [clip for clip in clips if clip.role is Role.CALIBRATE]
    share_out(pool, counts, rng)


def assign_roles(clips: Sequence[Clip], given: Collection[Role | None], in_clips: bool, needs: Needs) -> None:
    """Settle the open `clips`, in place. `given` holds each role that the tables name, and None if one names none."""
    rng = np.random.default_rng(needs.seed)
    if needs.use in ("wrap", "calibrate"):
        _for_calibration(clips, needs, rng)
    elif needs.use == "train" and _open(clips):
        _for_encoder(clips, given, in_clips, needs, rng)
    elif needs.use == "generator" and needs.hold_back:
        _for_generator(clips, rng)
