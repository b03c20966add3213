"""Labelled folders: pictures, optional masks and truth.csv."""

import csv
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ...runtime.backends.engines import usable_cpus
from ...runtime.bundle.atomic import new_folder
from ...runtime.bundle.folder import Bundle, Location
from ...runtime.bundle.manifest import Manifest
from ...runtime.errors import InputError
from ...runtime.guarantee.intervals import Floats
from ...runtime.inputs.prefetch import prefetch
from ...runtime.inputs.preprocess import prepare
from ...runtime.progress import track
from .samples import DATA, Purpose, Sample, generate
from .table import Table, read_table

TRUTH = "truth.csv"
UNLABELLED = "unlabelled"


@dataclass(frozen=True)
class Entry:
    """One row of truth.csv."""

    file: Path
    mask: Path | None
    truth: Floats
    corruption: str
    sequence: str | None


def listed_files(table: Table, column: str, folder: Path) -> list[Path | None]:
    """A column of paths relative to `folder`, each of which must exist."""
    paths = [folder / cell.replace("\\", "/") if cell else None for cell in table.text(column)]
    for row, path in enumerate(paths):
        try:
            found = path.is_file() if path else column != "file"
        except OSError:
            found = False
        if not found:
            raise table.problem(row, f"there is no {column} {table.text(column)[row][:200]!r} in {folder}")
    return paths


def read_folder(folder: Location, manifest: Manifest) -> list[Entry]:
    """Read and check truth.csv. No picture is decoded yet."""
    folder = Path(folder)
    path = next((path for path in sorted(folder.glob("*")) if path.name.lower() == TRUTH), None)
    if path is None:
        raise InputError(f"{folder} has no {TRUTH}: give a folder laid out as `semint sample` writes one")
    table = read_table(path, ["file", *manifest.names])
    columns = (
        listed_files(table, "file", folder),
        listed_files(table, "mask", folder),
        table.text("corruption"),
        table.text("sequence"),
    )
    truth = table.numbers(manifest.names)
    for factor, column in zip(manifest.factors, truth.T, strict=True):
        if factor.limits[0] is not None:
            held = column.clip(*factor.span)
            for row in np.flatnonzero(np.abs(held - column) > 1e-5 * factor.range):
                span = f"{factor.span[0]:g} to {factor.span[1]:g} {factor.unit}".rstrip()
                raise table.problem(
                    int(row),
                    f"{factor.name} is {column[row]:g}, outside this bundle's {span}",
                )
            column[:] = held
    entries: dict[Path, Entry] = {}
    for row, (file, mask, corruption, sequence) in enumerate(zip(*columns, strict=True)):
        assert file is not None
        entry = Entry(
            file,
            mask,
            truth[row].astype(np.float32),
            corruption.casefold() or UNLABELLED,
            sequence.casefold() or None,
        )
        first = entries.setdefault(file, entry)
        if first is not entry:
            raise table.problem(row, f"{file.name} is listed twice, but rows must be independent: keep one")
    return list(entries.values())


def fingerprint(entries: Sequence[Entry]) -> str | None:
    """Tells one labelled folder from another, since a promise is about pictures like its own."""
    rows = sorted(f"{entry.file.name} {entry.truth.tolist()}" for entry in entries)
    return hashlib.sha256("\n".join(rows).encode()).hexdigest() if rows else None


def load_entries(entries: Sequence[Entry], manifest: Manifest) -> Iterator[Sample]:
    """Decode pictures exactly as serving would."""
    by_file = {entry.file: entry for entry in entries}

    def load(file: Path) -> Sample:
        entry = by_file[file]
        frame = prepare(manifest.preprocessing, file, entry.mask)
        return Sample(frame, entry.truth, entry.corruption, DATA, entry.sequence)

    return prefetch(by_file, load, 8, usable_cpus())


def write_folder(
    folder: Location, names: Sequence[str], samples: Iterable[Sample], originals: Sequence[Path] = ()
) -> None:
    """Missing pixels are transparent in the picture itself, and white in a file under masks/.

    `originals` are relative paths. They are written with a leading ./ so that none can be a formula.
    """
    with (
        new_folder(Path(folder)) as partial,
        (partial / TRUTH).open("w", newline="", encoding="utf-8") as file,
    ):
        table = csv.writer(file)
        table.writerow(["file", "corruption", "mask", *names, *["original"] * bool(originals)])
        for i, sample in enumerate(samples):
            name, mask = f"{i:06d}.png", ""
            pixels, missing = sample.pixels, sample.mask
            if missing is not None:
                mask = f"masks/{name}"
                (partial / "masks").mkdir(exist_ok=True)
                Image.fromarray(missing).save(partial / mask, compress_level=1)
                pixels = np.dstack([pixels, ~missing * np.uint8(255)])
            Image.fromarray(pixels).save(partial / name, compress_level=1)
            table.writerow(
                [
                    name,
                    sample.corruption,
                    mask,
                    *sample.truth,
                    *(f"./{path.as_posix()}" for path in originals[i : i + 1]),
                ]
            )


def sample(
    bundle: Location, n: int, out: Location, *, seed: int = 0, corruptions: Sequence[str] = ()
) -> None:
    """Write `n` degraded pictures from a bundle's generator, with their truth, to a new folder."""
    opened = Bundle.open(bundle)
    samples = generate(opened, n, seed, Purpose.SAMPLE, corruptions)
    with closing(prefetch(samples, lambda drawn: drawn, 8, 1)) as ahead:  # draws while PNGs are compressed
        write_folder(out, opened.manifest.names, track(ahead, "Sampling", n))
