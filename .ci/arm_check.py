"""The two halves of .ci/arm: `record BUNDLE FOLDER` on x86, and then `replay BUNDLE FOLDER` on each board."""

import platform
import sys
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

from semint.runtime import EngineWarning, Model, load
from semint.runtime.guarantee.intervals import TOLERANCE

INT8 = {"backend": "onnxruntime", "precision": "int8"}


def fresh_ends(model: Model) -> np.ndarray:
    """[21, 3, K], for boxes in a grainy NV12 frame. That many run at each of the three batch sizes."""
    rng = np.random.default_rng(0)
    patches = rng.integers(16, 220, (27, 32), np.uint8).repeat(20, 0).repeat(20, 1)
    frame = patches + rng.integers(0, 16, patches.shape, np.uint8)
    boxes = rng.uniform((0, 0, 40, 40), (400, 200, 400, 300), (21, 4))
    inputs = {each.name: np.mean(each.span) for each in model.inputs}
    results = model.predict_regions(frame, boxes, layout="nv12", inputs=inputs)
    return np.array([(result.lower, result.point, result.upper) for result in results])


def replay_probes(path: Path) -> int:
    """As a host does, with ONNX Runtime alone. Returns how many there were."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    image, *others = session.get_inputs()
    with path.with_suffix(".probes").open("rb") as file:
        count, rows, columns, factors = np.fromfile(file, "<i4", 4, offset=16)
        bounds = np.fromfile(file, "<f4", count * 2 * (3 * factors + 1)).reshape(count, 2, -1)
        numbers = {each.name: np.fromfile(file, ("<f4", each.shape[1:]), count) for each in others}
        pictures = np.fromfile(file, np.uint8).reshape(count, rows, columns, -1)
    height = image.shape[1]
    width = np.prod(image.shape[2:]) // pictures.shape[3]
    for i, (picture, (least, most)) in enumerate(zip(pictures, bounds, strict=True)):
        frame = picture.take(np.arange(width) * columns // width, 1)[np.arange(height) * rows // height]
        given = {name: values[i : i + 1] for name, values in numbers.items()}
        given["image"] = frame.reshape(1, *image.shape[1:])
        found = np.concatenate(session.run(["lower", "point", "upper", "in_domain"], given), None)
        if not np.all((least <= found) & (found <= most)):
            sys.exit(f"{path.name} does not reproduce probe {i}")
    return count


def record(bundle: str, folder: Path) -> None:
    from semint.export import freeze

    folder.mkdir()
    with load(bundle, **INT8) as model:
        np.save(folder / "ends.npy", fresh_ends(model))
        if not model.needs_box:
            freeze(bundle, folder / "int8-nv12.onnx", frame=(1920, 1080), layout="nv12", **INT8)
    freeze(bundle, folder / "int8-boxes.onnx", frame=(1280, 720), boxes=True, **INT8)


def replay(bundle: str, folder: Path) -> None:
    if platform.machine() != "aarch64":
        sys.exit("this is not an ARM machine")
    warnings.simplefilter("error", EngineWarning)  # of an engine or a batch size that fails its probes
    with load(bundle, threads=1) as model:
        if model.precision != "int8":
            sys.exit(f"auto serves {model.engine}, not int8")
        print(f"  auto serves {model.engine}")
        found = fresh_ends(model)
    expected = np.load(folder / "ends.npy")
    widths = np.nan_to_num(expected[:, 2:] - expected[:, :1], posinf=1)
    if not np.isclose(found, expected, rtol=0, atol=TOLERANCE * widths).all():
        sys.exit("fresh boxes give other intervals than on x86")
    print(f"  {len(found)} fresh boxes give x86's intervals")
    for path in sorted(folder.glob("*.onnx")):
        print(f"  {path.name} reproduces its {replay_probes(path)} probes")


if __name__ == "__main__":
    half, bundle, folder = sys.argv[1:]
    {"record": record, "replay": replay}[half](bundle, Path(folder))
