"""StyleSpace analysis (after Wu et al. 2021): find channels that move one thing and little else."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ...runtime.bundle.atomic import new_folder
from ...runtime.bundle.folder import Location
from ...runtime.errors import InputError
from ...runtime.inputs.frames import Mask, Pixels
from ...runtime.progress import track
from ..checkpoints.generators import load_generator
from ..loops.devices import device
from ..loops.regression import style_moments
from ..networks.stylegan import Generator
from ..pictures import contact_sheet, draw

Scorer = Callable[[Pixels], Mapping[str, ArrayLike]]
"""uint8 pictures [n, H, W, 3] -> a score [n] for each attribute's name."""

_STEP = 3.0  # standard deviations, either way
_SHEET_STEPS = (-6.0, -3.0, 0.0, 3.0, 6.0)
_VIEW = 256  # px at which pictures are scored


@dataclass(frozen=True)
class Finding:
    """`effect` is what moving the channel from -3 to +3 standard deviations does to `target`: the
    score's change in its own standard deviations, or the region's RMS change in grey levels.
    `specificity` weighs that against everything else that changes."""

    target: str
    layer: int
    channel: int
    effect: float
    specificity: float


def _scores(scorer: Scorer, pictures: Pixels) -> dict[str, NDArray[np.float64]]:
    returned = scorer(pictures)
    named = returned.items() if isinstance(returned, Mapping) else ()
    scores = {str(name): np.asarray(values, np.float64) for name, values in named}
    if not scores or any(v.shape != (len(pictures),) or not np.isfinite(v).all() for v in scores.values()):
        raise InputError("the scoring function must return a dict of names to one finite number per picture")
    return scores


class _Lab:
    def __init__(self, generator: Generator, samples: int, seed: int) -> None:
        self.generator, self.spec = generator.to(device()), generator.spec
        self.size = min(self.spec.resolution, _VIEW)
        self.deviation = style_moments(self.generator)[1]
        self.random = torch.Generator().manual_seed(seed)
        self.base = self.sample(samples)
        self.places = [(layer, c) for layer, width in enumerate(self.spec.style_widths) for c in range(width)]
        # toRGB channels recolour the whole picture, so they are never specific.
        self.usable = torch.tensor([layer % 3 != 1 for layer, _ in self.places]) & (self.deviation.cpu() > 0)

    def sample(self, count: int) -> Tensor:
        return self.generator.styles(torch.randn(count, self.spec.z_dim, generator=self.random).to(device()))

    def moved(self, index: int, step: float, rows: int | None = None) -> Pixels:
        styles = self.base[:rows].clone()
        styles[:, index] += step * self.deviation[index]
        return draw(self.generator, styles, self.size)

    def shortlist(self, promise: Tensor, count: int) -> list[int]:
        order = promise.cpu().nan_to_num().argsort(descending=True)
        return order[self.usable[order]][:count].tolist()

    def sensitivity(self, where: Mask) -> Tensor:
        """[D]: about how much each style moves these pixels, from gradients along random directions."""
        total, weight = torch.zeros_like(self.deviation), torch.from_numpy(where).to(device())
        for part in self.base.split(self.spec.pictures_at_once):
            styles = part.clone().requires_grad_()
            image = self.generator.synthesize(styles)
            coarse = torch.randn(len(part), 3, 8, 8, generator=self.random).to(device())
            direction = torch.nn.functional.interpolate(coarse, self.spec.resolution) * weight
            total += torch.autograd.grad((image * direction).sum(), styles)[0].square().sum(0)
        return total * self.deviation.square()


def _by_scores(lab: _Lab, scorer: Scorer, candidates: int) -> list[Finding]:
    styles = lab.sample(32 * len(lab.base))
    pictures = draw(lab.generator, styles, lab.size)
    scores = _scores(scorer, pictures)
    spread = np.array([values.std() for values in scores.values()])
    if not spread.all():
        raise InputError(
            f"the score {list(scores)[spread.argmin()]!r} is the same for every generated picture"
        )
    variety = np.sqrt(2 * pictures[:64].var(0).mean())  # the RMS difference of two unrelated pictures
    standard = (styles - styles.mean(0)).cpu() / lab.deviation.cpu()
    shortlist: set[int] = set()
    for values in scores.values():  # correlation is cheap, and only nominates
        shortlist.update(
            lab.shortlist((torch.from_numpy(values - values.mean()).float() @ standard).abs(), candidates)
        )
    findings = []
    for index in track(sorted(shortlist), "Moving channels", len(shortlist)):
        low, high = lab.moved(index, -_STEP), lab.moved(index, _STEP)
        before, after = _scores(scorer, low), _scores(scorer, high)
        changes = (
            np.stack([after[name] - before[name] for name in scores]) / spread[:, None]
        )  # [attributes, samples]
        pixels = np.sqrt(np.mean((high.astype(np.float32) - low) ** 2)) / variety
        for i, name in enumerate(scores):
            others = np.abs(np.delete(changes, i, 0)).sum() / max(changes.size - changes.shape[1], 1)
            # The constant keeps channels that barely do anything from ranking first.
            specificity = abs(changes[i].mean()) / (others + pixels + 0.25)
            findings.append(Finding(name, *lab.places[index], float(changes[i].mean()), float(specificity)))
    return findings


def _by_region(lab: _Lab, name: str, region: Mask, candidates: int) -> list[Finding]:
    side = lab.spec.resolution
    if region.shape != (side, side) or region.all() or not region.any():
        raise InputError(f"the region must cover part, but not all, of the generator's {side}x{side} picture")
    within, outside = lab.sensitivity(region), lab.sensitivity(~region)
    shortlist = lab.shortlist(within / (within + outside).pow(0.9), candidates)
    where, findings = region[:: side // lab.size, :: side // lab.size], []
    for index in track(shortlist, "Moving channels", len(shortlist)):
        energy = np.mean(
            (lab.moved(index, _STEP).astype(np.float32) - lab.moved(index, -_STEP)) ** 2, axis=(0, 3)
        )
        effect = np.sqrt(np.sum(energy * where) / max(where.sum(), 1))
        findings.append(
            Finding(
                name,
                *lab.places[index],
                float(effect),
                float(effect / (np.sqrt(energy[~where].mean()) + 1)),
            )
        )
    return findings


def _suggestions(findings: list[Finding], group: int) -> str:
    """TOML that takes each target's best `group` channels. A channel goes to the target that it suits best."""
    chosen: dict[str, list[Finding]] = {found.target: [] for found in findings}
    taken = set()
    for found in sorted(findings, key=lambda found: -found.specificity):
        if len(chosen[found.target]) < group and (found.layer, found.channel) not in taken:
            taken.add((found.layer, found.channel))
            chosen[found.target].append(found)
    lines = []
    for target, members in chosen.items():
        for number, found in enumerate(members, 1):
            names = {"name": f"{target} {number}", "group": target} if group > 1 else {"name": target}
            fields = names | {"layer": found.layer, "channel": found.channel, "reverse": found.effect < 0}
            lines += ["", "[[factors]]"]
            lines += [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items()]
    return "\n".join(lines) + "\n"


def discover(
    generator: Generator | Location,
    out: Location,
    *,
    scorer: Scorer | None = None,
    region: Mask | Mapping[str, Mask] | None = None,
    top: int = 4,
    group: int = 1,
    candidates: int = 128,
    samples: int = 16,
    seed: int = 0,
) -> list[Finding]:
    """Rank channels for each attribute of `scorer`, or for a `region` (true inside, at the generator's size).

    Writes sheet.png, for naming them by eye, and factors.toml, to add to a training configuration.
    That has one factor for each target, or a `group` of so many.
    """
    if (scorer is None) == (region is None) or min(top, group, candidates, samples) < 1:
        raise InputError("give either --scores or --region, and counts of 1 or more")
    with new_folder(Path(out)) as folder:
        lab = _Lab(
            generator if isinstance(generator, Generator) else load_generator(Path(generator)), samples, seed
        )
        if scorer is not None:
            findings = _by_scores(lab, scorer, candidates)
        else:
            regions = region if isinstance(region, Mapping) else {"region": region}
            findings = [
                f
                for name, where in regions.items()
                for f in _by_region(lab, name, np.asarray(where, bool), candidates)
            ]
        if not findings:
            raise InputError("no convolution's style varies in this generator, so there is nothing to rank")
        ranked = sorted(findings, key=lambda found: -found.specificity)
        best = [
            f
            for target in dict.fromkeys(f.target for f in findings)
            for f in [g for g in ranked if g.target == target][: max(top, group)]
        ]
        rows = []
        for found in best:
            index = lab.spec.style_index(found.layer, found.channel)
            strips = np.stack(
                [lab.moved(index, step, 3 if lab.size <= 64 else 1) for step in _SHEET_STEPS], 1
            )
            rows.append(strips.reshape(-1, *strips.shape[2:]))
        labels = [
            f"{f.target}: layer {f.layer}, channel {f.channel}\neffect {f.effect:+.2f}, specificity {f.specificity:.2f}"
            for f in best
        ]
        contact_sheet(rows, labels).save(folder / "sheet.png")
        (folder / "factors.toml").write_text(_suggestions(best, group), "utf-8")
    return best
