"""Checks that an exported generator draws what its PyTorch module does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..calibration.scoring.measures import PICTURE_PSNR, psnr
from ..runtime.errors import EngineError
from ..training.networks.stylegan import Generator, to_pixels

FP32_PSNR = 55.0
FP16_PSNR = PICTURE_PSNR


def check_pictures(name: str, found: NDArray[Any], expected: NDArray[Any], least: float) -> None:
    if not (ratio := psnr(found, expected)) >= least:
        raise EngineError(f"{name} draws {ratio:.1f} dB from PyTorch in fp32, under the limit of {least:g}")


class HalfArithmetic(TorchFunctionMode):
    """fp16 as a GPU does it: convolutions accumulate in fp32, and every tensor is stored in fp16.

    ONNX Runtime's CPU provider widens fp16 nodes, which would hide an overflow.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in (F.conv2d, F.conv_transpose2d) and args[0].dtype == torch.float16:
            wide = (arg.float() if isinstance(arg, Tensor) else arg for arg in args)
            return func(*wide, **(kwargs or {})).half()
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def check_half_range(generator: Generator, styles: Tensor) -> None:
    """A picture's uint8 cannot show an overflow, so look before the cast."""
    for row in styles.split(1):
        with HalfArithmetic():
            half = generator.synthesize(row, torch.float16)
        if not half.isfinite().all():
            raise EngineError("the generator overflows in fp16")
        check_pictures(
            "the fp16 generator",
            to_pixels(half).numpy(),
            to_pixels(generator.synthesize(row)).numpy(),
            FP16_PSNR,
        )
