"""Turn KITTI's frames and labels into a labelled folder: a row for each box, with its distance in metres.

    python examples/kitti/prepare.py IMAGES LABELS OUT [--kinds Pedestrian]

KITTI is by Geiger, Lenz and Urtasun (2012), for non-commercial use only. LABELS is a folder of the object
benchmark's files, whose frames are unrelated and get a split, or one file of the tracking benchmark, which
is a drive to test on.
"""

import argparse
import csv
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np

VEHICLES = ("Car", "Van", "Truck")
HELD_OUT = ["test"] * 15 + ["calibrate"] * 30 + ["val"] * 10  # frames; the others train
CLIP_FRAMES = 10  # one second of a drive


def read_objects(labels, kinds):
    """For each frame's number, the left, top, width, height and depth of its objects of these kinds."""
    if labels.is_dir():
        files = sorted(labels.glob("*.txt"))
        lines = [(path.stem, line.split()) for path in files for line in path.read_text().splitlines()]
    else:  # a line starts with the frame and the track
        lines = [(line.split()[0], line.split()[2:]) for line in labels.read_text().splitlines()]
    objects = defaultdict(list)
    for frame, fields in lines:
        if fields[0] in kinds:
            left, top, right, bottom = map(float, fields[4:8])
            values = (left, top, right - left, bottom - top, float(fields[13]))
            objects[int(frame)].append([f"{value:.2f}" for value in values])
    return objects


def main(images, labels, out, kinds):
    objects = read_objects(labels, kinds)
    pictures = {int(path.stem): path for path in images.iterdir() if path.stem.isdigit()}
    frames = sorted(objects)
    if labels.is_dir():
        column = "split"
        shuffled = np.random.default_rng(0).permutation(frames).tolist()
        cells = dict.fromkeys(frames, "train") | dict(zip(shuffled, HELD_OUT, strict=False))
    else:
        column = "sequence"
        cells = {frame: f"second {frame // CLIP_FRAMES}" for frame in frames}
    out.mkdir(parents=True)
    with (out / "truth.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "box_left", "box_top", "box_width", "box_height", "distance", column])
        for frame in frames:
            name = pictures[frame].name
            shutil.copyfile(pictures[frame], out / name)
            table.writerows([name, *values, cells[frame]] for values in objects[frame])
    print(f"Wrote {sum(map(len, objects.values())):,} boxes in {len(frames):,} frames to {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path, help="a folder of frames, named by number")
    parser.add_argument("labels", type=Path, help="a folder of label files, or one file for a drive")
    parser.add_argument("out", type=Path, help="a folder to create")
    parser.add_argument("--kinds", nargs="+", default=VEHICLES, help="KITTI's classes to keep")
    main(**vars(parser.parse_args()))
