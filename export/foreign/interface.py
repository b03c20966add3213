"""What a user's model takes and gives. Whatever its shapes leave open must be settled by an option."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray

from ...runtime.errors import InputError
from ...runtime.inputs.frames import Pixels

PIXELS: dict[str, tuple[Sequence[float], Sequence[float]]] = {
    "0-1": ([0], [255]),
    "0-255": ([0], [1]),
    "imagenet": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
    "-1-1": ([127.5], [127.5]),
}
"""What is subtracted from red, green and blue bytes, and what they are then divided by."""
MAX_SIDE = 2048
_LUMA = [[0.299], [0.587], [0.114]]  # ITU-R BT.601, as in Pillow, OpenCV and torchvision


def _shape(value: onnx.ValueInfoProto) -> list[int]:
    return [max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim]


@dataclass(frozen=True)
class ImageInput:
    """A model's input of `channels` 3 or 1. `batch` is 0 if it takes any number of pictures."""

    name: str
    batch: int
    height: int
    width: int
    channels: int
    channels_first: bool
    dtype: np.dtype

    @staticmethod
    def of(model: onnx.ModelProto, layout: str | None, size: tuple[int, int] | None) -> "ImageInput":
        """`size` is (width, height)."""
        value = model.graph.input[0]
        shape = _shape(value)
        shown = f"the model's input {value.name!r} is [{', '.join(str(length or '?') for length in shape)}]"
        if layout not in (None, "nchw", "nhwc"):
            raise InputError(f"unknown layout {layout!r}: use nchw or nhwc")
        if len(shape) != 4:
            raise InputError(f"{shown}: export it to take a batch of pictures, [n, C, H, W] or [n, H, W, C]")
        counts = {"nchw": shape[1], "nhwc": shape[3]}
        fitting = [name for name in counts if layout in (None, name) and counts[name] in (1, 3)]
        fitting = fitting or [name for name in counts if layout in (None, name) and counts[name] == 0]
        if len(fitting) > 1:
            raise InputError(f"{shown}, so its channels could be first or last: give --layout nchw or nhwc")
        if not fitting:
            raise InputError(f"{shown}, which as {layout or 'nchw or nhwc'} has neither 3 channels nor 1")
        first = fitting == ["nchw"]
        height, width = shape[2:] if first else shape[1:3]
        if size is None and not (height and width):
            raise InputError(f"{shown}: give the size that it was trained on, as --size WIDTHxHEIGHT")
        if size is not None and (width not in (0, size[0]) or height not in (0, size[1])):
            raise InputError(f"{shown}, which is not {size[0]}x{size[1]}: leave out --size")
        width, height = size or (width, height)
        if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE:
            raise InputError(
                f"an input of {width}x{height} is outside the limits of 1 to {MAX_SIDE} px a side"
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        return ImageInput(value.name, shape[0], height, width, counts[fitting[0]] or 3, first, dtype)

    @property
    def shape(self) -> tuple[int, int, int]:
        sides = self.height, self.width
        return (self.channels, *sides) if self.channels_first else (*sides, self.channels)


@dataclass(frozen=True)
class SecondInput:
    """The numbers that a model takes beside its image: [n, `count`], or [n] if it is `flat`."""

    name: str
    count: int
    flat: bool
    dtype: np.dtype

    @staticmethod
    def of(model: onnx.ModelProto, names: Sequence[str]) -> "SecondInput | None":
        """`names` are the columns that the user says it takes. None for a model that takes only an image."""
        if len(model.graph.input) == 1:
            return None
        value = model.graph.input[1]
        shape = _shape(value)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if len(shape) not in (1, 2) or dtype.kind not in "biuf":
            raise InputError(
                f"the model's second input {value.name!r} must be numbers for each picture, as [n] or [n, S]"
            )
        count = 1 if len(shape) == 1 else shape[1] or max(len(names), 1)
        if count != len(names):
            raise InputError(
                f"the model's second input {value.name!r} takes {count} for each picture, and --input names "
                f"{len(names)}: give one --input NAME for each, a column of truth.csv, in the model's order"
            )
        return SecondInput(value.name, count, len(shape) == 1, dtype)

    def apply(self, inputs: NDArray[np.float32]) -> NDArray[np.generic]:
        """From a bundle's side inputs [n, S], in which a box's come first."""
        values = inputs[:, -self.count :].astype(self.dtype)
        return values[:, 0] if self.flat else values


@dataclass(frozen=True)
class Normalisation:
    """The model reads `(rgb @ mixing - centre) / scale`, where `mixing` is [3, C] and the others [C]."""

    mixing: NDArray[np.float64]
    centre: NDArray[np.float64]
    scale: NDArray[np.float64]

    @staticmethod
    def of(
        image: ImageInput,
        pixels: str | None,
        order: str,
        mean: Sequence[float] = (0,),
        std: Sequence[float] = (1,),
    ) -> "Normalisation":
        """`mean` and `std` apply after `pixels`, and are in the model's channel `order`."""
        pixels = "0-255" if pixels is None and image.dtype.kind != "f" else pixels
        if pixels not in PIXELS:
            raise InputError(
                f"say how the model's pixels were scaled in training: --pixels {', '.join(PIXELS)}"
            )
        if order not in ("rgb", "bgr"):
            raise InputError(f"unknown channel order {order!r}: use rgb or bgr")
        if {len(mean), len(std)} - {1, image.channels} or not (
            np.isfinite([*mean, *std]).all() and min(std) > 0
        ):
            raise InputError(
                f"--mean and --std take one number or one for each of {image.channels} channels, with std over 0"
            )
        if image.channels == 1 and pixels == "imagenet":
            raise InputError(
                "the model takes grey, and imagenet is for colour: give --pixels 0-1 with --mean and --std"
            )
        picked = slice(None, None, -1 if order == "bgr" else 1)
        centre, scale = (np.full(image.channels, part, float)[picked] for part in PIXELS[pixels])
        mixing = np.array(_LUMA) if image.channels == 1 else np.eye(3)[:, picked]
        found = Normalisation(mixing, centre + scale * mean, scale * std)
        if image.dtype.kind != "f" and (
            found.centre.any() or (found.scale != 1).any() or image.dtype == np.int8
        ):
            raise InputError(
                f"the model takes {image.dtype}, which must hold the bytes as they are: give --pixels 0-255"
            )
        return found

    def apply(self, frames: Pixels, image: ImageInput) -> NDArray[np.generic]:
        """Frames [n, H, W, 3] as the user's own code would hand them to the model."""
        values = frames @ self.mixing
        values = (values.round() - self.centre) / self.scale  # grey pictures are bytes too
        return np.ascontiguousarray(
            values.transpose(0, 3, 1, 2) if image.channels_first else values, image.dtype
        )


def _column(reference: str, widths: Mapping[str, int], listed: str) -> int:
    """The place of NAME, NAME:INDEX or INDEX among all the outputs' values. TensorFlow's own names end in :0."""
    name = reference
    index = "0" if widths.get(reference) == 1 else ""
    if reference not in widths:
        name, _, index = reference.rpartition(":")
        name = name or (next(iter(widths)) if len(widths) == 1 else "")
    if not (index.isdecimal() and int(index) < widths.get(name, 0)):
        raise InputError(
            f"--output {reference!r} is not one of the model's values, as NAME or NAME:INDEX. It gives {listed}"
        )
    return sum(list(widths.values())[: list(widths).index(name)]) + int(index)


def choose_columns(
    widths: Mapping[str, int], factors: Sequence[str], outputs: Sequence[str]
) -> list[list[int]]:
    """For each factor, the places of its point; of its lower and upper quantiles; or of all three, in rising order.

    `widths` has the number of values for one picture in each of the model's outputs.
    """
    listed = ", ".join(f"{name} [n, {width}]" for name, width in widths.items())
    count = len(factors)
    named = {name.casefold(): name for name in widths}
    if not outputs:
        ends = [named[end] for end in ("lower", "point", "upper") if widths.get(named.get(end, "")) == count]
        if all(widths.get(named.get(factor.casefold(), "")) == 1 for factor in factors) and len(ends) < 2:
            outputs = [named[factor.casefold()] for factor in factors]
        elif {"lower", "upper"} <= {end.casefold() for end in ends} and len(ends) == len(widths):
            outputs = [",".join(f"{end}:{i}" for end in ends) for i in range(count)]
        elif list(widths.values()) == [count]:
            return [[i] for i in range(count)]
    if len(outputs) != count:
        raise InputError(
            f"the model gives {listed}. Say which is which with one --output for each --factor, in order: "
            "POINT, LOWER,UPPER or LOWER,POINT,UPPER, each as NAME or NAME:INDEX"
        )
    columns = [[_column(part.strip(), widths, listed) for part in output.split(",")] for output in outputs]
    if max(map(len, columns)) > 3:
        raise InputError("an --output is POINT, LOWER,UPPER or LOWER,POINT,UPPER")
    return columns
