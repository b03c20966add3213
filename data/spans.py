"""Factors and side inputs from the columns of a labelled folder."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import ValidationError

from ..runtime.bundle.factors import BOX, Factor, SideInput, check_names
from ..runtime.bundle.schema import main_problem
from ..runtime.errors import InputError
from .dataset import Role, Row
from .split import Split

_FAR = 1e300


def declared_factors(
    names: Sequence[str], units: Mapping[str, str], limits: Mapping[str, tuple[float, float]]
) -> list[Factor]:
    """What a user has said of each label. Until `with_spans`, a factor's known range is all that its limits allow."""
    if not names:
        raise InputError("name each column of truth.csv to estimate, with --factor NAME")
    if unknown := {*units, *limits} - set(names):
        raise InputError(f"{min(unknown)!r} has a unit or limits, but is not among the factors")
    factors = []
    try:
        check_names(names, [])
        for name in names:
            least, most = limits.get(name, (-math.inf, math.inf))
            if not least < most:
                raise ValueError(f"the limits of {name} must be a least and a greater value")
            ends = least if math.isfinite(least) else None, most if math.isfinite(most) else None
            span = max(least, -_FAR), min(most, _FAR)
            factors.append(Factor(name=name, unit=units.get(name, ""), span=span, limits=ends))
    except ValueError as error:
        raise InputError(main_problem(error) if isinstance(error, ValidationError) else error) from error
    return factors


def with_spans(factors: Sequence[Factor], rows: Sequence[Row]) -> list[Factor]:
    """Each factor's known range is that of its labels in the `rows` that the model learnt from."""
    spanned = []
    for factor, column in zip(factors, np.stack([row.truth for row in rows]).T, strict=True):
        labels = column[~np.isnan(column)]
        low = labels.min(initial=np.inf)
        high = labels.max(initial=-np.inf)
        if not low < high:
            raise InputError(
                f"{factor.name} does not vary in the training rows, so there is nothing to learn"
            )
        if np.spacing(max(abs(low), abs(high))) > (high - low) / 2000:
            raise InputError(
                f"{factor.name} varies too little beside its size for float32: subtract {low:g} from it"
            )
        span = max(float(low), factor.least), min(float(high), factor.most)
        spanned.append(factor.model_copy(update={"span": span}))
    return spanned


def check_inputs(factors: Sequence[str], inputs: Sequence[str]) -> None:
    """The names that a user gives with --input."""
    if boxed := {name.casefold() for name in inputs}.intersection(BOX):
        raise InputError(f"a box's size and place are read by themselves: leave out --input {min(boxed)}")
    try:
        check_names([*factors, *inputs], [])
        for name in inputs:
            SideInput(name=name, span=(0, 1))
    except ValueError as error:
        raise InputError(main_problem(error) if isinstance(error, ValidationError) else error) from error


def side_inputs(split: Split) -> tuple[SideInput, ...]:
    """Each side input, with its range in the rows that train and tune."""
    values = np.stack([row.inputs for row in split.rows_of(Role.TRAIN, Role.TUNE)])
    found = []
    for name, column in zip(split.inputs, values.T, strict=True):
        low = float(column.min())
        high = float(column.max())
        if low == high and name not in BOX:
            raise InputError(f"{name} does not vary in the training rows: leave out --input {name}")
        found.append(SideInput(name=name, span=(low, high)))
    return tuple(found)


def needs_box(split: Split) -> bool:
    """Whether a model that learns from these rows has never seen a whole frame."""
    return all(row.box is not None for row in split.rows_of(Role.TRAIN, Role.TUNE))
