"""A loaded model: frames to intervals, and intervals to pictures."""

import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from types import TracebackType
from typing import Any, Literal, Protocol, overload, runtime_checkable

import numpy as np
from PIL import Image

from .backends.engines import Engine, thread_count
from .bundle.factors import grouped
from .bundle.folder import Bundle
from .bundle.graphs import BATCH, Runner, run_many, run_one
from .drawing.painter import Painter, Pictures, generator_engine
from .drawing.panel import compose
from .errors import EngineError, InputError
from .guarantee.calibrated import Calibrated
from .guarantee.intervals import Floats
from .inputs.device_frames import is_on_device
from .inputs.frames import Pixels, Region
from .inputs.images import ImageLike, read_mask
from .inputs.layouts import Layout
from .inputs.prefetch import prefetch
from .inputs.preprocess import prepare
from .result import Result, UnknownFactorError


@runtime_checkable
class _TakesDeviceFrames(Protocol):
    def run_device_frame(
        self, image: Any, mask: ImageLike | None, layout: Layout, region: Region | None, stream: int | None
    ) -> Floats: ...


class Model:
    """Made by `load`. Safe to share among threads, whose calls take turns on the engine."""

    def __init__(
        self, bundle: Bundle, engine: Engine, encoder: Runner, calibrated: Calibrated, threads: int | None
    ) -> None:
        manifest = bundle.manifest
        self.bundle = bundle
        self.backend, self.precision = engine.backend, engine.precision
        self.factors, self.names, self.promise = manifest.reported, manifest.names, manifest.promise
        self.guarantee = str(manifest.promise)
        self.threads = thread_count(threads)
        self.engine, self._encoder, self._calibrated = engine, encoder, calibrated
        self.calibration = calibrated.entry
        self._rules = manifest.preprocessing
        self._batch_encoder: Runner | None = None
        self._painter: Painter | None = None
        # Pictures have a lock of their own, so that a slow one never holds up `predict`.
        self._lock, self._picture_lock = threading.Lock(), threading.Lock()
        self._owner, self._closed = os.getpid(), False

    def __repr__(self) -> str:
        return f"<semint model {self.bundle.label} on {self.engine}>"

    @property
    def picture_engine(self) -> Engine:
        """What `render` and `panel` run on."""
        return generator_engine(self.bundle, self.engine)

    def _guard(self, lock: threading.Lock) -> threading.Lock:
        # Checked before the lock is taken: a fork may have copied it while another thread held it.
        if self._owner != os.getpid():
            raise EngineError(
                "this model was loaded before the process forked, and its threads did not come along: "
                "start workers with 'spawn', and call load() in each"
            )
        return lock

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("this model is closed: call load() again")

    def predict(
        self,
        image: ImageLike | Any,
        mask: ImageLike | None = None,
        *,
        layout: Layout = "rgb",
        region: Region | None = None,
        stream: int | None = None,
    ) -> Result:
        """Intervals for a path, encoded bytes, a PIL image, a uint8 array [H, W, 3], or a GPU frame.

        `mask` is true, or white, where pixels are missing. `layout` says how an array's bytes are
        ordered. The model reads the largest centred square of the image, or of `region` (left, top,
        width, height). `stream` is the CUDA stream on which to read a GPU frame.
        """
        if not isinstance(image, np.ndarray) and is_on_device(image):
            if not isinstance(self._encoder, _TakesDeviceFrames):
                raise InputError(
                    f"the frame is on a GPU, but {self.engine} reads host memory: use backend='tensorrt'"
                )
            with self._guard(self._lock):
                self._check_open()
                output = self._encoder.run_device_frame(image, mask, layout, region, stream)
            return self._calibrated.result(output, None)
        return self._infer(prepare(self._rules, image, mask, layout, region))

    def _infer(self, frame: Pixels) -> Result:
        with self._guard(self._lock):
            self._check_open()
            output = run_one(self._encoder, frame)
        return self._calibrated.result(output, frame)

    def predict_batch(
        self,
        images: Iterable[ImageLike],
        masks: Iterable[ImageLike | None] | None = None,
        *,
        layout: Layout = "rgb",
        region: Region | None = None,
    ) -> list[Result]:
        """`predict` for each of `images`, a sequence or an array [n, H, W, 3], at higher throughput."""
        one_array = isinstance(images, np.ndarray) and images.shape[2:] in ((), (1,), (3,), (4,))
        if one_array or isinstance(images, str | os.PathLike | bytes | Image.Image):
            raise InputError("predict_batch takes a sequence of images: for one image, call predict")
        images = list(images)
        masks = [None] * len(images) if masks is None else list(masks)
        if len(masks) != len(images):
            raise InputError(f"there are {len(images)} images but {len(masks)} masks: give one each, or None")
        if any(is_on_device(image) for image in images):
            return [
                self.predict(*pair, layout=layout, region=region) for pair in zip(images, masks, strict=True)
            ]
        frames = self._prepared(images, masks, layout, region)
        results: list[Result] = []
        while len(part := list(islice(frames, BATCH))) == BATCH:
            with self._guard(self._lock):
                self._check_open()
                outputs = run_many(self._batches(), part)
            results += map(self._calibrated.result, map(np.copy, outputs), part)
        return results + [self._infer(frame) for frame in part]

    def _prepared(
        self,
        images: list[ImageLike],
        masks: Iterable[ImageLike | None],
        layout: Layout,
        region: Region | None,
    ) -> Iterator[Pixels]:
        """Files are decoded on every thread, before the engine wants those threads. Arrays are too quick to share."""
        one = partial(prepare, self._rules, layout=layout, region=region)
        if all(isinstance(image, np.ndarray | Image.Image) for image in images):
            return map(one, images, masks)
        with ThreadPoolExecutor(self.threads) as pool:
            return iter(list(pool.map(one, images, masks)))

    def _batches(self) -> Runner:
        """A batch may run on other kernels, so it is used only if it too reproduces the probes."""
        if self._batch_encoder is None:
            self._batch_encoder = self.engine.open(self.bundle, "encoder", self.threads, BATCH)
            if not self._calibrated.reproduced_by(self._batch_encoder):
                self._batch_encoder.close()
                self._batch_encoder = self._encoder
        return self._batch_encoder

    @overload
    def stream(
        self,
        frames: Iterable[ImageLike],
        mask: ImageLike | None = ...,
        *,
        layout: Layout = ...,
        region: Region | None = ...,
        depth: int = ...,
        errors: Literal["raise"] = ...,
    ) -> Iterator[Result]: ...
    @overload
    def stream(
        self,
        frames: Iterable[ImageLike],
        mask: ImageLike | None = ...,
        *,
        layout: Layout = ...,
        region: Region | None = ...,
        depth: int = ...,
        errors: Literal["yield"],
    ) -> Iterator[Result | InputError]: ...
    def stream(
        self,
        frames: Iterable[ImageLike],
        mask: ImageLike | None = None,
        *,
        layout: Layout = "rgb",
        region: Region | None = None,
        depth: int = 4,
        errors: Literal["raise", "yield"] = "raise",
    ) -> Iterator[Result | InputError]:
        """Results in order, while another thread reads and decodes up to `depth` frames ahead.

        `mask` applies to every frame. With `errors="yield"`, a bad frame gives its `InputError` in place of a result.
        """
        if depth < 1 or errors not in ("raise", "yield"):
            raise InputError("depth must be 1 or more, and errors 'raise' or 'yield'")
        if isinstance(frames, str | os.PathLike | bytes):
            raise InputError(
                "stream takes an iterable of frames: open a video with a decoder such as OpenCV's"
            )

        missing = None if mask is None else read_mask(mask)

        def attempt(image: ImageLike) -> Pixels | InputError:
            try:
                return prepare(self._rules, image, missing, layout, region)
            except InputError as error:
                if errors == "raise":
                    raise
                return error

        with closing(prefetch(frames, attempt, depth, self.threads)) as prepared:
            for frame in prepared:
                yield frame if isinstance(frame, InputError) else self._infer(frame)

    def _paint(self, result: Result) -> tuple[Painter, Floats]:
        self._check_open()
        if result.names != self.names or len(result.features) != self.bundle.manifest.outputs.features:
            raise InputError("this result comes from another model: draw it with the one that predicted it")
        if self._painter is None:
            self._painter = Painter(self.bundle, self.engine, self.threads)
        return self._painter, self._painter.styles(result)

    def render(self, result: Result, name: str) -> Pictures:
        """The lower, point and upper pictures of a factor or a group, with all else at the best guess."""
        choices = {factor: [i] for i, factor in enumerate(self.names)} | grouped(self.factors)
        if name not in choices:
            raise UnknownFactorError(f"no factor or group is named {name!r}: there are {', '.join(choices)}")
        with self._guard(self._picture_lock):
            painter, styles = self._paint(result)
            lower, upper = painter.ends(styles, choices[name], result)
            return Pictures(*map(Image.fromarray, (lower, painter.draw(styles), upper)))

    def panel(self, result: Result) -> Image.Image:
        """The input, the best guess, and both ends of each factor or group above its interval bars."""
        with self._guard(self._picture_lock):
            painter, styles = self._paint(result)
            return compose(
                result,
                self.factors,
                self.guarantee,
                painter.draw(styles),
                lambda members: painter.ends(styles, members, result),
            )

    def close(self) -> None:
        """Wait for calls in progress, then free the engines. Results stay usable."""
        if self._owner != os.getpid():
            return
        with self._lock, self._picture_lock:
            if not self._closed:
                self._closed = True
                for part in {self._encoder, self._batch_encoder, self._painter}:
                    if part is not None:
                        part.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
