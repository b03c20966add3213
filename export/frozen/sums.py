"""Sums over blocks of a frame's bytes. They are most of a resize's work, and each engine has its own quick nodes."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from ..editing import Editor

Target = Literal["onnxruntime", "openvino", "portable"]
"""Whom the nodes suit. Either CPU engine runs them all, and TensorRT builds only the portable ones."""

_LANES = 16
"""How many sums a vector holds. A product for many more would mostly multiply by zero."""
_LEAST_PIECE = 120
"""Gathering fewer bytes at a time is slower than slicing."""


@dataclass(frozen=True)
class Blocks:
    """`rows` by `columns` blocks of `down` by `across` pixels, from (`top`, `left`) of a plane `width` wide."""

    width: int
    channels: int
    top: int
    left: int
    rows: int
    columns: int
    down: int
    across: int

    def padded(self, group: int) -> int:
        """The columns, made up to whole groups."""
        return self.columns + -self.columns % group

    @property
    def group(self) -> int:
        """How many neighbouring blocks one product adds up: as many as fill a vector and stay in the plane."""
        sizes = range(1, _LANES // self.channels + 1)
        return max(n for n in sizes if self.left + self.padded(n) * self.across <= self.width)

    def adding(self) -> NDArray[np.int8]:
        """[group * across * channels, group * channels]: adds up one row of each block in a group."""
        return np.kron(np.eye(self.group), np.tile(np.eye(self.channels), (self.across, 1))).astype(np.int8)


def _cropped(editor: Editor, target: Target, x: str, blocks: Blocks, columns: int) -> str:
    bottom = blocks.top + blocks.rows * blocks.down
    pitch = blocks.width * blocks.channels
    start = blocks.left * blocks.channels
    end = start + columns * blocks.across * blocks.channels
    piece = math.gcd(pitch, start, end)
    if target != "onnxruntime" or piece < _LEAST_PIECE:
        return editor.add("Slice", x, [blocks.top, start], [bottom, end], [1, 2])
    # ONNX Runtime slices on one thread, and gathers on all.
    places = np.add.outer(np.arange(blocks.top, bottom) * pitch, np.arange(start, end, piece)) // piece
    return editor.add("Gather", editor.add("Reshape", x, [0, -1, piece]), places.astype(np.int32), axis=1)


def _quantised(editor: Editor, x: str) -> str:
    """Bytes as an int8 layer's input. Engines drop these nodes, but OpenVINO multiplies bytes only after them."""
    for kind in ("DequantizeLinear", "QuantizeLinear", "DequantizeLinear"):
        x = editor.add(kind, x, 1.0, np.uint8(0))
    return x


def _weights(editor: Editor, values: NDArray[np.int8]) -> str:
    return editor.add("DequantizeLinear", values, 1.0, np.int8(0))


def _by_product(editor: Editor, x: str, blocks: Blocks, columns: int) -> str:
    if blocks.across == 1:
        x = editor.add("Reshape", x, [-1, blocks.down, columns * blocks.channels])
        x = editor.add("MatMulInteger", np.ones((1, blocks.down), np.uint8), x)
        return editor.add("Cast", x, to=TensorProto.FLOAT)
    adding = blocks.adding()
    x = editor.add("Reshape", x, [-1, blocks.down, columns // blocks.group, len(adding)])
    x = editor.add("Transpose", x, perm=[0, 2, 1, 3])  # each group's rows, end to end
    x = editor.add("Reshape", x, [-1, blocks.down * len(adding)])
    return editor.add("MatMul", _quantised(editor, x), _weights(editor, np.tile(adding, (blocks.down, 1))))


def _by_convolution(editor: Editor, x: str, blocks: Blocks, columns: int) -> str:
    """A group's bytes are one pixel's channels. OpenVINO works channels last, so neither transpose is run."""
    adding = blocks.adding()
    x = editor.add("Reshape", x, [-1, blocks.rows * blocks.down, columns // blocks.group, len(adding)])
    x = editor.add("Transpose", _quantised(editor, x), perm=[0, 3, 1, 2])
    kernel = _weights(editor, np.tile(adding.T[..., None, None], (blocks.down, 1)))
    return editor.add("Transpose", editor.add("Conv", x, kernel, strides=[blocks.down, 1]), perm=[0, 2, 3, 1])


def _in_floats(editor: Editor, x: str, blocks: Blocks, columns: int) -> str:
    """For blocks that are one column wide."""
    x = editor.add("Cast", x, to=TensorProto.FLOAT)
    if blocks.down == 1:
        return x
    x = editor.add("Reshape", x, [-1, blocks.down, columns * blocks.channels])
    return editor.add("ReduceSum", x, [1], keepdims=0)


def block_sums(editor: Editor, target: Target, x: str, blocks: Blocks) -> tuple[str, int]:
    """Frames [n, lines, width * channels] -> float32 [n, rows, columns * channels], and its number of columns.

    There may be more than were asked for, at the end. Portable blocks must be one column wide.
    """
    if target == "portable" or blocks.down == blocks.across == 1:
        adder = _in_floats
        columns = blocks.columns
    else:
        adder = _by_product if target == "onnxruntime" else _by_convolution
        columns = blocks.padded(blocks.group)
    x = adder(editor, _cropped(editor, target, x, blocks, columns), blocks, columns)
    return editor.add("Reshape", x, [-1, blocks.rows, columns * blocks.channels]), columns
