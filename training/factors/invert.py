"""Project real pictures into a generator's styles, which then stand as their truth."""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...calibration.promise import clips_needed
from ...calibration.scoring.measures import psnr
from ...data.dataset import Role, Row, file_digest, has_clips
from ...data.needs import LEAST_HELD_BACK, SPARE, Needs
from ...data.samples import RECORDED, Sample, degraded, named_corruptions
from ...data.sampling import write_folder
from ...data.sources import read_photos
from ...data.split import split
from ...runtime.bundle.factors import Axes
from ...runtime.bundle.folder import Location
from ...runtime.bundle.promise import Promise
from ...runtime.errors import InputError
from ...runtime.inputs.preprocess import prepare
from ...runtime.inputs.resize import resize
from ...runtime.progress import track
from ..loops.devices import compute_dtype, device
from ..networks.perceptual import Lpips, shrunk
from ..networks.stylegan import Generator
from ..pictures import contact_sheet, draw, from_pixels, read_pictures
from ..saved import ENCODER, Trained, open_run

log = logging.getLogger(__name__)

_THUMBNAIL = 16
_STEPS = 100
_MOST_PHOTOS = 1000
_PRIOR = 0.002  # weight of the squared distance from typical latents, beside the mean squared error


class Projector:
    """Starts from the nearest of many sampled pictures, then optimises w and a small offset to each style.

    The encoder takes no part, so the truth owes nothing to the network that it will judge.
    """

    @torch.no_grad()
    def __init__(self, generator: Generator, lpips: Lpips | None = None, seed: int = 0) -> None:
        self.generator = generator.to(device())
        self._lpips = lpips
        spec = generator.spec
        z = torch.from_numpy(np.random.default_rng(seed).standard_normal((8192, spec.z_dim), np.float32))
        w = generator.latents(z.to(device()))
        self._mean = w.mean(0)
        self._deviation = generator.affine(w).std(0)
        variances, directions = torch.linalg.eigh(torch.cov(w.T).reshape(spec.w_dim, -1))
        scales = variances.clamp(min=1e-6 * float(variances.max())).sqrt()
        self._colour = directions.T * scales[:, None]  # white latents to w
        starts = w[: 16 * spec.pictures_at_once]
        self._starts = (starts - self._mean) @ directions / scales
        self._thumbnails = from_pixels(
            draw(generator, generator.affine(starts), _THUMBNAIL), device()
        ).flatten(1)

    def _styles(self, white: Tensor, offset: Tensor) -> Tensor:
        return self.generator.affine(self._mean + white @ self._colour) + offset * self._deviation

    def __call__(self, images: Tensor, steps: int) -> Tensor:
        """[n, 3, H, W] in [-1, 1] -> styles [n, D]."""
        nearest = torch.cdist(F.adaptive_avg_pool2d(images, _THUMBNAIL).flatten(1), self._thumbnails).argmin(
            1
        )
        white = self._starts[nearest].clone().requires_grad_()
        offset = torch.zeros(len(images), len(self._deviation), device=device(), requires_grad=True)
        optimizer = torch.optim.Adam([{"params": [white], "lr": 0.15}, {"params": [offset], "lr": 0.03}])
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in range(steps):
            drawn = self.generator.synthesize(self._styles(white, offset), compute_dtype())
            losses = (drawn - images).square().mean((1, 2, 3)) + _PRIOR * (
                white.square().mean(1) + 10 * offset.square().mean(1)
            )
            if self._lpips is not None:
                losses = losses + self._lpips(shrunk(drawn, 256), shrunk(images, 256))
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()
            schedule.step()
        return self._styles(white, offset).detach()


def _invert(
    trained: Trained,
    root: Path,
    photos: Sequence[Row],
    out: Path,
    steps: int = _STEPS,
    corruptions: Sequence[str] = (),
    lpips: bool = False,
    seed: int = 0,
) -> float:
    generator = trained.generator
    rules = trained.rules
    if generator is None or trained.config.data:
        raise InputError("this run's factors are labels, which inversion cannot find")
    spec = generator.spec
    axes = Axes.of(trained.factors, spec.style_dim)
    choices = named_corruptions(corruptions or trained.corruptions, rules.mask)
    rng = np.random.default_rng(seed)
    ratios = []
    pairs = []
    in_clips = has_clips(photos)

    def samples() -> Iterator[Sample]:
        projector = Projector(generator, Lpips() if lpips else None, seed)
        step = min(spec.pictures_at_once * (16 if device().type == "cuda" else 1), 64)
        for start in range(0, len(photos), step):
            part = photos[start : start + step]
            pictures = read_pictures([row.file for row in part], spec.resolution, rules.fit)
            styles = projector(from_pixels(pictures, device()), steps)
            for picture, drawn in zip(pictures, draw(generator, styles), strict=True):
                ratios.append(psnr(drawn, picture))
                if len(pairs) < 12:
                    pairs.append([resize(each, min(spec.resolution, 256)) for each in (picture, drawn)])
            clean = [
                Sample(prepare(rules, row.file), values, "clean", RECORDED, row.clip if in_clips else None)
                for row, values in zip(part, axes.values(styles.cpu().numpy()), strict=True)
            ]
            # Calibration adds the camera variation itself.
            yield from degraded(
                clean, [choices[rng.integers(len(choices))] for _ in part], (), rules.mask, rng
            )

    names = [factor.name for factor in trained.factors]
    originals = [replace(row, file=row.file.relative_to(root)) for row in photos]
    write_folder(out, names, track(samples(), "Inverting", len(photos)), originals)
    (out / "preview").mkdir()
    contact_sheet(list(np.array(pairs).swapaxes(0, 1))).save(out / "preview" / "reconstructions.png")
    return float(np.median(ratios))


def _unseen(trained: Trained, folder: Path, clip_frames: int | None) -> list[Row]:
    """Without copies, and without the clips that the generator was trained on."""
    photos = read_photos(folder, trained.ledger, clip_frames or trained.config.clip_frames)
    return split(photos, trained.ledger, Needs("calibrate", hold_back=False)).rows_of(Role.CALIBRATE)


def invert(
    run: Location,
    images: Location,
    out: Location,
    *,
    steps: int = _STEPS,
    corruptions: Sequence[str] = (),
    lpips: bool = False,
    seed: int = 0,
    clip_frames: int | None = None,
) -> float:
    """Write a labelled folder for `calibrate --data`: one degraded view of each clean picture in `images`.

    preview/ shows some pictures above their reconstructions. Returns the median PSNR of all, in dB.
    """
    if steps < 1 or seed < 0:
        raise InputError("steps must be 1 or more, and the seed 0 or more")
    trained = open_run(run)
    if not (photos := _unseen(trained, Path(images), clip_frames)):
        raise InputError(f"the generator was trained on every picture in {images}: give others")
    return _invert(trained, Path(images), photos, Path(out), steps, corruptions, lpips, seed)


def inverted_photos(
    trained: Trained, run: Path, folder: Location | None, clip_frames: int | None, promise: Promise
) -> Path:
    """A labelled folder inside the run, made once from the photos in `folder` or from those held back."""
    settings = trained.config.generator
    names = [factor.name for factor in trained.factors]
    if folder is None and settings and trained.ledger.has(Role.CALIBRATE):
        folder = settings.images
    if folder is None:
        raise InputError(
            "this generator was learnt from real pictures, and intervals calibrated on generated ones miss far more "
            "of those: give unlabelled real pictures with --photos DIR, or promise less with --source generated"
        )
    photos = _unseen(trained, Path(folder), clip_frames)
    clips = len({row.clip for row in photos})
    strata = len(trained.corruptions) if promise.per_corruption else 1
    needed = (
        math.ceil(SPARE * strata * clips_needed(promise, names, clips < len(photos))) + 2 * LEAST_HELD_BACK
    )
    if clips < needed:
        raise InputError(
            f"{folder} has {clips} {'clips' if clips < len(photos) else 'pictures'} that the generator was not "
            f"trained on, and this promise needs at least {needed}: add some"
        )
    chosen = np.sort(np.random.default_rng(0).permutation(len(photos))[: max(_MOST_PHOTOS, 4 * needed)])
    photos = [photos[i] for i in chosen]
    key = repr([(row.picture.pixels, row.clip) for row in photos]) + str(file_digest(run / ENCODER))
    out = run / f"inverted-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
    if not out.exists():
        ratio = _invert(trained, Path(folder), photos, out)
        log.info(
            "Inverted %d photos, at a median PSNR of %.1f dB: see %s", len(photos), ratio, out / "preview"
        )
    log.info("To calibrate or build this bundle again, give --data %s", out)
    return out
