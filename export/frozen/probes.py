"""The frames that a host replays at start-up, to check that it computes what was calibrated."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ...runtime import InputError, Model
from ...runtime.bundle.graphs import Runner, run_one
from ...runtime.guarantee.calibrated import SCORE_TOLERANCE, Calibrated
from ...runtime.guarantee.intervals import TOLERANCE, Floats, half_widths, off_scale, on_scale, reach
from ...runtime.inputs.frames import Pixels, fit_box
from ...runtime.inputs.layouts import Layout, buffer_shape, describe
from ...runtime.inputs.preprocess import prepare
from ...runtime.inputs.resize import resize
from ...runtime.result import Result
from .resize import Camera

MAGIC = b"semint-probes-1\n"

_ODD_BOXES = ((-0.1, 0.55, 0.5, 0.6), (0.5, 0.5, 0.01, 0.01), (0.02, 0.03, 0.95, 0.9), (1.5, 0.2, 0.3, 0.3))
"""As shares of the frame: overhanging, tiny, nearly all of it, and wholly outside."""


@dataclass(frozen=True)
class Probes:
    """Small `pictures` [n, rows, columns, bytes], with their `boxes` [n, 4 or 0] and side `inputs` [n, S].

    `bounds` [n, 2, 3K + 1] are the least and the most that a host may compute for each one's lower ends, points,
    upper ends and `in_domain`.
    """

    pictures: Pixels
    boxes: Floats
    inputs: Floats
    bounds: Floats

    def encode(self) -> bytes:
        """The layout is in docs/frozen.md."""
        sizes = np.array([*self.pictures.shape[:3], self.bounds.shape[2] // 3], "<i4")
        numbers = b"".join(part.astype("<f4").tobytes() for part in (self.bounds, self.boxes, self.inputs))
        return MAGIC + sizes.tobytes() + numbers + self.pictures.tobytes()

    def reproduced_by(self, runner: Runner, camera: Camera) -> bool:
        """`runner` has the `packed` graph."""
        rows = zip(enlarged(self.pictures, camera), np.hstack([self.boxes, self.inputs]), strict=True)
        found = np.array([run_one(runner, frame, numbers) for frame, numbers in rows])
        return bool(np.all((self.bounds[:, 0] <= found) & (found <= self.bounds[:, 1])))


def enlarged(pictures: Pixels, camera: Camera) -> Iterator[Pixels]:
    """The frames that pictures stand for. Whole 1080p frames would take 6 MB each."""
    _, rows, columns, cell = pictures.shape
    height = camera.shape[0]
    width = math.prod(camera.shape[1:]) // cell
    for picture in pictures:
        frame = picture.take(np.arange(height) * rows // height, 0).take(
            np.arange(width) * columns // width, 1
        )
        yield frame.reshape(camera.shape)


def _in_layout(rgb: Pixels, layout: Layout) -> Pixels:
    """A picture as a camera would give it, [rows, columns, bytes], where a cell of bytes is never split."""
    height, width, _ = rgb.shape
    shape = buffer_shape(layout, width, height)
    picture = describe(layout, shape)
    buffer = np.zeros(math.prod(shape), np.uint8)
    colours = np.concatenate([plane.colours for plane in picture.planes])
    lanes = iter(np.moveaxis((rgb - picture.offset) @ np.linalg.pinv(colours), 2, 0))
    for plane in picture.planes:
        samples = buffer[plane.start :][: math.prod(plane.shape)].reshape(plane.shape)
        for channel, colour in enumerate(plane.colours):
            values = next(lanes)[:: plane.step[0], :: plane.step[1]]
            if colour.any():
                samples[..., channel] = np.rint(values).clip(0, 255)
    return buffer.reshape(shape[0], -1, max(plane.shape[2] for plane in picture.planes))


def _with_margins(model: Model, camera: Camera) -> Pixels:
    """The bundle's probes, with margins where a frame of this shape is cropped."""
    rules = model.bundle.manifest.preprocessing
    kept = fit_box(rules, camera.height, camera.width)
    margins = []
    for side, size, step in zip(kept, rules.shape, camera.picture.step, strict=False):
        margin = min(round(side.start * size / (side.stop - side.start)), 4 * size)
        margins.append((margin, margin + size % step))
    return np.pad(model.bundle.probes()[..., :3], [(0, 0), *margins, (0, 0)], "symmetric")


def _in_boxes(model: Model, camera: Camera, pictures: Pixels) -> tuple[Pixels, Floats]:
    """Draw each of the bundle's probes in a box: where it was in training, or else at a size of its own."""
    manifest = model.bundle.manifest
    count, rows, columns, _ = pictures.shape
    if manifest.reads_boxes:
        shares = np.array(manifest.probe_inputs)[:, :4]
    else:
        sizes = np.linspace(0.3, 0.95, count)[:, None] * manifest.preprocessing.shape[1::-1] / (columns, rows)
        shares = np.hstack([(1 - sizes) * np.random.default_rng(0).random((count, 2)), sizes])
    pictures = pictures.copy()
    for picture, probe, box in zip(pictures, model.bundle.probes(), shares, strict=True):
        place = picture[fit_box(manifest.preprocessing, rows, columns, box * (columns, rows, columns, rows))]
        place[...] = resize(probe, place.shape[:2])[..., :3]
    pictures = np.concatenate([pictures, pictures[np.arange(len(_ODD_BOXES)) % count]])
    return pictures, np.vstack([shares, _ODD_BOXES]) * (2 * (camera.width, camera.height))


def _cases(model: Model, camera: Camera) -> tuple[Pixels, Floats, Floats]:
    """RGB pictures, boxes and inputs. The last is a black frame, and some before it have bad side inputs."""
    manifest = model.bundle.manifest
    pictures = _with_margins(model, camera)
    boxes = np.zeros((len(pictures), 0))
    if camera.boxes:
        pictures, boxes = _in_boxes(model, camera, pictures)
    inputs = np.zeros((len(pictures), 0))
    strays = []
    if own := manifest.user_inputs:
        inputs = np.resize(np.array(manifest.probe_inputs)[:, -len(own) :], (len(pictures), len(own)))
        strays = [[2 * each.allowed[1] - each.allowed[0] + 1 for each in own], [np.nan] * len(own)]
    extra = [0] * (len(strays) + 1)
    return (
        np.concatenate([pictures, pictures[extra[1:]], np.zeros_like(pictures[:1])]),
        np.vstack([boxes, boxes[extra]]).astype(np.float32),
        np.vstack([inputs, *strays, inputs[0]]).astype(np.float32),
    )


def _bounds(result: Result, output: Floats, calibrated: Calibrated, tolerance: float) -> Floats:
    """[2, 3K + 1] around a `result`, whose ends are padded by less than the frozen ones if `tolerance` is wide."""
    widen = calibrated.widen
    lower, point, upper = on_scale(output[calibrated.layout.quantiles], widen.logs)
    extent = reach(half_widths(point, lower, upper), widen.lam, widen.scaling).sum(0)
    ends = on_scale(np.stack([result.lower, result.point, result.upper]), widen.logs)
    ends += np.outer([-1, 0, 1], (tolerance - TOLERANCE) * extent)
    slack = tolerance * extent + 4 * np.spacing(np.abs(point) + widen.logs)
    bounds = []
    for moved in (ends - slack, ends + slack):
        lower, point, upper = off_scale(moved, widen.logs)
        lower, upper = widen.within_limits(lower, upper)
        bounds.append([*lower, *point, *upper, result.in_domain])
    if (detector := calibrated.detector) is not None:
        summary = output[calibrated.layout.summary]
        score = detector.score(summary)
        penalty = score - detector.distance(summary)  # which magnifies an engine's rounding
        if abs(score - detector.limit) < 2 * SCORE_TOLERANCE * detector.limit + penalty / 2:
            bounds[0][-1] = 0
            bounds[1][-1] = 1
    return np.array(bounds)


def record(model: Model, calibrated: Calibrated, camera: Camera, tolerance: float) -> Probes:
    """What `predict` gives on the model's engine, give or take the `tolerance` that the frozen ends are padded by."""
    manifest = model.bundle.manifest
    names = [each.name for each in manifest.user_inputs]
    rgb, boxes, inputs = _cases(model, camera)
    pictures = np.stack([_in_layout(picture, camera.layout) for picture in rgb])
    bounds = np.zeros((len(pictures), 2, 3 * len(model.names) + 1), np.float32)
    with closing(model.engine.open(model.bundle, "encoder", model.threads)) as encoder:
        for i, frame in enumerate(enlarged(pictures, camera)):
            region = boxes[i] if camera.boxes else None
            given = dict(zip(names, inputs[i].tolist(), strict=True))
            try:
                result = model.predict(frame, layout=camera.layout, region=region, inputs=given)
            except InputError:  # what Python refuses, a graph calls out of domain
                bounds[i, :, :-1] = [-np.inf], [np.inf]
                continue
            pixels = prepare(manifest.preprocessing, frame, layout=camera.layout, region=region)
            bounds[i] = _bounds(result, run_one(encoder, pixels, result.inputs), calibrated, tolerance)
    bounds[-1, :, :-1] = [-np.inf], [np.inf]  # the black frame is there for the domain check alone
    return Probes(pictures, boxes, inputs, bounds)
