"""What RCPS and K-RCPS share: checked inputs, the clips in random order, and refusals that name their cause."""

import math
import zlib
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...runtime.bundle.promise import Bound, Control, Scaling
from ...runtime.errors import CalibrationError
from ...runtime.guarantee.intervals import FLOOR, half_widths
from .arrays import Rows, numbered, numeric, per_coordinate
from .bounds import check_choice, checked_alphas, rows_needed
from .critical import ROUNDING, Observations
from .result import Calibration

_SAMPLE = 1 << 16  # values that are enough to recognise swapped or vanishingly small inputs
_USELESS = 100  # intervals this many times as long as the largest error say nothing


class Problem:
    """A row with no `sequences` is a clip of one. Rows with no known value are left out."""

    def __init__(
        self,
        data: Observations,
        alpha: ArrayLike,
        delta: float,
        bound: Bound,
        scaling: Scaling,
        control: Control,
        sequences: ArrayLike | None,
        strata: ArrayLike | None,
        units: ArrayLike | None,
        names: ArrayLike | None,
        seed: int | None,
    ) -> None:
        self.alphas = per_coordinate("alpha", checked_alphas(alpha, delta, bound, control), data.shape)
        check_choice("scaling", scaling, Scaling)
        n = len(data.truth)
        self.data = data
        self.delta = delta
        self.bound: Bound = bound
        self.scaling: Scaling = scaling
        self.control: Control = control
        self.names = None if names is None else per_coordinate("names", names, data.shape)
        self.units = np.ones(math.prod(data.shape), data.dtype)
        if units is not None:
            given = numeric("units", units)
            if given.shape != data.shape or not np.all((given > 0) & np.isfinite(given)):
                raise CalibrationError(f"units must be positive numbers in one row's shape, {data.shape}")
            self.units[:] = given.reshape(-1)
        self.scaled = units is not None and scaling == "additive"
        self.seed = self._own_seed() if seed is None else seed
        self.rng = np.random.default_rng(self.seed)
        self.sequences = sequences is not None
        clips = np.arange(n) if sequences is None else numbered("sequences", sequences, (n,))[1]
        rows = np.arange(n) if data.known is None else np.flatnonzero(data.known.reshape(n, -1).any(1))
        distinct, clips = np.unique(clips[rows], return_inverse=True)
        self.count = len(distinct)
        self.rank = np.full(n, -1)  # each row's clip, by its place in the shuffle
        self.rank[rows] = self.rng.permutation(self.count)[clips]
        self.order = rows[np.argsort(self.rank[rows], kind="stable")]
        self.strata = None if strata is None or not n else numbered("strata", strata, (n,))

    def _own_seed(self) -> int:
        """One fixed shuffle would favour the same places in every sorted table. This one differs by table."""
        data = self.data
        some = slice(None, None, len(self.data.truth) // 64 + 1)
        truth = data.truth[some] if data.known is None else data.truth[some][data.known[some]]
        return zlib.crc32(data.point[some].tobytes() + truth.tobytes())

    def _name(self, column: int) -> str:
        if self.names is not None:
            return str(self.names[column])
        return "coordinate " + ",".join(map(str, np.unravel_index(column, self.data.shape or (1,))))

    def parts(self, set_aside: int = 0) -> list[tuple[Rows, Rows]]:
        """Each stratum's rows and their clip numbers, without the first `set_aside` clips."""
        rows = self.order[self.rank[self.order] >= set_aside]
        named = [("", rows)]
        if self.strata is not None:
            labels, numbers = self.strata
            named = [(f" of {str(label)!r}", rows[numbers[rows] == i]) for i, label in enumerate(labels)]
        aside = f" left after {set_aside} were set aside to choose the groups' lambdas" if set_aside else ""
        parts = [(members, np.unique(self.rank[members], return_inverse=True)[1]) for _, members in named]
        for (name, _), part in zip(named, parts, strict=True):
            self._check_count(*part, name + aside)
        self._check_quantiles()
        return parts

    def needed(self, alpha: float) -> int:
        return rows_needed(
            alpha,
            self.delta,
            self.bound,
            control=self.control,
            factors=len(self.units),
            sequences=self.sequences,
        )

    def _check_count(self, rows: Rows, clips: Rows, which: str) -> None:
        starts = np.flatnonzero(np.diff(clips, prepend=-1))
        alphas = self.alphas if self.control == "factor" else self.alphas[:1]
        counts = np.full(len(alphas), len(starts))
        if self.control == "factor" and self.data.known is not None and len(rows):
            counts = np.logical_or.reduceat(self.data.known_in(rows), starts).sum(0)
        needed = np.array(list(map(cache(self.needed), alphas.tolist())))
        worst = int((needed - counts).argmax())
        if counts[worst] < needed[worst]:
            noun = "sequences" if self.sequences else "rows"
            labelled = "" if self.data.known is None else " with labels"
            alike = np.ptp(needed) == 0 and np.ptp(counts) == 0
            whose = "" if alike else f" for {self._name(worst)}"
            raise CalibrationError(
                f"{counts[worst]} {noun}{labelled}{which} are too few{whose}: alpha={alphas[worst]} and "
                f"delta={self.delta} need at least {needed[worst]}. Add {noun}, or raise alpha or delta"
            )

    def _check_quantiles(self) -> None:
        """Refuse, from a sample of rows, inputs that cannot mean what they say."""
        rows = self.order[: max(_SAMPLE // len(self.units), 16)]
        swapped = np.zeros(len(self.units))
        largest = 0.0
        widest = 0.0
        for _, (truth, point, lower, upper) in self.data.pieces(rows):
            swapped += (lower > upper).sum(0)
            with np.errstate(over="ignore"):
                largest = max(largest, float(np.nanmax(np.abs(truth - point))))
                widest = max(widest, float((upper - lower).max()))
        if swapped.mean() > 0.9 * len(rows):
            raise CalibrationError(
                "lower is above upper nearly everywhere: the order is truth, point, lower, upper"
            )
        if largest > 0 and max(largest, widest) < FLOOR:
            raise CalibrationError(
                f"the errors are about {largest:.0e}, below the least half-width of {FLOOR}: "
                "rescale the data to a smaller unit"
            )

    def _check_useful(self, lam: NDArray[np.float64]) -> None:
        """Refuse a multiplier [d] that was inflated to stretch sides of next to no width."""
        typical = np.zeros((2, 1, len(lam)))
        largest = np.zeros(len(lam))
        for _, (truth, point, lower, upper) in self.data.pieces(self.order):
            typical += half_widths(point, lower, upper).sum(1, np.float64, keepdims=True) / len(self.order)
            largest = np.fmax(largest, np.fmax.reduce(np.abs(truth - point)))
        narrow = np.zeros(len(lam))
        crossed = np.zeros(len(lam))
        guarded = ~self.data.free[:, None]
        for _, (truth, point, lower, upper) in self.data.pieces(self.order):
            halves = half_widths(point, lower, upper)
            errors = np.stack([point - truth, truth - point])
            collapsed = (halves <= np.maximum(typical / _USELESS, FLOOR)) & guarded
            narrow += collapsed.any(0).sum(0) / len(self.order)
            crossed += ((halves <= FLOOR) & (errors > FLOOR) & guarded).sum((0, 1))
        # Coordinates are judged alone where each has its own promise, and otherwise together.
        totals = np.stack([lam * typical.max((0, 1)) / self.units, largest / self.units, narrow, crossed])
        if self.control != "factor":
            totals = totals.mean(1, keepdims=True)
        many = 0.02 + 8 / len(self.order)  # more narrow sides than an even spread of widths has by chance
        for i, (length, error, narrow, crossed) in enumerate(totals.T.tolist()):
            waste = length / error if error else 0
            if waste > _USELESS and (crossed or narrow > many or waste > _USELESS**2):
                whose = f" for {self._name(i)}" if self.control == "factor" else ""
                cause = "are crossed (lower above point, or upper below it), or " if crossed else ""
                raise CalibrationError(
                    f"{narrow:.2%} of the quantiles{whose} {cause}have almost no width on one side. A multiplier "
                    f"that stretches them makes intervals {waste:.3g} times the largest error: use additive scaling"
                )

    def critical(self, rows: Rows) -> NDArray[np.float32]:
        return self.data.critical(rows, self.scaling, self.units)

    def finish(self, lam: float | NDArray[np.float64], n: int, groups: Rows | None = None) -> Calibration:
        """Round up, so that the float32 arithmetic of serving covers all that calibration counted."""
        values = np.asarray(lam, np.float64) * (self.units if self.scaled else 1)
        values = values + ROUNDING * np.abs(values)
        if self.scaling == "multiplicative":
            values = np.maximum(values, 0)
        if not np.all(np.abs(values) < np.finfo(np.float32).max):
            raise CalibrationError(
                "no finite lambda controls the risk: rescale the data, or use additive scaling"
            )
        if self.scaling == "multiplicative" and values.max() > _USELESS:
            self._check_useful(np.broadcast_to(values, self.units.shape))
        shape = self.data.shape

        def compact(each: NDArray[Any]) -> Any:
            return each[0].item() if np.all(each == each[0]) else each.reshape(shape).copy()

        return Calibration(
            values.reshape(shape) if values.ndim else float(values),
            self.scaling,
            compact(self.alphas),
            self.delta,
            self.bound,
            n,
            self.seed,
            shape,
            self.data.dtype,
            None if groups is None else groups.reshape(shape),
            compact(self.data.sides),
            self.control,
        )
