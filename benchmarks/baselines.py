"""A bundle's architectures in PyTorch, with random weights, the same threads, and no calibration to apply."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from ..data.samples import Sample
from ..export.modules import EncoderGraph, GeneratorGraph
from ..runtime.bundle.manifest import Manifest
from ..runtime.errors import BundleError
from ..training.checkpoints.weights import spec_from
from ..training.networks.encoder import Encoder, EncoderSpec
from ..training.networks.stylegan import GeneratorSpec
from .networks import random_generator, settled
from .stock_gpu import Forward
from .timing import Call


def _network(manifest: Manifest, role: str) -> nn.Module:
    if role not in manifest.networks:
        raise BundleError("this bundle's network came as an ONNX file, so it has no PyTorch form")
    record = manifest.networks[role]
    if role == "encoder":
        return EncoderGraph(settled(Encoder(spec_from(EncoderSpec, record))), manifest.factors).eval()
    generator = random_generator(spec_from(GeneratorSpec, record), noise=record["noise"] is True)
    return GeneratorGraph(generator, torch.float32).eval()


def in_torch(
    manifest: Manifest, role: str, on_gpu: bool, threads: int, side_inputs: NDArray[Any] | None = None
) -> Forward:
    """The encoder or the generator, from an array to an array."""
    torch.set_num_threads(threads)
    device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
    module = _network(manifest, role).to(device)
    beside = () if side_inputs is None else (side_inputs,)

    @torch.inference_mode()
    def forward(rows: NDArray[Any]) -> NDArray[Any]:
        return module(*(torch.as_tensor(array, device=device) for array in (rows, *beside))).cpu().numpy()

    return forward


def eager_intervals(manifest: Manifest, samples: Sequence[Sample]) -> Call:
    """The encoder's architecture in eager PyTorch, on the CPU."""
    forward = in_torch(manifest, "encoder", False, torch.get_num_threads())
    frames = [sample.frame[None] for sample in samples[:32]]
    return lambda i: forward(frames[i % len(frames)])
