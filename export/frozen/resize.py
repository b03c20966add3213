"""The runtime's resize and colour conversion as ONNX nodes, in the order that makes each pixel round the same way.

Engines are slow along a short last axis. So once its rows are resized, a plane is transposed to
[n, columns, channels * rows], and stays so until the colours are done.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from ...runtime.bundle.manifest import Preprocessing
from ...runtime.inputs.frames import fit_box
from ...runtime.inputs.layouts import Layout, Picture, Plane, buffer_shape, describe, is_yuv
from ...runtime.inputs.resize import Box, Taps, taps
from ..editing import Editor, Operand
from .sums import Blocks, Target, block_sums

_BEYOND_ANY_COLOUR = 1e9


@dataclass(frozen=True)
class Camera:
    """The frames that a frozen file takes, and whether a detector's boxes come with each."""

    width: int
    height: int
    layout: Layout = "rgb"
    boxes: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return buffer_shape(self.layout, self.width, self.height)

    @property
    def picture(self) -> Picture:
        return describe(self.layout, self.shape)

    def needs_resize(self, rules: Preprocessing) -> bool:
        """Whether the encoder cannot take its frames as they are."""
        return self != Camera(rules.width, rules.height)


def first_row(plane: Plane) -> int:
    """Where a plane starts among its `plane_rows`."""
    return plane.start // (plane.shape[1] * plane.shape[2])


@dataclass(frozen=True)
class Resizer:
    """Adds the steps that whole frames and boxes share to an `editor`.

    Unless it is `exact`, additions come in the quickest order, which moves a few pixels in a frame by one level.
    """

    editor: Editor
    target: Target
    rules: Preprocessing
    exact: bool

    def product(self, x: str, factors: Operand) -> str:
        """Rounded before it is added to. A compiler would otherwise fuse the two, and round once."""
        x = self.editor.add("Mul", x, factors)
        if self.exact and self.target != "onnxruntime":
            return self.editor.add("Min", x, _BEYOND_ANY_COLOUR)
        return x

    def mixed(self, sums: Sequence[str], shares: Sequence[Operand]) -> str:
        """The sums of the blocks before and after each output, times their `shares`."""
        before, after = map(self.product, sums, shares)
        return self.editor.add("Add", before, after)

    def interpolated(self, x: str, blocks: Sequence[Operand], shares: Sequence[Operand]) -> str:
        """[n, blocks, length] -> [n, size, length], from two `blocks` [size] and two `shares` [size, 1]."""
        return self.mixed([self.editor.add("Gather", x, places, axis=1) for places in blocks], shares)

    def transposed(self, x: str, rows: int) -> str:
        """[n, rows, length] -> [n, length, rows]. OpenVINO is quick only if this looks like NHWC to NCHW."""
        x = self.editor.add("Transpose", self.editor.add("Reshape", x, [0, rows, 1, -1]), perm=[0, 3, 1, 2])
        return self.editor.add("Reshape", x, [0, -1, rows])

    def added(self, x: str) -> str:
        """[n, blocks, block, length] -> [n, blocks, length]. These are no longer whole numbers, so order matters."""
        if self.exact and self.target == "onnxruntime":  # whose ReduceSum does not go from left to right
            return self.editor.add("Gather", self.editor.add("CumSum", x, 2), -1, axis=2)
        return self.editor.add("ReduceSum", x, [2], keepdims=0)

    def plane_rows(self, image: str, plane: Plane) -> str:
        """All of `image` as [n, rows, bytes], in rows as long as a plane's own."""
        return self.editor.add("Reshape", image, [0, -1, plane.shape[1] * plane.shape[2]])

    def _rgb(self, planes: Sequence[str], camera: Camera) -> str:
        """Resized planes [n, width, channels, height] -> [n, width, 3, height]."""
        add = self.editor.add
        picture = camera.picture
        if camera.layout == "rgb":
            return planes[0]
        if not is_yuv(camera.layout):
            return add("Gather", planes[0], picture.planes[0].colours.argmax(0), axis=2)
        total: Operand = picture.offset[:, None]
        for samples, plane in zip(planes, picture.planes, strict=True):
            for channel in np.flatnonzero(plane.colours.any(1)):
                sample = add("Gather", samples, [channel], axis=2)
                total = add("Add", total, self.product(sample, plane.colours[channel, :, None]))
        return add("Clip", total, 0.0, 255.0)

    def encoder_frames(self, planes: Sequence[str], camera: Camera) -> str:
        """Resized planes [n, width, channels * height] -> the encoder's frames. Portable ones are floats."""
        add = self.editor.add
        height, width, channels = self.rules.shape
        x = self._rgb([add("Reshape", plane, [0, width, -1, height]) for plane in planes], camera)
        x = add("Round", x)
        if self.target != "portable":
            x = add("Cast", x, to=TensorProto.UINT8)
        if self.rules.mask:
            x = add("Pad", x, [0, 0, 0, 0, 0, 0, 1, 0])  # no pixel is missing
        x = self.transposed(add("Reshape", x, [0, -1, height]), width * channels)
        return add("Reshape", x, [0, height, width, channels])


def _order_is_free(down: Taps, across: Taps) -> bool:
    """Whether interpolating rows and adding columns are both exact in float32, as from 1080 pixels to 128."""
    steps = np.float64(2 ** (24 - (255 * across.block).bit_length())) * down.shares
    return bool(np.all(steps == np.rint(steps)))


def _resized_plane(resizer: Resizer, image: str, plane: Plane, box: Box) -> str:
    add = resizer.editor.add
    rules = resizer.rules
    rows, columns = (slice(s.start // n, s.stop // n) for s, n in zip(box, plane.step, strict=True))
    down = taps(rows.stop - rows.start, rules.height)
    across = taps(columns.stop - columns.start, rules.width)
    columns_first = resizer.target != "portable" and (not resizer.exact or _order_is_free(down, across))
    early = across.block if columns_first else 1
    late = across.block // early

    blocks = Blocks(
        width=plane.shape[1],
        channels=plane.shape[2],
        top=first_row(plane) + rows.start + down.start,
        left=columns.start + across.start,
        rows=down.blocks,
        columns=across.blocks * late,
        down=down.block,
        across=early,
    )
    x, kept = block_sums(resizer.editor, resizer.target, resizer.plane_rows(image, plane), blocks)
    x = resizer.interpolated(x, (down.before, down.after), list(down.shares[..., None]))
    x = add("Reshape", resizer.transposed(x, rules.height), [0, kept, -1])
    if late > 1 and resizer.target == "openvino":
        x = add("Slice", x, [0], [late * across.blocks], [1])
        x = resizer.added(add("Reshape", x, [0, across.blocks, late, -1]))
    elif late > 1:  # from left to right, on any engine
        starts = late * np.arange(across.blocks)
        x, *rest = (add("Gather", x, starts + column, axis=1) for column in range(late))
        for column in rest:
            x = add("Add", x, column)
    return resizer.interpolated(x, (across.before, across.after), list(across.shares[..., None]))


def whole_frames(resizer: Resizer, image: str, camera: Camera) -> str:
    """The encoder's frames for the camera's."""
    rules = resizer.rules
    picture = camera.picture
    if not camera.needs_resize(rules):
        x = resizer.editor.add("Cast", image, to=TensorProto.FLOAT)
        return resizer.editor.add("Pad", x, [0, 0, 0, 0, 0, 0, 0, 1]) if rules.mask else x
    box = fit_box(rules, camera.height, camera.width, step=picture.step)
    planes = [_resized_plane(resizer, image, plane, box) for plane in picture.planes]
    return resizer.encoder_frames(planes, camera)
