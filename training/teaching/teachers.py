"""The two kinds of teacher, and the cache of what they have read."""

import io
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.dataset import Row, digest
from ...data.pictures import load_rows
from ...data.samples import Sample
from ...runtime import load
from ...runtime.bundle.atomic import write_file
from ...runtime.bundle.factors import Factor
from ...runtime.bundle.folder import Bundle
from ...runtime.bundle.graphs import OutputLayout, run_many
from ...runtime.bundle.manifest import Preprocessing
from ...runtime.errors import InputError
from ...runtime.progress import track
from ..config import EncoderConfig
from ..loops.devices import compute_dtype, device, rank, wait_for_all
from ..networks.hub import pretrained

GRID = 6
"""A frozen model's feature map is pooled to so many cells each way."""

_AREA = 168 * 168  # pixels: 144 of a small transformer's patches
_CHUNK = 256  # rows in one file of the cache
_CPU_BATCH = 8  # what fits in a CPU's cache


class Teacher(Protocol):
    key: str
    """Tells its readings from any other teacher's."""
    rules: Preprocessing

    def __call__(self, samples: Sequence[Sample]) -> Tensor:
        """A reading for each sample."""
        ...

    def close(self) -> None: ...


class FrozenModel:
    """One of timm's models. A reading is [1 + GRID * GRID, C]: its pooled features, and then each cell's."""

    def __init__(self, name: str, student: Preprocessing) -> None:
        self._model = pretrained(name)
        if not hasattr(self._model, "forward_intermediates"):
            raise InputError(
                f"{name} cannot be a teacher, since timm gives no feature maps for it: name another"
            )
        stride = self._model.feature_info[-1]["reduction"]
        zoom = max(math.sqrt(_AREA / (student.width * student.height)), 1)
        height, width = (stride * max(round(zoom * side / stride), 1) for side in student.shape[:2])
        if hasattr(self._model, "set_input_size"):  # a transformer, whose position embedding is resampled
            self._model.set_input_size(img_size=(height, width))
        self._model.to(device(), compute_dtype())
        self.rules = student.model_copy(update={"width": width, "height": height})
        self.key = name

    @torch.no_grad()
    def __call__(self, samples: Sequence[Sample]) -> Tensor:
        described = self._model.pretrained_cfg
        mean, deviation = (torch.tensor(described[key], device=device()) for key in ("mean", "std"))
        pixels = torch.from_numpy(np.stack([sample.pixels for sample in samples])).to(device())
        readings = []
        for part in pixels.split(64 if pixels.is_cuda else _CPU_BATCH):
            x = ((part / 255 - mean) / deviation).permute(0, 3, 1, 2).to(compute_dtype())
            last, (grid,) = self._model.forward_intermediates(x, indices=1, norm=True, output_fmt="NCHW")
            cells = F.adaptive_avg_pool2d(grid.float(), GRID).flatten(2).mT
            pooled = self._model.forward_head(last, pre_logits=True).float()
            if pooled.shape[1] != cells.shape[2]:  # its head widens the features
                pooled = cells.mean(1)
            readings.append(torch.cat([pooled[:, None], cells], 1))
        return torch.cat(readings).half().cpu()

    def close(self) -> None:
        del self._model


def teaching_bundle(settings: EncoderConfig) -> Bundle | None:
    """The teacher, if it is a bundle. Its folder is named by an absolute path, which none of timm's names is."""
    if settings.teacher and Path(settings.teacher).is_absolute():
        return Bundle.open(settings.teacher)
    return None


def check_teaches(bundle: Bundle, factors: Sequence[Factor], inputs: Sequence[str]) -> None:
    known = {factor.name.casefold(): factor for factor in bundle.manifest.reported}
    shared = [
        (factor, known[factor.name.casefold()]) for factor in factors if factor.name.casefold() in known
    ]
    if not shared:
        raise InputError(
            f"the teacher {bundle.label} estimates {', '.join(bundle.manifest.names)}, and none of the factors "
            "to learn: name their columns alike, or give another --teacher"
        )
    for ours, theirs in shared:
        if ours.unit and theirs.unit and ours.unit != theirs.unit:
            raise InputError(
                f"the teacher gives {ours.name} in {theirs.unit}, and the labels are in {ours.unit}: use one unit"
            )
    if lacking := [each.name for each in bundle.manifest.inputs if each.name not in inputs]:
        raise InputError(
            f"the teacher {bundle.label} reads {', '.join(lacking)}: give the rows the same boxes and --input"
        )


class BundleTeacher:
    """A reading is [K]: the bundle's point for each of the student's factors, or NaN for one that it lacks."""

    def __init__(self, bundle: Bundle, factors: Sequence[Factor], inputs: Sequence[str]) -> None:
        with load(bundle.folder) as model:
            engine = model.engine
        manifest = bundle.manifest
        self._runner = engine.open(bundle, "encoder")
        self._layout = OutputLayout.of(manifest)
        names = [name.casefold() for name in manifest.names]
        wanted = [factor.name.casefold() for factor in factors]
        self._columns = [names.index(name) if name in names else None for name in wanted]
        self._inputs = [inputs.index(each.name) for each in manifest.inputs]
        self.rules = manifest.preprocessing
        self.key = f"{manifest.files[engine.file('encoder')].sha256} {self._columns}"

    def __call__(self, samples: Sequence[Sample]) -> Tensor:
        inputs = np.stack([sample.inputs[self._inputs] for sample in samples])
        outputs = run_many(self._runner, [sample.frame for sample in samples], inputs)
        (_, points, _), _ = self._layout.split(outputs)
        unknown = np.full(len(samples), np.nan, np.float32)
        return torch.from_numpy(np.stack([unknown if k is None else points[:, k] for k in self._columns], 1))

    def close(self) -> None:
        self._runner.close()


def open_teacher(
    settings: EncoderConfig, student: Preprocessing, factors: Sequence[Factor], inputs: Sequence[str]
) -> Teacher:
    assert settings.teacher is not None
    if bundle := teaching_bundle(settings):
        return BundleTeacher(bundle, factors, inputs)
    return FrozenModel(settings.teacher, student)


def _cache_name(teacher: Teacher, rows: Sequence[Row], mirrored: bool) -> str:
    shown = [(row.picture.pixels, row.box, str(row.mask), row.inputs.tolist()) for row in rows]
    return f"{digest(ascii((teacher.key, teacher.rules.shape, GRID, mirrored, shown)).encode()):016x}.npy"


def read(teacher: Teacher, rows: Sequence[Row], cache: Path, label: str, mirrored: bool = False) -> Tensor:
    """The teacher's readings of one row or more. They are kept in `cache`, so a stopped run loses few."""
    chunks = [rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK)]
    files = {cache / _cache_name(teacher, chunk, mirrored): chunk for chunk in chunks}
    missing = {file: chunk for file, chunk in files.items() if rank() == 0 and not file.exists()}
    if unread := [row for chunk in missing.values() for row in chunk]:
        cache.mkdir(exist_ok=True)
        with closing(load_rows(unread, teacher.rules)) as loaded:
            samples = track(loaded, label, len(rows), len(rows) - len(unread))
            for file, chunk in missing.items():
                part = list(islice(samples, len(chunk)))
                if mirrored:
                    part = [replace(sample, frame=sample.frame[:, ::-1]) for sample in part]
                content = io.BytesIO()
                np.save(content, teacher(part).numpy())
                write_file(file, content.getvalue())
            next(samples, None)  # which ends the progress bar
    wait_for_all()
    return torch.from_numpy(np.concatenate([np.load(file) for file in files]))
