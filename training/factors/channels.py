"""StyleSpace analysis (after Wu et al. 2021): find channels that move one thing and little else."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...runtime.errors import InputError
from ...runtime.inputs.frames import Mask, Pixels
from ...runtime.progress import track
from .finding import Finding, Lab, Scorer, ScoreTrial, region_trial

_STEP = 3.0  # standard deviations, either way


class Channels:
    """Tries the `candidates` likeliest channels for each target."""

    def __init__(self, lab: Lab, candidates: int) -> None:
        self._lab = lab
        self._candidates = candidates
        self._deviation = lab.space.style_deviations
        widths = lab.generator.spec.style_widths
        self._places = [(layer, channel) for layer, width in enumerate(widths) for channel in range(width)]
        # toRGB channels recolour the whole picture, so they are never specific.
        self._usable = torch.tensor([layer % 3 != 1 for layer, _ in self._places]) & (self._deviation > 0)
        if not self._usable.any():
            raise InputError("no convolution's style varies in this generator, so there is nothing to rank")

    def _shortlist(self, merit: Tensor) -> list[int]:
        order = merit.nan_to_num().argsort(descending=True)
        return order[self._usable[order]][: self._candidates].tolist()

    def _ends(self, index: int) -> tuple[Pixels, Pixels]:
        move = _STEP * self._lab.space.channel_move(index)
        return self._lab.moved(-move), self._lab.moved(move)

    @torch.enable_grad()
    def _sensitivity(self, where: Mask) -> Tensor:
        """[D]: about how much each style moves these pixels, from gradients along random directions."""
        lab = self._lab
        total = torch.zeros_like(self._deviation)
        for part in lab.base.split(lab.generator.spec.pictures_at_once):
            styles = part.clone().requires_grad_()
            image = lab.generator.synthesize(styles).cpu()
            coarse = torch.from_numpy(lab.rng.standard_normal((len(part), 3, 8, 8))).float()
            direction = F.interpolate(coarse, len(where)) * torch.from_numpy(where)
            total += torch.autograd.grad((image * direction).sum(), styles)[0].square().sum(0).cpu()
        return total * self._deviation.square()

    def by_scores(self, scorer: Scorer) -> list[Finding]:
        w, pictures, scores = self._lab.scored_samples(scorer)
        trial = ScoreTrial(scorer, pictures, scores)
        styles = self._lab.space.styles(w).cpu()
        standard = (styles - styles.mean(0)) / self._deviation
        shortlist: set[int] = set()
        for values in scores.values():  # correlation is cheap, and only nominates
            shortlist.update(
                self._shortlist((torch.from_numpy(values - values.mean()).float() @ standard).abs())
            )
        return [
            Finding(name, *self._places[index], *measured)
            for index in track(sorted(shortlist), "Moving channels", len(shortlist))
            for name, measured in trial(*self._ends(index)).items()
        ]

    def by_region(self, name: str, region: Mask) -> list[Finding]:
        within = self._sensitivity(region)
        outside = self._sensitivity(~region)
        shortlist = self._shortlist(within / (within + outside).pow(0.9))
        return [
            Finding(name, *self._places[index], *region_trial(*self._ends(index), region))
            for index in track(shortlist, "Moving channels", len(shortlist))
        ]
