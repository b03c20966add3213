"""Sums over blocks of a frame's bytes. They are most of a resize's work, and each engine has its own quick nodes."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from ..editing import Editor

Target = Literal["onnxruntime", "openvino", "portable"]
"""Whom the nodes suit. Either CPU engine runs them all, and TensorRT builds only the portable ones."""

_LANES = 16
"""How many sums a vector holds. A product for many more would mostly multiply by zero."""


def _adding(across: int, channels: int, group: int) -> NDArray[np.int8]:
    """[group * across * channels, group * channels]: adds up each of `group` runs of `across` pixels."""
    return np.kron(np.eye(group), np.tile(np.eye(channels), (across, 1))).astype(np.int8)


def _by_product(editor: Editor, x: str, rows: int, down: int, groups: int, adding: NDArray[np.int8]) -> str:
    """ONNX Runtime multiplies bytes as they are. The transpose puts each block's rows end to end."""
    x = editor.add("Reshape", x, [-1, down, groups, len(adding)])
    x = editor.add("Transpose", x, perm=[0, 2, 1, 3])
    x = editor.add("Reshape", x, [-1, down * len(adding)])
    x = editor.add("MatMulInteger", x, np.tile(adding, (down, 1)))
    return editor.add("Cast", x, to=TensorProto.FLOAT)


def _by_convolution(
    editor: Editor, x: str, rows: int, down: int, groups: int, adding: NDArray[np.int8]
) -> str:
    """A group's bytes are one pixel's channels. OpenVINO drops all but the convolution, which it runs on bytes."""
    x = editor.add("Reshape", x, [-1, rows * down, groups, len(adding)])
    x = editor.add("Cast", x, to=TensorProto.FLOAT)
    x = editor.add("QuantizeLinear", x, 1.0, np.uint8(0))
    x = editor.add("DequantizeLinear", x, 1.0, np.uint8(0))
    x = editor.add("Transpose", x, perm=[0, 3, 1, 2])
    kernel = np.tile(adding.T[..., None, None], (down, 1))
    x = editor.add("Conv", x, editor.add("DequantizeLinear", kernel, 1.0, np.int8(0)), strides=[down, 1])
    return editor.add("Transpose", x, perm=[0, 2, 3, 1])


def block_sums(
    editor: Editor,
    target: Target,
    x: str,
    shape: tuple[int, int, int],
    corner: tuple[int, int],
    block: tuple[int, int],
    counts: tuple[int, int],
) -> tuple[str, int]:
    """Of frames [n, rows, columns * channels] of `shape`: `counts` blocks, down and across, from a `corner`.

    Returns float32 [n, counts[0], columns * channels] and its columns, which may run on past counts[1].
    A portable block is one column wide, and its frames are floats already.
    """
    _, width, channels = shape
    top, left = corner
    down, across = block
    rows, columns = counts
    in_bytes = target != "portable" and block != (1, 1)
    group = 1
    if in_bytes:
        most = _LANES * (1 if across > 1 else 3) // channels
        group = max(n for n in range(1, most + 1) if left + (columns + -columns % n) * across <= width)
        columns += -columns % group
    ends = [top + rows * down, (left + columns * across) * channels]
    x = editor.add("Slice", x, [top, left * channels], ends, [1, 2])
    if in_bytes:
        adder = _by_product if target == "onnxruntime" else _by_convolution
        x = adder(editor, x, rows, down, columns // group, _adding(across, channels, group))
    else:
        x = editor.add("Cast", x, to=TensorProto.FLOAT)
        if down > 1:
            x = editor.add("Reshape", x, [-1, rows, down, columns * channels])
            x = editor.add("ReduceSum", x, [2], keepdims=0)
    return editor.add("Reshape", x, [-1, rows, columns * channels]), columns
