"""Folders of pictures for training and inversion, and sheets of pictures to look at."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..runtime.backends.engines import usable_cpus
from ..runtime.bundle.manifest import Preprocessing
from ..runtime.errors import InputError
from ..runtime.inputs.frames import Pixels
from ..runtime.inputs.prefetch import prefetch
from ..runtime.inputs.preprocess import prepare
from ..runtime.inputs.resize import resize
from .networks.stylegan import Generator, to_pixels

_LABEL_WIDTH = 270


def read_pictures(files: Sequence[Path], size: int, fit: Literal["crop", "stretch"] = "crop") -> Pixels:
    """[n, size, size, 3], cropped and resized as serving does."""
    rules = Preprocessing(width=size, height=size, mask=True, fit=fit)

    def read(file: Path) -> Pixels:
        frame = prepare(rules, file)
        if frame[..., 3].any():
            raise InputError(f"{file} has transparent pixels: flatten it onto a background")
        return frame[..., :3]

    pictures = np.empty((len(files), size, size, 3), np.uint8)
    for i, picture in enumerate(prefetch(files, read, 16, usable_cpus())):
        pictures[i] = picture
    return pictures


def from_pixels(pictures: Pixels, device: torch.device) -> Tensor:
    """uint8 [n, H, W, 3] -> [n, 3, H, W] in [-1, 1]."""
    return torch.from_numpy(pictures).to(device).permute(0, 3, 1, 2) / 127.5 - 1


@torch.no_grad()
def draw(generator: Generator, styles: Tensor, size: int | None = None) -> Pixels:
    """uint8 [n, size, size, 3] for any number of styles, a few at a time."""
    parts = (
        to_pixels(generator.synthesize(part)).cpu().numpy()
        for part in styles.split(generator.spec.pictures_at_once)
    )
    return np.stack([resize(picture, size or len(picture)) for part in parts for picture in part])


def contact_sheet(rows: Sequence[Pixels], labels: Sequence[str] = ()) -> Image.Image:
    """Each of `rows` is [columns, S, S, 3]. Small pictures are enlarged."""
    tile = max(rows[0].shape[1], 64)
    left = _LABEL_WIDTH if labels else 0
    sheet = Image.new("RGB", (left + len(rows[0]) * (tile + 2), len(rows) * (tile + 2)), "white")
    for y, row in enumerate(rows):
        for x, picture in enumerate(row):
            sheet.paste(Image.fromarray(resize(picture, tile)), (left + x * (tile + 2), y * (tile + 2)))
    for y, label in enumerate(labels):
        ImageDraw.Draw(sheet).text((8, y * (tile + 2) + 8), label, "black", ImageFont.load_default(14))
    return sheet
