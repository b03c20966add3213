"""TensorRT plans: building them, and binding one to buffers. For TensorRT 10.3 to 11, and TensorRT-RTX."""

import hashlib
import importlib
import importlib.util
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from ...bundle.folder import Bundle
from ...bundle.graphs import Profile
from ...bundle.manifest import Plan
from ...errors import EngineError, SemintError
from . import ingest
from .binding import Bind
from .cudart import Resources, Tensor, gpu_name

FLAGS = ("strongly typed", "no TF32")


def _library() -> str:
    """A plain folder named tensorrt, such as one in the working directory, has a spec without an origin."""
    for name in ("tensorrt", "tensorrt_rtx"):
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            return name
    raise ImportError("no module named 'tensorrt' or 'tensorrt_rtx'")


trt: Any = importlib.import_module(_library())


def version() -> str:
    return f"{trt.__name__} {trt.__version__}"


@cache
def logger() -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    return trt.Logger(trt.Logger.WARNING)


def _require(outcome: Any, action: str) -> Any:
    if outcome is None or outcome is False:
        raise EngineError(f"TensorRT could not {action}: its own message is on stderr")
    return outcome


@contextmanager
def _reported(action: str) -> Generator[None]:
    """TensorRT fails by returning None or False from some calls, and by raising either of these from others."""
    try:
        yield
    except SemintError:
        raise
    except (RuntimeError, ValueError) as error:
        raise EngineError(f"TensorRT could not {action}: {' '.join(str(error).split())}") from error


def read_graph(bundle: Bundle, name: str) -> bytes:
    """One of the bundle's graphs, or the package's ingest graph."""
    return ingest.GRAPH.read_bytes() if name == ingest.GRAPH.name else bundle.read(name)


def graph_hash(bundle: Bundle, name: str) -> str:
    listed = bundle.manifest.files.get(name)
    return listed.sha256 if listed else hashlib.sha256(read_graph(bundle, name)).hexdigest()


@_reported("build a plan")
def build_plan(name: str, graph: bytes, profiles: Sequence[Profile], quick: bool = False) -> bytes:
    """Types come from the graph, so one path serves every precision and version.

    A `quick` plan takes the first kernels that work, and so only shows that the graph can be built.
    """
    builder = _require(trt.Builder(logger()), "start its builder")
    # This flag is bit 1 in 10.3 and bit 0 in 11, where it is deprecated.
    flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = _require(builder.create_network(0 if flag is None else 1 << int(flag)), "create a network")
    parser = trt.OnnxParser(network, logger())
    if not parser.parse(graph):
        raise EngineError(f"TensorRT cannot read {name}: {' '.join(parser.get_error(0).desc().split())}")
    config = _require(builder.create_builder_config(), "configure a build")
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default. TensorRT-RTX 1.4 uses it all the same
    if quick:
        config.builder_optimization_level = 0
    for shapes in profiles:
        profile = _require(builder.create_optimization_profile(), "create a profile")
        with _reported(f"use the profile {shapes} of {name}"):
            for tensor, limits in shapes.items():
                profile.set_shape(tensor, *limits)
        _require(config.add_optimization_profile(profile) >= 0, f"add a profile for {name}")
    return bytes(_require(builder.build_serialized_network(network, config), f"build {name}"))


@_reported("load a plan")
def check_loadable(plan: bytes) -> None:
    """TensorRT-RTX builds plans without a GPU, and so also for one that it then refuses."""
    runtime = trt.Runtime(logger())
    if runtime.deserialize_cuda_engine(plan) is None:
        raise EngineError(
            f"{version()} builds plans but cannot load them on {gpu_name()}: install a TensorRT "
            "that supports this GPU, or use the cuda backend"
        )


def _remedy(bundle: Bundle) -> str:
    return f"run `semint build {bundle.label} --out DEPLOYED` on this machine"


def current_plan(bundle: Bundle, graph: str) -> Plan:
    """The bundle's plan for a graph, refused if it was built from another graph or for another machine."""
    remedy = _remedy(bundle)
    record = next((plan for plan in bundle.manifest.plans if plan.graph == graph), None)
    if record is None:
        raise EngineError(f"the bundle has no TensorRT plan for {graph}: {remedy}")
    if (record.tensorrt, record.gpu) != (version(), gpu_name()):
        raise EngineError(
            f"the plan for {graph} is stale: it was built with {record.tensorrt} on {record.gpu}, "
            f"and this is {version()} on {gpu_name()}: {remedy}"
        )
    if record.graph_sha256 != graph_hash(bundle, graph):
        raise EngineError(f"the plan for {graph} is stale: it was built from another graph: {remedy}")
    return record


@_reported("load a plan")
def load_plan(bundle: Bundle, graph: str, resources: Resources) -> Bind:
    record = current_plan(bundle, graph)
    remedy = _remedy(bundle)
    # Only this list holds TensorRT's objects, so that `close` destroys them. An engine keeps
    # its runtime alive, and a context its engine.
    held: list[Any] = [trt.Runtime(logger())]
    resources.on_close(held.clear)
    held.append(held[0].deserialize_cuda_engine(bundle.read(record.file)))
    if held[1] is None:
        raise EngineError(f"TensorRT cannot load {record.file}: {remedy}")
    return partial(PlanBinding, held, record, remedy)


def _new_context(engine: Any) -> list[Any]:
    """A context, last in a list of what must outlive it."""
    strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
    if not hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
        return [engine.create_execution_context(strategy)]
    # TensorRT-RTX would compile for these shapes in the background, and we would capture its slow stand-ins.
    config = engine.create_runtime_config()
    config.set_execution_context_allocation_strategy(strategy)
    config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    return [config, engine.create_execution_context(config)]


class PlanBinding:
    """An execution context with fixed shapes and addresses, and just the scratch memory that they need."""

    @_reported("bind a plan")
    def __init__(
        self,
        loaded: list[Any],
        record: Plan,
        remedy: str,
        resources: Resources,
        stream: int,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
    ) -> None:
        def fits(profile: Profile) -> bool:
            return all(
                name in profile and np.all(np.clip(shape, profile[name][0], profile[name][2]) == shape)
                for name, (_, shape, _) in inputs.items()
            )

        graph = record.graph
        index = next((i for i, profile in enumerate(record.profiles) if fits(profile)), None)
        if index is None:
            raise EngineError(f"the plan for {graph} was not built for this batch size: {remedy}")
        self._graph = graph
        self._stream = stream
        self._held = _new_context(loaded[1])
        context = _require(self._held[-1], f"create a context for {graph}")
        try:
            if index:
                _require(context.set_optimization_profile_async(index, stream), "choose a profile")
            for name, tensor in inputs.items():
                _require(context.set_input_shape(name, tensor.shape), f"set the shape of {name}")
            for name, tensor in {**inputs, **outputs}.items():
                _require(context.set_tensor_address(name, tensor.address), f"set the address of {name}")
            _require(not context.infer_shapes(), f"find every shape of {graph}")
            for name, tensor in outputs.items():
                found = (
                    tuple(context.get_tensor_shape(name)),
                    np.dtype(trt.nptype(loaded[1].get_tensor_dtype(name))),
                )
                if found != (tensor.shape, np.dtype(tensor.dtype)):
                    raise EngineError(
                        f"the plan for {graph} gives {found}, not what the manifest says: {remedy}"
                    )
            size = context.update_device_memory_size_for_shapes()
            context.set_device_memory(resources.memory(size), size)
        finally:
            resources.on_close(self._held.clear)

    @_reported("run a plan")
    def enqueue(self) -> None:
        _require(self._held[-1].execute_async_v3(self._stream), f"run {self._graph}")
