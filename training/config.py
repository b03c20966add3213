"""What to train: a preset's name or a TOML file."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ..data.degrade.camera import camera_without
from ..data.degrade.corruptions import Corruption
from ..runtime.bundle.factors import Name, Unit, check_names
from ..runtime.bundle.promise import CAMERA, CameraPart
from ..runtime.bundle.schema import Record, main_problem
from ..runtime.errors import InputError
from .factors.settings import FactorConfig
from .loops.settings import SOURCES, GeneratorConfig, Schedule, Share

PRESETS = Path(__file__).with_name("presets")
Side = Annotated[int, Field(ge=32, le=2048)]
Width = Annotated[int, Field(ge=8)]  # PyTorch 2.13 corrupts memory in the gradient of a narrower one on a CPU
CorruptionName = Annotated[str, AfterValidator(lambda name: Corruption.named(name).name)]

_PATHS = {
    "data": ("folder", "unlabelled"),
    "generator": ("checkpoint", "images"),
    "encoder": ("weights", "identity_weights", "vgg_weights"),
}
IMAGENET = "imagenet"
AUTO = "auto"
NONE = "none"
LOCAL = "local-dir:"
"""timm's prefix for a folder that holds a model's config.json and weights."""


class EncoderConfig(Schedule):
    """`backbone` and `teacher` are timm's names, "none" or "auto", and a teacher may be a bundle's folder.

    With a `backbone` of any of these, the settings that are not given follow it. A teacher reads at most
    `taught` pictures. With labels and a generator, the styles are learnt afterwards in `style_steps`.
    """

    backbone: Annotated[str, Field(min_length=1)] | None = None
    teacher: Annotated[str, Field(min_length=1)] | None = None
    taught: Annotated[int, Field(ge=100)] = 12_000
    style_steps: PositiveInt | None = 1000
    size: Side | tuple[Side, Side] | None = None
    fit: Literal["crop", "stretch"] | None = None
    epochs: PositiveInt | None = None
    batch: Annotated[int, Field(ge=2)] = 32
    depth: Literal[10, 18, 34, 50] = 18
    widths: tuple[Width, Width, Width, Width] = (64, 128, 256, 512)
    stem: Literal["resnet", "patch"] = "resnet"
    features: PositiveInt = 512
    weights: str | None = None
    alpha: Annotated[float, Field(gt=0, lt=1)] = 0.1
    views: PositiveInt = 1
    resave: Share = 0.0
    balance: bool = False
    refit: bool = True
    lpips: NonNegativeFloat = 0.0
    vgg_weights: str | None = None
    identity: NonNegativeFloat = 0.0
    identity_weights: str | None = None
    perceptual_batch: PositiveInt | None = None
    perceptual_size: Annotated[int, Field(ge=16)] = 256

    @model_validator(mode="after")
    def _check(self) -> "EncoderConfig":
        if self.identity and self.identity_weights is None:
            raise ValueError(
                "the identity loss needs identity_weights, an IR-SE50 file: give it, or set identity = 0"
            )
        resnet = ("depth", "widths", "stem", "weights")
        changed = [name for name in resnet if getattr(self, name) != EncoderConfig.model_fields[name].default]
        if self.pretrained and changed:
            raise ValueError(
                f"{changed[0]} describes a ResNet, and the backbone is {self.backbone}: leave one out"
            )
        return self

    @property
    def pretrained(self) -> str | None:
        """The backbone's name, if it is one of timm's."""
        return None if self.backbone in (AUTO, NONE) else self.backbone


class DataConfig(Record):
    """A labelled `folder` or several, the columns of truth.csv to learn, and those that are side `inputs`.

    `limits` are physical ones. `unlabelled` are folders or videos for a teacher to teach on.
    """

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")

    folder: str | Annotated[tuple[str, ...], Field(min_length=1)]
    unlabelled: tuple[str, ...] = ()
    inputs: tuple[Name, ...] = ()
    factors: Annotated[tuple[Name, ...], Field(min_length=1)]
    units: dict[Name, Unit] = Field(default_factory=dict)
    limits: dict[Name, tuple[float, float]] = Field(default_factory=dict)


class Config(Record):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    seed: NonNegativeInt = 0
    checkpoint_seconds: NonNegativeFloat = 60.0
    corruptions: Annotated[tuple[CorruptionName, ...], Field(min_length=1)] = (
        "clean",
        "down4",
        "down8",
        "down16",
        "down32",
    )
    factors: Literal["ffhq"] | tuple[FactorConfig, ...] = ()
    ffhq_config_f: bool = False
    camera_without: tuple[CameraPart | Literal["all"], ...] = ()
    clip_frames: PositiveInt | None = None
    data: DataConfig | None = None
    generator: GeneratorConfig | None = None
    encoder: EncoderConfig = EncoderConfig()

    @model_validator(mode="after")
    def _check(self) -> "Config":
        if self.data is None and self.generator is None:
            raise ValueError("give a [generator], or a labelled folder as [data]")
        if self.data and (self.factors or (self.generator and self.generator.checkpoint is None)):
            raise ValueError("with [data], the factors are its labels, and a generator is a checkpoint")
        if self.data is None and self.encoder.teacher not in (None, AUTO, NONE):
            raise ValueError(
                "a teacher needs a labelled folder: a generator's pictures have their truth already"
            )
        if self.generator and self.generator.scene and self.factors:
            raise ValueError("a scene has factors of its own: leave out `factors`")
        if isinstance(self.factors, tuple):
            check_names([factor.name for factor in self.factors], [factor.group for factor in self.factors])
            if len({factor.source for factor in self.factors}) < len(self.factors):
                raise ValueError("two factors name the same channel or direction")
        return self

    @property
    def camera(self) -> tuple[CameraPart, ...]:
        return camera_without(CAMERA, self.camera_without)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)}
    return base | changes | {key: _merged(base[key], changes[key]) for key in both}


def _over(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A generator of another kind replaces the base's whole table, whose settings would not suit it."""
    old, new = (
        SOURCES.intersection(table) if isinstance(table := layer.get("generator"), dict) else set()
        for layer in (base, changes)
    )
    return _merged(base | {"generator": {}} if old and new - old else base, changes)


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Paths are relative to where they were written down."""
    factors = settings.get("factors")
    places = [(settings.get(section), key) for section, keys in _PATHS.items() for key in keys]
    places += [(factor, "direction") for factor in factors] if isinstance(factors, list) else []
    for table, key in places:
        value = table.get(key) if isinstance(table, dict) else None
        if not isinstance(table, dict) or (key, value) == ("weights", IMAGENET):
            continue
        if isinstance(value, str):
            table[key] = _resolved(folder, value)
        elif isinstance(value, list):
            table[key] = [_resolved(folder, each) if isinstance(each, str) else each for each in value]
    if isinstance(encoder := settings.get("encoder"), dict):
        for key in ("backbone", "teacher"):
            if isinstance(encoder.get(key), str):
                encoder[key] = _network_name(folder, encoder[key])
    return settings


def _network_name(folder: Path, name: str) -> str:
    """A keyword, one of timm's names, a bundle's folder, or a folder of timm's with its prefix."""
    if name.lower() in ("", AUTO, NONE):
        return name.lower()
    path = Path(_resolved(folder, name.removeprefix(LOCAL)))
    if (path / "config.json").is_file():
        return f"{LOCAL}{path}"
    return str(path) if path.is_dir() else name.removeprefix("timm/")


def _resolved(folder: Path, path: str) -> str:
    return str((folder / Path(path).expanduser()).resolve())


def _read(source: str | Path) -> dict[str, Any]:
    presets = {path.stem: path for path in PRESETS.glob("*.toml")}
    path = presets.get(str(source), Path(source))
    try:
        settings = _anchored(tomli.loads(path.read_text("utf-8-sig")), path.parent)
    except OSError as error:
        raise InputError(
            f"{source}: {error.strerror}. Give a TOML file or a preset: {', '.join(sorted(presets))}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error
    if (base := settings.pop("preset", None)) is None:
        return settings
    if str(base) not in presets:
        raise InputError(f"{path}: unknown preset {base!r}: use {', '.join(sorted(presets))}")
    return _over(_read(base), settings)


def _assignment(text: str) -> dict[str, Any]:
    """`encoder.steps=100`. A value that is not TOML is text, so paths need no quotes."""
    key, _, value = text.partition("=")
    try:
        setting: Any = tomli.loads(f"value={value}")["value"]
    except tomli.TOMLDecodeError:
        setting = value
    for part in reversed(key.strip().split(".")):
        setting = {part: setting}
    return _anchored(setting, Path.cwd())


def read_config(
    source: Config | str | Path, settings: Sequence[str] = (), changes: Mapping[str, Any] | None = None
) -> Config:
    """Start from a configuration, a preset's name or a TOML file. Then apply `changes`, which are
    nested as in such a file, and `settings` such as "encoder.steps=100"."""
    base = source.model_dump(exclude_unset=True) if isinstance(source, Config) else _read(source)
    first = _anchored(dict(changes or {}), Path.cwd())
    content = _over(base, reduce(_merged, map(_assignment, settings), first))
    try:
        return Config.model_validate(content)
    except ValidationError as error:
        raise InputError(
            f"{'the settings' if isinstance(source, Config) else source}: {main_problem(error)}"
        ) from error
