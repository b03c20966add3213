"""Remeasure docs/width.md with default settings, beside its baselines, and draw the README's plot.

    python examples/widths/measure.py data widths

`data` holds what these scripts write: widths/ages.py (ages, ages-300, ages-unlabelled), kitti/prepare.py (kitti,
kitti-drive), track/prepare.py (track, and track-video with --video) and wrapped/resnet18.py (resnet18.onnx).
Finished runs, bundles and scores in `widths` are kept, so it resumes. Time it on an idle machine.
"""

import argparse
import json
import logging
from pathlib import Path

import baselines
import numpy as np
import onnxruntime
import openvino
import torch
from headline import draw
from PIL import Image

from semint.benchmarks.timing import interleave
from semint.calibration import evaluate
from semint.export import export, wrap
from semint.runtime import load
from semint.training import train

GENERATOR = Path(__file__).parents[1] / "track" / "track.safetensors"
AGE = {"factors": ["age"], "units": {"age": "years"}, "limits": {"age": (0, np.inf)}}
DISTANCE = {"factors": ["distance"], "units": {"distance": "m"}, "limits": {"distance": (0, np.inf)}}
STEERING = {"factors": ["steering"]}
LIMITED_STEERING = STEERING | {"limits": {"steering": (-1, 1)}}


def cases(data, out):
    """Each bundle's labelled folder, and its options for `train`."""
    unlabelled = {"unlabelled": data / "ages-unlabelled"}
    return {
        "ages": ("ages", AGE),
        "ages-unlabelled": ("ages", AGE | unlabelled),
        "ages-300": ("ages-300", AGE | unlabelled),
        "kitti": ("kitti", DISTANCE),
        "track": ("track", STEERING),
        "track-generator": ("track", STEERING | {"generator": GENERATOR}),
        "track-video": ("track-video", STEERING),
        "wrapped": ("track", LIMITED_STEERING),
        "track-taught": ("track", LIMITED_STEERING | {"teacher": out / "wrapped" / "bundle"}),
    }


def bundle_scores(bundle, folder):
    """Of the test rows in int8: as recorded, and the width at `down32`."""
    found = evaluate(bundle, data=folder, precision="int8")

    def intervals(rows):
        lower, upper = found.widen(rows.quantiles)
        return baselines.Intervals(rows.truth[:, 0], lower[:, 0], upper[:, 0], rows.clip)

    recorded = intervals(found.rows)
    scores = recorded.scores() | {"flagged": found.flagged}
    scores["mix risk"] = intervals(found.views[found.views.view != "recorded"]).scores()["risk"]
    if (blurred := found.views.corruption == "down32").any():
        scores["down32"] = intervals(found.views[blurred]).scores()["width"]
    if found.manifest.reads_boxes:
        scores["lower / truth"] = float(np.median(recorded.lower / recorded.truth))
    return scores


def measure_case(name, data, out):
    folder, options = cases(data, out)[name]
    bundle = out / name / "bundle"
    if not bundle.exists():
        bundle.parent.mkdir(exist_ok=True)
        if name == "wrapped":
            wrap(
                data / "resnet18.onnx",
                bundle,
                data=data / folder,
                pixels="imagenet",
                precision="int8",
                **options,
            )
        else:
            export(train(data / folder, out / name / "run", **options), bundle)
    scores = {name: bundle_scores(bundle, data / folder)}
    if name == "kitti":
        scores["kitti-drive"] = bundle_scores(bundle, data / "kitti-drive")
    return scores


def measure_baselines(data, out):
    tables = {
        name: baselines.read_table(data / name)
        for name in ("ages", "ages-300", "kitti", "kitti-drive", "track")
    }
    if not (out / "dino.npy").exists():
        np.save(out / "dino.npy", baselines.dino_features(data / "ages", tables["ages"]["file"]))
    features = np.load(out / "dino.npy").astype(np.float32)
    fewer = np.isin(tables["ages"]["file"], tables["ages-300"]["file"])
    found = {
        "blind ages": baselines.blind(tables["ages"], tables["ages"], "age"),
        "blind kitti": baselines.blind(tables["kitti"], tables["kitti"], "distance"),
        "blind track": baselines.blind(tables["track"], tables["track"], "steering"),
        "dino ages": baselines.dino_ridge(features, tables["ages"]),
        "dino ages-300": baselines.dino_ridge(features[fewer], tables["ages-300"]),
        "box kitti": baselines.box_ridge(data / "kitti", data / "kitti"),
        "box kitti-drive": baselines.box_ridge(data / "kitti", data / "kitti-drive"),
    }
    if not (out / "dino.onnx").exists():
        example = torch.zeros(1, 3, baselines.DINO_SIDE, baselines.DINO_SIDE)
        torch.onnx.export(baselines.Dino(), (example,), out / "dino.onnx", external_data=False, verbose=False)
    return {name: intervals.scores() for name, intervals in found.items()}


def measure_latency(data, out):
    """Medians in ms, from a decoded picture to the answer, with every engine's default settings."""
    faces, frames = (
        [
            np.asarray(Image.open(file).convert("RGB"))
            for file in sorted((data / name / "test").iterdir())[:64]
        ]
        for name in ("ages", "track")
    )
    dino = openvino.compile_model(out / "dino.onnx", "CPU")
    resnet = onnxruntime.InferenceSession(data / "resnet18.onnx")
    feed = resnet.get_inputs()[0].name
    contenders = {
        "dino ages": (faces, lambda face: dino(baselines.normalised(face, (baselines.DINO_SIDE,) * 2))),
        "stock resnet": (
            frames,
            lambda frame: resnet.run(None, {feed: baselines.normalised(frame, (160, 120))}),
        ),
    }
    for name in ("ages", "ages-unlabelled", "track", "wrapped", "track-taught"):
        model = load(out / name / "bundle", precision="int8")
        contenders[name] = faces if name.startswith("ages") else frames, model.predict

    def call(pictures, answer):
        return lambda number: answer(pictures[number % len(pictures)])

    timings = interleave({name: call(*contender) for name, contender in contenders.items()}, seconds=1.5)
    return {name: timing.p50 for name, timing in timings.items()}


def kept(file, measure, *arguments):
    if not file.exists():
        file.write_text(json.dumps(measure(*arguments), indent=1))
    return json.loads(file.read_text())


def main(data, out, only):
    out.mkdir(parents=True, exist_ok=True)
    scores = {}
    for name in only or [*cases(data, out), "baselines"]:
        if name == "baselines":
            scores |= kept(out / "baselines.json", measure_baselines, data, out)
        else:
            scores |= kept(out / f"{name}.json", measure_case, name, data, out)
    for name, found in scores.items():
        print(f"{name:18}", ", ".join(f"{key} {value:.4g}" for key, value in found.items()))
    if not only:
        latency = kept(out / "latency.json", measure_latency, data, out)
        for name, ms in latency.items():
            print(f"{name:18} {ms:.3g} ms")
        draw(scores, latency, out / "headline.png")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("semint").setLevel(logging.INFO)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of prepared data")
    parser.add_argument("out", type=Path, help="a folder for the runs, bundles, scores and plot")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="some rows, or `baselines`, with no timing")
    main(**vars(parser.parse_args()))
