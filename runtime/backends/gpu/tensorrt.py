"""The tensorrt backend: the GPU runner over a bundle's plans."""

from functools import partial

from ...bundle.folder import Bundle
from ...bundle.graphs import Graph, graph_file
from ...bundle.manifest import Precision
from .cudart import gpu_name
from .ingest import GRAPH
from .plans import current_plan, load_plan, version
from .runner import GpuRunner


def describe(precision: Precision) -> str:
    return f"{version()} on {gpu_name()}"


def open_runner(bundle: Bundle, graph: Graph, threads: int) -> GpuRunner:
    if graph.file == graph_file("encoder", "tensorrt", graph.precision):
        current_plan(
            bundle, GRAPH.name
        )  # it is loaded for the first large frame, which is too late to refuse
    return GpuRunner(
        bundle.manifest.preprocessing,
        graph,
        partial(load_plan, bundle, graph.file),
        partial(load_plan, bundle, GRAPH.name),
    )
