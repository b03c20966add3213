"""The backbone that is trained from scratch: a ResNet (He et al. 2016) of any width."""

from torch import Tensor, nn
from torch.nn import functional as F

from .spec import EncoderSpec

_BLOCKS = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)


class Block(nn.Module):
    """A residual block. Names follow the usual ResNet files, so ImageNet weights load by name."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = width * 4 if bottleneck else width
        convs = (
            [_conv(inputs, width, 1), _conv(width, width, 3, stride), _conv(width, self.outputs, 1)]
            if bottleneck
            else [_conv(inputs, width, 3, stride), _conv(width, width, 3)]
        )
        self.depth = len(convs)
        for i, conv in enumerate(convs, 1):
            self.add_module(f"conv{i}", conv)
            self.add_module(f"bn{i}", nn.BatchNorm2d(conv.out_channels))
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(
                _conv(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs)
            )

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for i in range(1, self.depth + 1):
            y = self.get_submodule(f"bn{i}")(self.get_submodule(f"conv{i}")(y))
            y = F.relu(y + self.downsample(x) if i == self.depth else y)
        return y


class ResNet(nn.Module):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        inputs = 3 + spec.mask
        width = spec.widths[0]
        patch = spec.stem == "patch"
        self.conv1 = nn.Conv2d(inputs, width, 4, 4, bias=False) if patch else _conv(inputs, width, 7, 2)
        self.bn1 = nn.BatchNorm2d(width)
        self.pool = nn.Identity() if patch else nn.MaxPool2d(3, 2, 1)
        self.outputs = width
        for stage, (count, width) in enumerate(zip(_BLOCKS[spec.depth], spec.widths, strict=True)):
            blocks = nn.Sequential()
            for i in range(count):
                block = Block(self.outputs, width, 2 if stage and not i else 1, spec.depth == 50)
                blocks.append(block)
                self.outputs = block.outputs
            self.add_module(f"layer{stage + 1}", blocks)

    @property
    def first(self) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
        return self.conv1, self.bn1

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The second stage's output, and the last one's."""
        stages = [self.pool(F.relu(self.bn1(self.conv1(x))))]
        for stage in range(1, 5):
            stages.append(self.get_submodule(f"layer{stage}")(stages[-1]))
        return stages[2], stages[4]
