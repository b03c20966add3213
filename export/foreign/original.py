"""The user's model as they run it: the reference for every check on the graphs that are made from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ...runtime.errors import InputError
from ...runtime.guarantee.intervals import Floats
from ...runtime.inputs.frames import Pixels
from ..editing import open_session
from .interface import PIXELS, ImageInput, Normalisation
from .reading import refusing

_CLEARLY_BETTER = 0.8


@dataclass(frozen=True)
class Original:
    """`widths` has the number of values for one picture in each output."""

    session: Any
    image: ImageInput
    widths: dict[str, int]

    @staticmethod
    def of(model: onnx.ModelProto, image: ImageInput) -> "Original":
        count = image.batch or 1
        with refusing(f"ONNX Runtime cannot run the model on {image.width}x{image.height} pictures"):
            session = open_session(model)
            outputs = session.run(None, {image.name: np.zeros((count, *image.shape), image.dtype)})
        widths = {}
        for value, output in zip(model.graph.output, outputs, strict=True):
            if not isinstance(output, np.ndarray) or output.dtype.kind not in "biuf" or output.size % count:
                raise InputError(
                    f"the output {value.name!r} is not numbers for each picture: export the model without it"
                )
            widths[value.name] = output.size // count
        return Original(session, image, widths)

    def values(self, frames: Pixels, normalisation: Normalisation) -> Floats:
        """[n, M]: every output, side by side."""
        count, parts = self.image.batch or 1, []
        for start in range(0, len(frames), count):
            full = frames.take(range(start, start + count), 0, mode="clip")
            outputs = self.session.run(None, {self.image.name: normalisation.apply(full, self.image)})
            parts.append(np.hstack([np.reshape(output, (count, -1)) for output in outputs]))
        return np.concatenate(parts)[: len(frames)].astype(float)

    def better_options(
        self, frames: Pixels, truth: Floats, middles: list[list[int]], given: Normalisation
    ) -> str | None:
        """The --pixels and --channels under which the error is clearly smaller, if there are any.

        `truth` is [n, K], and `middles` are the places of the points.
        """
        scale = np.nanstd(truth, 0) + 1e-30

        def errors(normalisation: Normalisation) -> Floats:
            return np.nansum(
                np.abs(self.values(frames, normalisation)[:, middles].mean(1) - truth) / scale, 1
            )

        own, found = errors(given), {}
        for pixels in PIXELS:
            for order in ("rgb", "bgr")[: 1 + (self.image.channels == 3)]:
                try:
                    other = errors(Normalisation.of(self.image, pixels, order))
                except InputError:  # these options do not suit this input
                    continue
                gain = own - other
                if (
                    0 < other.mean() < _CLEARLY_BETTER * own.mean()
                    and gain.mean() > 3 * gain.std() / len(gain) ** 0.5
                ):
                    found[f"--pixels={pixels} --channels={order}"] = other.mean()
        return min(found, key=found.__getitem__, default=None)
