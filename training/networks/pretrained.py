"""ImageNet weights, downloaded only when a configuration asks for them."""

from pathlib import Path

import torch

from ...runtime.errors import CheckpointError
from ..checkpoints.weights import read_weights
from ..config import IMAGENET
from .encoder import Encoder

VGG = "timm/vgg16.tv_in1k"
_RESNETS = {18: "timm/resnet18.a1_in1k", 34: "timm/resnet34.a1_in1k", 50: "timm/resnet50.a1_in1k"}
_MEAN, _DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub's client and its HTTP library each have their own types
        raise CheckpointError(
            f"cannot download {repository} from huggingface.co: name a local file in the configuration"
        ) from error


def load_backbone(encoder: Encoder, weights: str) -> None:
    """Start from a standard ResNet: "imagenet", or a file with the usual names."""
    spec = encoder.spec
    if spec.depth not in _RESNETS or spec.stem != "resnet":
        raise CheckpointError("ImageNet weights need the resnet stem, and a depth of 18, 34 or 50")
    state = read_weights(download(_RESNETS[spec.depth]) if weights == IMAGENET else weights)
    try:
        state = {name: tensor for name, tensor in state.items() if not name.startswith("fc.")}
        # The encoder reads raw pixels, so ImageNet's normalisation moves into the first layer.
        kernel = state["conv1.weight"] / _DEVIATION[:, None, None]
        shift = (kernel * _MEAN[:, None, None]).sum((1, 2, 3))
        state["bn1.running_mean"] = (state["bn1.running_mean"] + shift) * 255
        state["bn1.running_var"] = (state["bn1.running_var"] + encoder.backbone.bn1.eps) * 255**2
        state["conv1.weight"] = torch.cat([kernel, torch.zeros_like(kernel[:, : int(spec.mask)])], 1)
        encoder.backbone.load_state_dict(state)
    except (AttributeError, KeyError, RuntimeError) as error:
        raise CheckpointError(
            f"{weights} is not a ResNet-{spec.depth} of widths {list(spec.widths)}"
        ) from error
