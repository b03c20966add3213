"""What `predict` does around the encoder, as ONNX nodes: the crop and resize before, and the calibration after."""

import numpy as np
import onnx
from onnx import TensorProto

from ...runtime.bundle.graphs import INPUT, OUTPUT
from ...runtime.bundle.manifest import Preprocessing
from ...runtime.guarantee.calibrated import Calibrated
from ...runtime.guarantee.intervals import FLOOR
from ...runtime.inputs.frames import fit_box
from ...runtime.inputs.resize import Taps, taps
from ..editing import Editor

IMAGE = "image"
ENDS = ("lower", "point", "upper")
FLAGS = ("in_domain", "lower_open", "upper_open")


def _interpolated(editor: Editor, sums: str, axis: Taps, place: int, rank: int) -> str:
    """A ReduceSum, since engines fuse a Mul and an Add into one instruction that rounds differently."""
    pairs = editor.add("Gather", sums, np.stack([axis.before, axis.after]), axis=place)
    shares = axis.shares.reshape(2, -1, *[1] * (rank - place - 1))
    return editor.add("ReduceSum", editor.add("Mul", pairs, shares), [place], keepdims=0)


def _resized(editor: Editor, x: str, rules: Preprocessing, height: int, width: int) -> str:
    """The runtime's resize, in the same order of operations, so that every pixel rounds the same way."""
    rows, columns = fit_box(rules, height, width)
    down, across = taps(rows.stop - rows.start, rules.height), taps(columns.stop - columns.start, rules.width)
    top, left = rows.start + down.start, columns.start + across.start
    kept = across.blocks * across.block
    x = editor.add("Reshape", x, [-1, height, 3 * width])
    x = editor.add("Slice", x, [top, 3 * left], [top + down.blocks * down.block, 3 * (left + kept)], [1, 2])
    x = editor.add(
        "ReduceSum", editor.add("Reshape", x, [-1, down.blocks, down.block, 3 * kept]), [2], keepdims=0
    )
    x = _interpolated(editor, x, down, 1, 3)
    # These are no longer whole numbers, so the order of the additions matters.
    x = editor.add("Reshape", x, [-1, rules.height, across.blocks, 3 * across.block])
    sums, *rest = (editor.add("Slice", x, [3 * i], [3 * i + 3], [3]) for i in range(across.block))
    for pixel in rest:
        sums = editor.add("Add", sums, pixel)
    return editor.add("Round", _interpolated(editor, sums, across, 2, 4))


def _intervals(editor: Editor, output: str, calibrated: Calibrated, tolerance: float) -> None:
    """`Widener`, and `Interval`'s open ends."""
    widen, factors = calibrated.widen, calibrated.factors
    lower, point, upper = (
        editor.add("Gather", output, places, axis=1) for places in calibrated.layout.quantiles
    )
    sides = [editor.add("Max", editor.add("Sub", *pair), FLOOR) for pair in ((point, lower), (upper, point))]
    if widen.scaling == "multiplicative":
        sides = [editor.add("Mul", side, widen.lam) for side in sides]
    else:
        sides = [editor.add("Relu", editor.add("Add", side, widen.lam)) for side in sides]
    padding = editor.add("Mul", editor.add("Add", *sides), tolerance)
    editor.add("Identity", point, out="point")
    for i, (name, move, passes) in enumerate(
        (("lower", "Sub", "LessOrEqual"), ("upper", "Add", "GreaterOrEqual"))
    ):
        limits, known = (widen.least, widen.most)[i], np.array([factor.span[i] for factor in factors])
        end = editor.add(move, point, editor.add("Add", sides[i], padding))
        end = editor.add("Min", editor.add("Max", end, widen.least), widen.most)
        editor.add("Where", widen.free[i], limits, end, out=name)
        can_open = np.array([(factor.least, factor.most)[i] != factor.span[i] for factor in factors])
        editor.add("And", editor.add(passes, name, known), can_open, out=f"{name}_open")


def _domain(editor: Editor, output: str, calibrated: Calibrated) -> None:
    """A graph cannot raise an error, so an output that is not finite is out of domain."""
    quantiles = editor.add("Gather", output, calibrated.layout.quantiles.ravel(), axis=1)
    size = editor.add("ReduceSum", editor.add("Abs", quantiles), [1], keepdims=0)
    passed = editor.add("Less", size, float(np.finfo(np.float32).max))
    if (detector := calibrated.detector) is not None:
        places = calibrated.layout.summary
        summary = editor.add("Slice", output, [places.start], [places.stop], [1])
        white = editor.add("MatMul", editor.add("Sub", summary, detector.mean), detector.whitening)
        score = editor.add("Sqrt", editor.add("ReduceSum", editor.add("Mul", white, white), [1], keepdims=0))
        editor.add("And", passed, editor.add("LessOrEqual", score, float(detector.limit)))
    editor.rename_last("in_domain")


def frozen_graph(
    encoder: onnx.ModelProto,
    rules: Preprocessing,
    calibrated: Calibrated,
    height: int,
    width: int,
    tolerance: float,
) -> onnx.ModelProto:
    """uint8 RGB [batch, height, width, 3] -> `ENDS` and `FLAGS`. Each end is padded by `tolerance` of the width."""
    encoder = onnx.compose.add_prefix(encoder, "encoder/")
    editor, count = Editor(encoder, "frozen"), len(calibrated.factors)
    # TensorRT takes uint8 only straight into a Cast. The encoder's own Cast then receives floats.
    x = editor.add("Cast", IMAGE, to=TensorProto.FLOAT)
    if (height, width) != rules.shape[:2]:
        x = _resized(editor, x, rules, height, width)
    if rules.mask:
        editor.add("Pad", x, [0, 0, 0, 0, 0, 0, 0, 1])  # no pixel is missing
    editor.rename_last(f"encoder/{INPUT}")
    editor.keep(encoder.graph.node)
    _intervals(editor, f"encoder/{OUTPUT}", calibrated, tolerance)
    _domain(editor, f"encoder/{OUTPUT}", calibrated)
    outputs = dict.fromkeys(ENDS, (TensorProto.FLOAT, ["batch", count]))
    outputs |= {name: (TensorProto.BOOL, ["batch", *[count] * (name != "in_domain")]) for name in FLAGS}
    return editor.finish({IMAGE: (TensorProto.UINT8, ["batch", height, width, 3])}, outputs)


def packed(frozen: onnx.ModelProto) -> onnx.ModelProto:
    """The same nodes with the one input and one output that a backend runs: [batch, 3K + 1], as in the probes."""
    editor, image = Editor(frozen, "packed"), frozen.graph.input[0].type.tensor_type
    cast, *rest = frozen.graph.node
    editor.add("Cast", INPUT, to=TensorProto.FLOAT, out=cast.output[0])
    editor.keep(rest)
    in_domain = editor.add("Unsqueeze", editor.add("Cast", "in_domain", to=TensorProto.FLOAT), [1])
    editor.add("Concat", *ENDS, in_domain, axis=1, out=OUTPUT)
    count = frozen.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    shape = [axis.dim_param or axis.dim_value for axis in image.shape.dim]
    return editor.finish(
        {INPUT: (TensorProto.UINT8, shape)}, {OUTPUT: (TensorProto.FLOAT, ["batch", 3 * count + 1])}
    )
