"""Project real pictures into a generator's styles, which then stand as their truth."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...calibration.data.corruptions import Corruption
from ...calibration.data.folder import write_folder
from ...calibration.data.samples import DATA, Sample, factor_values
from ...calibration.scoring.measures import psnr
from ...runtime.bundle.folder import Location
from ...runtime.bundle.manifest import Preprocessing
from ...runtime.errors import InputError
from ...runtime.inputs.images import find_images
from ...runtime.inputs.preprocess import prepare
from ...runtime.inputs.resize import resize
from ...runtime.progress import track
from ..loops.devices import compute_dtype, device
from ..networks.perceptual import Lpips, shrunk
from ..networks.stylegan import Generator
from ..pictures import contact_sheet, draw, from_pixels, read_pictures
from ..run import open_run

_THUMBNAIL = 16
_PRIOR = 0.002  # weight of the squared distance from typical latents, beside the mean squared error


class Projector:
    """Starts from the nearest of many sampled pictures, then optimises w and a small offset to each style.

    The encoder takes no part, so the truth owes nothing to the network that it will judge.
    """

    @torch.no_grad()
    def __init__(self, generator: Generator, lpips: Lpips | None = None, seed: int = 0) -> None:
        self.generator, self._lpips, spec = generator.to(device()), lpips, generator.spec
        z = torch.randn(8192, spec.z_dim, generator=torch.Generator().manual_seed(seed))
        w = generator.latents(z.to(device()))
        self._mean, self._deviation = w.mean(0), generator.affine(w).std(0)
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


def invert(
    run: Location,
    images: Location,
    out: Location,
    *,
    steps: int = 100,
    corruptions: Sequence[str] = (),
    lpips: bool = False,
    seed: int = 0,
) -> float:
    """Write a labelled folder for `calibrate --data`: one degraded view of each clean picture in `images`.

    preview/ shows some pictures above their reconstructions. Returns the median PSNR of all, in dB.
    """
    if steps < 1 or seed < 0 or not Path(images).is_dir():
        raise InputError(f"{images} must be a folder of pictures, steps 1 or more, and the seed 0 or more")
    trained, files = open_run(run), find_images([Path(images)], recursive=True)
    spec = trained.generator.spec
    rules = Preprocessing(
        width=trained.encoder.spec.size, height=trained.encoder.spec.size, mask=trained.encoder.spec.mask
    )
    choices = [Corruption.named(name) for name in corruptions or trained.corruptions]
    rng, ratios, pairs = np.random.default_rng(seed), [], []

    def samples() -> Iterator[Sample]:
        projector = Projector(trained.generator, Lpips() if lpips else None, seed)
        step = min(spec.pictures_at_once, 64)
        for start in range(0, len(files), step):
            pictures = read_pictures(files[start : start + step], spec.resolution)
            styles = projector(from_pixels(pictures, device()), steps)
            truth = factor_values(trained.factors, styles.cpu().numpy())
            views = read_pictures(files[start : start + step], rules.size)
            for picture, drawn, view, values in zip(
                pictures, draw(trained.generator, styles), views, truth, strict=True
            ):
                ratios.append(psnr(drawn, picture))
                if len(pairs) < 12:
                    pairs.append([resize(each, min(spec.resolution, 256)) for each in (picture, drawn)])
                corruption = choices[rng.integers(len(choices))]
                yield Sample(prepare(rules, *corruption(view, rng)), values, corruption.name, DATA)

    names, originals = (
        [factor.name for factor in trained.factors],
        [file.relative_to(images) for file in files],
    )
    write_folder(out, names, track(samples(), "Inverting", len(files)), originals)
    Path(out, "preview").mkdir()
    contact_sheet(list(np.array(pairs).swapaxes(0, 1))).save(Path(out, "preview", "reconstructions.png"))
    return float(np.median(ratios))
