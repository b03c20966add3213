"""Engines: a backend at a precision."""

import os
from dataclasses import dataclass
from typing import get_args

from ..bundle.folder import Bundle
from ..bundle.graphs import Graph, Role, Runner, graph_file
from ..bundle.manifest import Backend, EngineCalibration, Manifest, Precision
from ..errors import EngineError, InputError, SemintError
from . import driver
from .forks import never_free_after_fork


def usable_cpus() -> int:
    """The affinity mask, not the machine: a pinned process must not start a thread for every core."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(threads: int | None) -> int:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"threads must be a whole number of 1 or more, not {threads!r}")
    return min(threads or usable_cpus(), usable_cpus())


@dataclass(frozen=True)
class Engine:
    backend: Backend
    precision: Precision

    def __str__(self) -> str:
        return f"{self.backend} {self.precision}"

    @property
    def on_gpu(self) -> bool:
        return self.backend in ("tensorrt", "cuda")

    @property
    def options(self) -> str:
        return f"--backend {self.backend} --precision {self.precision}"

    def file(self, role: Role) -> str:
        return graph_file(role, self.backend, self.precision)

    def describe(self) -> str:
        """The library's version, and the device. Raises `EngineError` if it cannot run here."""
        return driver(self.backend).describe(self.precision)

    def obstacle(self) -> str | None:
        """Why this engine cannot run here, if it cannot."""
        try:
            self.describe()
        except EngineError as error:
            return str(error)
        return None

    def calibration(self, manifest: Manifest, batch: int = 1) -> EngineCalibration | None:
        """The entry for this batch size, or else the one for single frames."""
        entries = {c.batch: c for c in manifest.calibrations if Engine(c.backend, c.precision) == self}
        return entries.get(batch) or entries.get(1)

    def open(self, bundle: Bundle, role: Role, threads: int | None = None, batch: int = 1) -> Runner:
        """Load a graph, and run it once to check that its shapes are the manifest's."""
        self.describe()
        graph = Graph.of(bundle.manifest, role, self.backend, self.precision, batch)
        try:
            runner = driver(self.backend).open_runner(bundle, graph, thread_count(threads))
            never_free_after_fork(runner)
            runner.input.fill(0)
            if (
                graph.side_count
            ):  # rows that only pad a batch keep these, and a graph may take their logarithms
                runner.side_inputs[:] = [each.span[1] for each in bundle.manifest.inputs]
            output = runner.run()
        except SemintError:
            raise
        except Exception as error:  # each library has exception types of its own
            raise EngineError(f"{self} cannot run {graph.file}: {' '.join(str(error).split())}") from error
        if output.shape != graph.output_shape or output.dtype != graph.output_type:
            raise EngineError(f"{graph.file} does not give what the manifest says: export the bundle again")
        return runner


ENGINES = (
    Engine("tensorrt", "int8"),
    Engine("tensorrt", "fp16"),
    Engine("tensorrt", "fp32"),
    Engine("cuda", "fp16"),
    Engine("cuda", "fp32"),
    Engine("openvino", "int8"),
    Engine("onnxruntime", "int8"),
    Engine("openvino", "bf16"),
    Engine("openvino", "fp32"),
    Engine("onnxruntime", "fp32"),
)
"""Every engine, fastest first."""


def matching(backend: str = "auto", precision: str = "auto") -> list[Engine]:
    """The engines that a request allows, fastest first."""
    for kind, value, known in (("backend", backend, Backend), ("precision", precision, Precision)):
        if value not in ("auto", *get_args(known)):
            raise InputError(f"unknown {kind} {value!r}: use auto, {', '.join(get_args(known))}")
    found = [e for e in ENGINES if backend in ("auto", e.backend) and precision in ("auto", e.precision)]
    if not found:
        offered = ", ".join(engine.precision for engine in matching(backend))
        raise InputError(f"{backend} has no {precision} engine: its precisions are {offered}")
    return found
