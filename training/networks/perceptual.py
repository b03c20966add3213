"""Losses between pictures: LPIPS (Zhang et al. 2018) and face identity (ArcFace's IR-SE network)."""

from importlib.metadata import distribution
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ...runtime.errors import CheckpointError
from ..checkpoints.weights import read_weights
from ..config import EncoderConfig
from ..loops.devices import compute_dtype, device
from .hub import download
from .stylegan import Generator

VGG = "timm/vgg16.tv_in1k"
_VGG_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
# LPIPS's learnt channel weights (BSD-2, by its authors) ship inside torchmetrics.
_CHANNEL_WEIGHTS = "torchmetrics/functional/image/lpips_models/vgg.pth"


def shrunk(images: Tensor, size: int) -> Tensor:
    return F.adaptive_avg_pool2d(images, size) if images.shape[-1] > size else images


class Lpips:
    """LPIPS-VGG. With no `vgg` file, VGG16 is downloaded."""

    def __init__(self, vgg: str | Path | None = None) -> None:
        state = read_weights(vgg or download(VGG))
        linear = read_weights(str(distribution("torchmetrics").locate_file(_CHANNEL_WEIGHTS)))
        try:
            self._stages = [
                [
                    tuple(
                        state[f"features.{i}.{part}"].to(device(), compute_dtype())
                        for part in ("weight", "bias")
                    )
                    for i in stage
                ]
                for stage in _VGG_STAGES
            ]
        except (KeyError, TypeError) as error:
            raise CheckpointError(f"{vgg} is not a VGG16 with keys such as features.0.weight") from error
        self._weights = [linear[f"lin{i}.model.1.weight"].to(device()) for i in range(len(_VGG_STAGES))]
        shift_and_scale = torch.tensor([[-0.030, -0.088, -0.188], [0.458, 0.448, 0.450]], device=device())
        self._shift, self._scale = shift_and_scale[:, :, None, None]

    def _features(self, images: Tensor) -> list[Tensor]:
        x = (images.to(device()) - self._shift) / self._scale
        x = x.to(compute_dtype(), memory_format=torch.channels_last)
        features = []
        for stage in self._stages:
            x = F.max_pool2d(x, 2) if features else x
            for weight, bias in stage:
                x = F.relu(F.conv2d(x, weight, bias, padding=1))
            features.append(F.normalize(x.float(), eps=1e-10))
        return features

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        """[n, 3, H, W] in [-1, 1], twice -> [n]."""
        layers = zip(self._features(first), self._features(second), self._weights, strict=True)
        return torch.stack([((a - b).square() * weight).sum(1).mean((1, 2)) for a, b, weight in layers]).sum(
            0
        )


class Identity:
    """One minus the cosine of two faces' embeddings, from an IR-SE state dict such as model_ir_se50.pth."""

    def __init__(self, path: str | Path) -> None:
        state = read_weights(path)
        try:
            self._state = {name: tensor.to(device(), torch.float32) for name, tensor in state.items()}
            self._embed(torch.zeros(1, 3, 112, 112, device=device()))
        except (AttributeError, KeyError, RuntimeError) as error:
            raise CheckpointError(f"{path} is not an IR-SE identity network for 112 px faces") from error

    def _conv(self, x: Tensor, name: str, stride: int = 1) -> Tensor:
        weight = self._state[f"{name}.weight"]
        return F.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        mean = self._state[f"{name}.running_mean"]
        variance = self._state[f"{name}.running_var"]
        return F.batch_norm(
            x, mean, variance, self._state.get(f"{name}.weight"), self._state.get(f"{name}.bias")
        )

    def _embed(self, x: Tensor) -> Tensor:
        state = self._state
        x = F.prelu(
            self._norm(self._conv(x, "input_layer.0"), "input_layer.1"), state["input_layer.2.weight"]
        )
        for i in range(sum(name.endswith("res_layer.1.weight") for name in state)):
            main = f"body.{i}.res_layer"
            side = f"body.{i}.shortcut_layer"
            widens = f"{side}.0.weight" in state
            stride = 2 if widens or i == 0 else 1
            y = F.prelu(self._conv(self._norm(x, f"{main}.0"), f"{main}.1"), state[f"{main}.2.weight"])
            y = self._norm(self._conv(y, f"{main}.3", stride), f"{main}.4")
            gate = self._conv(
                self._conv(y.mean((2, 3), keepdim=True), f"{main}.5.fc1").relu(), f"{main}.5.fc2"
            )
            x = (
                self._norm(self._conv(x, f"{side}.0", stride), f"{side}.1")
                if widens
                else x[..., ::stride, ::stride]
            )
            x = x + y * gate.sigmoid()
        x = F.linear(
            self._norm(x, "output_layer.0").flatten(1),
            state["output_layer.3.weight"],
            state["output_layer.3.bias"],
        )
        return self._norm(x, "output_layer.4")

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        """FFHQ-aligned [n, 3, H, W] in [-1, 1], twice -> [n]."""
        faces = (
            F.adaptive_avg_pool2d(images.to(device()), 256)[..., 35:223, 32:220] for images in (first, second)
        )
        one, other = (self._embed(F.adaptive_avg_pool2d(face, 112)) for face in faces)
        return 1 - F.cosine_similarity(one, other)


class PictureLoss:
    """The weighted losses between what a frozen generator draws from guessed and from true styles."""

    def __init__(self, generator: Generator, config: EncoderConfig) -> None:
        self._generator = generator
        self._config = config
        self._terms: list[tuple[float, Lpips | Identity]] = []
        if config.identity and config.identity_weights:
            self._terms.append((config.identity, Identity(config.identity_weights)))
        if config.lpips:
            self._terms.append((config.lpips, Lpips(config.vgg_weights)))

    def _total(self, guessed: Tensor, true: Tensor) -> Tensor:
        pictures = [
            shrunk(self._generator.synthesize(s, compute_dtype()), self._config.perceptual_size)
            for s in (guessed, true)
        ]
        return torch.stack([weight * term(*pictures).sum() for weight, term in self._terms]).sum()

    def __call__(self, guessed: Tensor, true: Tensor) -> Tensor:
        rows = self._config.perceptual_batch
        step = self._generator.spec.pictures_at_once
        guessed = guessed[:rows]
        true = true[:rows]
        if len(true) <= step:
            return self._total(guessed, true) / len(true)
        # Large pictures are drawn again in the backward pass, so memory does not grow with the batch.
        parts = zip(guessed.split(step), true.split(step), strict=True)
        totals = [
            checkpoint(self._total, *part, use_reentrant=False, preserve_rng_state=False) for part in parts
        ]
        return cast(Tensor, sum(totals)) / len(true)
