"""Backbones that start from pretrained weights: timm's convolutional networks, and standard ResNet files."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.errors import CheckpointError, InputError
from ..checkpoints.weights import read_weights
from ..config import IMAGENET
from .folding import fold_batch_norms
from .hub import download, pretrained
from .resnet import ResNet
from .spec import STRIDE, EncoderSpec

_RESNETS = {18: "timm/resnet18.a1_in1k", 34: "timm/resnet34.a1_in1k", 50: "timm/resnet50.a1_in1k"}
_MEAN = (0.485, 0.456, 0.406)
_DEVIATION = (0.229, 0.224, 0.225)


class _DepthwiseConv(nn.Conv2d):
    """Stays out of autocast on a CPU, where its gradient in bf16 takes up to 50 times as long as in fp32."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float()).to(input.dtype)


class TimmBackbone(nn.Module):
    """One of timm's architectures, with random weights.

    A mobile network ends by widening its last map for a classifier. That costs time and adds nothing to
    what the encoder's head can read, so it is left out.
    """

    def __init__(self, architecture: str, mask: bool) -> None:
        import timm

        super().__init__()
        self.body: Any = timm.create_model(architecture, features_only=True, in_chans=3 + mask)
        stages = getattr(self.body, "blocks", None)
        if isinstance(stages, nn.Sequential):
            convs = [layer for layer in stages[-1].modules() if isinstance(layer, nn.Conv2d)]
            if [conv.kernel_size for conv in convs] == [(1, 1)]:
                stages[-1] = nn.Identity()
        for layer in self.body.modules():
            if type(layer) is nn.Conv2d and layer.groups == layer.in_channels:
                layer.__class__ = _DepthwiseConv

    @property
    def first(self) -> tuple[Any, Any]:
        """The first two layers: a convolution and its batch norm, in a network that suits."""
        layers = (layer for layer in self.body.modules() if list(layer.parameters(recurse=False)))
        return next(layers), next(layers)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The maps at strides 8 and 32."""
        maps = self.body(x)
        return maps[-3], maps[-1]


@torch.no_grad()
def _load_for_pixels(
    backbone: TimmBackbone | ResNet,
    state: dict[str, Tensor],
    mean: Sequence[float],
    deviation: Sequence[float],
) -> None:
    """Load the weights of a network that reads normalised RGB. The encoder reads raw pixels, so the
    normalisation moves into the first two layers, and a mask's channel starts at zero."""
    conv, norm = backbone.first
    name = next(name for name, weight in backbone.named_parameters() if weight is conv.weight)
    kernel = state[name] / torch.tensor(deviation)[:, None, None]
    blank = torch.zeros_like(kernel[:, : conv.in_channels - 3])
    state = state | {name: torch.cat([kernel, blank], 1)}
    wanted = [key for key in backbone.state_dict() if not key.endswith("num_batches_tracked")]
    backbone.load_state_dict({key: state[key] for key in wanted}, strict=False)
    assert norm.running_mean is not None and norm.running_var is not None
    norm.running_mean.add_((kernel * torch.tensor(mean)[:, None, None]).sum((1, 2, 3))).mul_(255)
    norm.running_var.add_(norm.eps).mul_(255**2)


@torch.no_grad()
def _stage_widths(backbone: TimmBackbone, spec: EncoderSpec) -> tuple[int, ...]:
    """Raises ValueError for a network that could not be trained on raw pixels, or exported."""
    conv, norm = backbone.first
    if not (isinstance(conv, nn.Conv2d) and conv.bias is None and isinstance(norm, nn.BatchNorm2d)):
        raise ValueError("it does not start with a convolution and a batch norm")
    pixels = 255 * torch.rand(1, 3 + spec.mask, spec.height, spec.width)
    maps = backbone.eval().body(pixels)
    if len(maps) < 4 or maps[-1].shape[2:] != (-(-spec.height // STRIDE), -(-spec.width // STRIDE)):
        raise ValueError("its stages do not halve the picture five times")
    folded = copy.deepcopy(backbone)
    fold_batch_norms(folded)
    if (folded(pixels)[1] - maps[-1]).norm() > 0.01 * maps[-1].norm():
        raise ValueError("its batch norms do not follow its convolutions")
    return tuple(each.shape[1] for each in maps[-4:])


def timm_backbone(name: str, spec: EncoderSpec) -> tuple[TimmBackbone, EncoderSpec]:
    """A pretrained backbone, and `spec` with its architecture."""
    source = pretrained(name)
    described = source.pretrained_cfg
    architecture = described["architecture"]
    try:
        backbone = TimmBackbone(architecture, spec.mask)
        widths = _stage_widths(backbone, spec)
        # Some feature extractors flatten their source's nested names with underscores.
        flat = {key.replace(".", "_"): tensor for key, tensor in source.state_dict().items()}
        state = {key: flat[key.removeprefix("body.").replace(".", "_")] for key in backbone.state_dict()}
        _load_for_pixels(backbone, state, described["mean"], described["std"])
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} cannot be a backbone ({error}). Name a convolutional network with batch norms, such as a "
            "MobileNet, ResNet or RegNet, or give this one as --teacher"
        ) from error
    return backbone.train(), replace(spec, backbone=architecture, widths=widths, stem="resnet")


def load_resnet(backbone: ResNet, spec: EncoderSpec, weights: str) -> None:
    """Start from a standard ResNet: "imagenet", or a file with the usual names."""
    if spec.depth not in _RESNETS or spec.stem != "resnet":
        raise CheckpointError("ImageNet weights need the resnet stem, and a depth of 18, 34 or 50")
    state = read_weights(download(_RESNETS[spec.depth]) if weights == IMAGENET else weights)
    try:
        if {key for key in state if not key.startswith("fc.")} - backbone.state_dict().keys():
            raise KeyError("it has other layers")
        _load_for_pixels(backbone, state, _MEAN, _DEVIATION)
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise CheckpointError(
            f"{weights} is not a ResNet-{spec.depth} of widths {list(spec.widths)}"
        ) from error
