"""The lines that `bench --baselines` adds. One that cannot run is reported, and the others go on."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import numpy as np

from ..export.quiet import quiet
from ..runtime.bundle.graphs import INPUT, SIDE_INPUT, Graph, Role, generator_sizes
from ..runtime.inputs.preprocess import prepare
from ..runtime.model import Model
from .stock import Feed, stock_engines
from .stock_gpu import Example, Forward
from .timing import Call
from .workload import Workload

AVERAGING = "halvings"
ALIASING = "default resize"

Started = TypeVar("Started")


def _started(starts: Mapping[str, Callable[[], Started]], skipped: dict[str, str]) -> dict[str, Started]:
    started = {}
    for name, start in starts.items():
        try:
            with quiet():
                started[name] = start()
        except Exception as error:  # each library raises types of its own
            skipped[name] = " ".join(str(error).split())[:200]
    return started


def _eager(model: Model, role: Role, example: Example) -> Forward:
    from .baselines import in_torch

    return in_torch(model.bundle.manifest, role, model.engine.on_gpu, model.threads, example.get(SIDE_INPUT))


def _networks(model: Model, role: Role, batch: int, skipped: dict[str, str]) -> dict[str, Forward]:
    """Each other engine for one of the bundle's networks, after one run."""
    manifest = model.bundle.manifest
    graph = Graph.of(manifest, role, "onnxruntime", "fp32", batch)
    example = {INPUT: np.zeros(graph.input_shape, graph.input_type)}
    if graph.side_count:
        example[SIDE_INPUT] = np.array([manifest.probe_inputs[0]] * batch, np.float32)
    starts = stock_engines(model.bundle.read(graph.file), example, model.engine, model.threads)
    starts["eager PyTorch"] = partial(_eager, model, role, example)

    def tried(start: Callable[[], Forward]) -> Forward:
        forward = start()
        forward(example[INPUT])
        return forward

    return _started({name: partial(tried, start) for name, start in starts.items()}, skipped)


def _fed(forward: Forward, feed: Feed) -> Call:
    return lambda i: forward(feed(i))


def interval_baselines(model: Model, work: Workload, skipped: dict[str, str]) -> dict[str, Call]:
    """An RGB frame of the encoder's size arrives already packed. OpenCV resizes others, by each of its recipes."""
    rules = model.bundle.manifest.preprocessing
    networks = _networks(model, "encoder", work.batch, skipped)
    if work.boxes is None and work.layout == "rgb" and work.size == (rules.width, rules.height):
        packed = [prepare(rules, image)[None] for image in work.images]
        return {name: _fed(forward, lambda i: packed[i % len(packed)]) for name, forward in networks.items()}

    def recipe(averaging: bool) -> Feed:
        from .recipes import opencv_feed

        return opencv_feed(rules, work, model.threads, averaging)

    feeds = _started({AVERAGING: partial(recipe, True), ALIASING: partial(recipe, False)}, skipped)
    return {
        f"{resize} + {name}": _fed(forward, feed)
        for resize, feed in feeds.items()
        for name, forward in networks.items()
    }


def picture_baselines(model: Model, skipped: dict[str, str]) -> dict[str, Call]:
    shape = 4, 1, generator_sizes(model.bundle.manifest).styles
    styles = np.random.default_rng(0).normal(1, 0.3, shape).astype(np.float32)
    failures: dict[str, str] = {}
    networks = _networks(model, "generator", 1, failures)
    skipped |= {f"pictures on {name}": reason for name, reason in failures.items()}
    return {name: _fed(forward, lambda i: styles[i % len(styles)]) for name, forward in networks.items()}
