import numpy as np
import pytest
import timm
import torch
from PIL import Image


@pytest.fixture(scope="session")
def timm_folder(tmp_path_factory):
    """Makes a folder with one of timm's architectures and random weights, as a download would be."""

    def write(architecture):
        torch.manual_seed(0)
        model = timm.create_model(architecture)
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model(torch.randn(8, *model.pretrained_cfg["input_size"]))  # gives the batch norms statistics
        folder = tmp_path_factory.mktemp(architecture)
        timm.models.save_for_hf(model, folder, safe_serialization=True)
        return folder

    return write


@pytest.fixture(scope="session")
def write_squares():
    """Writes pictures of a square on noise. Its `level` is its brightness, and its `place` how far right it is."""

    def write(folder, count, seed=0):
        rng = np.random.default_rng(seed)
        folder.mkdir()
        lines = ["file,level,place,luck"]
        for number in range(count):
            level = rng.uniform(80, 250)
            place = rng.integers(0, 22)
            pixels = rng.integers(0, 60, (32, 32, 3), np.uint8)
            pixels[10:22, place : place + 10] = level
            Image.fromarray(pixels).save(folder / f"{number}.png", compress_level=1)
            lines.append(f"{number}.png,{level},{place},{rng.normal()}")
        (folder / "truth.csv").write_text("\n".join(lines))
        return folder

    return write
