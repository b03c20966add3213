"""What a network's feature maps hold, and the int8 range that suits each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto

from ...runtime.guarantee.intervals import Floats
from ..editing import Editor, Examples, ends_of, open_session

_SAMPLE = 100_000  # values of each map, over all the examples
_SHRINKAGES = np.linspace(1, 0.3, 15)


@dataclass(frozen=True)
class Activation:
    """One feature map: each channel's `least` and `most` [C], the `mean` [C, H, W], and a `sample` [m, C]."""

    least: Floats
    most: Floats
    mean: Floats
    sample: Floats

    @property
    def peaks(self) -> Floats:
        return np.maximum(-self.least, self.most)

    def divided(self, scales: Floats) -> "Activation":
        """By a positive number for each channel."""
        mean = self.mean / scales[:, None, None]
        return Activation(self.least / scales, self.most / scales, mean, self.sample / scales)

    def best_range(self, symmetric: bool) -> tuple[float, float]:
        """The one with the least squared error: clipping a few peaks leaves finer steps for all the rest."""
        least = min(float(self.least.min()), 0)
        most = max(float(self.most.max()), 0)
        if symmetric:
            most = max(most, -least)
            least = -most
        values = self.sample[self.sample != 0]  # zero is exact in any range
        far = values[(values < _SHRINKAGES[-1] * least) | (values > _SHRINKAGES[-1] * most)]

        def error(share: float) -> float:
            clipping = np.square(far - far.clip(share * least, share * most)).sum()
            return clipping + len(values) * (share * (most - least) / 255) ** 2 / 12

        share = float(min(_SHRINKAGES, key=error))
        return share * least, share * most


def observe_maps(model: onnx.ModelProto, names: Sequence[str], examples: Examples) -> dict[str, Activation]:
    """For tensors of shape [n, C, H, W]."""
    editor = Editor(model, "maps")
    editor.keep(model.graph.node)
    outputs = dict.fromkeys(names, (TensorProto.FLOAT, None))
    session = open_session(editor.finish(ends_of(model.graph.input), outputs))
    rng = np.random.default_rng(0)
    least = {}
    most = {}
    total = {}
    samples = {name: [] for name in names}
    for feeds in examples.batches(1):
        for name, (maps,) in zip(names, session.run(names, feeds), strict=True):
            flat = maps.reshape(len(maps), -1)
            least[name] = np.minimum(least.get(name, np.inf), flat.min(1))
            most[name] = np.maximum(most.get(name, -np.inf), flat.max(1))
            total[name] = total.get(name, 0) + maps
            places = rng.integers(flat.shape[1], size=_SAMPLE // (len(examples) * len(maps)) + 1)
            samples[name].append(flat[:, places].T)
    return {
        name: Activation(least[name], most[name], total[name] / len(examples), np.concatenate(samples[name]))
        for name in names
    }
