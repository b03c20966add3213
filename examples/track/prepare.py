"""Turn three public drives of a model car into a labelled folder: frames, and truth.csv.

    git clone https://github.com/criscola/donkeycar && git -C donkeycar checkout ff5a5fab9
    python examples/track/prepare.py donkeycar track [--hold-out DRIVE] [--video]

The data are from github.com/criscola/donkeycar (MIT, under the licence of Donkey Car by Will Roscoe).
Each frame is a 160 x 120 JPEG, and its label is the driver's steering command, from -1 to 1.
"""

import argparse
import csv
import hashlib
import io
import json
import shutil
from collections import Counter
from pathlib import Path

from PIL import Image

DRIVES = {
    "first": "mycar/data",
    "second": "mycar/tubs/track_2/training_2/data",
    "third": "mycar/tubs/track_2/training_3/data",
}
FRAME_RATE = 20
CLIP_FRAMES = 40  # two seconds
SPLITS = ("train", "calibrate", "train", "test", "train")  # clips take these in turn


def records(drive):
    """The record and file of each frame that the driver kept, in order."""
    deleted = set(json.loads((drive / "manifest.json").read_text().splitlines()[4])["deleted_indexes"])
    lines = (line for path in drive.glob("*.catalog") for line in path.read_text().splitlines())
    kept = [record for record in map(json.loads, lines) if record["_index"] not in deleted]
    kept.sort(key=lambda record: record["_index"])
    return [(record, drive / "images" / record["cam/image_array"]) for record in kept]


def fingerprint(path):
    """None for a file that is missing or damaged."""
    try:
        data = path.read_bytes()
        Image.open(io.BytesIO(data)).load()
    except OSError:
        return None
    return hashlib.sha256(data).digest()


def write_video(paths, file):
    import av

    with av.open(file, "w") as container:
        stream = container.add_stream("libx264", rate=FRAME_RATE, options={"crf": "18"})
        stream.width, stream.height = Image.open(paths[0]).size
        for path in paths:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(path))))
        container.mux(stream.encode())


def main(source, out, hold_out, video):
    drives = {name: {} for name in DRIVES}
    for name, place in DRIVES.items():
        for record, path in records(source / place):
            drives[name].setdefault(fingerprint(path), (name, record, path))
    # Two drives hold copies of the same pictures, which belong to neither.
    copies = Counter(digest for drive in drives.values() for digest in drive)
    frames = [frame for d in drives.values() for digest, frame in d.items() if digest and copies[digest] == 1]
    out.mkdir(parents=True)
    if video:
        write_video([path for _, _, path in frames], out / "track.mp4")
    with (out / "truth.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["frame" if video else "file", "steering", "sequence", "split"])
        for number, (name, record, path) in enumerate(frames):
            clip = record["_index"] // CLIP_FRAMES
            split = SPLITS[clip % len(SPLITS)]
            if hold_out:
                split = "test" if name == hold_out else split.replace("test", "train")
            copy = f"{split}/{name}-{record['_index']:05d}.jpg"
            if not video:
                (out / split).mkdir(exist_ok=True)
                shutil.copyfile(path, out / copy)
            table.writerow([number if video else copy, record["user/angle"], f"{name}-{clip}", split])
    print(f"Wrote {len(frames):,} frames and truth.csv to {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="a clone of the data")
    parser.add_argument("out", type=Path, help="a folder to create")
    parser.add_argument("--hold-out", choices=DRIVES, help="test on this whole drive, and on nothing else")
    parser.add_argument("--video", action="store_true", help="write one H.264 video in place of the frames")
    main(**vars(parser.parse_args()))
