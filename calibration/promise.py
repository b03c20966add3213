"""Changes to a bundle's promise, and the rows that a promise needs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

from pydantic import ValidationError

from ..data.degrade.camera import camera_without
from ..data.needs import Needs, Use
from ..runtime.bundle.promise import CameraPart, Promise
from ..runtime.bundle.schema import main_problem
from ..runtime.errors import CalibrationError, InputError
from .risk.bounds import rows_needed

LABELS_PROMISE = Promise(source="data", control="factor")
"""What a bundle of labels promises unless told otherwise."""


class PromiseChanges(TypedDict, total=False):
    """The keywords that change a `Promise`, which explains them. What is left out, or None, stays as it is.

    `alpha` and `sides` may be mappings by factor, and `without` names parts of the camera variation to leave out.
    """

    alpha: float | Mapping[str, float] | None
    delta: float | None
    sides: str | Mapping[str, str] | None
    factor_alphas: Mapping[str, float] | None
    factor_sides: Mapping[str, str] | None
    control: str | None
    method: str | None
    bound: str | None
    scaling: str | None
    per_corruption: bool | None
    as_recorded: bool | None
    camera: Collection[CameraPart] | None
    without: str | Collection[str] | None
    source: str | None
    k: int | None
    groups: Sequence[Sequence[str]] | None
    allocation: str | None
    domain_check: bool | None


class CalibrationChanges(PromiseChanges, total=False):
    """With `factors`, only those are calibrated and reported."""

    factors: str | Sequence[str] | None


def _implied(promise: Promise, changes: dict[str, Any], with_data: bool) -> dict[str, Any]:
    """What else must change, since `changes` rule it out."""
    implied: dict[str, Any] = {}
    if with_data and promise.source == "generated":  # a promise about other pictures, and their corruptions
        implied |= {"source": "data", "per_corruption": False}
    if changes.get("as_recorded"):
        implied["per_corruption"] = False
    if changes.get("source", "data") != "data":
        implied["as_recorded"] = False
    if "alpha" in changes:
        implied["factor_alphas"] = {}
    if "sides" in changes:
        implied["factor_sides"] = {}
    if changes.keys() & {"k", "groups"}:  # either replaces the other
        implied |= {"k": None, "groups": ()}
    if changes.keys() & {"k", "groups", "allocation"}:
        if changes.get("method", "krcps") != "krcps":
            raise InputError("k, groups and allocation belong to K-RCPS: use method krcps, or leave them out")
        implied["method"] = "krcps"
    if changes.get("factor_alphas"):
        implied["control"] = "factor"
    elif (implied | changes).get("method") == "krcps":
        implied["control"] = "average"
    control = (implied | changes).get("control")
    if control == "factor":
        implied.setdefault("method", "rcps")
    elif control is not None:
        implied["factor_alphas"] = {}
    return implied


def changed_promise(promise: Promise, given: PromiseChanges, with_data: bool) -> Promise:
    """Labelled pictures `with_data` move a promise about generated ones to them."""
    if unknown := given.keys() - CalibrationChanges.__annotations__.keys():
        raise InputError(
            f"unknown keyword {min(unknown)!r}: a promise has {', '.join(CalibrationChanges.__annotations__)}"
        )
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name, by_factor in (("alpha", "factor_alphas"), ("sides", "factor_sides")):
        if isinstance(changes.get(name), Mapping):
            changes[by_factor] = changes.pop(name)
    if isinstance(changes.get("factors"), str):
        changes["factors"] = [changes["factors"]]
    changes["camera"] = camera_without(changes.get("camera", promise.camera), changes.pop("without", ()))
    try:
        return Promise.model_validate(promise.model_dump() | _implied(promise, changes, with_data) | changes)
    except ValidationError as error:
        raise CalibrationError(main_problem(error)) from error


def clips_needed(promise: Promise, names: Sequence[str], clips: bool) -> int:
    """The fewest independent rows, or `clips`, that certify the promise in one stratum."""
    alpha = min(map(promise.alpha_of, names))
    return rows_needed(
        alpha, promise.delta, promise.bound, control=promise.control, factors=len(names), sequences=clips
    )


def needs_of(promise: Promise, names: Sequence[str], use: Use, seed: int = 0, unseen: bool = False) -> Needs:
    """What `split` must find for a promise about the factors `names`."""
    rows = clips_needed(promise, names, clips=False)
    clips = clips_needed(promise, names, clips=True)
    if promise.source == "pooled":  # generated rows make up the number
        return Needs(use, rows=1, clips=1, each_factor=False, by_recording=False, seed=seed)
    each_factor = promise.control == "factor"
    by_recording = promise.source == "data" and promise.method == "rcps" and not promise.per_corruption
    return Needs(use, rows, clips, each_factor, by_recording=by_recording, unseen=unseen, seed=seed)
