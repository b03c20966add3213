"""Side inputs: the numbers that an encoder reads beside a frame, from what the caller gives."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import Manifest
from ..errors import InputError
from .device_frames import device_picture
from .frames import Region, box_shares, fit_box
from .layouts import Layout

Inputs = Mapping[str, float | Iterable[float]]
"""By name, one number for all the boxes or frames of a call, or one for each."""
Rows = NDArray[np.float32]
Item = TypeVar("Item")

_LARGEST = float(np.finfo(np.float32).max)


def _is_series(value: object) -> bool:
    if isinstance(value, float | int | str | bytes):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def _number(name: str, value: Any) -> float:
    try:
        # `float` would also read text, and an array of one number.
        usable = type(value) is float or not (isinstance(value, str | bytes) or _is_series(value))
        if usable and abs(number := float(value)) <= _LARGEST:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"the side input {name} is {value!r:.40}: give a finite number")


def _miscounted(name: str, values: int, count: object, unit: str) -> InputError:
    return InputError(
        f"the side input {name} has {values} values for {count} {unit}: give one for each, or one number for all"
    )


def _column(name: str, value: Any, count: int) -> list[float]:
    if not _is_series(value):
        return [_number(name, value)] * count
    if not isinstance(value, Sized):
        raise InputError(f"the side input {name} is a {type(value).__name__}: give a number, or a list")
    if len(value) != count:
        raise _miscounted(name, len(value), count, "frames or boxes")
    values: Any = value
    return [_number(name, each) for each in (values.tolist() if hasattr(values, "tolist") else values)]


class SideInputs:
    """What one bundle reads: `count` numbers, of which the caller gives those in `names`."""

    def __init__(self, manifest: Manifest) -> None:
        self.count = len(manifest.inputs)
        self.names = tuple(each.name for each in manifest.user_inputs)
        self._expected = set(self.names)
        self._rules = manifest.preprocessing
        self._reads_boxes = manifest.reads_boxes
        self._needs_box = manifest.needs_box

    def check(self, given: Inputs | None, whole_frame: bool) -> Inputs:
        """Refuse a call that no frame could mend."""
        if whole_frame and self._needs_box:
            raise InputError(
                "this model learnt from boxes, and has no answer for a whole frame: call predict_regions "
                "with a detector's boxes, or give region=(left, top, width, height)"
            )
        if given is None:
            given = {}
        if not hasattr(given, "keys"):
            raise InputError(
                f"inputs is a {type(given).__name__}: give a dict by name, such as {{'speed': 8.5}} "
                "or {'speed': [8.5, 9.0]}"
            )
        found = set(given.keys())
        if found == self._expected:
            return given
        reads = f"this model reads {', '.join(self.names) or 'none'}"
        if self._reads_boxes:
            reads += ", beside each box's size and place, which it finds by itself"
        if unknown := sorted(map(repr, found - self._expected)):
            raise InputError(f"no side input is named {', '.join(unknown)}: {reads}")
        missing = [name for name in self.names if name not in found]
        example = ", ".join(f"{name!r}: ..." for name in self.names)
        raise InputError(f"the side input {', '.join(missing)} is missing: give inputs={{{example}}}")

    def rows(
        self, given: Inputs | None, regions: Sequence[Region | None], size: tuple[int, int]
    ) -> Rows | None:
        """The side inputs [n, S] of checked regions in a picture of this height and width, or None if S is 0."""
        if given is None and not self.count:
            return None
        given = self.check(given, whole_frame=bool(regions) and regions[0] is None)
        if not self.count:
            return None
        columns: list[Sequence[float]] = [_column(name, given[name], len(regions)) for name in self.names]
        if self._reads_boxes:
            columns[:0] = zip(*(box_shares(region, *size) for region in regions), strict=True)
        return np.array(columns, np.float32).T

    def rows_for_gpu(
        self, given: Inputs | None, regions: Sequence[Region | None], image: Any, layout: Layout
    ) -> Rows | None:
        """The same for a frame that the GPU will crop, whose regions have not been checked yet."""
        if not self._reads_boxes:
            return self.rows(given, regions, (1, 1))
        picture = device_picture(image, layout)
        for region in regions:
            fit_box(self._rules, picture.height, picture.width, region)
        return self.rows(given, regions, (picture.height, picture.width))

    def beside(self, items: Iterable[Item], given: Inputs | None) -> Iterator[tuple[Item, Inputs | None]]:
        """Each item with its own values, which are read just after it, as a live source needs."""
        if given is None:
            yield from zip(items, repeat(None))
            return
        series: dict[str, Iterator[float]] = {}
        for name in self.names:
            values: Any = given[name]
            if _is_series(values):
                series[name] = iter(values)
                if isinstance(values, Sized) and isinstance(items, Sized) and len(values) != len(items):
                    raise _miscounted(name, len(values), len(items), "frames")
        count = 0
        for item in items:
            own = {name: given[name] for name in self.names}
            for name, values in series.items():
                try:
                    own[name] = next(values)
                except StopIteration:
                    raise _miscounted(name, count, "more", "frames") from None
            count += 1
            yield item, own
        for name in series:
            if isinstance(values := given[name], Sized) and len(values) != count:
                raise _miscounted(name, len(values), count, "frames")
