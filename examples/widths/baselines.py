"""What an engineer would build in an hour, under the same guarantee, and what ignoring the picture gives."""

import csv
from typing import NamedTuple

import numpy as np
import timm
import torch
from PIL import Image

from semint.calibration import rcps
from semint.calibration.head.ridge import ridge

DINO = "vit_small_patch14_dinov2.lvd142m"
DINO_SIDE = 168
MEAN = np.float32([0.485, 0.456, 0.406])
STD = np.float32([0.229, 0.224, 0.225])


class Intervals(NamedTuple):
    """On test rows, [n] each."""

    truth: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    clips: np.ndarray

    def scores(self):
        """Each clip counts once, as in `semint evaluate`."""
        clips = np.unique(self.clips, return_inverse=True)[1]
        missed = (self.truth < self.lower) | (self.truth > self.upper)
        columns = {"width": self.upper - self.lower, "risk": missed}
        return {
            name: np.mean(np.bincount(clips, each) / np.bincount(clips)) for name, each in columns.items()
        }


def read_table(folder):
    """truth.csv, by column. A row with no `sequence` shares a clip with the other boxes of its picture."""
    with (folder / "truth.csv").open() as file:
        rows = list(csv.DictReader(file))
    table = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return {"sequence": table["file"], "split": np.full(len(rows), "test")} | table


def normalised(picture, size):
    """[1, 3, H, W], as ImageNet's models take it."""
    if picture.shape[1::-1] != size:
        picture = np.asarray(Image.fromarray(picture).resize(size, Image.Resampling.BILINEAR))
    return np.ascontiguousarray(((picture / np.float32(255) - MEAN) / STD).transpose(2, 0, 1)[None])


def blind(learnt, tested, factor):
    """From the 5th to the 95th percentile of the training labels."""
    labels = learnt[factor][learnt["split"] == "train"].astype(float)
    test = tested["split"] == "test"
    lower, upper = (np.full(test.sum(), end) for end in np.quantile(labels, [0.05, 0.95]))
    return Intervals(tested[factor][test].astype(float), lower, upper, tested["sequence"][test])


def conformal_ridge(features, target, table):
    """A function from features to the ends of one calibrated width around a ridge regression."""
    train = table["split"] == "train"
    fit = ridge(features[train], target[train], table["sequence"][train])
    rows = table["split"] == "calibrate"
    point = (features[rows] @ fit.weights + fit.bias)[:, None]
    clips = table["sequence"][rows]
    sequences = clips if len(set(clips)) < len(clips) else None
    half = rcps(
        target[rows, None], point, point - 1, point + 1, control="factor", sequences=sequences, seed=0
    ).lam
    return lambda new: (new @ fit.weights + fit.bias - half, new @ fit.weights + fit.bias + half)


class Dino(torch.nn.Module):
    """DINOv2-small's class token, and the means of its patches in a 2 x 2 grid."""

    def __init__(self):
        super().__init__()
        self.model = timm.create_model(DINO, pretrained=True, img_size=DINO_SIDE)
        self.eval()

    def forward(self, pictures):
        tokens = self.model.forward_features(pictures)
        half = DINO_SIDE // 14 // 2
        quarters = tokens[:, 1:].unflatten(1, (2, half, 2, half)).mean((2, 4))
        return torch.cat([tokens[:, 0], quarters.flatten(1)], 1)


@torch.no_grad()
def dino_features(folder, files):
    model = Dino().bfloat16()
    parts = []
    for start in range(0, len(files), 8):
        pictures = [np.asarray(Image.open(folder / file).convert("RGB")) for file in files[start : start + 8]]
        batch = np.concatenate([normalised(picture, (DINO_SIDE, DINO_SIDE)) for picture in pictures])
        parts.append(model(torch.from_numpy(batch).bfloat16()).half().numpy())
    return np.concatenate(parts)


def dino_ridge(features, table):
    ages = table["age"].astype(float)
    test = table["split"] == "test"
    lower, upper = conformal_ridge(features, ages, table)(features[test])
    return Intervals(ages[test], lower.clip(0), upper, table["sequence"][test])


def box_features(folder, table):
    """The logs of a box's height and width, its top and bottom, its offset from the centre, and whether it is cut."""
    left, top, width, height = (
        table[f"box_{name}"].astype(float) for name in ("left", "top", "width", "height")
    )
    across, down = np.array([Image.open(folder / file).size for file in table["file"]]).T
    cut = (left < 2) | (top < 2) | (left + width > across - 2) | (top + height > down - 2)
    offset = np.abs(left + width / 2 - across / 2)
    return np.stack([np.log(height), np.log(width), top, top + height, offset, cut], 1)


def box_ridge(folder, test_folder):
    """On the logarithm of the distance."""
    table = read_table(folder)
    ends = conformal_ridge(box_features(folder, table), np.log(table["distance"].astype(float)), table)
    tested = read_table(test_folder)
    test = tested["split"] == "test"
    lower, upper = np.exp(ends(box_features(test_folder, tested)[test]))
    return Intervals(tested["distance"][test].astype(float), lower, upper, tested["sequence"][test])
