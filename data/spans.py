"""Factors from the columns of a labelled folder."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import ValidationError

from ..runtime.bundle.factors import Factor, check_names
from ..runtime.bundle.schema import main_problem
from ..runtime.errors import InputError
from .folder import Entry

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


def with_spans(factors: Sequence[Factor], entries: Sequence[Entry]) -> list[Factor]:
    """Each factor's known range is that of its labels in `entries`, the rows that the model learnt from."""
    spanned = []
    for factor, column in zip(factors, np.stack([entry.truth for entry in entries]).T, strict=True):
        labels = column[~np.isnan(column)]
        low, high = labels.min(initial=np.inf), labels.max(initial=-np.inf)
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
