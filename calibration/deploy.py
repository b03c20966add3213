"""Build TensorRT plans on the machine that will run them, and calibrate the bundle's promise on them."""

import logging
from collections.abc import Sequence

from ..data.ledger import Ledger
from ..data.sources import Locations
from ..runtime.backends.engines import Engine, matching
from ..runtime.backends.gpu import ingest
from ..runtime.bundle.folder import Bundle, Location, content_name
from ..runtime.bundle.graphs import BATCHES, Graph, Profile, Role
from ..runtime.bundle.manifest import Plan
from ..runtime.drawing.painter import generator_engine
from ..runtime.errors import BundleError, EngineError
from ..runtime.progress import track
from .procedure import calibrate_engines, rewrite
from .request import Request

log = logging.getLogger(__name__)

_EXACT = Engine("tensorrt", "fp32")


def wanted_plans(bundle: Bundle, encoders: Sequence[Engine]) -> dict[str, list[Profile]]:
    """Each graph to build, with its profiles. An encoder has one for each batch size."""
    manifest = bundle.manifest
    # Widths are compared with fp32's, and rows are generated in fp32.
    parts: list[tuple[Role, Engine]] = [("encoder", engine) for engine in (*encoders, _EXACT)]
    if manifest.generator is not None:
        parts.extend([("sampler", _EXACT), ("head", _EXACT), ("generator", _EXACT)])
        parts.extend(("generator", generator_engine(bundle, engine)) for engine in encoders)
    plans = {ingest.GRAPH.name: ingest.profiles(manifest.preprocessing)}
    for role, engine in parts:
        if engine.file(role) in manifest.files:
            plans[engine.file(role)] = [
                Graph.of(manifest, role, engine.backend, engine.precision, batch).profile
                for batch in (BATCHES if role == "encoder" else (1,))
            ]
    return plans


def with_plan(bundle: Bundle, graph: str, profiles: Sequence[Profile]) -> Bundle:
    """The bundle with one more plan, staged: its manifest on disk is unchanged."""
    from ..runtime.backends.gpu import cudart, plans

    plan = plans.build_plan(graph, plans.read_graph(bundle, graph), profiles)
    if not bundle.manifest.plans:
        plans.check_loadable(plan)
    record = Plan(
        file=content_name(graph.removesuffix(".onnx"), plan, ".plan"),
        graph=graph,
        graph_sha256=plans.graph_hash(bundle, graph),
        tensorrt=plans.version(),
        gpu=cudart.gpu_name(),
        profiles=tuple(profiles),
        flags=plans.FLAGS,
    )
    return bundle.staged({record.file: plan}, plans=(*bundle.manifest.plans, record))


def _with_plans(bundle: Bundle, engines: Sequence[Engine], optional: bool) -> tuple[Bundle, list[Engine]]:
    """The bundle with all its plans, and the engines that have one.

    If they are `optional`, an encoder of low precision that this TensorRT cannot build is left out.
    """
    wanted = wanted_plans(bundle, engines)
    kept = list(engines)
    spare = {engine.file("encoder"): engine for engine in engines if optional and engine != _EXACT}
    for graph, profiles in track(wanted.items(), "Building plans", len(wanted)):
        try:
            bundle = with_plan(bundle, graph, profiles)
        except EngineError as error:
            if graph not in spare:
                raise
            log.warning("Going on without %s, since %s", spare[graph], error)
            kept.remove(spare[graph])
    return bundle, kept


def build(
    bundle: Location,
    out: Location,
    *,
    precision: str = "auto",
    data: Locations | None = None,
    n: int | None = None,
    seed: int = 0,
) -> Bundle:
    """Write a copy of `bundle` to `out`, with calibrated plans for this GPU in place of any that it had.

    `auto` builds every precision that the bundle has a graph for and that this TensorRT can build. `out` may
    be the bundle itself.
    """
    opened = Bundle.open(bundle).without_plans()
    opened.check()
    engines = [
        engine
        for engine in matching("tensorrt", precision)
        if engine.file("encoder") in opened.manifest.files
    ]
    if not engines:
        raise BundleError(f"the bundle has no {precision} graph: export it again with that precision")
    engines[0].describe()
    request = Request.of(opened.manifest, Ledger.of(opened), {}, data=data, n=n, seed=seed)

    def deploy(target: Bundle) -> Bundle:
        # The manifest on disk changes only once the plans are calibrated.
        return calibrate_engines(*_with_plans(target, engines, precision == "auto"), request)

    return rewrite(opened, out, deploy)
