"""Turn five public drives of a model car into five labelled folders, each one recording.

    git clone --bare https://github.com/yuki-shimoda-crypto/Donkey_Car
    python examples/drives/prepare.py Donkey_Car.git drives

The data are from github.com/yuki-shimoda-crypto/Donkey_Car (MIT, Yuki Shimoda), with a drive on each branch.
There are 20 frames a second, and each label is the driver's steering command, from -1 to 1.
"""

import argparse
import csv
import io
import json
import subprocess
import tarfile
from pathlib import Path

BRANCHES = {
    "first": "data_25_1135_small_camera_second",
    "second": "data_25_1756_small_camera_final",
    "third": "data_26_1356_small_camera",
    "fourth": "data_26_1445_small_camera",
    "reversed": "data_25_1914_small_camera_final_reverse",
}
CLIP_FRAMES = 30
MOST_FRAMES = 6000  # five minutes. Past this, the second drive was recorded over, so labels and frames differ


def files_of(clone, branch):
    """The content of each file under the branch's data/, by path."""
    archive = subprocess.check_output(["git", "-C", clone, "archive", f"{branch}:data"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


def frames_of(files):
    """The number, steering and JPEG of the drive's first frames, in order. A few have lost their picture."""
    catalogs = [content for path, content in files.items() if path.endswith(".catalog")]
    records = [json.loads(line) for catalog in catalogs for line in catalog.splitlines()]
    for record in sorted(records, key=lambda record: record["_index"]):
        picture = files.get(f"images/{record['cam/image_array']}")
        if picture and record["_index"] < MOST_FRAMES:
            yield record["_index"], record["user/angle"], picture


def main(clone, out):
    for name, branch in BRANCHES.items():
        frames = list(frames_of(files_of(clone, branch)))
        folder = out / name
        folder.mkdir(parents=True)
        with (folder / "truth.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["file", "steering", "sequence", "recording"])
            for number, steering, picture in frames:
                path = folder / f"{number:05d}.jpg"
                path.write_bytes(picture)
                table.writerow([path.name, steering, f"{name}-{number // CLIP_FRAMES}", name])
        print(f"Wrote {len(frames):,} frames and truth.csv to {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clone", type=Path, help="a bare clone of the data")
    parser.add_argument("out", type=Path, help="a folder to create")
    main(**vars(parser.parse_args()))
