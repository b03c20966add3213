"""wrap and freeze: a user's ONNX model in, and a calibrated one out."""

import re
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from . import options
from .printing import tell


def frame_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if (match := re.fullmatch(r"(\d{1,9})x(\d{1,9})", text.lower())) is None:
        raise BadParameter(f"{text!r} is not a size such as 1920x1080")
    return int(match[1]), int(match[2])


def freeze(
    bundle: options.BundleName,
    out: Annotated[
        Path, Option(metavar="MODEL.onnx", help="The file to write. MODEL.probes goes beside it.")
    ],
    frame: Annotated[
        str | None, Option(metavar="WIDTHxHEIGHT", help="Take frames of this size, and resize them inside.")
    ] = None,
    backend: options.Backend = "onnxruntime",
    precision: options.Precision = "fp32",
    threads: options.Threads = None,
) -> None:
    """Write one ONNX file with an engine's calibration and the domain check inside, for C++ or a server."""
    from .. import export

    frozen = export.freeze(
        bundle, out, frame=frame_size(frame), backend=backend, precision=precision, threads=threads
    )
    print(frozen.guarantee)
    tell(f"Wrote {frozen.model}, for RGB frames of {frozen.frame[0]}x{frozen.frame[1]}.")
    tell(f"It gives what `semint predict {frozen.engine.options}` does, and the guarantee is that engine's.")
    tell(f"Replay {frozen.probes} when your program starts, to check that its runtime computes the same.")
