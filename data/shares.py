"""How `split` shares out the clips that have no role yet: at random, in long stretches, or by whole recordings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .dataset import Role

_LEAST_BLOCK = 60  # clips
_BLOCKS_PER_RECORDING = 2
_LEAST_BLOCKS = 4


@dataclass(eq=False, slots=True)
class Clip:
    """`labels` [K] marks the factors that it has a label for.

    It is `new` if the ledger has none of its pictures, and while it is `open` its role may still change.
    """

    name: str
    recording: str
    pictures: int
    labels: NDArray[np.bool_]
    role: Role
    new: bool
    open: bool


def by_recording(clips: Sequence[Clip]) -> dict[str, list[Clip]]:
    recordings: dict[str, list[Clip]] = {}
    for clip in clips:
        recordings.setdefault(clip.recording, []).append(clip)
    return recordings


def settle(clips: Sequence[Clip], role: Role) -> None:
    for clip in clips:
        clip.role = role
        clip.open = False


def are_consecutive(clips: Sequence[Clip]) -> bool:
    """Whether these are cuts of drives, so that a clip resembles those beside it."""
    return all(clip.recording for clip in clips) and any(clip.pictures > 1 for clip in clips)


def _at_random(clips: Sequence[Clip], counts: Mapping[Role, int], rng: np.random.Generator) -> None:
    waiting = [clips[i] for i in rng.permutation(len(clips))]
    for role, count in counts.items():
        settle(waiting[:count], role)
        waiting = waiting[count:]


def _in_stretches(clips: Sequence[Clip], counts: Mapping[Role, int], rng: np.random.Generator) -> None:
    """The drives are cut into a few blocks, and each block gives one long stretch to every role."""
    recordings = by_recording(clips)
    ordered = [clip for recording in recordings.values() for clip in recording]
    most = max(_LEAST_BLOCKS, _BLOCKS_PER_RECORDING * len(recordings))
    blocks = min(max(len(ordered) // _LEAST_BLOCK, 1), most)
    kept = max(len(ordered) - sum(counts.values()), 0)
    start = 0
    for block in range(blocks):

        def part(count: int, block: int = block) -> int:
            return count * (block + 1) // blocks - count * block // blocks

        before = int(rng.integers(part(kept) + 1))
        start += before
        for role, count in counts.items():
            settle(ordered[start : start + part(count)], role)
            start += part(count)
        start += part(kept) - before


def share_out(clips: Sequence[Clip], counts: Mapping[Role, int], rng: np.random.Generator) -> None:
    """Give each role its count of the `clips`, for as long as they last. The rest keep the role that they have."""
    counts = {role: count for role, count in counts.items() if count > 0}
    if are_consecutive(clips):
        _in_stretches(clips, counts, rng)
    else:
        _at_random(clips, counts, rng)


def leave_gaps(clips: Sequence[Clip], spare: int) -> None:
    """Rest each open training clip that lies beside a held-out one, if `spare` clips are enough for that."""
    beside: dict[Clip, None] = {}
    for recording in by_recording(clips).values():
        for pair in zip(recording, recording[1:], strict=False):
            for clip, other in (pair, pair[::-1]):
                if (
                    clip.open
                    and clip.role is Role.TRAIN
                    and other.role in (Role.TUNE, Role.CALIBRATE, Role.TEST)
                ):
                    beside[clip] = None
    if len(beside) <= spare:
        settle(list(beside), Role.GAP)


def take_recordings(
    recordings: dict[str, list[Clip]], count: int, rng: np.random.Generator, most_clips: float = np.inf
) -> list[Clip]:
    """Remove up to `count` random recordings that together have at most `most_clips`, and return their clips."""
    taken: list[Clip] = []
    names = list(recordings)
    for i in rng.permutation(len(names)):
        if count > 0 and len(taken) + len(recordings[names[i]]) <= most_clips:
            taken += recordings.pop(names[i])
            count -= 1
    return taken


def between_training(roles: Sequence[Role | None]) -> list[bool]:
    """For each place in a run of frames, whether the nearest roles before and after it are both training's."""
    safe = [True] * len(roles)
    for places in (range(len(roles)), reversed(range(len(roles)))):
        nearest = Role.TRAIN
        for i in places:
            role = roles[i]
            if role is not None:
                nearest = role
            safe[i] &= nearest is Role.TRAIN
    return safe
