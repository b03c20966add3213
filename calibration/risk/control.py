"""RCPS (Bates et al. 2021) and K-RCPS (Teneggi et al. 2023) on arrays from any model."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...runtime.bundle.promise import Allocation, Bound, Control, Scaling
from ...runtime.errors import CalibrationError
from ...runtime.guarantee.intervals import Floats, half_widths, reach
from .allocation import allocate, loss_groups
from .bounds import check_choice, check_levels, rows_needed
from .critical import ROUNDING, Observations, Rows, numeric
from .search import own_lambdas, shared_lambda

GROUPS = 8


@dataclass(frozen=True, eq=False)
class Calibration:
    """A certified `lam`: a float, or an array shaped like one row.

    `n` counts the independent rows or sequences that certify it, and `seed` is their shuffle's.
    K-RCPS also gives each coordinate's group in `groups`.
    """

    lam: float | NDArray[np.float64]
    scaling: Scaling
    alpha: float
    delta: float
    bound: Bound
    n: int
    seed: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    groups: Rows | None = None

    def apply(self, point: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> tuple[Floats, Floats]:
        """The calibrated lower and upper ends, for one row or for [n, ...]."""
        arrays = [numeric(*named) for named in (("point", point), ("lower", lower), ("upper", upper))]
        shapes = [array.shape for array in arrays]
        if len(set(shapes)) > 1 or shapes[0][max(len(shapes[0]) - len(self.shape), 0) :] != self.shape:
            raise CalibrationError(
                f"point, lower and upper must share a shape ending in {self.shape}, not {shapes}"
            )
        if not all(np.isfinite(array).all() for array in arrays):
            raise CalibrationError("the quantiles hold NaN or infinity: no interval can be certified there")
        dtype = np.result_type(self.dtype, *arrays)
        centre, *ends = (array.astype(dtype, copy=False) for array in arrays)
        below, above = reach(half_widths(centre, *ends), np.asarray(self.lam, dtype), self.scaling)
        return centre - below, centre + above


def _numbered(name: str, labels: ArrayLike, shape: tuple[int, ...]) -> tuple[NDArray[Any], Rows]:
    """The distinct labels, and each item's place among them."""
    array = np.asarray(labels)
    if array.shape != shape:
        raise CalibrationError(f"{name} has shape {array.shape}: give one label each, in shape {shape}")
    distinct, numbers = np.unique(array.astype(str) if array.dtype == object else array, return_inverse=True)
    return distinct, numbers.reshape(-1)


class _Problem:
    """Checked inputs, with the independent units in random order."""

    def __init__(
        self,
        data: Observations,
        alpha: float,
        delta: float,
        bound: Bound,
        scaling: Scaling,
        sequences: ArrayLike | None,
        strata: ArrayLike | None,
        units: ArrayLike | None,
        seed: int | None,
    ) -> None:
        check_levels(alpha, delta, bound)
        check_choice("scaling", scaling, Scaling)
        n = len(data.truth)
        self.data, self.alpha, self.delta = data, alpha, delta
        self.bound: Bound = bound
        self.scaling: Scaling = scaling
        self.units = np.ones(math.prod(data.shape), data.dtype)
        if units is not None:
            given = numeric("units", units)
            if given.shape != data.shape or not np.all((given > 0) & np.isfinite(given)):
                raise CalibrationError(f"units must be positive numbers in one row's shape, {data.shape}")
            self.units[:] = given.reshape(-1)
        self.scaled = units is not None and scaling == "additive"
        # One fixed shuffle would favour the same places in every sorted table. A seed taken from
        # the data is repeatable, and yet differs from table to table.
        self.seed = (
            zlib.crc32(data.point[:: n // 64 + 1].tobytes() + data.truth[:: n // 64 + 1].tobytes())
            if seed is None
            else seed
        )
        self.rng = np.random.default_rng(self.seed)
        clips = np.arange(n) if sequences is None else _numbered("sequences", sequences, (n,))[1]
        self.count = int(clips.max(initial=-1)) + 1
        self.rank = self.rng.permutation(self.count)[clips]  # [n]: each row's unit
        self.order = np.argsort(self.rank, kind="stable")
        self.noun = "rows" if sequences is None else "sequences"
        self.strata = None if strata is None or not n else _numbered("strata", strata, (n,))

    def parts(self, needed: int, set_aside: int = 0) -> list[tuple[Rows, Rows]]:
        """Each stratum's rows and their unit numbers, without the first `set_aside` units."""
        rows = self.order[self.rank[self.order] >= set_aside]
        named = [("", rows)]
        if self.strata is not None:
            labels, numbers = self.strata
            named = [(f" of {str(label)!r}", rows[numbers[rows] == i]) for i, label in enumerate(labels)]
        parts = []
        for name, members in named:
            distinct, units = np.unique(self.rank[members], return_inverse=True)
            if len(distinct) < needed:
                aside = (
                    f" left after {set_aside} were set aside to choose the groups' lambdas"
                    if set_aside
                    else ""
                )
                raise CalibrationError(
                    f"{len(distinct)} {self.noun}{name}{aside} are too few: alpha={self.alpha} and "
                    f"delta={self.delta} need at least {needed}. Add {self.noun}, or raise alpha or delta"
                )
            parts.append((members, units))
        return parts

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
        shape = self.data.shape
        return Calibration(
            values.reshape(shape) if values.ndim else float(values),
            self.scaling,
            self.alpha,
            self.delta,
            self.bound,
            n,
            self.seed,
            shape,
            self.data.dtype,
            None if groups is None else groups.reshape(shape),
        )


def rcps(
    truth: ArrayLike,
    point: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    alpha: float = 0.1,
    delta: float = 0.1,
    *,
    bound: Bound = "wsr",
    scaling: Scaling = "multiplicative",
    control: Control = "average",
    sequences: ArrayLike | None = None,
    strata: ArrayLike | None = None,
    units: ArrayLike | None = None,
    seed: int | None = None,
) -> Calibration:
    """The least widening that keeps the expected share of missed values at most `alpha`, with
    probability at least 1 - `delta`. The four arrays are [n, ...], from rows unseen in training.

    `control="factor"` holds every coordinate to `alpha` at once, with a lambda each. Rows with one
    id in `sequences` [n] count as one row. The promise holds for each label in `strata` [n], not
    only for their mix. Additive widening is in proportion to `units`, shaped like a row.
    """
    data = Observations.of(truth, point, lower, upper)
    problem = _Problem(data, alpha, delta, bound, scaling, sequences, strata, units, seed)
    clips = sequences is not None
    needed = rows_needed(alpha, delta, bound, control=control, factors=len(problem.units), sequences=clips)
    lams = [
        own_lambdas(problem.critical(rows), numbers, alpha, delta, bound, clips)
        if control == "factor"
        else shared_lambda(problem.critical(rows), numbers, alpha, delta, bound)
        for rows, numbers in problem.parts(needed)
    ]
    # The largest needs no split of delta: it fails only if the hardest stratum's own lambda does.
    return problem.finish(np.array(lams).max(0), problem.count)


def krcps(
    truth: ArrayLike,
    point: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    alpha: float = 0.1,
    delta: float = 0.1,
    *,
    k: int = GROUPS,
    groups: ArrayLike | None = None,
    allocation: Allocation = "direct",
    n_opt: int | None = None,
    bound: Bound = "wsr",
    scaling: Scaling = "multiplicative",
    sequences: ArrayLike | None = None,
    strata: ArrayLike | None = None,
    units: ArrayLike | None = None,
    seed: int | None = None,
) -> Calibration:
    """`rcps`'s promise with shorter intervals, from one lambda per group of coordinates.

    `n_opt` rows choose the lambdas, and the others certify one shift of them. The `k` groups are
    found from the losses, unless `groups` labels each coordinate. `allocation` is "direct", or
    "convex" for the published relaxation. Lengths are compared in `units`.
    """
    data = Observations.of(truth, point, lower, upper)
    problem = _Problem(data, alpha, delta, bound, scaling, sequences, strata, units, seed)
    check_choice("allocation", allocation, Allocation)
    needed = rows_needed(alpha, delta, bound)
    if n_opt is None:
        n_opt = max(min(problem.count // (8 if len(problem.units) >= 256 else 4), problem.count - needed), 1)
        n_opt = min(n_opt, max((1 << 21) // len(problem.units), 64))
    if k < 1 or n_opt < 1:
        raise CalibrationError(f"k and n_opt must be 1 or more, not {k} and {n_opt}")
    parts = problem.parts(needed, n_opt)

    tuning = np.flatnonzero(problem.rank < n_opt)
    critical = problem.critical(tuning)
    if not np.isfinite(critical).all():
        raise CalibrationError(
            "some errors overflow their intervals' widths: rescale the data, or use additive scaling"
        )
    members = loss_groups(critical, k) if groups is None else _numbered("groups", groups, data.shape)[1]
    lams = allocate(data, tuning, critical, members, problem.units, alpha, scaling, allocation, problem.rng)
    start = lams[members].astype(np.float32)
    del critical

    def shift(rows: Rows, numbers: Rows) -> float:
        remaining = problem.critical(rows)
        remaining -= start
        return shared_lambda(remaining, numbers, alpha, delta, bound)

    beta = max(shift(*part) for part in parts)
    return problem.finish(
        start.astype(np.float64) + beta + ROUNDING * abs(beta), problem.count - n_opt, members
    )
