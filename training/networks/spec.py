"""An encoder's architecture, from which it is rebuilt without the network or the data."""

import math
from dataclasses import dataclass

from ...runtime.bundle.factors import BOX, SideInput

STRIDE = 32
_SUMMARISED = 64, 128  # of a pretrained backbone's two maps: the domain check's cost is in their square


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
    With `halves`, the summary has the top and the bottom of the second stage apart.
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
    halves: bool = False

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
    def summarised(self) -> tuple[int, int]:
        """How many channels of each of those maps the summary has."""
        middle, last = self.maps
        if self.backbone is None:
            return middle, 0
        return min(middle, _SUMMARISED[0]), min(last, _SUMMARISED[1])

    @property
    def summary(self) -> int:
        middle, last = self.summarised
        return (2 * middle if self.halves else middle) + last + (1 if self.reads_boxes else 0)
