"""train, discover, export and invert. They need the `train` extra."""

import json
import runpy
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from . import options
from .printing import print_calibrations, print_table, tell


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


def discover(
    generator: Annotated[Path, Argument(metavar="RUN_OR_CHECKPOINT")],
    out: options.NewFolder,
    scores: Annotated[
        str | None,
        Option(
            metavar="FILE.py[:FUNCTION]",
            help="Your code, which is run: `scores` maps uint8 (n, H, W, 3) to a dict of n scores.",
        ),
    ] = None,
    region: Annotated[
        Path | None, Option(metavar="FILE", help="An image of the generator's size, white on the region.")
    ] = None,
    top: Annotated[int, Option(min=1, help="Channels to show for each attribute.")] = 4,
    group: Annotated[int, Option(min=1, help="Channels to suggest for each attribute, as a group.")] = 1,
    candidates: Annotated[int, Option(min=1, help="Channels to try for each attribute.")] = 128,
    samples: Annotated[int, Option(min=1, help="Pictures on which to try each.")] = 16,
    seed: options.Seed = 0,
) -> None:
    """Rank style channels by how specifically they move an attribute or a region."""
    from ..runtime.errors import InputError
    from ..runtime.inputs.images import read_mask

    scorer = None
    if scores is not None:
        file, _, function = scores.partition(".py")
        function = function.removeprefix(":") or "scores"
        if not callable(scorer := runpy.run_path(f"{file}.py").get(function)):
            raise InputError(f"{file}.py has no function named {function}")
    where = None if region is None else read_mask(region)
    found = _training().discover(
        generator,
        out,
        scorer=scorer,
        region=where,
        top=top,
        group=group,
        candidates=candidates,
        samples=samples,
        seed=seed,
    )
    rows = [(f.target, f.layer, f.channel, f"{f.effect:+.2f}", f"{f.specificity:.2f}") for f in found]
    print_table(("target", "layer", "channel", "effect", "specificity"), rows)
    tell(
        f"Look at {out / 'sheet.png'}, then add {out / 'factors.toml'} to the end of your configuration.",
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
