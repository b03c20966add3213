"""The frames that a host replays at start-up, to check that it computes what was calibrated."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ...runtime import Model
from ...runtime.bundle.graphs import run_one
from ...runtime.guarantee.calibrated import SCORE_TOLERANCE, Calibrated
from ...runtime.guarantee.intervals import TOLERANCE, Floats, half_widths, reach
from ...runtime.inputs.frames import Pixels, fit_box
from ...runtime.inputs.preprocess import prepare

MAGIC = b"semint-probes-1\n"


@dataclass(frozen=True)
class Probes:
    """Small `pictures` [n, rows, columns, 3], and the `least` and `most` [n, 3K + 1] that a host may compute
    for their lower ends, points, upper ends and `in_domain`."""

    pictures: Pixels
    least: Floats
    most: Floats

    def encode(self) -> bytes:
        """The layout is in docs/frozen.md."""
        sizes = np.array([*self.pictures.shape[:3], self.least.shape[1] // 3], "<i4")
        bounds = np.stack([self.least, self.most], 1).astype("<f4")
        return MAGIC + sizes.tobytes() + bounds.tobytes() + self.pictures.tobytes()


def enlarged(pictures: Pixels, height: int, width: int) -> Iterator[Pixels]:
    """The frames that pictures stand for. Whole 1080p frames would take 6 MB each."""
    rows, columns = pictures.shape[1:3]
    for picture in pictures:
        yield picture.take(np.arange(height) * rows // height, 0).take(np.arange(width) * columns // width, 1)


def _pictures(model: Model, height: int, width: int) -> Pixels:
    """The bundle's probes, with margins where a frame of this shape is cropped, and then a black frame."""
    rules = model.bundle.manifest.preprocessing
    margins = [
        (min(round(kept.start * size / (kept.stop - kept.start)), 4 * size),) * 2
        for kept, size in zip(fit_box(rules, height, width), rules.shape, strict=False)
    ]
    pictures = np.pad(model.bundle.probes()[..., :3], [(0, 0), *margins, (0, 0)], "symmetric")
    return np.concatenate([pictures, np.zeros_like(pictures[:1])])


def record(model: Model, calibrated: Calibrated, height: int, width: int, tolerance: float) -> Probes:
    """What `predict` gives on the model's engine, give or take the `tolerance` that the frozen ends are padded by."""
    pictures, rules = _pictures(model, height, width), model.bundle.manifest.preprocessing
    widen, layout, detector, bounds = calibrated.widen, calibrated.layout, calibrated.detector, []
    with closing(model.engine.open(model.bundle, "encoder", model.threads)) as encoder:
        for frame in enlarged(pictures, height, width):
            result, output = model.predict(frame), run_one(encoder, prepare(rules, frame))
            lower, point, upper = output[layout.quantiles]
            extent = reach(half_widths(point, lower, upper), widen.lam, widen.scaling).sum(0)
            more = (tolerance - TOLERANCE) * extent  # than `predict` pads by
            lower, upper = widen.within_limits(result.lower - more, result.upper + more)
            ends = np.concatenate([lower, result.point, upper])
            slack = tolerance * extent + 4 * np.spacing(np.abs(point))
            least, most = (np.append(ends + sign * np.tile(slack, 3), result.in_domain) for sign in (-1, 1))
            if (
                detector
                and abs(detector.score(output[layout.summary]) / detector.limit - 1) < 2 * SCORE_TOLERANCE
            ):
                least[-1], most[-1] = 0, 1
            bounds.append((least, most))
    least, most = np.array(bounds, np.float32).swapaxes(0, 1)
    least[-1, :-1], most[-1, :-1] = -np.inf, np.inf  # the black frame is there for the domain check alone
    return Probes(pictures, least, most)
