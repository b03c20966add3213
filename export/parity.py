"""Checks that each exported graph computes what its PyTorch module does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..calibration.scoring.measures import PICTURE_PSNR, psnr
from ..runtime.bundle.graphs import INPUT
from ..runtime.errors import EngineError
from ..training.networks.stylegan import Generator, to_pixels

FP32_ERROR, FP16_ERROR, INT8_ERROR = 1e-4, 1e-2, 0.3
"""Limits on relative error. The last two only catch a broken graph: calibration absorbs rounding."""
FP32_PSNR, FP16_PSNR = 55.0, PICTURE_PSNR


def relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(
        np.linalg.norm(found.astype(float) - expected) / max(np.linalg.norm(expected.astype(float)), 1e-30)
    )


def run_graph(model: onnx.ModelProto, rows: Tensor) -> NDArray[Any]:
    """The first row alone and the rest together, which tries the dynamic batch."""
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    parts = [session.run(None, {INPUT: part.numpy()})[0] for part in (rows[:1], rows[1:]) if len(part)]
    return np.concatenate([np.asarray(part) for part in parts])


@torch.no_grad()
def check_values(name: str, model: onnx.ModelProto, module: nn.Module, rows: Tensor, limit: float) -> None:
    error = relative_error(run_graph(model, rows), module(rows).numpy())
    if not error <= limit:
        raise EngineError(f"{name} differs from PyTorch by {error:.2g}, over the limit of {limit:g}")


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
