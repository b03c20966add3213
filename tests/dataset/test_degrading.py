"""Corruptions and camera variation: one piece of code, on NumPy and on PyTorch."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from semint.data.degrade import camera
from semint.data.degrade.corruptions import Corruption, degrade
from semint.data.degrade.draws import NumpyDraws
from semint.data.samples import Sample, degraded
from semint.runtime import InputError
from semint.runtime.bundle.promise import CAMERA
from semint.runtime.inputs.resize import resize
from semint.training.loops.batches import TorchDraws

NAMES = ("clean", "down8", "mask60", "speckle30", "noise25", "jpeg15")


def under(name, pictures, parts=()):
    clean = [Sample(picture, np.zeros(1), "clean") for picture in pictures]
    return degraded(clean, [Corruption.named(name)] * len(clean), parts, True, np.random.default_rng(0))


@pytest.fixture(scope="module")
def pictures(scenes):
    """Neither side is a whole number of blocks."""
    return np.stack([scene.pixels[40:93, 20:110] for scene in scenes])


def test_corruptions_do_what_their_names_say(pictures):
    for kind in ("mask", "speckle"):
        hidden = [np.mean([s.frame[..., 3] > 0 for s in under(f"{kind}{n}", pictures)]) for n in (30, 60, 90)]
        assert 0.1 < hidden[0] < 0.35 < hidden[1] < 0.75 < hidden[2]
    assert not any(sample.pixels[sample.mask].any() for sample in under("mask60", pictures))
    np.testing.assert_array_equal([sample.pixels for sample in under("clean", pictures)], pictures)
    assert np.std(under("noise10", pictures)[0].pixels - pictures[0].astype(int)) == pytest.approx(
        10, rel=0.05
    )
    served = resize(resize(pictures[0], (6, 11)), (53, 90))
    assert np.abs(under("DOWN8", pictures)[0].pixels - served.astype(int)).max() <= 1
    for name in ("blur", "down1", "mask100", "down"):
        with pytest.raises(InputError, match="unknown corruption"):
            Corruption.named(name)


@pytest.mark.parametrize("quality", [15, 50, 85])
def test_jpeg_is_libjpegs(scenes, quality):
    pixels, file = scenes[0].pixels, io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality)
    real = np.asarray(Image.open(file)).astype(int)
    assert (
        np.abs(under(f"jpeg{quality}", [pixels])[0].pixels - real).mean() < 0.5 * np.abs(pixels - real).mean()
    )


class SameDraws(NumpyDraws):
    """NumPy's random numbers, as tensors."""

    xp, table, cast = torch, TorchDraws().table, TorchDraws.cast

    def __getattribute__(self, name):
        found = super().__getattribute__(name)
        if name in ("uniform", "normal", "integers", "some"):
            return lambda *arguments: torch.from_numpy(found(*arguments))
        return found


def test_numpy_and_torch_give_the_same_frames(pictures):
    frames = np.concatenate([pictures] * 3)
    groups = list(zip(map(Corruption.named, NAMES), np.arange(60).reshape(6, -1), strict=True))
    expected = degrade(frames, groups, CAMERA, NumpyDraws(np.random.default_rng(0)), True)
    found = degrade(torch.from_numpy(frames), groups, CAMERA, SameDraws(np.random.default_rng(0)), True)
    assert np.mean(np.abs(found.numpy() - expected.astype(int)) > 1) < 0.005


@pytest.mark.parametrize("part", CAMERA)
def test_each_part_changes_some_frames_and_can_be_left_out(pictures, part):
    frames = np.concatenate([pictures] * 3)
    changed = [(s.pixels != p).any() for s, p in zip(under("clean", frames, [part]), frames, strict=True)]
    assert 0 < np.mean(changed) < 0.6
    assert set(CAMERA) - set(camera.camera_without(CAMERA, [part.upper()])) == {part}


def test_a_mask_moves_with_its_picture():
    frames = np.zeros((40, 64, 64, 4), np.uint8)
    frames[..., :3], frames[:, 24:40, 24:40] = 200, (0, 0, 0, 255)
    middles = np.stack([s.frame[12:52, 12:52] for s in under("clean", frames, ["pose", "blur"])])
    assert len(np.unique(middles[..., 3], axis=0)) > 5
    assert middles[..., 0][middles[..., 3] == 0].min() > 190  # no black has leaked from under it
