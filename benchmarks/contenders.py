"""The lines that `bench --baselines` adds. One that cannot run is reported, and the others go on."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from ..export.quiet import quiet
from ..runtime.bundle.graphs import Graph, Role, generator_sizes
from ..runtime.inputs.preprocess import prepare
from ..runtime.model import Model
from .stock import Feed, opencv_feed, stock_engines
from .stock_gpu import Forward
from .timing import Call
from .workload import Workload

Makers = Mapping[str, Callable[[], Call]]


def _started(makers: Makers, skipped: dict[str, str]) -> dict[str, Call]:
    calls = {}
    for name, make in makers.items():
        try:
            with quiet():
                call = make()
                call(0)
            calls[name] = call
        except Exception as error:  # a missing library or compiler raises a type of its own
            skipped[name] = " ".join(str(error).split())[:200]
    return calls


def _networks(model: Model, role: Role, batch: int, feeding: Callable[[], Feed]) -> Makers:
    """Each other way to run one of the bundle's networks, fed by what `feeding` makes."""
    bundle = model.bundle

    def torch_forward(compiled: bool) -> Forward:
        from .baselines import in_torch

        return in_torch(bundle.manifest, role, model.engine.on_gpu, model.threads, compiled)

    def fed(start: Callable[[], Forward]) -> Call:
        feed, forward = feeding(), start()
        return lambda i: forward(feed(i))

    graph = Graph.of(bundle.manifest, role, "onnxruntime", "fp32", batch)
    example = np.zeros(graph.input_shape, graph.input_type)
    starts = stock_engines(bundle.read(graph.file), example, model.engine, model.threads)
    starts |= {"torch.compile": partial(torch_forward, True), "eager PyTorch": partial(torch_forward, False)}
    return {name: partial(fed, start) for name, start in starts.items()}


def interval_baselines(model: Model, work: Workload, skipped: dict[str, str]) -> dict[str, Call]:
    """An RGB frame of the encoder's size arrives already packed. Others are resized by OpenCV or PyTorch."""
    manifest, rules = model.bundle.manifest, model.bundle.manifest.preprocessing
    if work.boxes is None and work.layout == "rgb" and work.size == (rules.width, rules.height):
        packed = [prepare(rules, image)[None] for image in work.images]
        return _started(_networks(model, "encoder", 1, lambda: lambda i: packed[i % len(packed)]), skipped)

    def eager() -> Call:
        from .baselines import all_in_torch

        return all_in_torch(manifest, work, model.engine.on_gpu, model.threads)

    networks = _networks(model, "encoder", work.batch, partial(opencv_feed, rules, work, model.threads))
    makers = {f"OpenCV + {name}": make for name, make in networks.items()}
    return _started(makers | {"eager PyTorch": eager}, skipped)


def picture_baselines(model: Model, skipped: dict[str, str]) -> dict[str, Call]:
    shape = 4, 1, generator_sizes(model.bundle.manifest).styles
    styles = np.random.default_rng(0).normal(1, 0.3, shape).astype(np.float32)
    return _started(_networks(model, "generator", 1, lambda: lambda i: styles[i % len(styles)]), skipped)
