"""A bundle's architectures in PyTorch, with random weights, the same threads, and no calibration to apply."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.samples import Sample
from ..export.modules import EncoderGraph, GeneratorGraph
from ..runtime.bundle.manifest import Manifest, Preprocessing
from ..runtime.errors import BundleError
from ..runtime.inputs.frames import fit_box
from ..runtime.inputs.resize import taps
from ..training.checkpoints.weights import spec_from
from ..training.networks.encoder import Encoder, EncoderSpec
from ..training.networks.stylegan import GeneratorSpec
from .networks import random_generator, settled
from .stock import colour_picture
from .stock_gpu import Forward
from .timing import Call
from .workload import Workload


def _network(manifest: Manifest, role: str) -> nn.Module:
    if role not in manifest.networks:
        raise BundleError("this bundle's network came as an ONNX file, so it has no PyTorch form")
    record = manifest.networks[role]
    if role == "encoder":
        return EncoderGraph(settled(Encoder(spec_from(EncoderSpec, record))), manifest.factors).eval()
    generator = random_generator(spec_from(GeneratorSpec, record), noise=record["noise"] is True)
    return GeneratorGraph(generator, torch.float32).eval()


def in_torch(
    manifest: Manifest, role: str, on_gpu: bool, threads: int, compiled: bool = False
) -> Callable[[NDArray[Any] | Tensor], NDArray[Any]]:
    """The encoder or the generator, from an array or a tensor to an array."""
    torch.set_num_threads(threads)
    device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
    module = _network(manifest, role).to(device)
    run = torch.compile(module) if compiled else module

    @torch.inference_mode()
    def forward(rows: NDArray[Any] | Tensor) -> NDArray[Any]:
        return run(torch.as_tensor(rows, device=device)).cpu().numpy()

    return forward


def _resized(rules: Preprocessing, crop: Tensor) -> Tensor:
    """uint8 [H, W, 3] -> float32 [1, 3, height, width]: block averages, and then linear interpolation."""
    blocks = taps(crop.shape[0], rules.height).block, taps(crop.shape[1], rules.width).block
    pixels = crop[None].permute(0, 3, 1, 2).float()
    pooled = pixels if blocks == (1, 1) else F.avg_pool2d(pixels, blocks)
    return F.interpolate(pooled, (rules.height, rules.width), mode="bilinear")


def all_in_torch(manifest: Manifest, work: Workload, on_gpu: bool, threads: int) -> Call:
    """The bundle's preprocessing and its encoder, both in eager PyTorch."""
    forward, rules = in_torch(manifest, "encoder", on_gpu, threads), manifest.preprocessing
    device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"

    @torch.inference_mode()
    def call(i: int) -> object:
        image = torch.as_tensor(colour_picture(work.image(i), work.layout), device=device)[..., :3]
        boxes = [fit_box(rules, image.shape[0], image.shape[1], region) for region in work.regions(i)]
        frames = torch.cat([_resized(rules, image[box]) for box in boxes]).permute(0, 2, 3, 1).round()
        frames = frames.flip(3) if work.layout.startswith("bgr") else frames
        return forward(F.pad(frames, (0, 1)) if rules.mask else frames)

    return call


def eager_intervals(manifest: Manifest, samples: Sequence[Sample]) -> Call:
    """The encoder's architecture in eager PyTorch, on the CPU."""
    forward: Forward = in_torch(manifest, "encoder", False, torch.get_num_threads())
    frames = [sample.frame[None] for sample in samples[:32]]
    return lambda i: forward(frames[i % len(frames)])
