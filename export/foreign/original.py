"""The user's model as they run it: the reference for every check on the graphs that are made from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ...runtime.errors import InputError
from ...runtime.guarantee.intervals import Floats
from ..editing import Examples, open_session, refusing
from .interface import PIXELS, ImageInput, Normalisation, SecondInput

_CLEARLY_BETTER = 0.8


@dataclass(frozen=True)
class Original:
    """`widths` has the number of values for one picture in each output."""

    session: Any
    image: ImageInput
    second: SecondInput | None
    widths: dict[str, int]

    @staticmethod
    def of(model: onnx.ModelProto, image: ImageInput, second: SecondInput | None) -> "Original":
        count = image.batch or 1
        feeds: dict[str, Any] = {image.name: np.zeros((count, *image.shape), image.dtype)}
        if second is not None:
            feeds[second.name] = second.apply(np.zeros((count, second.count), np.float32))
        with refusing(f"ONNX Runtime cannot run the model on {image.width}x{image.height} pictures"):
            session = open_session(model)
            outputs = session.run(None, feeds)
        widths = {}
        for value, output in zip(model.graph.output, outputs, strict=True):
            if not isinstance(output, np.ndarray) or output.dtype.kind not in "biuf" or output.size % count:
                raise InputError(
                    f"the output {value.name!r} is not numbers for each picture: export the model without it"
                )
            widths[value.name] = output.size // count
        return Original(session, image, second, widths)

    def values(self, examples: Examples, normalisation: Normalisation) -> Floats:
        """[n, M]: every output, side by side."""
        count = self.image.batch or 1
        parts = []
        for start in range(0, len(examples), count):
            full = examples[np.arange(start, start + count) % len(examples)]
            feeds = {self.image.name: normalisation.apply(full.frames, self.image)}
            if self.second is not None:
                feeds[self.second.name] = self.second.apply(full.inputs)
            outputs = self.session.run(None, feeds)
            parts.append(np.hstack([np.reshape(output, (count, -1)) for output in outputs]))
        return np.concatenate(parts)[: len(examples)].astype(float)

    def better_options(
        self, examples: Examples, truth: Floats, middles: list[list[int]], given: Normalisation
    ) -> str | None:
        """The --pixels and --channels under which the error is clearly smaller, if there are any.

        `truth` is [n, K], and `middles` are the places of the points.
        """
        scale = np.nanstd(truth, 0) + 1e-30

        def errors(normalisation: Normalisation) -> Floats:
            return np.nansum(
                np.abs(self.values(examples, normalisation)[:, middles].mean(1) - truth) / scale, 1
            )

        own = errors(given)
        found = {}
        for pixels in PIXELS:
            for order in ("rgb", "bgr") if self.image.channels == 3 else ("rgb",):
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
