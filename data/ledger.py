"""What each picture has been used for, so that none both shapes a model and judges it."""

import io
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.bundle.folder import Bundle
from ..runtime.errors import BundleError
from .dataset import Identity, Role, Row, digest

THUMBNAIL_SIDE = 4
_SAVED_AGAIN = 3  # grey levels by which compressing or resizing a picture may move its thumbnail
_ENTRY = np.dtype(
    [
        ("pixels", "<u8"),
        ("stored", "<u8"),
        ("named", "<u8"),  # a digest of the file's name and its labels, or 0 if it had none
        ("thumbnail", "u1", 3 * THUMBNAIL_SIDE**2),
        ("role", "u1"),
        ("familiar", "?"),
    ]
)
_ROLES_OF_FORMAT_2 = np.array([Role.TRAIN, Role.TUNE, Role.CALIBRATE, Role.TEST])


def _named(row: Row) -> int:
    if not row.labelled:
        return 0
    return digest(f"{row.file.stem.casefold()} {row.frame}".encode(errors="replace"), row.truth.tobytes())


def _recording_digest(name: str) -> int:
    return digest(name.encode(errors="replace"))


class Ledger:
    """An entry for each picture that a model has met, and the recordings that it learnt from.

    A picture is `familiar` if the model learnt from any part of its recording.
    """

    def __init__(self, entries: NDArray[Any] | None = None, recordings: Collection[int] = ()) -> None:
        self._entries = np.zeros(0, _ENTRY) if entries is None else entries
        self._recordings = frozenset(recordings)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ledger) and self._roles == other._roles

    def _places(self, column: str) -> dict[int, int]:
        return {value: i for i, value in enumerate(self._entries[column].tolist())}

    @cached_property
    def _by_stored(self) -> dict[int, int]:
        return self._places("stored")

    @cached_property
    def _by_name(self) -> dict[int, list[int]]:
        places: dict[int, list[int]] = {}
        for i, named in enumerate(self._entries["named"].tolist()):
            if named:
                places.setdefault(named, []).append(i)
        return places

    @cached_property
    def _roles(self) -> dict[int, Role]:
        roles = list(Role)
        entries = self._entries[np.argsort(self._entries["role"])[::-1]]  # so that the earliest role stays
        return {
            pixels: roles[role]
            for pixels, role in zip(entries["pixels"].tolist(), entries["role"].tolist(), strict=True)
        }

    @cached_property
    def _familiar(self) -> set[int]:
        return set(self._entries["pixels"][self._entries["familiar"]].tolist())

    def identity_of(self, stored: int) -> Identity | None:
        """A known file's identity, which saves decoding it."""
        if (place := self._by_stored.get(stored)) is None:
            return None
        entry = self._entries[place]
        return Identity(int(entry["pixels"]), stored, entry["thumbnail"].tobytes())

    def recognised(self, row: Row) -> Identity:
        """A picture that has a known one's name and labels, and looks like it, is that one saved again."""
        if row.picture.pixels in self._roles or not self._by_name:
            return row.picture
        entries = self._entries[self._by_name.get(_named(row), [])]
        moved = np.abs(entries["thumbnail"].astype(int) - np.frombuffer(row.picture.thumbnail, np.uint8))
        alike = entries["pixels"][moved.max(1) <= _SAVED_AGAIN]
        return row.picture._replace(pixels=int(alike[0])) if len(alike) else row.picture

    def role_of(self, row: Row) -> Role | None:
        return self._roles.get(row.picture.pixels)

    def is_familiar(self, row: Row) -> bool:
        return row.picture.pixels in self._familiar

    def knows_recording(self, name: str) -> bool:
        return _recording_digest(name) in self._recordings

    def has(self, role: Role) -> bool:
        return bool((self._entries["role"] == role).any())

    def missing_from(self, rows: Iterable[Row]) -> int:
        """How many of the labelled pictures that it holds are not among `rows`."""
        entries = self._entries
        # Format 2 held only labelled pictures, by their stored bytes alone.
        labelled = (entries["named"] > 0) | (entries["pixels"] == entries["stored"])
        return len(set(entries["pixels"][labelled].tolist()) - {row.picture.pixels for row in rows})

    def for_student(self) -> "Ledger":
        """What binds a model that this one teaches. Rows that only set its lambda are free again."""
        entries = self._entries[self._entries["role"] != Role.CALIBRATE].copy()
        return Ledger(entries, self._recordings)

    def with_rows(self, rows: Collection[Row], learning: bool) -> "Ledger":
        """This ledger, with the roles that `rows` now have. If a model is `learning` from them, the
        recordings of those that train or tune become familiar."""
        learnt = {row.recording for row in rows if row.role in (Role.TRAIN, Role.TUNE)} if learning else set()
        added = {}
        for row in rows:
            familiar = row.recording in learnt or self.is_familiar(row)
            pixels, stored, thumbnail = row.picture
            added[stored, _named(row)] = (
                pixels,
                stored,
                _named(row),
                np.frombuffer(thumbnail, np.uint8),
                row.role,
                familiar,
            )
        entries = np.array(list(added.values()), _ENTRY)
        kept = self._entries[~np.isin(self._entries["pixels"], entries["pixels"])]
        recordings = {_recording_digest(name) for name in learnt if name}
        return Ledger(np.concatenate([kept, entries]), self._recordings | recordings)

    def encode(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, entries=self._entries, recordings=np.array(sorted(self._recordings), np.uint64))
        return file.getvalue()

    @staticmethod
    def decode(data: bytes) -> "Ledger":
        try:
            arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
            if "entries" not in arrays:
                return Ledger(_entries_from_2(*arrays.values()))
            if arrays["entries"].dtype != _ENTRY or arrays["entries"]["role"].max(initial=0) > max(Role):
                raise ValueError("unknown entries")
            return Ledger(arrays["entries"].reshape(-1), arrays["recordings"].tolist())
        except MemoryError:
            raise
        except Exception as error:  # NumPy and zipfile raise many types on damaged data
            raise BundleError("the record of which pictures were used is damaged: copy it again") from error

    @staticmethod
    def of(bundle: Bundle) -> "Ledger":
        if bundle.manifest.ledger is None:
            return Ledger()
        return Ledger.decode(bundle.read(bundle.manifest.ledger))


def _entries_from_2(digests: NDArray[np.uint64], roles: NDArray[np.uint8]) -> NDArray[Any]:
    """Format 2 knew a picture only by its file's digest, which then stands for its pixels' too."""
    entries = np.zeros(len(digests), _ENTRY)
    entries["pixels"] = digests
    entries["stored"] = digests
    entries["role"] = _ROLES_OF_FORMAT_2[roles]
    entries["familiar"] = True
    return entries
