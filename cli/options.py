"""Arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option


def choice(help: str) -> object:
    return Option(help=help, parser=str.lower, metavar="TEXT")


BundleName = Annotated[
    str, Argument(metavar="BUNDLE", help="A bundle folder, or a built-in name such as road.")
]
Backend = Annotated[
    str, Option(help="auto, onnxruntime, openvino, cuda or tensorrt.", parser=str.lower, metavar="TEXT")
]
Precision = Annotated[str, Option(help="auto, fp32, fp16, bf16 or int8.", parser=str.lower, metavar="TEXT")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads. By default, all that this process may use.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Rows = Annotated[
    int | None,
    Option(
        "-n",
        "--rows",
        min=1,
        help="The number of generated samples. By default 5,000, or what the promise needs.",
    ),
]
Seed = Annotated[int, Option(min=0, help="Seeds the samples.")]
Data = Annotated[Path | None, Option(metavar="DIR", help="A labelled folder: pictures, and a truth.csv.")]
NewFolder = Annotated[Path, Option(metavar="DIR", help="A folder to create.")]
Corruptions = Annotated[
    list[str] | None,
    Option(
        "--corruption",
        metavar="NAME",
        help="Such as clean, down8 or mask60, in place of the model's mix. Repeatable.",
    ),
]
Alpha = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]SHARE",
        help="The share of true values that may be missed: for all, or for one factor. Repeatable.",
    ),
]
Sides = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]SIDE",
        help="both, or a lower or upper bound alone: for all, or for one factor. Repeatable.",
    ),
]
Control = Annotated[str | None, choice("average over factors, or factor for each one's own risk.")]
PerCorruption = Annotated[
    bool | None, Option("--per-corruption/--on-the-mix", help="Control risk at every corruption.")
]
Source = Annotated[
    str | None,
    choice("generated, data (the default with real pictures), both (each on its own rows) or pooled."),
]
Without = Annotated[
    list[str] | None,
    Option(
        metavar="PART",
        help="Leave out a part of camera variation, such as colour or pose, or all. Repeatable.",
    ),
]
Units = Annotated[list[str] | None, Option("--unit", metavar="NAME=UNIT", help="Such as distance=m.")]
Limits = Annotated[
    list[str] | None,
    Option(metavar="NAME=LEAST:MOST", help="Physical limits, where intervals are cut, such as distance=0:"),
]
ClipFrames = Annotated[
    int | None, Option(min=1, metavar="N", help="Cut long drives into clips of N consecutive frames.")
]
Folders = Annotated[
    list[Path] | None,
    Option("--data", metavar="DIR", help="A labelled folder: pictures, and a truth.csv. Repeatable."),
]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input", metavar="NAME", help="A column of truth.csv that is also known when serving. Repeatable."
    ),
]
AsRecorded = Annotated[
    bool | None,
    Option(
        "--as-recorded/--degraded", help="Promise only the frames as recorded, and not the degraded mix too."
    ),
]
Delta = Annotated[float | None, Option(help="The chance that calibration fails to secure alpha.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting, such as encoder.steps=100. Repeatable."),
]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder that `train` wrote.")]


def frame_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if (match := re.fullmatch(r"(\d{1,9})x(\d{1,9})", text.lower())) is None:
        raise BadParameter(f"{text!r} is not a size such as 1920x1080")
    return int(match[1]), int(match[2])


def by_name(items: list[str] | None) -> dict[str, str]:
    """Repeated NAME=VALUE options. A value with no name is under the empty one."""
    pairs = [item.rpartition("=") for item in items or ()]
    return {name.strip(): value.strip() for name, _, value in pairs}


def _limits(text: str) -> tuple[float, float]:
    """LEAST:MOST, of which either may be left out."""
    try:
        least, most = text.split(":")
        return float(least or "-inf"), float(most or "inf")
    except ValueError:
        raise BadParameter(f"{text!r} is not LEAST:MOST, such as -1:1 or 0:", param_hint="--limits") from None


def limits_by_name(items: list[str] | None) -> dict[str, tuple[float, float]]:
    return {name: _limits(text) for name, text in by_name(items).items()}


def levels(alpha: list[str] | None, sides: list[str] | None) -> dict[str, Any]:
    """`--alpha` and `--sides` as changes to a promise."""
    alphas = by_name(alpha)
    ends = {name: side.lower() for name, side in by_name(sides).items()}
    changes = {"alpha": alphas.pop("", None), "sides": ends.pop("", None)}
    return changes | {"factor_alphas": alphas or None, "factor_sides": ends or None}


def given(**options: Any) -> dict[str, Any]:
    """The options that the user gave, so that the others keep the function's own defaults."""
    return {name: value for name, value in options.items() if value is not None}
