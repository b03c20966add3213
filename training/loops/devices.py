"""Where training runs: the device, its precision, and the other processes that torchrun starts."""

import ctypes
import os
import platform
from collections.abc import Generator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import distributed as dist
from torch import nn

Network = TypeVar("Network", bound=nn.Module)


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    return torch.device("cpu")


def compute_dtype() -> torch.dtype:
    """bf16 where the hardware has it. Weights, styles and losses always stay in fp32."""
    if device().type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def on_device(network: Network) -> Network:
    """Move a network to where it trains, in the layout that convolutions run fastest in."""
    return network.to(device(), memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]


def off_device(network: Network) -> Network:
    """Bring a trained network back, ready to run."""
    return network.to("cpu", memory_format=torch.contiguous_format).eval()  # pyright: ignore[reportCallIssue]


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def wait_for_all() -> None:
    if dist.is_initialized():
        dist.barrier()


@contextmanager
def process_group() -> Generator[None]:
    """Join the other processes, if torchrun started any."""
    joining = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized()
    if joining:
        if device().type == "cuda":
            torch.cuda.set_device(device())
        # NCCL needs a GPU for each process. Gloo also serves processes that share one.
        own_gpu = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= torch.cuda.device_count()
        dist.init_process_group("nccl" if own_gpu else "gloo")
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
        # from malloc.h
        trim_threshold = -1
        mmap_threshold = -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)


@contextmanager
def training_stream() -> Generator[torch.cuda.Stream | None]:
    """On a GPU, work on a stream that graphs can capture, with cuDNN timing its kernels to choose them."""
    if device().type != "cuda":
        yield None
        return
    # DDP's hooks belong to the stream on which it was made.
    stream = torch.cuda.current_stream() if dist.is_initialized() else torch.cuda.Stream()
    torch.cuda.synchronize()
    tuning = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        torch.backends.cudnn.benchmark = tuning
    torch.cuda.synchronize()
