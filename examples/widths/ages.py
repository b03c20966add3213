"""Turn UTKFace into a labelled folder of ages, and a folder of other faces with no labels.

    git clone https://github.com/sashahar/CS231N_race_and_facial_recognition faces
    python examples/widths/ages.py faces/UTKFace data

UTKFace is by Zhang, Song and Qi (2017), for non-commercial research only. A file's name starts with the age.
This writes `ages` and `ages-300`, which differ only in how many labels they leave to learn from, and
`ages-unlabelled`.
"""

import argparse
import csv
import hashlib
import random
import shutil
from pathlib import Path

LEARNING, CALIBRATION, TEST = slice(0, 2000), slice(2000, 3500), slice(3500, 5500)
UNLABELLED = slice(5500, 13_500)


def shuffled_faces(source):
    """Each different picture once."""
    faces = {}
    for path in sorted(source.rglob("*.jpg")):
        faces.setdefault(hashlib.sha256(path.read_bytes()).digest(), path)
    paths = list(faces.values())
    random.Random(0).shuffle(paths)
    return paths


def write_labelled(folder, splits):
    folder.mkdir(parents=True)
    with (folder / "truth.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "age", "split"])
        for split, paths in splits.items():
            (folder / split).mkdir()
            for number, path in enumerate(paths):
                name = f"{split}/{number:04d}.jpg"
                shutil.copyfile(path, folder / name)
                table.writerow([name, int(path.name.partition("_")[0]), split])


def main(source, out):
    faces = shuffled_faces(source)
    held_out = {"calibrate": faces[CALIBRATION], "test": faces[TEST]}
    write_labelled(out / "ages", {"train": faces[LEARNING], **held_out})
    write_labelled(out / "ages-300", {"train": faces[LEARNING][:300], **held_out})
    (out / "ages-unlabelled").mkdir()
    for number, path in enumerate(faces[UNLABELLED]):
        shutil.copyfile(path, out / "ages-unlabelled" / f"{number:04d}.jpg")
    print(f"Wrote ages, ages-300 and ages-unlabelled to {out}, from {len(faces):,} different faces")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="the UTKFace folder")
    parser.add_argument("out", type=Path, help="where to create the three folders")
    main(**vars(parser.parse_args()))
