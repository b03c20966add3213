"""The labelled folder that this run was trained on. Its files have the same bytes on every machine."""

import numpy as np
from PIL import Image


def scene(rng, place):
    pixels = rng.integers(0, 40, (32, 32, 3)).astype(np.uint8)
    pixels[:, place : place + 4] = 200
    return pixels


def write(folder):
    rng = np.random.default_rng(0)
    lines = ["file,place,sequence"]
    folder.mkdir()
    for clip in range(120):
        place = int(rng.integers(28))
        for frame in range(2):
            Image.fromarray(scene(rng, place)).save(folder / f"{clip}-{frame}.bmp")
            lines.append(f"{clip}-{frame}.bmp,{place},clip {clip}")
    (folder / "truth.csv").write_text("\n".join(lines))
    return folder
