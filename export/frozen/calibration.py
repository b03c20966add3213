"""What `Calibrated` does with the encoder's output, as ONNX nodes."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from onnx import TensorProto

from ...runtime.guarantee.calibrated import Calibrated
from ...runtime.guarantee.domain import Detector
from ...runtime.guarantee.intervals import FLOOR, LEAST_POSITIVE, MOST_LOGARITHM
from ..editing import Editor


def all_of(editor: Editor, conditions: Sequence[str]) -> str:
    """Several bool [n, k] -> bool [n]."""
    each = reduce(lambda first, second: editor.add("And", first, second), conditions)
    least = editor.add("ReduceMin", editor.add("Cast", each, to=TensorProto.FLOAT), [1], keepdims=0)
    return editor.add("Greater", least, 0.5)


def finite(editor: Editor, values: str) -> str:
    """`Less` is false for NaN on every engine, which `Greater` is not."""
    return editor.add("Less", editor.add("Abs", values), np.inf)


def intervals(editor: Editor, output: str, calibrated: Calibrated, tolerance: float) -> dict[str, str]:
    """`Widener`, and `Interval`'s open ends: the tensor for each output's name."""
    add = editor.add
    widen = calibrated.widen
    factors = calibrated.factors
    quantiles = [add("Gather", output, places, axis=1) for places in calibrated.layout.quantiles]
    found = {"point": quantiles[1]}
    if widen.logs.any():
        quantiles = [
            add("Where", widen.logs, add("Log", add("Max", q, LEAST_POSITIVE)), q) for q in quantiles
        ]
    lower, point, upper = quantiles
    sides = [add("Max", add("Sub", *pair), FLOOR) for pair in ((point, lower), (upper, point))]
    if widen.scaling == "multiplicative":
        sides = [add("Mul", side, widen.lam) for side in sides]
    else:
        sides = [add("Relu", add("Add", side, widen.lam)) for side in sides]
    padding = add("Mul", add("Add", *sides), tolerance)
    ends = ("lower", "Sub", "LessOrEqual", widen.least), ("upper", "Add", "GreaterOrEqual", widen.most)
    for i, (name, move, passes, limits) in enumerate(ends):
        end = add(move, point, add("Add", sides[i], padding))
        if widen.logs.any():
            end = add("Where", widen.logs, add("Exp", add("Min", end, MOST_LOGARITHM)), end)
        end = add("Min", add("Max", end, widen.least), widen.most)
        found[name] = add("Where", widen.free[i], limits, end)
        known = np.array([factor.span[i] for factor in factors])
        can_open = np.array([(factor.least, factor.most)[i] != factor.span[i] for factor in factors])
        found[f"{name}_open"] = add("And", add(passes, found[name], known), can_open)
    return found


def _score(editor: Editor, summary: str, detector: Detector) -> str:
    add = editor.add
    white = add("MatMul", add("Sub", summary, detector.mean), detector.whitening)
    squared = add("ReduceSum", add("Mul", white, white), [1])
    score = add("Sqrt", squared)
    if (penalty := detector.penalty) is not None:
        terms = add("Add", add("MatMul", white, penalty.weights), penalty.bias)
        terms = add("Relu", add("Sub", terms, add("Mul", squared, penalty.curvature)))
        score = add("Add", score, add("ReduceSum", terms, [1]))
    return add("Squeeze", score, [1])


def familiar(editor: Editor, output: str, calibrated: Calibrated) -> str:
    """bool [n]. A graph cannot raise an error, so an output that is not finite is out of domain."""
    add = editor.add
    layout = calibrated.layout
    passed = all_of(editor, [finite(editor, add("Gather", output, layout.quantiles.ravel(), axis=1))])
    if (detector := calibrated.detector) is None:
        return passed
    summary = editor.columns(output, layout.summary.start, layout.summary.stop)
    return add("And", passed, add("LessOrEqual", _score(editor, summary, detector), float(detector.limit)))


def allowed(editor: Editor, inputs: str, calibrated: Calibrated) -> str:
    """bool [n]: `Exclusions`, for all the encoder's side inputs."""
    least, most = calibrated.excludes.allowed.T
    return all_of(editor, [editor.add("LessOrEqual", *pair) for pair in ((least, inputs), (inputs, most))])
