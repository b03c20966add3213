"""`train`: from its arguments to a configuration, and then a run."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..data.sources import Locations, listed
from ..runtime.bundle.folder import Location
from ..runtime.errors import InputError
from .checkpoints.weights import out_of_memory
from .config import PRESETS, Config, read_config
from .loops.devices import process_group
from .resuming import continued
from .run import Run, run_stages
from .saved import RUN, read_run_file


def _source(source: Config | Locations, changes: dict[str, Any]) -> Config | str | Path:
    """A folder is a run, whose own settings go on, or labelled pictures, which get the `labelled` preset."""
    if isinstance(source, Config):
        return source
    paths = listed(source)
    if not paths:
        raise InputError("give a labelled folder, a TOML file, a run or a preset to train from")
    path = paths[0]
    alone = len(paths) == 1
    first = source if isinstance(source, str | os.PathLike) else source[0]
    is_preset = isinstance(first, str) and _is_preset(first)
    if alone and (path / RUN).exists() and not is_preset:
        return read_run_file(path).config
    if not alone or (path.is_dir() and (changes.get("data") or not is_preset)):
        if not changes.get("data", {}).get("factors"):
            raise InputError(
                f"{path} is a folder: name the columns of its truth.csv to learn, with --factor NAME"
            )
        folders = [*map(str, paths), *changes["data"].get("folder", ())]
        changes["data"]["folder"] = folders if len(folders) > 1 else folders[0]
        return "labelled"
    return first if isinstance(first, str) else path


def _is_preset(name: str) -> bool:
    return (PRESETS / f"{name}.toml").is_file()


def train(
    source: Config | Locations,
    out: Location,
    settings: Sequence[str] = (),
    *,
    factors: Sequence[str] = (),
    inputs: Sequence[str] = (),
    data: Locations | None = None,
    unlabelled: Locations | None = None,
    backbone: Location | None = None,
    teacher: Location | None = None,
    units: Mapping[str, str] | None = None,
    limits: Mapping[str, tuple[float, float]] | None = None,
    clip_frames: int | None = None,
    generator: Location | None = None,
    without: Sequence[str] = (),
) -> Run:
    """Train into the folder `out`, resuming what is there.

    `source` is a labelled folder or several, of which `factors` names the columns to learn and `inputs`
    those that are also known when serving. Or it is a preset, a TOML file, a `Config` or a run, whose
    labelled folders `data` replaces. `without` names parts of the camera variation to leave out.

    `backbone` and `teacher` are timm's names, or "none", and are otherwise chosen to suit the data. A
    teacher may also be a bundle, and teaches on the `unlabelled` folders or videos too.

    A run with no factors yet stops after its generator, and is not `ready`.
    """
    networks = {"backbone": backbone, "teacher": teacher}
    columns = {
        "folder": list(map(str, listed(data))),
        "unlabelled": list(map(str, listed(unlabelled))),
        "factors": list(factors),
        "inputs": list(inputs),
        "units": units,
        "limits": limits,
    }
    given = {
        "data": {key: value for key, value in columns.items() if value},
        "encoder": {key: os.fspath(value) for key, value in networks.items() if value is not None},
        "generator": generator and {"checkpoint": str(generator)},
        "clip_frames": clip_frames,
        "camera_without": [part.lower() for part in without],
    }
    changes = {key: value for key, value in given.items() if value or value == 0}
    folder = Path(out)
    config = continued(folder, read_config(_source(source, changes), settings, changes))
    try:
        with process_group():
            return run_stages(folder, config)
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        raise InputError(
            "training ran out of memory: free some and run this again, or start a new run with a smaller "
            "`--set encoder.batch=N` or `--set encoder.size=N`"
        ) from error
