"""Giving each clip one role, and remembering it, so that no picture both shapes a model and judges it."""

import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..runtime.errors import BundleError
from .folder import Entry, Role

Ledger = Mapping[int, Role]
"""The role of each picture that a model has met, by its file's digest."""

LEAST_HELD_BACK = 10
"""Clips that the domain check needs for its fit, and as many again for its limit."""

_MOST_HELD_BACK = 1500
_TEST, _CALIBRATE, _TUNE = 0.15, 0.25, 0.08  # of all clips, of all clips, and of training's


def encode_ledger(ledger: Ledger) -> bytes:
    file = io.BytesIO()
    np.savez(file, np.array(list(ledger), np.uint64), np.array(list(ledger.values()), np.uint8))
    return file.getvalue()


def decode_ledger(data: bytes) -> Ledger:
    try:
        digests, roles = np.load(io.BytesIO(data), allow_pickle=False).values()
        return dict(zip(digests.tolist(), map(Role, roles.tolist()), strict=True))
    except MemoryError:
        raise
    except Exception as error:  # NumPy and zipfile raise many types on damaged data
        raise BundleError("the record of which pictures were used is damaged: copy it again") from error


def ledger_of(entries: Iterable[Entry]) -> dict[int, Role]:
    """A picture with two roles counts under the one that did more to shape the model."""
    ledger: dict[int, Role] = {}
    for entry in entries:
        if entry.role is not None:
            ledger[entry.digest] = min(entry.role, ledger.get(entry.digest, Role.TEST))
    return ledger


def recalled(entries: Sequence[Entry], ledger: Ledger) -> dict[str, Role]:
    """The role of each clip that has a picture in the ledger."""
    roles: dict[str, Role] = {}
    for entry in entries:
        if (role := ledger.get(entry.digest)) is not None:
            roles[entry.clip] = min(role, roles.get(entry.clip, Role.TEST))
    return roles


def _move(
    roles: dict[str, Role], clips: Iterable[str], count: int, role: Role, rng: np.random.Generator
) -> None:
    choices = list(clips)
    for i in rng.permutation(len(choices))[: max(count, 0)]:
        roles[choices[i]] = role


def _having(roles: Mapping[str, Role], role: Role) -> list[str]:
    return [clip for clip, held in roles.items() if held is role]


def _cast(entries: Sequence[Entry], roles: Mapping[str, Role]) -> list[Entry]:
    return [replace(entry, role=roles[entry.clip]) for entry in entries]


def split_for_training(entries: Sequence[Entry], needed: int, seed: int) -> list[Entry]:
    """By the `split` column if there is one, and else at random, with `needed` clips to calibrate if possible."""
    rng = np.random.default_rng(seed)
    roles = {entry.clip: entry.role or Role.TRAIN for entry in entries}
    given = {entry.role for entry in entries}
    if Role.CALIBRATE not in given:
        count = len(_having(roles, Role.TRAIN))
        _move(roles, _having(roles, Role.TRAIN), max(round(_CALIBRATE * count), needed), Role.CALIBRATE, rng)
    if given == {None}:
        _move(roles, _having(roles, Role.TRAIN), round(_TEST * len(roles)), Role.TEST, rng)
    training = _having(roles, Role.TRAIN)
    tuning = min(max(round(_TUNE * len(training)), LEAST_HELD_BACK), _MOST_HELD_BACK)
    _move(roles, training, tuning - len(_having(roles, Role.TUNE)), Role.TUNE, rng)
    return _cast(entries, roles)


def split_for_calibration(
    entries: Sequence[Entry], ledger: Ledger, hold_back: bool, seed: int
) -> list[Entry]:
    """Clips keep the roles that they have had, and new ones calibrate, unless their `split` says otherwise.

    With `hold_back`, an eighth of the new ones fit the domain check, and an eighth tune.
    """
    rng, known = np.random.default_rng(seed), recalled(entries, ledger)
    roles = {}
    for entry in entries:
        past = known.get(entry.clip, Role.CALIBRATE)
        roles[entry.clip] = past if past < Role.CALIBRATE or entry.role is None else entry.role
    new = {clip: role for clip, role in roles.items() if clip not in known}
    share = min(len(_having(new, Role.CALIBRATE)) // 8, _MOST_HELD_BACK)
    for role in (Role.TRAIN, Role.TUNE) if hold_back else ():
        count = max(share - len(_having(new, role)), LEAST_HELD_BACK - len(_having(roles, role)))
        spare = _having(roles, Role.CALIBRATE)
        unseen = [clip for clip in spare if clip in new]
        _move(roles, unseen if len(unseen) >= count else spare, count, role, rng)
    return _cast(entries, roles)


def describe_split(entries: Sequence[Entry]) -> str:
    """Such as "17,010 rows in 494 clips to train, 1,564 rows in 43 clips to tune, ..."."""
    rows = Counter(entry.role for entry in entries)
    clips = Counter(role for role, _ in {(entry.role, entry.clip) for entry in entries})
    return ", ".join(
        f"{rows[role]:,} rows{f' in {clips[role]:,} clips' * (rows != clips)} to {role.name.lower()}"
        for role in Role
        if rows[role]
    )
