"""Which engines work on this machine."""

from contextlib import closing
from dataclasses import dataclass

from .backends import package_clash
from .backends.engines import ENGINES, Engine
from .bundle.folder import BUILT_IN, Bundle
from .bundle.graphs import Graph
from .errors import EngineError
from .guarantee.calibrated import Calibrated


@dataclass(frozen=True)
class EngineStatus:
    engine: str
    works: bool
    detail: str


def _try_plan(engine: Engine, bundle: Bundle) -> None:
    from .backends.gpu import plans

    graph = Graph.of(bundle.manifest, "encoder", engine.backend, engine.precision)
    plans.check_loadable(plans.build_plan(graph.file, bundle.read(graph.file), [graph.profile], quick=True))


def _try(engine: Engine, bundle: Bundle) -> str:
    detail = engine.describe()
    if engine.backend == "tensorrt":
        _try_plan(engine, bundle)
        return f"{detail}; a bundle needs `semint build` first"
    with closing(engine.open(bundle, "encoder")) as runner:
        entry = engine.calibration(bundle.manifest)
        if entry is None or not Calibrated(bundle, entry).reproduced_by(runner):
            return f"{detail}; road needs `semint calibrate` on it first"
    return detail


def examine() -> tuple[list[EngineStatus], list[str]]:
    """The status of each engine, from running the built-in encoder on it, and what is wrong with the installation."""
    bundle = Bundle.open(BUILT_IN / "road")
    statuses = []
    for engine in ENGINES:
        try:
            statuses.append(EngineStatus(str(engine), True, _try(engine, bundle)))
        except EngineError as error:
            statuses.append(EngineStatus(str(engine), False, str(error)))
    problems = [clash] if (clash := package_clash()) else []
    if not any(status.works for status in statuses):
        problems.append("no engine works: run `pip install onnxruntime`")
    return statuses, problems
