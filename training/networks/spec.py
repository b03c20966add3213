"""An encoder's architecture, from which it is rebuilt without the network or the data."""

import math
from dataclasses import dataclass

from ...runtime.bundle.factors import BOX, SideInput

STRIDE = 32
SUMMARY_CHANNELS = 128
"""The most that one stage of a pretrained backbone adds to the summary, whose cost per frame is quadratic."""


@dataclass(frozen=True)
class EncoderSpec:
    """The encoder estimates `style_dim` styles, and then each factor that is no style. `channels` are
    the factors' places among those. `mask` adds a fourth input channel, and `labels` says that the
    factors are a user's, whose distribution may be of any shape.

    `backbone` names one of timm's architectures, whose last four stages have these `widths`. Without it
    the backbone is a ResNet. Its `resnet` stem is the usual 7x7 convolution and pooling, and `patch` is
    one 4x4 convolution.

    `inputs` has each side input's name, and its least and greatest value in training. `logs` says which
    factors are estimated as logarithms. With a `style_branch`, the styles have features of their own.
    """

    width: int
    height: int
    style_dim: int
    channels: tuple[int, ...]
    depth: int = 18
    widths: tuple[int, ...] = (64, 128, 256, 512)
    stem: str = "resnet"
    features: int = 512
    mask: bool = False
    labels: bool = False
    backbone: str | None = None
    inputs: tuple[tuple[str, float, float], ...] = ()
    logs: tuple[bool, ...] = ()
    style_branch: bool = False

    @property
    def outputs(self) -> int:
        return max(self.style_dim, max(self.channels) + 1)

    @property
    def cells(self) -> int:
        """Of the last feature map. The patch stem drops what is left over after whole patches."""
        sides = (side // 4 * 4 if self.stem == "patch" else side for side in (self.width, self.height))
        return math.prod(-(-side // STRIDE) for side in sides)

    @property
    def side_inputs(self) -> tuple[SideInput, ...]:
        return tuple(SideInput(name=name, span=(low, high)) for name, low, high in self.inputs)

    @property
    def reads_boxes(self) -> bool:
        return tuple(name for name, _, _ in self.inputs[: len(BOX)]) == BOX

    @property
    def maps(self) -> tuple[int, int]:
        """The channels of the backbone's second stage, and of its last."""
        expansion = 4 if self.depth == 50 and self.backbone is None else 1
        return self.widths[1] * expansion, self.widths[3] * expansion

    @property
    def summary(self) -> int:
        pooled = sum(min(count, SUMMARY_CHANNELS) for count in self.maps) if self.backbone else self.maps[0]
        return pooled + self.reads_boxes
