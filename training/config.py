"""What to train: a preset's name or a TOML file."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ..calibration.data.corruptions import Corruption
from ..runtime.bundle.factors import check_names
from ..runtime.bundle.schema import Record, main_problem
from ..runtime.errors import InputError
from .factors.settings import FactorConfig
from .loops.settings import SOURCES, GeneratorConfig, Schedule, Share

PRESETS = Path(__file__).with_name("presets")
CorruptionName = Annotated[str, AfterValidator(lambda name: Corruption.named(name).name)]

_PATHS = {"generator": ("checkpoint", "images"), "encoder": ("weights", "identity_weights", "vgg_weights")}
IMAGENET = "imagenet"


class EncoderConfig(Schedule):
    size: Annotated[int, Field(ge=32, le=2048, multiple_of=32)] | None = None
    batch: Annotated[int, Field(ge=2)] = 32
    depth: Literal[10, 18, 34, 50] = 18
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (64, 128, 256, 512)
    stem: Literal["resnet", "patch"] = "resnet"
    features: PositiveInt = 512
    weights: str | None = None
    alpha: Annotated[float, Field(gt=0, lt=1)] = 0.1
    views: PositiveInt = 1
    resave: Share = 0.0
    balance: bool = False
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
        return self


class Config(Record):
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
    generator: GeneratorConfig
    encoder: EncoderConfig = EncoderConfig()

    @model_validator(mode="after")
    def _check(self) -> "Config":
        if self.generator.scene and self.factors:
            raise ValueError("a scene has factors of its own: leave out `factors`")
        if isinstance(self.factors, tuple):
            check_names([factor.name for factor in self.factors], [factor.group for factor in self.factors])
            if len({(factor.layer, factor.channel) for factor in self.factors}) < len(self.factors):
                raise ValueError("two factors name the same channel")
        return self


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
    for section, keys in _PATHS.items():
        table = settings.get(section)
        for key in keys if isinstance(table, dict) else ():
            if isinstance(settings[section].get(key), str) and (key, settings[section][key]) != (
                "weights",
                IMAGENET,
            ):
                settings[section][key] = str((folder / Path(settings[section][key]).expanduser()).resolve())
    return settings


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


def read_config(source: str | Path, settings: Sequence[str] = ()) -> Config:
    """Read a preset by name or a TOML file, then apply `settings` such as "encoder.steps=100"."""
    content = _over(_read(source), reduce(_merged, map(_assignment, settings), {}))
    try:
        return Config.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{source}: {main_problem(error)}") from error
