"""Writing a labelled folder."""

import csv
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from ..runtime.bundle.atomic import new_folder
from ..runtime.bundle.folder import Bundle, Location
from ..runtime.inputs.prefetch import prefetch
from ..runtime.progress import track
from .dataset import Row
from .degrade.camera import camera_without
from .folder import ORIGINAL_ID, TRUTH, original_id
from .generated import generate
from .samples import Purpose, Sample


def write_folder(
    folder: Location, names: Sequence[str], samples: Iterable[Sample], originals: Sequence[Row] = ()
) -> None:
    """Missing pixels are transparent in the picture itself, and white in a file under masks/.

    `originals` are the photos that the samples were made from, with relative paths. Those are written
    with a leading ./ so that none can be a formula.
    """
    with (
        new_folder(Path(folder)) as partial,
        (partial / TRUTH).open("w", newline="", encoding="utf-8") as file,
    ):
        table = csv.writer(file)
        for i, sample in enumerate(samples):
            name = f"{i:06d}.png"
            mask = ""
            pixels = sample.pixels
            missing = sample.mask
            if missing is not None:
                mask = f"masks/{name}"
                (partial / "masks").mkdir(exist_ok=True)
                Image.fromarray(missing).save(partial / mask, compress_level=1)
                pixels = np.dstack([pixels, ~missing * np.uint8(255)])
            Image.fromarray(pixels).save(partial / name, compress_level=1)
            row = {"file": name, "corruption": sample.corruption, "mask": mask}
            row |= dict(zip(names, sample.truth, strict=True))
            if originals:
                row["original"] = f"./{originals[i].file.as_posix()}"
                row[ORIGINAL_ID] = original_id(originals[i].picture)
            if sample.clip:
                row["sequence"] = sample.clip
            if i == 0:
                table.writerow(row)
            table.writerow(row.values())


def sample(
    bundle: Location,
    n: int,
    out: Location,
    *,
    seed: int = 0,
    corruptions: str | Sequence[str] = (),
    without: str | Collection[str] = (),
) -> None:
    """Write `n` degraded pictures from a bundle's generator, with their truth, to a new folder.

    They have the bundle's camera variation, `without` the parts named, or "all" of them.
    """
    opened = Bundle.open(bundle)
    camera = camera_without(opened.manifest.promise.camera, without)
    corruptions = [corruptions] if isinstance(corruptions, str) else corruptions
    samples = generate(opened, n, seed, Purpose.SAMPLE, corruptions, camera=camera)
    with closing(prefetch(samples, lambda drawn: drawn, 32, 1)) as ahead:  # draws while PNGs are compressed
        write_folder(out, opened.manifest.names, track(ahead, "Sampling", n))
