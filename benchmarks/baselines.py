"""The same architectures as a user would run them elsewhere, with every ordinary advantage.

They have random weights, the same threads, frames that are already packed, and no calibration to apply.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..calibration.data.samples import Sample
from ..export.modules import EncoderGraph, GeneratorGraph
from ..export.trace import quiet
from ..runtime.bundle.manifest import Manifest
from ..training.checkpoints.weights import spec_from
from ..training.networks.encoder import Encoder, EncoderSpec
from ..training.networks.stylegan import GeneratorSpec
from .networks import random_generator, settled
from .timing import Call

Rows = Sequence[np.ndarray]


def _in_torch(forward: Callable[[Tensor], Tensor], rows: Rows, device: str) -> Call:
    def call(i: int) -> object:
        with torch.inference_mode():
            return forward(torch.from_numpy(rows[i % len(rows)]).to(device)).cpu().numpy()

    return call


def _stock_export(module: nn.Module, row: np.ndarray) -> bytes:
    with quiet():
        program = torch.onnx.export(module, (torch.from_numpy(row),), input_names=["x"], verbose=False)
    assert program is not None
    return program.model_proto.SerializeToString()


def _contenders(
    module: nn.Module, rows: Rows, threads: int, device: str, skipped: dict[str, str]
) -> dict[str, Call]:
    graph = _stock_export(module.eval(), rows[0])
    module.to(device)

    def onnxruntime() -> Call:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        return lambda i: session.run(None, {"x": rows[i % len(rows)]})

    def openvino() -> Call:
        import openvino as ov

        core = ov.Core()
        compiled: Any = core.compile_model(core.read_model(graph), "CPU", {"INFERENCE_NUM_THREADS": threads})
        return lambda i: compiled(rows[i % len(rows)])

    makers: dict[str, Callable[[], Call]] = {
        "eager PyTorch": lambda: _in_torch(module, rows, device),
        "torch.compile": lambda: _in_torch(torch.compile(module), rows, device),
        "stock ONNX Runtime": onnxruntime,
        "stock OpenVINO": openvino,
    }
    calls = {}
    for name, make in makers.items():
        try:
            with quiet():
                call = make()
                call(0)
            calls[name] = call
        except Exception as error:  # a missing engine or compiler loses one line, and is reported
            skipped[name] = " ".join(str(error).split())[:200]
    return calls


def _encoder(manifest: Manifest) -> nn.Module:
    spec = spec_from(EncoderSpec, manifest.networks["encoder"])
    return EncoderGraph(settled(Encoder(spec)), manifest.factors).eval()


def _frames(samples: Sequence[Sample]) -> Rows:
    return [sample.frame[None] for sample in samples[:32]]


def eager_intervals(manifest: Manifest, samples: Sequence[Sample]) -> Call:
    """The encoder's architecture in eager PyTorch, on the CPU."""
    return _in_torch(_encoder(manifest), _frames(samples), "cpu")


def baseline_calls(
    manifest: Manifest, samples: Sequence[Sample], threads: int, on_gpu: bool, skipped: dict[str, str]
) -> tuple[dict[str, Call], dict[str, Call]]:
    """Calls for intervals, and calls for one picture. What cannot run is added to `skipped`."""
    torch.set_num_threads(threads)
    device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
    spec = spec_from(GeneratorSpec, manifest.networks["generator"])
    generator = random_generator(spec, noise=manifest.networks["generator"]["noise"] is True)
    styles = [generator.styles(torch.randn(1, spec.z_dim)).numpy() for _ in range(4)]
    return (
        _contenders(_encoder(manifest), _frames(samples), threads, device, skipped),
        _contenders(GeneratorGraph(generator, torch.float32), styles, threads, device, skipped),
    )
