"""Where training runs: the device, its precision, and the other processes that torchrun starts."""

import ctypes
import os
import platform
from collections.abc import Generator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch import distributed as dist


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cpu")


def compute_dtype() -> torch.dtype:
    """bf16 where the hardware has it. Weights, styles and losses always stay in fp32."""
    if device().type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def wait_for_all() -> None:
    if dist.is_initialized():
        dist.barrier()


def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the processes, in one exchange."""
    if dist.is_initialized():
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]) / dist.get_world_size()
        dist.all_reduce(flat)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


@contextmanager
def process_group() -> Generator[None]:
    """Join the other processes, if torchrun started any."""
    joining = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized()
    if joining:
        if device().type == "cuda":
            torch.cuda.set_device(device())
        dist.init_process_group("nccl" if device().type == "cuda" else "gloo")
    try:
        yield
    finally:
        if joining:
            dist.destroy_process_group()


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks, where it would unmap each activation and fault it in again.

    That was 40% of a CPU training step. It affects the whole process, so only commands call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)
