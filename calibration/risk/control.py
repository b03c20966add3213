"""RCPS (Bates et al. 2021) and K-RCPS (Teneggi et al. 2023) on arrays from any model."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...runtime.bundle.promise import Allocation, Bound, Control, Scaling, Sides
from ...runtime.errors import CalibrationError
from .allocation import allocate, loss_groups
from .arrays import Rows, numbered
from .bounds import check_choice
from .critical import ROUNDING, Observations
from .problem import Problem
from .result import Calibration
from .search import own_lambdas, shared_lambda

GROUPS = 8


def rcps(
    truth: ArrayLike,
    point: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    alpha: ArrayLike = 0.1,
    delta: float = 0.1,
    *,
    bound: Bound = "wsr",
    scaling: Scaling = "multiplicative",
    control: Control = "average",
    sides: Sides | ArrayLike = "both",
    known: ArrayLike | None = None,
    sequences: ArrayLike | None = None,
    strata: ArrayLike | None = None,
    units: ArrayLike | None = None,
    names: ArrayLike | None = None,
    seed: int | None = None,
) -> Calibration:
    """The least widening that keeps the expected share of missed values at most `alpha`, with
    probability at least 1 - `delta`. The four arrays are [n, ...], from rows unseen in training.

    `control="factor"` holds every coordinate to `alpha` at once, with a lambda each; `alpha` may then
    be shaped like a row. `sides` "lower" or "upper", for all coordinates or for each, certifies that
    end alone. `known`, shaped like `truth`, is false where a label is missing. Rows with one id in
    `sequences` [n] count as one row. The promise holds for each label in `strata` [n], not only for
    their mix. Additive widening is in proportion to `units`, and refusals use `names`; both are
    shaped like a row.
    """
    data = Observations.of(truth, point, lower, upper, known=known, sides=sides)
    problem = Problem(data, alpha, delta, bound, scaling, control, sequences, strata, units, names, seed)

    def least(rows: Rows, clips: Rows) -> float | NDArray[np.float64]:
        critical = problem.critical(rows)
        if control == "factor":
            return own_lambdas(critical, clips if problem.sequences else None, problem.alphas, delta, bound)
        return shared_lambda(critical, clips, float(problem.alphas[0]), delta, bound)

    lams = [least(*part) for part in problem.parts()]
    # The largest needs no split of delta: it fails only if the hardest stratum's own lambda does.
    return problem.finish(np.array(lams).max(0), problem.count)


def krcps(
    truth: ArrayLike,
    point: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    alpha: ArrayLike = 0.1,
    delta: float = 0.1,
    *,
    k: int = GROUPS,
    groups: ArrayLike | None = None,
    allocation: Allocation = "direct",
    n_opt: int | None = None,
    bound: Bound = "wsr",
    scaling: Scaling = "multiplicative",
    sides: Sides | ArrayLike = "both",
    known: ArrayLike | None = None,
    sequences: ArrayLike | None = None,
    strata: ArrayLike | None = None,
    units: ArrayLike | None = None,
    names: ArrayLike | None = None,
    seed: int | None = None,
) -> Calibration:
    """`rcps`'s promise with shorter intervals, from one lambda per group of coordinates.

    `n_opt` rows choose the lambdas, and the others certify one shift of them. The `k` groups are
    found from the losses, unless `groups` labels each coordinate. `allocation` is "direct", or
    "convex" for the published relaxation. Lengths are compared in `units`.
    """
    data = Observations.of(truth, point, lower, upper, known=known, sides=sides)
    problem = Problem(data, alpha, delta, bound, scaling, "average", sequences, strata, units, names, seed)
    check_choice("allocation", allocation, Allocation)
    alpha = float(problem.alphas[0])
    needed = problem.needed(alpha)
    if n_opt is None:
        n_opt = max(min(problem.count // (8 if len(problem.units) >= 256 else 4), problem.count - needed), 1)
        n_opt = min(n_opt, max((1 << 21) // len(problem.units), 64))
    if k < 1 or n_opt < 1:
        raise CalibrationError(f"k and n_opt must be 1 or more, not {k} and {n_opt}")
    parts = problem.parts(n_opt)

    tuning = np.flatnonzero((problem.rank >= 0) & (problem.rank < n_opt))
    critical = problem.critical(tuning)
    if np.isinf(critical).any():
        raise CalibrationError(
            "some errors overflow their intervals' widths: rescale the data, or use additive scaling"
        )
    members = loss_groups(critical, k) if groups is None else numbered("groups", groups, data.shape)[1]
    lams = allocate(data, tuning, critical, members, problem.units, alpha, scaling, allocation, problem.rng)
    start = lams[members].astype(np.float32)
    del critical

    def shift(rows: Rows, clips: Rows) -> float:
        remaining = problem.critical(rows)
        remaining -= start
        return shared_lambda(remaining, clips, alpha, delta, bound)

    beta = max(shift(*part) for part in parts)
    return problem.finish(
        start.astype(np.float64) + beta + ROUNDING * abs(beta), problem.count - n_opt, members
    )
