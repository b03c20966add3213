"""wrap: a bundle from a user's own ONNX model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from . import options
from .printing import print_calibrations, print_table


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise BadParameter(f"{text!r} is not a number, or three such as 0.485,0.456,0.406") from None


def wrap(
    model: Annotated[Path, Argument(metavar="MODEL.onnx", help="An image regressor.")],
    data: Annotated[
        list[Path],
        Option(
            metavar="DIR",
            help="A labelled folder. Rows that the model learnt from must be `split` train. Repeatable.",
        ),
    ],
    factors: Annotated[
        list[str],
        Option("--factor", metavar="NAME", help="A column of truth.csv, in the model's order. Repeatable."),
    ],
    out: Annotated[Path, Option(metavar="BUNDLE", help="A folder to create.")],
    inputs: Annotated[
        list[str] | None,
        Option(
            "--input",
            metavar="NAME",
            help="A column of truth.csv that is a side input, in the order of the model's second input. Repeatable.",
        ),
    ] = None,
    pixels: Annotated[
        str | None, options.choice("The model's input range: 0-1, 0-255, -1-1 or imagenet.")
    ] = None,
    mean: Annotated[
        str, Option(metavar="A,B,C", help="Subtracted after --pixels, in the model's order.")
    ] = "0",
    std: Annotated[str, Option(metavar="A,B,C", help="Divides after --mean.")] = "1",
    channels: Annotated[str, options.choice("The model's channel order: rgb or bgr.")] = "rgb",
    layout: Annotated[
        str | None, options.choice("nchw or nhwc, if the input's shape leaves that open.")
    ] = None,
    size: Annotated[
        str | None, Option(metavar="WIDTHxHEIGHT", help="The input's size, if it is dynamic.")
    ] = None,
    fit: Annotated[
        str, options.choice("stretch a whole frame to that size, or crop its centre.")
    ] = "stretch",
    outputs: Annotated[
        list[str] | None,
        Option(
            "--output",
            metavar="POINT|LOWER,[POINT,]UPPER",
            help="Where the model gives a factor, each place as NAME, NAME:INDEX or INDEX. One for each --factor.",
        ),
    ] = None,
    units: options.Units = None,
    limits: options.Limits = None,
    alpha: options.Alpha = None,
    delta: options.Delta = None,
    sides: options.Sides = None,
    control: options.Control = None,
    without: options.Without = None,
    as_recorded: options.AsRecorded = None,
    unseen: Annotated[
        bool, Option("--unseen", help="The model trained on none of the folder's rows.")
    ] = False,
    clip_frames: options.ClipFrames = None,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    seed: options.Seed = 0,
) -> None:
    """Make a calibrated bundle from your own ONNX model and a labelled folder, with no PyTorch."""
    from .. import export

    wrapped = export.wrap(
        model,
        out,
        data=data,
        factors=factors,
        inputs=inputs or (),
        pixels=pixels,
        channels=channels,
        mean=_numbers(mean),
        std=_numbers(std),
        layout=layout,
        size=options.frame_size(size),
        fit=fit,
        outputs=outputs or (),
        units=options.by_name(units),
        limits=options.limits_by_name(limits),
        backend=backend,
        precision=precision,
        seed=seed,
        **options.levels(alpha, sides),
        delta=delta,
        control=control,
        without=without,
        as_recorded=as_recorded,
        unseen=unseen,
        clip_frames=clip_frames,
    )
    rows = [(name, unit, f"{own:.3g}", f"{constant:.3g}") for name, unit, own, constant in wrapped.errors]
    print_table(("factor", "unit", "mean error", "of a constant guess"), rows, left=2)
    print_calibrations(wrapped.bundle)
