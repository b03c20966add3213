"""train, export and invert. They need the `train` extra."""

import json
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
    config: Annotated[
        str, Argument(metavar="PRESET_OR_TOML", help="road, clevr, fast, faces, or a TOML file.")
    ],
    out: Annotated[
        Path, Option(metavar="RUN", help="The run's folder. Training resumes from what is there.")
    ],
    generator: Annotated[Path | None, Option(metavar="FILE", help="A StyleGAN2 checkpoint to use.")] = None,
    settings: options.Settings = None,
) -> None:
    """Train a generator, or read one, and then its quantile encoder."""
    changes = [
        *(settings or ()),
        *([f"generator.checkpoint={json.dumps(str(generator), ensure_ascii=False)}"] if generator else []),
    ]
    if _training().train(config, out, changes):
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
    n: options.Rows = 5000,
    seed: options.Seed = 0,
    alpha: options.Alpha = None,
    delta: options.Delta = None,
) -> None:
    """Write a run as ONNX graphs, check them against PyTorch, and calibrate this machine's CPU engines."""
    from ..export import writer

    chosen = [name.lower() for name in precisions or writer.PRECISIONS]
    print_calibrations(writer.export(run, out, precisions=chosen, n=n, seed=seed, alpha=alpha, delta=delta))


def invert(
    run: options.RunFolder,
    images: Annotated[Path, Argument(help="A folder of clean pictures that training never saw.")],
    out: options.NewFolder,
    steps: Annotated[int, Option(min=1, help="Optimisation steps for each picture.")] = 100,
    corruptions: options.Corruptions = None,
    lpips: Annotated[bool, Option("--lpips", help="Add the LPIPS loss, which downloads VGG16.")] = False,
    seed: options.Seed = 0,
) -> None:
    """Project real pictures to styles, and write a labelled folder for `calibrate --data`."""
    ratio = _training().invert(
        run, images, out, steps=steps, corruptions=corruptions or (), lpips=lpips, seed=seed
    )
    tell(f"Wrote {out}. Reconstructions have a median PSNR of {ratio:.1f} dB: see {out / 'preview'}.")
