"""manifest.json: what a bundle holds, and the calibration of each of its engines."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, ValidationError, model_validator

from ..errors import BundleError
from .factors import BOX, Factor, SideInput, check_names
from .migration import migrated_manifest
from .promise import Promise
from .schema import Record, main_problem

FORMAT = 3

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
    """Frames are uint8 [height, width, 3], with a fourth channel when the encoder reads a `mask`.

    `fit` is how a picture of another shape gets there: its largest centred `crop` of these
    proportions, or the whole of it with a `stretch`.
    """

    width: Side
    height: Side
    mask: bool
    fit: Literal["crop", "stretch"] = "crop"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3 + self.mask


class Outputs(Record):
    """What follows the quantiles in the encoder's output: a `summary` for the domain check, and the
    `features` from which a generator's styles are read."""

    summary: Length
    features: Annotated[int, Field(ge=0, le=1 << 16)] = 0


class GeneratorSizes(Record):
    z: Length
    styles: Length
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


class Widths(Record):
    """Each factor's mean width on the calibration rows as they were recorded, in its unit.

    `as_recorded` is what a promise about those rows alone would give, and `blind` is the width of an
    interval that ignores the picture.
    """

    served: tuple[float, ...]
    as_recorded: tuple[float, ...]
    blind: tuple[float, ...]


class EngineCalibration(Record):
    """The bundle's promise, secured on one engine from `n` independent rows.

    An engine whose kernels round differently at another `batch` size has an entry for that size too.
    `probes` is the engine's [frame][lower, point, upper][factor] output on the probe frames, and
    `probe_scores` their domain scores. `relative_width` is the mean width over that of fp32, on the
    same tuning rows. `detector` names the out-of-domain check's file, and `split` is the digest of the
    labelled rows that were used.
    """

    backend: Backend
    precision: Precision
    batch: PositiveInt = 1
    version: str
    lam: float | tuple[float, ...]
    n: PositiveInt
    seed: NonNegativeInt
    relative_width: float
    probes: tuple[tuple[tuple[float, ...], tuple[float, ...], tuple[float, ...]], ...]
    probe_scores: tuple[float, ...] = ()
    detector: FileName | None = None
    split: str | None = None
    widths: Widths | None = None


class Manifest(Record):
    format: Literal[3] = FORMAT
    description: str
    preprocessing: Preprocessing
    outputs: Outputs
    generator: GeneratorSizes | None = None
    networks: dict[str, dict[str, JsonValue]]  # each architecture, for the record and for baselines
    factors: Annotated[tuple[Factor, ...], Field(min_length=1)]  # all that the encoder estimates
    inputs: tuple[SideInput, ...] = ()  # a box's four come first
    needs_box: bool = False  # it learnt from boxes alone, so a whole frame is refused
    probe_inputs: tuple[tuple[float, ...], ...] = ()
    corruptions: Annotated[tuple[str, ...], Field(min_length=1)]
    files: dict[FileName, File] = Field(default_factory=dict)
    plans: tuple[Plan, ...] = ()
    promise: Promise = Promise()
    data: str | None = None  # a fingerprint of the labelled files' names and labels
    split: str | None = None  # the digest of the labelled rows behind the promise, with their roles
    ledger: FileName | None = None  # what each labelled picture was used for
    clip_frames: PositiveInt | None = None
    calibrations: tuple[EngineCalibration, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> "Manifest":
        names = [factor.name for factor in self.factors]
        check_names(names, [factor.group for factor in self.factors])
        if not all(factor.fits(self.generator.styles if self.generator else 0) for factor in self.factors):
            raise ValueError("a factor's channel or direction does not fit the style vector")
        if not {*self.promise.factors} <= {*names} or (self.generator is None) != (
            self.outputs.features == 0
        ):
            raise ValueError("the promise or the generator does not fit the encoder")
        check_names([*names, *(each.name for each in self.inputs)], [])
        if self.needs_box and not self.reads_boxes:
            raise ValueError("an encoder that needs a box must read its size and place")
        if any(len(row) != len(self.inputs) for row in self.probe_inputs):
            raise ValueError("the probes do not have one value per side input")
        for entry in self.calibrations:
            if entry.split != self.split:
                raise ValueError("a calibration is of other rows than the promise")
            rows = [row for probe in entry.probes for row in probe]
            rows += [entry.lam] if isinstance(entry.lam, tuple) else []
            if not entry.probes or any(len(row) != len(self.names) for row in rows):
                raise ValueError("a calibration does not have one value per factor")
            checked = entry.detector is not None and len(entry.probe_scores) == len(entry.probes)
            if checked != self.promise.domain_check:
                raise ValueError("a calibration's domain check does not match the promise")
        return self

    @property
    def reported(self) -> tuple[Factor, ...]:
        """The factors that the promise covers. No other is ever shown."""
        chosen = self.promise.factors
        return tuple(factor for factor in self.factors if not chosen or factor.name in chosen)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(factor.name for factor in self.reported)

    @property
    def reads_boxes(self) -> bool:
        return tuple(each.name for each in self.inputs[: len(BOX)]) == BOX

    @property
    def user_inputs(self) -> tuple[SideInput, ...]:
        """The side inputs that a caller gives by name."""
        return self.inputs[len(BOX) :] if self.reads_boxes else self.inputs

    @property
    def labelled(self) -> bool:
        """Whether the truth comes from a user's labels, so that no generator can supply it."""
        return any(factor.kind == "label" for factor in self.factors)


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
        version = content["format"]
        checksum = content.pop("checksum", None)
        digest = _digest(content)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BundleError(f"{place} is damaged, or is not a semint manifest: {remedy}") from error
    if isinstance(version, int) and version > FORMAT:
        raise BundleError(f"{place} has format {version}, newer than this release's {FORMAT}: upgrade semint")
    if checksum != digest:
        raise BundleError(f"{place} is damaged or was edited (its checksum differs): {remedy}")
    try:
        return Manifest.model_validate(migrated_manifest(content))
    except ValidationError as error:
        raise BundleError(f"{place} is invalid ({main_problem(error)}): {remedy}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BundleError(f"{place} is not a manifest of format {version}: {remedy}") from error
