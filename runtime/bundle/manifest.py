"""manifest.json: what a bundle holds, and the calibration of each of its engines."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, ValidationError, model_validator

from ..errors import BundleError
from .factors import Factor, check_names
from .promise import Promise
from .schema import Record, main_problem

FORMAT = 1

Backend = Literal["onnxruntime", "openvino", "cuda", "tensorrt"]
Precision = Literal["fp32", "fp16", "bf16", "int8"]
# No separator and no leading dot, so a name cannot lead out of the bundle's folder.
FileName = Annotated[str, Field(max_length=128, pattern=r"^[a-z0-9][a-z0-9._-]*$")]
Side = Annotated[int, Field(gt=0, le=2048)]
Length = Annotated[int, Field(gt=0, le=1 << 16)]


class File(Record):
    size: NonNegativeInt
    sha256: str


class Preprocessing(Record):
    """Frames are uint8 [size, size, 3], or [size, size, 4] when the encoder reads a `mask`."""

    size: Side
    mask: bool
    crop: Literal["centre"] = "centre"
    resize: Literal["area-linear"] = "area-linear"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, 3 + self.mask


class Sizes(Record):
    z: Length
    styles: Length
    summary: Length
    features: Length
    resolution: Side


class Plan(Record):
    """A TensorRT plan, and everything that it was built from and for."""

    file: FileName
    graph: FileName
    graph_sha256: str
    tensorrt: str
    gpu: str
    profiles: tuple[dict[str, tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]], ...]
    flags: tuple[str, ...]


class EngineCalibration(Record):
    """The bundle's promise, secured on one engine from `n` independent rows.

    `probes` is the engine's [frame][lower, point, upper][factor] output on the probe frames, and
    `probe_scores` their domain scores. `relative_width` is the mean width over that of fp32, on the
    same tuning rows. `detector` names the out-of-domain check's file.
    """

    backend: Backend
    precision: Precision
    version: str
    lam: float | tuple[float, ...]
    n: PositiveInt
    seed: NonNegativeInt
    relative_width: float
    probes: tuple[tuple[tuple[float, ...], tuple[float, ...], tuple[float, ...]], ...]
    probe_scores: tuple[float, ...] = ()
    detector: FileName | None = None


class Manifest(Record):
    format: Literal[1] = FORMAT
    description: str
    preprocessing: Preprocessing
    sizes: Sizes
    networks: dict[str, dict[str, JsonValue]]  # each architecture, for the record and for baselines
    factors: Annotated[tuple[Factor, ...], Field(min_length=1)]
    corruptions: Annotated[tuple[str, ...], Field(min_length=1)]
    files: dict[FileName, File] = Field(default_factory=dict)
    plans: tuple[Plan, ...] = ()
    promise: Promise = Promise()
    data: str | None = None  # a fingerprint of the labelled folder behind the promise
    calibrations: tuple[EngineCalibration, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> "Manifest":
        check_names(self.names, [factor.group for factor in self.factors])
        if any(factor.channel >= self.sizes.styles for factor in self.factors):
            raise ValueError("a factor's channel is past the end of the style vector")
        for entry in self.calibrations:
            rows = [row for probe in entry.probes for row in probe]
            rows += [entry.lam] if isinstance(entry.lam, tuple) else []
            if not entry.probes or any(len(row) != len(self.factors) for row in rows):
                raise ValueError("a calibration does not have one value per factor")
            checked = entry.detector is not None and len(entry.probe_scores) == len(entry.probes)
            if checked != self.promise.domain_check:
                raise ValueError("a calibration's domain check does not match the promise")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(factor.name for factor in self.factors)


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def encode(manifest: Manifest) -> bytes:
    """JSON with a checksum, since one changed digit of a lambda would void the guarantee unseen."""
    content = manifest.model_dump(mode="json")
    return json.dumps({**content, "checksum": _digest(content)}, indent=1).encode() + b"\n"


def decode(data: bytes, place: str) -> Manifest:
    remedy = "copy or export the bundle again"
    try:
        content = json.loads(data)
        version, checksum = content["format"], content.pop("checksum", None)
        digest = _digest(content)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BundleError(f"{place} is damaged, or is not a semint manifest: {remedy}") from error
    if isinstance(version, int) and version > FORMAT:
        raise BundleError(f"{place} has format {version}, newer than this release's {FORMAT}: upgrade semint")
    if checksum != digest:
        raise BundleError(f"{place} is damaged or was edited (its checksum differs): {remedy}")
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        raise BundleError(f"{place} is invalid ({main_problem(error)}): {remedy}") from error
