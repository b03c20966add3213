"""A fitted head as ONNX nodes, on the end of an encoder's graph."""

from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto

from ..calibration.head import FactorHead, Head
from ..calibration.head.features import KNOTS, OWN_FEATURES
from ..calibration.head.points import Correction
from ..calibration.head.rows import least_positive
from ..calibration.head.terms import Terms
from ..runtime.bundle.graphs import OUTPUT, SIDE_INPUT
from ..runtime.guarantee.intervals import Floats
from .editing import Editor, ends_of

_LARGEST = 1e38  # stands for infinity, and is finite in bf16 too


def _finite(values: ArrayLike) -> Floats:
    return np.clip(values, -_LARGEST, _LARGEST)


def _terms(editor: Editor, terms: Terms) -> str:
    """[n, T], from the graph's side inputs."""
    x = editor.add("Min", editor.add("Max", SIDE_INPUT, terms.limits[0]), terms.limits[1])
    x = editor.add("Max", editor.add("Gemm", x, terms.mixing, terms.offset), terms.floor)
    if not terms.logs:
        return x
    logarithms = editor.add("Log", editor.columns(x, 0, terms.logs))
    return editor.add("Concat", logarithms, editor.columns(x, terms.logs, len(terms.floor)), axis=1)


def _weights(heads: Sequence[FactorHead]) -> Floats:
    """[features, 2K]. Each factor's own features come in blocks of K columns, and the shared ones after them."""
    count = len(heads)
    own = OWN_FEATURES
    weights = np.zeros((len(heads[0].weights) + own * (count - 1), 2 * count))
    for k, head in enumerate(heads):
        weights[k : own * count : count, k::count] = head.weights[:own]
        weights[own * count :, k::count] = head.weights[own:]
    return weights


class _Nodes:
    """Adds each step for all K factors at once, and leaves out the steps that none needs."""

    def __init__(self, editor: Editor, heads: Sequence[FactorHead]) -> None:
        self._editor = editor
        self._heads = heads
        self._logs = np.array([head.factor.widening == "log" for head in heads])
        self._least = np.array([head.factor.least for head in heads])
        self._most = np.array([head.factor.most for head in heads])
        self._least[self._logs] = [least_positive(h.factor) for h in heads if h.factor.widening == "log"]

    def _where_log(self, on_log: str, on_linear: str, blocks: int) -> str:
        if self._logs.all():
            return on_log
        return self._editor.add("Where", np.tile(self._logs, (1, blocks)), on_log, on_linear)

    def scaled(self, values: str, blocks: int) -> str:
        """`blocks` times K columns, on each factor's scale."""
        if not self._logs.any():
            return values
        positive = self._editor.add("Max", values, np.tile(np.where(self._logs, self._least, 1), blocks))
        return self._where_log(self._editor.add("Log", positive), values, blocks)

    def limited(self, point: str) -> str:
        if np.isfinite(self._least).any():
            point = self._editor.add("Max", point, _finite(self._least))
        if np.isfinite(self._most).any():
            point = self._editor.add("Min", point, _finite(self._most))
        return point

    def corrected(self, point: str, terms: str, count: int) -> str:
        """`point` [n, K] in the factors' units, given `count` terms."""
        add = self._editor.add
        corrections = [head.correction or Correction(1.0, np.zeros(count), 0.0) for head in self._heads]
        gain, weights, bias = (np.array(part) for part in zip(*corrections, strict=True))
        moved = add("Add", add("Mul", self.scaled(point, 1), gain), add("Gemm", terms, weights.T, bias))
        if self._logs.any():
            moved = self._where_log(add("Exp", add("Min", moved, 60.0)), moved, 1)
        return self.limited(moved)

    def sides(self, quantiles: str, point: str, shared: Sequence[str]) -> str:
        """[n, 2K], on each factor's scale. `shared` are the activations, and any terms."""
        editor = self._editor
        heads = self._heads
        count = len(heads)
        add = editor.add
        quantiles = self.scaled(quantiles, 3)
        own = add("Sub", editor.columns(quantiles, count, 3 * count), editor.columns(quantiles, 0, 2 * count))
        own = add("Log", add("Max", own, [head.own_floor for head in heads] * 2))
        points = add("Concat", *[self.scaled(point, 1)] * len(KNOTS), axis=1)
        bends = add("Relu", add("Sub", points, np.array([head.knots for head in heads]).T.ravel()))
        on_activations = np.array([head.hardness_weights for head in heads]).T
        hardness = add("Relu", add("Gemm", shared[0], on_activations, [head.hardness_bias for head in heads]))
        features = add("Concat", bends, own, hardness, *shared, axis=1)
        logs = add("Gemm", features, _weights(heads), np.array([head.bias for head in heads]).T.ravel())
        least, most = np.stack([head.limits for head in heads], 2).reshape(2, -1)
        return add("Exp", add("Min", add("Max", logs, least), most))

    def reach(self, sides: str, point: str) -> str:
        """[n, 2K]: `sides` in the factors' units, trimmed as `Rows.trimmed` does."""
        add = self._editor.add
        count = len(self._heads)
        if self._logs.any():
            ratios = add("Exp", add("Mul", sides, np.r_[-1.0 * self._logs, 1.0 * self._logs]))
            relative = add("Abs", add("Sub", ratios, 1.0))
            sides = self._where_log(add("Mul", relative, add("Concat", point, point, axis=1)), sides, 2)
        caps = np.array([head.cap for head in self._heads] * 2)
        if np.isfinite(caps).any():
            opposite = add("Gather", sides, np.roll(np.arange(2 * count), count), axis=1)
            sides = add("Min", sides, add("Max", add("Sub", _finite(caps), opposite), _finite(caps / 2)))
        return sides


def with_head(backbone: onnx.ModelProto, head: Head, width: int) -> onnx.ModelProto:
    """`backbone` gives quantiles and then the activations that `head` was fitted on. `width` columns are kept."""
    editor = Editor(backbone, "head")
    row = "head/backbone"
    for node in backbone.graph.node:
        if OUTPUT in node.output:
            node = onnx.NodeProto.FromString(node.SerializeToString())
            node.output[list(node.output).index(OUTPUT)] = row
        editor.keep([node])
    count = len(head.factors)
    nodes = _Nodes(editor, head.factors)
    shared = [editor.columns(row, 3 * count, 3 * count + len(head.factors[0].hardness_weights))]
    point = nodes.limited(editor.columns(row, count, 2 * count))
    if head.terms.floor.size:
        shared.append(_terms(editor, head.terms))
        if any(factor.correction for factor in head.factors):
            point = nodes.corrected(point, shared[1], head.terms.floor.size)
    reach = nodes.reach(nodes.sides(editor.columns(row, 0, 3 * count), point, shared), point)
    lower = editor.add("Sub", point, editor.columns(reach, 0, count))
    upper = editor.add("Add", point, editor.columns(reach, count, 2 * count))
    editor.add("Concat", lower, point, upper, editor.columns(row, 3 * count, width), axis=1, out=OUTPUT)
    return editor.finish(ends_of(backbone.graph.input), {OUTPUT: (TensorProto.FLOAT, ["batch", width])})
