"""A model's pictures. They have a lock of their own, so that a slow one never holds up `predict`."""

from PIL import Image

from ..backends.engines import Engine
from ..bundle.factors import grouped
from ..bundle.folder import Bundle
from ..errors import InputError
from ..lock import EngineLock
from ..result import Result, UnknownFactorError
from .painter import Painter, Pictures
from .panel import compose


class Studio:
    """Opens the generator when it is first needed."""

    def __init__(self, bundle: Bundle, engine: Engine, threads: int | None) -> None:
        self._bundle = bundle
        self._manifest = bundle.manifest
        self._engine = engine
        self._threads = threads
        self._painter: Painter | None = None
        self._lock = EngineLock()

    def _opened(self) -> Painter:
        self._painter = self._painter or Painter(self._bundle, self._engine, self._threads)
        return self._painter

    def _check(self, result: Result) -> None:
        manifest = self._manifest
        sizes = len(result.features), 0 if result.inputs is None else len(result.inputs)
        if result.names != manifest.names or sizes != (manifest.outputs.features, len(manifest.inputs)):
            raise InputError("this result comes from another model: draw it with the one that predicted it")

    def warm(self) -> None:
        with self._lock:
            if self._manifest.generator is not None:
                self._opened()

    def render(self, result: Result, name: str) -> Pictures:
        self._check(result)
        choices = {factor: [i] for i, factor in enumerate(result.names)} | grouped(result.factors)
        if name not in choices:
            raise UnknownFactorError(f"no factor or group is named {name!r}: there are {', '.join(choices)}")
        with self._lock:
            painter = self._opened()
            styles = painter.styles(result)
            lower, upper = painter.ends(styles, choices[name], result)
            return Pictures(*map(Image.fromarray, (lower, painter.draw(styles), upper)))

    def panel(self, result: Result, guarantee: str) -> Image.Image:
        self._check(result)
        if self._manifest.generator is None:
            return compose(result, guarantee, self._manifest.inputs)
        with self._lock:
            painter = self._opened()
            styles = painter.styles(result)
            return compose(
                result,
                guarantee,
                self._manifest.inputs,
                painter.draw(styles),
                lambda members: painter.ends(styles, members, result),
            )

    def close(self) -> None:
        self._lock.close(lambda: None if self._painter is None else self._painter.close())
