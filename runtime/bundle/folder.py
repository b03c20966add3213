"""A bundle's folder: hashed files, and a manifest that is replaced in one step."""

import hashlib
import io
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import BundleError
from ..inputs.frames import Pixels
from .atomic import write_file
from .manifest import File, Manifest, decode, encode

BUILT_IN = Path(__file__).parents[1] / "bundles"
MANIFEST = "manifest.json"
PROBES = "probes.png"
MAX_MANIFEST_BYTES = 32 << 20

Location = str | PathLike[str]


def _describe(data: bytes) -> File:
    return File(size=len(data), sha256=hashlib.sha256(data).hexdigest())


def content_name(stem: str, data: bytes, suffix: str) -> str:
    """A name that changes with the content, so that writing it cannot harm the current manifest."""
    return f"{stem}.{_describe(data).sha256[:12]}{suffix}"


def encode_probes(frames: Pixels) -> bytes:
    """Frames [n, S, S, C], stacked into one lossless picture."""
    file = io.BytesIO()
    Image.fromarray(np.concatenate(list(frames))).save(file, "PNG")
    return file.getvalue()


def _in_use(manifest: Manifest, names: Iterable[str]) -> list[str]:
    """Without the plans, domain checks and ledgers that nothing refers to any more."""
    used = {plan.file for plan in manifest.plans} | {entry.detector for entry in manifest.calibrations}
    used.add(manifest.ledger)
    return sorted(name for name in names if name in used or not name.endswith((".plan", ".npz")))


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    _held: Mapping[str, bytes] = field(default_factory=dict, repr=False, compare=False)

    @staticmethod
    def open(location: Location) -> "Bundle":
        """A bundle's folder, or else a built-in name."""
        names = sorted(path.parent.name for path in BUILT_IN.glob(f"*/{MANIFEST}"))
        folder = Path(location).absolute()
        path = folder / MANIFEST
        try:
            if location in names and not path.exists():
                return Bundle.open(BUILT_IN / location)
            if not path.is_file():
                raise BundleError(
                    f"{location} is not a bundle: give a folder with a {MANIFEST}, "
                    f"or a built-in name ({', '.join(names)})"
                )
            if path.stat().st_size > MAX_MANIFEST_BYTES:
                raise BundleError(f"{path} is over the limit of {MAX_MANIFEST_BYTES >> 20} MB")
            # A calibration that ends meanwhile deletes the old domain checks, so they are read at once.
            while True:
                data = path.read_bytes()
                bundle = Bundle(folder, decode(data, str(path)))
                held = {}
                for entry in bundle.manifest.calibrations:
                    if entry.detector is not None:
                        with suppress(BundleError):  # `read` raises it again, for whoever needs the file
                            held[entry.detector] = bundle.read(entry.detector)
                if path.read_bytes() == data:
                    return Bundle(folder, bundle.manifest, held)
        except OSError as error:
            raise BundleError(f"cannot read {path}: {error.strerror}") from error

    @property
    def built_in(self) -> bool:
        return self.folder.resolve().parent == BUILT_IN.resolve()

    @property
    def label(self) -> str:
        """What to call this bundle on a command line."""
        return self.folder.name if self.built_in else str(self.folder)

    def read(self, name: str) -> bytes:
        """A file's content, checked against its hash."""
        if name in self._held:
            return self._held[name]
        expected = self.manifest.files.get(name)
        path = self.folder / name
        remedy = "copy or export the bundle again"
        if name.endswith(".plan"):
            remedy = f"run `semint build {self.label} --out DEPLOYED` on this machine"
        if expected is None:
            raise BundleError(f"{self.folder} holds no {name}: {remedy}")
        try:
            # Model caches and container mounts make every file a link, the manifest too.
            if path.resolve().parent != self.folder.resolve() and not (self.folder / MANIFEST).is_symlink():
                raise BundleError(f"{path} is a link to a file outside the bundle: copy the file itself")
            data = path.read_bytes() if path.is_file() and path.stat().st_size == expected.size else None
        except OSError as error:
            raise BundleError(f"cannot read {path}: {error.strerror}") from error
        if data is None or _describe(data) != expected:
            raise BundleError(f"{path} is {'damaged' if path.exists() else 'missing'}: {remedy}")
        return data

    def check(self) -> None:
        """Raise unless every file is whole."""
        for name in _in_use(self.manifest, self.manifest.files):
            self.read(name)

    def probes(self) -> Pixels:
        """The raw probe frames, [n, S, S, C]."""
        data = self.read(PROBES)
        try:
            stack = np.asarray(Image.open(io.BytesIO(data), formats=["PNG"]), np.uint8)
            return stack.reshape(-1, *self.manifest.preprocessing.shape)
        except (OSError, ValueError) as error:
            raise BundleError(f"{self.folder / PROBES} does not fit the manifest: export again") from error

    def staged(self, files: Mapping[str, bytes], **changes: Any) -> "Bundle":
        """Write files, and change the manifest in memory only."""
        for name, data in files.items():
            write_file(self.folder / name, data)
        listed = self.manifest.files | {name: _describe(data) for name, data in files.items()}
        return Bundle(self.folder, self.manifest.model_copy(update={**changes, "files": listed}))

    def updated(self, files: Mapping[str, bytes], **changes: Any) -> "Bundle":
        """Add files and replace the manifest. Killed at any point, the old or the new bundle is whole."""
        staged = self.staged(files, **changes).manifest
        kept = {name: staged.files[name] for name in _in_use(staged, staged.files)}
        manifest = Manifest.model_validate(staged.model_dump() | {"files": kept})
        write_file(self.folder / MANIFEST, encode(manifest))
        for name in staged.files.keys() - kept.keys():
            (self.folder / name).unlink(missing_ok=True)
        return Bundle(self.folder, manifest)

    def without_plans(self) -> "Bundle":
        """This bundle as if TensorRT had never built for it. Nothing is written."""
        calibrations = tuple(entry for entry in self.manifest.calibrations if entry.backend != "tensorrt")
        return Bundle(
            self.folder, self.manifest.model_copy(update={"plans": (), "calibrations": calibrations})
        )

    def copied(self, folder: Path) -> "Bundle":
        """A writable copy in `folder`, which must exist."""
        for name in _in_use(self.manifest, self.manifest.files):
            shutil.copyfile(self.folder / name, folder / name)
        return Bundle(folder, self.manifest).updated({})
