"""freeze: one calibrated ONNX file from a bundle."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

from . import options
from .printing import tell

if TYPE_CHECKING:
    from ..runtime.inputs.layouts import Layout


def freeze(
    bundle: options.BundleName,
    out: Annotated[
        Path, Option(metavar="MODEL.onnx", help="The file to write. MODEL.probes goes beside it.")
    ],
    frame: Annotated[
        str | None, Option(metavar="WIDTHxHEIGHT", help="Take frames of this size, and resize them inside.")
    ] = None,
    layout: Annotated[
        str,
        Option(
            metavar="NAME", help="The frames' bytes: rgb, bgr, rgba, nv12, nv12-709, i420, yuyv and so on."
        ),
    ] = "rgb",
    boxes: Annotated[
        bool,
        Option("--boxes", help="Take one frame and a detector's boxes, and give intervals for each box."),
    ] = False,
    portable: Annotated[
        bool, Option("--portable", help="Resize with nodes that TensorRT builds, which are slow on a CPU.")
    ] = False,
    backend: options.Backend = "onnxruntime",
    precision: options.Precision = "fp32",
    tolerance: Annotated[
        float | None,
        Option(
            help="How far a host may stray, as a share of the width. By default 0.0025, or 0.02 on a GPU."
        ),
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Write one ONNX file with an engine's calibration and the domain check inside, for C++ or a server."""
    from .. import export

    frozen = export.freeze(
        bundle,
        out,
        frame=options.frame_size(frame),
        layout=cast("Layout", layout),
        boxes=boxes,
        portable=portable,
        backend=backend,
        precision=precision,
        tolerance=tolerance,
        threads=threads,
    )
    print(frozen.guarantee)
    taken = "boxes in " if boxes else ""
    tell(f"Wrote {frozen.model}, for {taken}{layout} frames of {frozen.frame[0]}x{frozen.frame[1]}.")
    tell(f"Its calibration is that of `semint predict {frozen.engine.options}`.")
    tell(f"Replay {frozen.probes} when your program starts, to check that its runtime computes the same.")
