"""Find a generator's factors, and write them down to be looked at and trained on."""

import copy
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ...runtime.bundle.atomic import new_folder
from ...runtime.bundle.factors import TABLE_COLUMNS
from ...runtime.bundle.folder import Location
from ...runtime.errors import InputError
from ...runtime.inputs.frames import Mask
from ..checkpoints.generators import load_generator
from ..loops.devices import device
from ..networks.stylegan import Generator
from ..pictures import contact_sheet
from . import directions
from .channels import Channels
from .finding import Finding, Lab, Scorer
from .vectors import save_vector

Region = Mask | tuple[int, int, int, int]
"""True inside, at the generator's size. Or a box: left, top, width and height in its pixels."""

_PRINCIPAL = 8  # directions shown by default
_SHEET_PICTURES = 4
_CHANNEL_STEP = 6.0  # standard deviations, either way


def _mask(name: str, region: Region, side: int) -> Mask:
    if isinstance(region, tuple):
        left, top, width, height = region
        rows, columns = np.indices((side, side))
        region = (top <= rows) & (rows < top + height) & (left <= columns) & (columns < left + width)
    mask = np.array(region, bool)
    if mask.shape != (side, side) or mask.all() or not mask.any():
        raise InputError(f"{name!r} must cover part, but not all, of the generator's {side}x{side} picture")
    return mask


def _best(findings: Sequence[Finding], count: int) -> list[Finding]:
    ranked = sorted(findings, key=lambda found: -(found.specificity or 0))
    targets = dict.fromkeys(found.target for found in findings)
    return [found for target in targets for found in [f for f in ranked if f.target == target][:count]]


def _unshared(findings: Sequence[Finding], group: int) -> list[Finding]:
    """Each target's best `group` channels. A channel goes to the target that it suits best."""
    chosen: dict[str, list[Finding]] = {found.target: [] for found in findings}
    taken = set()
    for found in sorted(findings, key=lambda found: -(found.specificity or 0)):
        if len(chosen[found.target]) < group and (found.layer, found.channel) not in taken:
            taken.add((found.layer, found.channel))
            chosen[found.target].append(found)
    return [found for members in chosen.values() for found in members]


def _word(target: str) -> str:
    """The target as a factor's name, which must also suit a file."""
    return re.sub(r"[^\w.-]+", " ", target)[:56].strip(" .-") or "factor"


def factor_names(findings: Sequence[Finding]) -> list[str]:
    """The target's name, numbered if it has several findings or would clash with a column of truth.csv."""
    words = [_word(found.target) for found in findings]
    totals = Counter(map(str.casefold, [*words, *TABLE_COLUMNS]))
    seen = Counter[str]()
    names = []
    for word in words:
        seen[word.casefold()] += 1
        names.append(f"{word} {seen[word.casefold()]}" if totals[word.casefold()] > 1 else word)
    return names


def _write_factors(findings: Sequence[Finding], grouped: bool, folder: Path, out: Path) -> None:
    """Paths are absolute, so that they hold in whatever configuration factors.toml is added to."""
    lines = []
    for name, found in zip(factor_names(findings), findings, strict=True):
        fields: dict[str, object] = {"name": name}
        if grouped and name != _word(found.target):
            fields["group"] = _word(found.target)
        if found.vector is None:
            fields |= {"layer": found.layer, "channel": found.channel}
        else:
            file = f"{name.replace(' ', '-')}.npz"
            save_vector(found.vector, folder / file)
            fields["direction"] = str(out.resolve() / file)
        fields["reverse"] = found.effect < 0
        lines += ["", "[[factors]]"]
        lines += [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items()]
    (folder / "factors.toml").write_text("\n".join(lines) + "\n", "utf-8")


def _sheet(lab: Lab, findings: Sequence[Finding]) -> Image.Image:
    """A row for each finding: several typical pictures, each moved down, left alone, and moved up."""
    rows = []
    labels = []
    middle = lab.moved(torch.zeros_like(lab.base[0]), _SHEET_PICTURES)
    for name, found in zip(factor_names(findings), findings, strict=True):
        if found.vector is not None:
            step = directions.STEP
            move = lab.space.style_move(found.vector.move)
        else:
            assert found.layer is not None and found.channel is not None
            index = lab.generator.spec.style_index(found.layer, found.channel)
            step = _CHANNEL_STEP
            move = lab.space.channel_move(index)
            name = f"{found.target}: layer {found.layer}, channel {found.channel}"
        low, high = (lab.moved(side * step * move, _SHEET_PICTURES) for side in (-1, 1))
        rows.append(np.stack([low, middle, high], 1).reshape(-1, *middle.shape[1:]))
        specificity = "" if found.specificity is None else f", specificity {found.specificity:.2f}"
        labels.append(f"{name}\n-{step:g}, 0 and +{step:g} sd\neffect {found.effect:+.2f}{specificity}")
    return contact_sheet(rows, labels)


@torch.no_grad()
def discover(
    generator: Generator | Location,
    out: Location,
    *,
    scorer: Scorer | None = None,
    region: Region | Mapping[str, Region] | None = None,
    channels: bool = False,
    principal: int | None = None,
    top: int = 4,
    group: int = 1,
    candidates: int = 128,
    samples: int = 16,
    seed: int = 0,
) -> list[Finding]:
    """Find `principal` directions, the `top` ones for each named `region`, and one for each score of `scorer`.

    With `channels`, or a `group` above 1, rank style channels instead, and suggest so many for each target.
    Writes sheet.png, for naming the findings by eye, and factors.toml, to add to a training configuration.
    """
    regions = region if isinstance(region, Mapping) else {} if region is None else {"region": region}
    channels = channels or group > 1
    principal = (0 if channels else _PRINCIPAL) if principal is None else principal
    if min(top, group, candidates, samples, principal + 1) < 1:
        raise InputError("top, group, candidates and samples must be 1 or more, and principal 0 or more")
    if (channels or not principal) and scorer is None and not regions:
        raise InputError("there is nothing to look for: give --scores or --region")
    with new_folder(Path(out)) as folder:
        network = (
            copy.deepcopy(generator) if isinstance(generator, Generator) else load_generator(Path(generator))
        )
        masks = {name: _mask(name, where, network.spec.resolution) for name, where in regions.items()}
        lab = Lab(network.requires_grad_(False).to(device()), samples, seed)
        if channels:
            ranking = Channels(lab, candidates)
            tried = [found for name, mask in masks.items() for found in ranking.by_region(name, mask)]
            findings = _best(tried + (ranking.by_scores(scorer) if scorer else []), max(top, group))
            suggested = _unshared(findings, group)
        else:
            findings = directions.by_regions(lab, masks, top) if masks else []
            findings = suggested = findings + (directions.by_scores(lab, scorer) if scorer else [])
        leading = directions.principal(lab, principal)
        _sheet(lab, findings + leading).save(folder / "sheet.png")
        _write_factors(suggested + leading, group > 1, folder, Path(out))
    return findings + leading
