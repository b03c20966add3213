"""A loaded model: frames to intervals, and intervals to pictures."""

import os
import warnings
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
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
from .inputs.batches import Pair, is_inert, is_stack, paired, prepare_each, unstacked, with_rows
from .inputs.device_frames import Prepared, is_on_device
from .inputs.frames import Pixels, Region, listed_regions
from .inputs.images import ImageLike, read_mask
from .inputs.layouts import Layout, buffer_shape
from .inputs.prefetch import is_file, prefetch
from .inputs.preprocess import prepare, prepare_regions
from .inputs.side import Inputs, Rows, SideInputs
from .result import Result
from .worker import Worker


class Model:
    """Made by `load`. Safe to share among threads, whose calls use the engine one at a time."""

    def __init__(self, bundle: Bundle, engine: Engine, threads: int | None) -> None:
        manifest = bundle.manifest
        self.bundle = bundle
        self.engine = engine
        self.backend = engine.backend
        self.precision = engine.precision
        self.factors = manifest.reported
        self.names = manifest.names
        self.inputs = manifest.user_inputs
        self.needs_box = manifest.needs_box
        self.promise = manifest.promise
        self.guarantee = str(manifest.promise)
        self.threads = thread_count(threads)
        self._rules = manifest.preprocessing
        self._side = SideInputs(manifest)
        self._encoders = Encoders(bundle, engine, threads)
        self._studio = Studio(bundle, engine, threads)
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

    def _prepared(
        self,
        layout: Layout,
        region: Region | None,
        image: Any,
        mask: ImageLike | None,
        inputs: Inputs | None,
        worker: Worker | None = None,
    ) -> Prepared:
        if region is None and inputs is None and not self._side.count:
            return prepare(self._rules, image, mask, layout, None, worker), None
        crops = prepare_regions(self._rules, image, (region,), mask, layout)
        rows = self._side.rows(inputs, (region,), crops.size)
        return crops.frames(0, 1, worker)[0], None if rows is None else rows[0]

    def predict(
        self,
        image: ImageLike | Any,
        mask: ImageLike | None = None,
        *,
        layout: Layout = "rgb",
        region: Region | None = None,
        inputs: Inputs | None = None,
        stream: int | None = None,
    ) -> Result:
        """Intervals for a path, encoded bytes, a PIL image, a uint8 array [H, W, 3], or a GPU frame.

        `mask` is true, or white, where pixels are missing. `layout` says how an array's bytes are
        ordered. The image, or its `region` (left, top, width, height), is cropped or stretched as the
        bundle's were. `inputs` has a number for each of the model's side inputs, by name. `stream` is
        the CUDA stream on which to read a GPU frame.
        """
        if self._for_gpu(image, layout, [region]):
            rows = self._side.rows_for_gpu(inputs, [region], image, layout)
            return self._encoders.on_gpu(image, [region], mask, layout, stream, rows)[0]
        return self._encoders.one(*self._prepared(layout, region, image, mask, inputs, self._encoders.worker))

    def predict_prepared(self, frame: Pixels, inputs: Rows | None = None) -> Result:
        """For a frame that is already the encoder's, and all its side inputs [S], as a `Sample` holds them."""
        count = self._side.count
        if frame.shape != self._rules.shape or frame.dtype != np.uint8:
            raise InputError(
                f"a prepared frame is uint8 {list(self._rules.shape)}: call predict for any other"
            )
        if count and (inputs is None or inputs.shape != (count,) or not np.isfinite(inputs).all()):
            raise InputError(f"a prepared frame needs all {count} of its side inputs, as finite numbers")
        return self._encoders.one(frame, inputs if count else None)

    def predict_regions(
        self,
        image: ImageLike | Any,
        boxes: Iterable[Region] | NDArray[Any],
        mask: ImageLike | None = None,
        *,
        layout: Layout = "rgb",
        inputs: Inputs | None = None,
        stream: int | None = None,
    ) -> list[Result]:
        """`predict` for each of `boxes`, [n, 4]: left, top, width and height, which may overhang the image.

        Each of `inputs` is one number for all boxes, or one for each. The image is decoded once, and the
        boxes run in batches.
        """
        regions = listed_regions(boxes)
        if not regions:
            self._side.check(inputs, whole_frame=False)
            return []
        if self._for_gpu(image, layout, regions):
            rows = self._side.rows_for_gpu(inputs, regions, image, layout)
            return self._encoders.on_gpu(image, regions, mask, layout, stream, rows)
        crops = prepare_regions(self._rules, image, regions, mask, layout)
        return self._encoders.regions(crops, self._side.rows(inputs, regions, crops.size))

    def predict_batch(
        self,
        images: Iterable[ImageLike],
        masks: Iterable[ImageLike | None] | None = None,
        *,
        layout: Layout = "rgb",
        region: Region | None = None,
        inputs: Inputs | None = None,
    ) -> list[Result]:
        """`predict` for each of `images`, an iterable or an array [n, H, W, 3], at higher throughput.

        Each of `inputs` is one number for all images, or one for each.
        """
        self._side.check(inputs, whole_frame=region is None)
        # An iterable of the user's own may reuse its buffer, or call this model while the engine is busy.
        given = () if inputs is None else [inputs[name] for name in self._side.names]
        inert = all(map(is_inert, (images, masks, *given)))
        if inert and is_stack(self._rules, images) and masks is None and region is None and layout == "rgb":
            stack = np.asarray(images)
            rows = self._side.rows(inputs, [None] * len(stack), stack.shape[1:3])
            return self._encoders.many(with_rows(unstacked(self._rules, stack), rows))
        items = self._side.beside(paired(images, masks, layout), inputs)
        results: list[Result] = []
        for on_device, run in groupby(items, lambda item: is_on_device(item[0][0])):
            if on_device:
                results += self._batch_on_gpu(run, inert, layout, region)
            else:
                make = partial(self._prepared, layout, region, worker=self._encoders.worker)
                prepared = prepare_each(run, make, self.threads)
                results += self._encoders.many(prepared if inert else list(prepared))
        return results

    def _batch_on_gpu(
        self, items: Iterable[tuple[Pair, Inputs | None]], inert: bool, layout: Layout, region: Region | None
    ) -> list[Result]:
        if inert and self.engine.on_gpu:
            items = list(items)
            rows: list[Any] = [self._side.rows_for_gpu(own, [region], pair[0], layout) for pair, own in items]
            inputs = np.concatenate(rows) if self._side.count else None
            return self._encoders.many_on_gpu([pair for pair, _ in items], layout, region, inputs)
        results = [self.predict(*pair, layout=layout, region=region, inputs=own) for pair, own in items]
        message = "GPU frames from an iterator run one at a time, as it may reuse its buffer: give a list"
        warnings.warn(message, EngineWarning, stacklevel=3)
        return results

    @overload
    def stream(
        self,
        frames: Iterable[ImageLike],
        mask: ImageLike | None = ...,
        *,
        layout: Layout = ...,
        region: Region | None = ...,
        inputs: Inputs | None = ...,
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
        inputs: Inputs | None = ...,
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
        inputs: Inputs | None = None,
        depth: int = 4,
        drop_stale: bool = False,
        errors: Literal["raise", "yield"] = "raise",
    ) -> Generator[Result | InputError, None, None]:
        """Results in order, while another thread reads and decodes up to `depth` frames ahead.

        `mask` applies to every frame. Each of `inputs` is one number for all frames, or an iterable that is
        read just after each. With `drop_stale`, a live source is never held back, and each result is its
        newest frame's. With `errors="yield"`, a bad frame gives its `InputError` in place of a result.
        Closing waits until the source is no longer being read.
        """
        if depth < 1 or errors not in ("raise", "yield"):
            raise InputError("depth must be 1 or more, and errors 'raise' or 'yield'")
        if isinstance(frames, str | os.PathLike | bytes):
            raise InputError(
                "stream takes an iterable of frames: open a video with a decoder such as OpenCV's"
            )
        self._side.check(inputs, whole_frame=region is None)
        missing = None if mask is None else read_mask(mask)

        def attempt(item: tuple[ImageLike, Inputs | None]) -> Prepared | Result | InputError:
            image, own = item
            try:
                if is_on_device(image):  # it too must be read before its buffer is reused
                    return self.predict(image, missing, layout=layout, region=region, inputs=own)
                return self._prepared(layout, region, image, missing, own)
            except InputError as error:
                if errors == "raise":
                    raise
                return error

        items = self._side.beside(frames, inputs)
        ahead = prefetch(items, attempt, depth, self.threads, drop_stale, lambda item: is_file(item[0]))
        with closing(ahead):
            for ready in ahead:
                yield self._encoders.one(*ready) if isinstance(ready, tuple) else ready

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
