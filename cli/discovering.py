"""discover, which needs the `train` extra."""

import re
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..runtime.errors import InputError
from . import options
from .printing import print_table, tell


def _regions(given: Sequence[str]) -> dict[str, Any]:
    """Boxes by their own names, and masks by their files'."""
    from ..runtime.inputs.images import read_mask

    regions: dict[str, Any] = {}
    for text in given:
        if box := re.fullmatch(r"(.+)=\s*(\d+),\s*(\d+),\s*(\d+),\s*(\d+)", text):
            name = box[1]
            region = tuple(map(int, box.groups()[1:]))
        elif "=" in text and not Path(text).exists():
            raise InputError(f"--region {text}: write a box as NAME=LEFT,TOP,WIDTH,HEIGHT, in whole pixels")
        else:
            name = Path(text).stem
            region = read_mask(Path(text))
        if name in regions:
            raise InputError(f"two regions are named {name!r}: rename one")
        regions[name] = region
    return regions


def _scorer(text: str) -> Any:
    file, _, function = text.rpartition(":") if ".py:" in text else (text, "", "scores")
    if not callable(scorer := runpy.run_path(file).get(function)):
        raise InputError(f"{file} has no function named {function}")
    return scorer


def discover(
    generator: Annotated[Path, Argument(metavar="RUN_OR_CHECKPOINT")],
    out: options.NewFolder,
    regions: Annotated[
        list[str] | None,
        Option(
            "--region",
            metavar="NAME=BOX|FILE",
            help="Such as mouth=36,78,56,34 (left, top, width, height), or an image of the generator's size "
            "that is white on the region. Repeatable.",
        ),
    ] = None,
    scores: Annotated[
        str | None,
        Option(
            metavar="FILE.py[:FUNCTION]",
            help="Your code, which is run: `scores` maps uint8 (n, H, W, 3) to a dict of n scores.",
        ),
    ] = None,
    principal: Annotated[
        int | None, Option(min=0, help="Principal directions to show. By default 8, or none with --channels.")
    ] = None,
    top: Annotated[
        int, Option(min=1, help="Findings to show for each region, or channels for each score.")
    ] = 4,
    channels: Annotated[
        bool, Option("--channels", help="Rank style channels in place of directions.")
    ] = False,
    group: Annotated[
        int,
        Option(min=1, help="Channels to suggest for each target, as a group. Above 1, implies --channels."),
    ] = 1,
    candidates: Annotated[int, Option(min=1, help="Channels to try for each target.")] = 128,
    samples: Annotated[int, Option(min=1, help="Typical pictures to work from.")] = 16,
    seed: options.Seed = 0,
) -> None:
    """Find a generator's factors: its principal directions, and those that move a region or a score."""
    scorer = _scorer(scores) if scores else None
    named = _regions(regions or ())
    from ..training.factors import discover as search
    from ..training.loops.devices import keep_freed_memory

    keep_freed_memory()
    findings = search.discover(
        generator,
        out,
        scorer=scorer,
        region=named,
        channels=channels,
        principal=principal,
        top=top,
        group=group,
        candidates=candidates,
        samples=samples,
        seed=seed,
    )
    rows = [
        (
            name if found.vector else found.target,
            "direction" if found.vector else f"layer {found.layer}, channel {found.channel}",
            f"{found.effect:+.2f}",
            "" if found.specificity is None else f"{found.specificity:.2f}",
        )
        for name, found in zip(search.factor_names(findings), findings, strict=True)
    ]
    print_table(("name", "kind", "effect", "specificity"), rows)
    tell(
        f"Look at {out / 'sheet.png'}. Then add {out / 'factors.toml'} to the end of your configuration, "
        "name the factors that you want, and delete the rest."
    )
