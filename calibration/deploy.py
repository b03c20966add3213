"""Build TensorRT plans on the machine that will run them, and calibrate the bundle's promise on them."""

from collections.abc import Sequence

from ..runtime.backends.engines import Engine, matching
from ..runtime.backends.gpu import ingest
from ..runtime.bundle.folder import Bundle, Location, content_name
from ..runtime.bundle.graphs import BATCH, INGEST, INPUT, Graph, Profile, Role
from ..runtime.bundle.manifest import Plan
from ..runtime.drawing.painter import generator_engine
from ..runtime.errors import BundleError
from ..runtime.progress import track
from .procedure import ROWS, calibrate_engines, rewrite
from .request import Request


def wanted_plans(
    bundle: Bundle, encoders: Sequence[Engine], generators: Sequence[Engine]
) -> dict[str, list[Profile]]:
    """Each graph to build, with its profiles. An encoder has one for single frames and one for batches."""
    exact = Engine("tensorrt", "fp32")
    parts: list[tuple[Role, Engine]] = [("sampler", exact), ("head", exact), ("generator", exact)]
    parts.extend(("generator", engine) for engine in generators)
    parts.extend(("encoder", engine) for engine in (*encoders, exact))  # widths are compared with fp32's
    plans = {INGEST: [ingest.profile(bundle.manifest.preprocessing)]}
    for role, engine in parts:
        graphs = [
            Graph.of(bundle.manifest, role, engine.backend, engine.precision, batch) for batch in (1, BATCH)
        ]
        plans[engine.file(role)] = [
            {INPUT: (g.input_shape, g.input_shape, g.input_shape)} for g in graphs[: 1 + (role == "encoder")]
        ]
    return plans


def build(
    bundle: Location,
    out: Location,
    *,
    precision: str = "auto",
    data: Location | None = None,
    n: int = ROWS,
    seed: int = 0,
) -> Bundle:
    """Write a copy of `bundle` to `out`, with calibrated plans for this GPU in place of any that it had.

    `auto` builds every precision that the bundle has a graph for. `out` may be the bundle itself.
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
    request = Request.of(opened.manifest, data, n, seed, {})
    wanted = wanted_plans(opened, engines, [generator_engine(opened, engine) for engine in engines])

    def deploy(target: Bundle) -> Bundle:
        from ..runtime.backends.gpu import cudart, plans

        files, records = {}, []
        for graph, profiles in track(wanted.items(), "Building plans", len(wanted)):
            plan = plans.build_plan(graph, target.read(graph), profiles)
            name = content_name(graph.removesuffix(".onnx"), plan, ".plan")
            files[name] = plan
            records.append(
                Plan(
                    file=name,
                    graph=graph,
                    graph_sha256=target.manifest.files[graph].sha256,
                    tensorrt=plans.version(),
                    gpu=cudart.gpu_name(),
                    profiles=tuple(profiles),
                    flags=plans.FLAGS,
                )
            )
        # The manifest on disk changes only once the plans are calibrated.
        return calibrate_engines(target.staged(files, plans=tuple(records)), engines, request)

    return rewrite(opened, out, deploy)
