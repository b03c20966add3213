"""discover, which needs the `train` extra."""

import runpy
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options
from .printing import print_table, tell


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
    regions: Annotated[
        list[Path] | None,
        Option(
            "--region",
            metavar="FILE",
            help="An image of the generator's size, white on the region. Repeatable.",
        ),
    ] = None,
    top: Annotated[int, Option(min=1, help="Channels to show for each attribute.")] = 4,
    group: Annotated[int, Option(min=1, help="Channels to suggest for each attribute, as a group.")] = 1,
    candidates: Annotated[int, Option(min=1, help="Channels to try for each attribute.")] = 128,
    samples: Annotated[int, Option(min=1, help="Pictures on which to try each.")] = 16,
    seed: options.Seed = 0,
) -> None:
    """Rank style channels by how specifically they move an attribute or a region."""
    from .. import training
    from ..runtime.errors import InputError
    from ..runtime.inputs.images import read_mask

    scorer = None
    if scores is not None:
        file, _, function = scores.partition(".py")
        function = function.removeprefix(":") or "scores"
        if not callable(scorer := runpy.run_path(f"{file}.py").get(function)):
            raise InputError(f"{file}.py has no function named {function}")
    where = {file.stem: read_mask(file) for file in regions} if regions else None
    found = training.discover(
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
