"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

BundleName = Annotated[
    str, Argument(metavar="BUNDLE", help="A bundle folder, or a built-in name such as road.")
]
Backend = Annotated[
    str, Option(help="auto, onnxruntime, openvino, cuda or tensorrt.", parser=str.lower, metavar="TEXT")
]
Precision = Annotated[str, Option(help="auto, fp32, fp16, bf16 or int8.", parser=str.lower, metavar="TEXT")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads. By default, all that this process may use.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Rows = Annotated[int, Option("-n", "--rows", min=1, help="The number of generated samples.")]
Seed = Annotated[int, Option(min=0, help="Seeds the samples.")]
Data = Annotated[
    Path | None, Option(metavar="DIR", help="A labelled folder, laid out as `sample` writes one.")
]
NewFolder = Annotated[Path, Option(metavar="DIR", help="A folder to create.")]
Corruptions = Annotated[
    list[str] | None,
    Option(
        "--corruption",
        metavar="NAME",
        help="Such as clean, down8 or mask60, in place of the model's mix. Repeatable.",
    ),
]
Alpha = Annotated[float | None, Option(help="The risk level: the share of true values that may be missed.")]
Delta = Annotated[float | None, Option(help="The chance that calibration fails to secure alpha.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting, such as encoder.steps=100. Repeatable."),
]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder that `train` wrote.")]
