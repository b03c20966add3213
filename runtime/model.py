"""A loaded model: frames to intervals, and intervals to pictures."""

import os
import warnings
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import groupby
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .backends.engines import Engine, thread_count
from .bundle.folder import Bundle
from .drawing.painter import Pictures, generator_engine
from .drawing.studio import Studio
from .encoders import Encoders
from .errors import EngineWarning, InputError
from .inputs.batches import is_stack, paired, prepare_each, unstacked
from .inputs.device_frames import is_on_device
from .inputs.frames import Pixels, Region, listed_regions
from .inputs.images import ImageLike, read_mask
from .inputs.layouts import Layout, buffer_shape
from .inputs.prefetch import prefetch
from .inputs.preprocess import prepare, prepare_regions
from .result import Result


class Model:
    """Made by `load`. Safe to share among threads, whose calls take turns on the engine."""

    def __init__(self, bundle: Bundle, engine: Engine, threads: int | None) -> None:
        manifest = bundle.manifest
        self.bundle, self.engine = bundle, engine
        self.backend, self.precision = engine.backend, engine.precision
        self.factors, self.names, self.promise = manifest.reported, manifest.names, manifest.promise
        self.guarantee = str(manifest.promise)
        self.threads = thread_count(threads)
        self._rules = manifest.preprocessing
        self._encoders, self._studio = Encoders(bundle, engine, threads), Studio(bundle, engine, threads)
        self.calibration = self._encoders.single.calibrated.entry

    def __repr__(self) -> str:
        return f"<semint model {self.bundle.label} on {self.engine}>"

    @property
    def picture_engine(self) -> Engine:
        """What `render` and `panel` run on."""
        return generator_engine(self.bundle, self.engine)

    def warm(
        self,
        frames: Iterable[tuple[int, int]] = (),
        *,
        layout: Layout = "rgb",
        batches: bool = True,
        pictures: bool = True,
    ) -> "Model":
        """Compile now all that later calls need, and return the model.

        `frames` are the (width, height) of cameras in `layout`, for which a GPU compiles its resize.
        `batches` serve `predict_batch` and `predict_regions`, and `pictures` serve `render` and `panel`.
        """
        try:
            shapes = [buffer_shape(layout, *size) for size in frames]
        except TypeError:
            raise InputError("warm takes a list of frame sizes, such as [(1920, 1080)]") from None
        self._encoders.warm(batches, shapes, layout)
        if pictures:
            self._studio.warm()
        return self

    def _for_gpu(self, image: Any, layout: Layout, regions: Sequence[Region | None]) -> bool:
        if self._encoders.gpu is not None:
            return self._encoders.gpu.takes(image, layout, regions)
        if not isinstance(image, np.ndarray) and is_on_device(image):
            raise InputError(
                f"the frame is on a GPU, but {self.engine} reads host memory: use backend='tensorrt' or 'cuda'"
            )
        return False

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
        ordered. The image, or its `region` (left, top, width, height), is cropped or stretched as the
        bundle's were. `stream` is the CUDA stream on which to read a GPU frame.
        """
        if self._for_gpu(image, layout, [region]):
            return self._encoders.on_gpu(image, [region], mask, layout, stream)[0]
        return self._encoders.one(prepare(self._rules, image, mask, layout, region))

    def predict_regions(
        self,
        image: ImageLike | Any,
        boxes: Iterable[Region] | NDArray[Any],
        mask: ImageLike | None = None,
        *,
        layout: Layout = "rgb",
        stream: int | None = None,
    ) -> list[Result]:
        """`predict` for each of `boxes`, [n, 4]: left, top, width and height, which may overhang the image.

        The image is decoded once, and the boxes run in batches.
        """
        regions = listed_regions(boxes)
        if not regions:
            return []
        if self._for_gpu(image, layout, regions):
            return self._encoders.on_gpu(image, regions, mask, layout, stream)
        return self._encoders.many(prepare_regions(self._rules, image, regions, mask, layout))

    def predict_batch(
        self,
        images: Iterable[ImageLike],
        masks: Iterable[ImageLike | None] | None = None,
        *,
        layout: Layout = "rgb",
        region: Region | None = None,
    ) -> list[Result]:
        """`predict` for each of `images`, an iterable or an array [n, H, W, 3], at higher throughput."""
        if is_stack(self._rules, images) and masks is None and region is None and layout == "rgb":
            return self._encoders.many(unstacked(self._rules, np.asarray(images)))
        # An iterable of the user's own may reuse its buffer, or call this model while the engine is busy.
        inert = all(
            isinstance(each, list | tuple | None) or hasattr(each, "shape") for each in (images, masks)
        )
        results: list[Result] = []
        for on_device, pairs in groupby(paired(images, masks, layout), lambda pair: is_on_device(pair[0])):
            if not on_device:
                frames = prepare_each(self._rules, pairs, layout, region, self.threads)
                results += self._encoders.many(frames if inert else list(frames))
            elif inert and self.engine.on_gpu:
                results += self._encoders.many_on_gpu(list(pairs), layout, region)
            else:
                results += [self.predict(*pair, layout=layout, region=region) for pair in pairs]
                message = (
                    "GPU frames from an iterator run one at a time, as it may reuse its buffer: give a list"
                )
                warnings.warn(message, EngineWarning, stacklevel=2)
        return results

    @overload
    def stream(
        self,
        frames: Iterable[ImageLike],
        mask: ImageLike | None = ...,
        *,
        layout: Layout = ...,
        region: Region | None = ...,
        depth: int = ...,
        drop_stale: bool = ...,
        errors: Literal["raise"] = ...,
    ) -> Generator[Result, None, None]: ...
    @overload
    def stream(
        self,
        frames: Iterable[ImageLike],
        mask: ImageLike | None = ...,
        *,
        layout: Layout = ...,
        region: Region | None = ...,
        depth: int = ...,
        drop_stale: bool = ...,
        errors: Literal["yield"],
    ) -> Generator[Result | InputError, None, None]: ...
    def stream(
        self,
        frames: Iterable[ImageLike],
        mask: ImageLike | None = None,
        *,
        layout: Layout = "rgb",
        region: Region | None = None,
        depth: int = 4,
        drop_stale: bool = False,
        errors: Literal["raise", "yield"] = "raise",
    ) -> Generator[Result | InputError, None, None]:
        """Results in order, while another thread reads and decodes up to `depth` frames ahead.

        `mask` applies to every frame. With `drop_stale`, a live source is never held back, and each
        result is its newest frame's. With `errors="yield"`, a bad frame gives its `InputError` in
        place of a result. Closing waits until the source is no longer being read.
        """
        if depth < 1 or errors not in ("raise", "yield"):
            raise InputError("depth must be 1 or more, and errors 'raise' or 'yield'")
        if isinstance(frames, str | os.PathLike | bytes):
            raise InputError(
                "stream takes an iterable of frames: open a video with a decoder such as OpenCV's"
            )
        missing = None if mask is None else read_mask(mask)

        def attempt(image: ImageLike) -> Pixels | Result | InputError:
            try:
                if is_on_device(image):  # it too must be read before its buffer is reused
                    return self.predict(image, missing, layout=layout, region=region)
                return prepare(self._rules, image, missing, layout, region)
            except InputError as error:
                if errors == "raise":
                    raise
                return error

        with closing(prefetch(frames, attempt, depth, self.threads, drop_stale)) as prepared:
            for frame in prepared:
                yield self._encoders.one(frame) if isinstance(frame, np.ndarray) else frame

    def render(self, result: Result, name: str) -> Pictures:
        """The lower, point and upper pictures of a factor or a group, with all else at the best guess."""
        return self._studio.render(result, name)

    def panel(self, result: Result) -> Image.Image:
        """The input and its interval bars. A generator adds the best guess, and each factor's two ends."""
        return self._studio.panel(result, self.guarantee)

    def close(self) -> None:
        """Wait for calls in progress, then free the engines. Results stay usable."""
        self._encoders.close()
        self._studio.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
