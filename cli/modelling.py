"""train, export and invert. They need the `train` extra."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from . import options
from .printing import print_calibrations, tell


def _training() -> Any:
    from .. import training
    from ..training.loops.devices import keep_freed_memory

    keep_freed_memory()
    return training


def train(
    source: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...", help="Labelled folders, a TOML file, a run, or road, clevr, fast or faces."
        ),
    ],
    out: Annotated[
        Path, Option(metavar="RUN", help="The run's folder. Training resumes from what is there.")
    ],
    factors: Annotated[
        list[str] | None,
        Option("--factor", metavar="NAME", help="A column of truth.csv to learn. Repeatable."),
    ] = None,
    inputs: options.Inputs = None,
    unlabelled: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="A folder or a video with no labels, to teach on. Repeatable."),
    ] = None,
    data: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Where a run's labelled folder is now. Repeatable.")
    ] = None,
    backbone: Annotated[
        str | None,
        Option(metavar="NAME|none", help="A pretrained network, by timm's name. By default, chosen to suit."),
    ] = None,
    teacher: Annotated[
        str | None,
        Option(metavar="NAME|BUNDLE|none", help="A large model to learn from. By default, chosen to suit."),
    ] = None,
    units: options.Units = None,
    limits: options.Limits = None,
    clip_frames: options.ClipFrames = None,
    generator: Annotated[Path | None, Option(metavar="FILE", help="A StyleGAN2 checkpoint to use.")] = None,
    without: options.Without = None,
    settings: options.Settings = None,
) -> None:
    """Train a quantile encoder on a labelled folder, or on a generator, which is trained or read first."""
    run = _training().train(
        source,
        out,
        settings or (),
        factors=factors or (),
        inputs=inputs or (),
        unlabelled=unlabelled,
        data=data,
        backbone=backbone,
        teacher=teacher,
        units=options.by_name(units),
        limits=options.limits_by_name(limits),
        clip_frames=clip_frames,
        generator=generator,
        without=without or (),
    )
    if run.ready:
        tell(f"Trained. Next: semint export {out} --out BUNDLE")
    else:
        tell(
            f"The generator is ready: see {out / 'samples.png'}. Find factors with "
            f"`semint discover {out}`, add them to the configuration, and train again.",
        )


def export(
    run: options.RunFolder,
    out: Annotated[Path, Option(metavar="BUNDLE", help="A folder to create.")],
    precisions: Annotated[
        list[str] | None,
        Option("--precision", help="fp32 (always), fp16 or int8. By default, all. Repeatable."),
    ] = None,
    photos: Annotated[
        Path | None, Option(metavar="DIR", help="Unlabelled real pictures to invert, and calibrate on.")
    ] = None,
    data: options.Folders = None,
    n: options.Rows = None,
    seed: options.Seed = 0,
    alpha: options.Alpha = None,
    delta: options.Delta = None,
    sides: options.Sides = None,
    control: options.Control = None,
    per_corruption: options.PerCorruption = None,
    as_recorded: options.AsRecorded = None,
    source: options.Source = None,
    clip_frames: options.ClipFrames = None,
) -> None:
    """Write a run as ONNX graphs, check them against PyTorch, and calibrate this machine's CPU engines."""
    _training()
    from ..export import writer

    promise = options.given(
        **options.levels(alpha, sides),
        delta=delta,
        control=control,
        per_corruption=per_corruption,
        as_recorded=as_recorded,
        source=source,
    )
    chosen = [name.lower() for name in precisions or writer.PRECISIONS]
    print_calibrations(
        writer.export(
            run,
            out,
            photos=photos,
            precisions=chosen,
            data=data,
            n=n,
            seed=seed,
            clip_frames=clip_frames,
            **promise,
        )
    )


def invert(
    run: options.RunFolder,
    images: Annotated[Path, Argument(help="A folder of clean pictures that training never saw.")],
    out: options.NewFolder,
    steps: Annotated[int, Option(min=1, help="Optimisation steps for each picture.")] = 100,
    corruptions: options.Corruptions = None,
    lpips: Annotated[bool, Option("--lpips", help="Add the LPIPS loss, which downloads VGG16.")] = False,
    seed: options.Seed = 0,
    clip_frames: options.ClipFrames = None,
) -> None:
    """Project real pictures to styles, and write a labelled folder for `calibrate --data`."""
    ratio = _training().invert(
        run,
        images,
        out,
        steps=steps,
        corruptions=corruptions or (),
        lpips=lpips,
        seed=seed,
        clip_frames=clip_frames,
    )
    tell(f"Wrote {out}. Reconstructions have a median PSNR of {ratio:.1f} dB: see {out / 'preview'}.")
