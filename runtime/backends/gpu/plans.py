"""TensorRT plans: building them, and binding one to buffers. For TensorRT 10.3 to 11, and TensorRT-RTX."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from ...bundle.folder import Bundle
from ...bundle.graphs import OUTPUT, Profile, Shape
from ...errors import EngineError
from .cudart import Resources, gpu_name

FLAGS = ("strongly typed", "no TF32")

trt: Any = importlib.import_module(
    "tensorrt_rtx" if importlib.util.find_spec("tensorrt") is None else "tensorrt"
)


def version() -> str:
    return f"{trt.__name__} {trt.__version__}"


@cache
def _logger() -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    return trt.Logger(trt.Logger.WARNING)


def _require(outcome: Any, action: str) -> Any:
    if outcome is None or outcome is False:
        raise EngineError(f"TensorRT could not {action}: its own message is on stderr")
    return outcome


def build_plan(name: str, graph: bytes, profiles: Sequence[Profile]) -> bytes:
    """Types come from the graph, so one path serves every precision and version."""
    builder = _require(trt.Builder(_logger()), "start its builder")
    # This flag is bit 1 in 10.3 and bit 0 in 11, where it is deprecated.
    flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = _require(builder.create_network(0 if flag is None else 1 << int(flag)), "create a network")
    parser = trt.OnnxParser(network, _logger())
    if not parser.parse(graph):
        raise EngineError(f"TensorRT cannot read {name}: {' '.join(parser.get_error(0).desc().split())}")
    config = _require(builder.create_builder_config(), "configure a build")
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, with a 10-bit mantissa
    for shapes in profiles:
        profile = _require(builder.create_optimization_profile(), "create a profile")
        try:
            for tensor, limits in shapes.items():
                profile.set_shape(tensor, *limits)
        except ValueError as error:
            raise EngineError(f"TensorRT refuses the profile {shapes} of {name}") from error
        _require(config.add_optimization_profile(profile) >= 0, f"add a profile for {name}")
    return bytes(_require(builder.build_serialized_network(network, config), f"build {name}"))


class LoadedPlan:
    """The bundle's plan for a graph, refused if it was built from another graph or for another machine."""

    def __init__(self, bundle: Bundle, graph: str, resources: Resources) -> None:
        remedy = f"run `semint build {bundle.label} --out DEPLOYED` on this machine"
        record = next((plan for plan in bundle.manifest.plans if plan.graph == graph), None)
        if record is None:
            raise EngineError(f"the bundle has no TensorRT plan for {graph}: {remedy}")
        if (record.tensorrt, record.gpu) != (version(), gpu_name()):
            raise EngineError(
                f"the plan for {graph} is stale: it was built with {record.tensorrt} on {record.gpu}, "
                f"and this is {version()} on {gpu_name()}: {remedy}"
            )
        if graph not in bundle.manifest.files or record.graph_sha256 != bundle.manifest.files[graph].sha256:
            raise EngineError(f"the plan for {graph} is stale: it was built from another graph: {remedy}")
        self.graph, self.profiles = graph, record.profiles
        # Only this list holds TensorRT's objects, so that `close` destroys them. An engine keeps
        # its runtime alive, and a context its engine.
        held: list[Any] = [trt.Runtime(_logger())]
        resources.on_close(held.clear)
        held.append(held[0].deserialize_cuda_engine(bundle.read(record.file)))
        if held[1] is None:
            raise EngineError(f"TensorRT cannot load {record.file}: {remedy}")
        self._held = held

    @property
    def engine(self) -> Any:
        return self._held[1]


class Binding:
    """An execution context with fixed shapes and addresses, and just the scratch memory that they need."""

    def __init__(
        self,
        plan: LoadedPlan,
        resources: Resources,
        stream: int,
        inputs: Mapping[str, tuple[int, Shape]],
        output: tuple[int, Shape, type[np.generic]],
    ) -> None:
        def fits(profile: Profile) -> bool:
            return all(
                np.all(np.clip(shape, profile[name][0], profile[name][2]) == shape)
                for name, (_, shape) in inputs.items()
            )

        index = _require(
            next((i for i, profile in enumerate(plan.profiles) if fits(profile)), None), "fit these shapes"
        )
        context = plan.engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        _require(context, f"create a context for {plan.graph}")
        self._graph, self._held = plan.graph, [context]
        try:
            if index:
                _require(context.set_optimization_profile_async(index, stream), "choose a profile")
            for name, (address, shape) in inputs.items():
                _require(context.set_input_shape(name, shape), f"set the shape of {name}")
                _require(context.set_tensor_address(name, address), f"set the address of {name}")
            _require(not context.infer_shapes(), f"find every shape of {plan.graph}")
            found = (
                tuple(context.get_tensor_shape(OUTPUT)),
                np.dtype(trt.nptype(plan.engine.get_tensor_dtype(OUTPUT))),
            )
            if found != (output[1], np.dtype(output[2])):
                raise EngineError(
                    f"the plan for {plan.graph} gives {found}, not what the manifest says: build it again"
                )
            _require(context.set_tensor_address(OUTPUT, output[0]), "set the output's address")
            size = context.update_device_memory_size_for_shapes()
            context.set_device_memory(resources.memory(size), size)
        finally:
            resources.on_close(self._held.clear)

    def capturable(self, stream: int) -> bool:
        """Only TensorRT-RTX, which compiles kernels late, can say no in advance."""
        ask = getattr(self._held[0], "is_stream_capturable", None)
        return ask is None or ask(stream)

    def enqueue(self, stream: int) -> None:
        _require(self._held[0].execute_async_v3(stream), f"run {self._graph}")
