"""Directions in w: principal ones (Härkönen et al. 2020), and ones for a region or for a score."""

from collections.abc import Mapping

import numpy as np
import scipy.linalg
import torch
from torch import Tensor
from torch.nn import functional as F

from ...runtime.inputs.frames import Mask, Pixels
from ...runtime.progress import track
from .finding import Finding, Lab, Scorer, ScoreTrial, region_trial
from .latent import Vector

STEP = 2.0  # standard deviations, either way
_COMPONENTS = 64  # later ones hardly change a picture
_NUDGE = 0.7  # standard deviations, for a finite difference
_COARSE = 64  # px at which changes are compared
_TRIED_ON = 4  # pictures, to measure a direction's effect


def _ends(lab: Lab, vector: Vector, rows: int | None = _TRIED_ON) -> tuple[Pixels, Pixels]:
    move = STEP * lab.space.style_move(vector.move)
    return lab.moved(-move, rows), lab.moved(move, rows)


def principal(lab: Lab, count: int) -> list[Finding]:
    findings = []
    for axis in torch.eye(min(count, len(lab.space.basis))):
        vector = lab.space.vector(axis, axis)
        low, high = _ends(lab, vector)
        effect = float(np.sqrt(np.mean((high.astype(np.float32) - low) ** 2)))
        findings.append(Finding("principal", None, None, effect, None, vector))
    return findings


def _jacobians(lab: Lab) -> Tensor:
    """[components, pictures, 3, pixels]: how each typical picture changes along each component."""
    moves = lab.space.style_move(lab.space.basis[:_COMPONENTS, None])
    side = min(lab.size, _COARSE)
    changes = []
    at_once = max(lab.generator.spec.pictures_at_once // 4, 1)  # on a CPU, small batches are the quicker
    for styles in track(lab.base, "Moving pictures", len(lab.base)):
        # Random signs keep the curvature that one-sided differences share from adding up.
        steps = torch.from_numpy(lab.rng.choice([-_NUDGE, _NUDGE], (len(moves), 1))).to(moves)
        parts = torch.cat([styles[None], styles + steps * moves]).split(at_once)
        pictures = torch.cat(
            [F.adaptive_avg_pool2d(lab.generator.synthesize(p).clamp(-1, 1), side) for p in parts]
        )
        changes.append(((pictures[1:] - pictures[0]).flatten(2) / steps[..., None]).cpu())
    return torch.stack(changes, 1)


def _energy(changes: Tensor) -> Tensor:
    """The quadratic form that gives the summed squared change for any mix of the components."""
    return (changes.flatten(1) @ changes.flatten(1).T).double()


def by_regions(lab: Lab, regions: Mapping[str, Mask], count: int) -> list[Finding]:
    """The moves that change most inside each region for the least change outside it.

    They solve a generalised eigenproblem. A picture's value is how much of the move's pattern it shows
    in the region, so it can be seen there, and the other moves for that region leave it as it is.
    """
    jacobians = _jacobians(lab)
    findings = []
    pixels = jacobians.shape[3]
    for name, region in regions.items():
        share = F.adaptive_avg_pool2d(
            torch.from_numpy(region).float()[None], min(lab.size, _COARSE)
        ).flatten()
        # A tint of the whole picture changes the region too, and must not count as the region's own.
        tint = (jacobians @ (1 - share) / (1 - share).sum())[..., None]
        inside = _energy((jacobians - tint) * share.sqrt())
        outside = _energy(jacobians * (1 - share).sqrt()) + 4 * pixels * _energy(tint)
        # Without the ridge, a move that does almost nothing anywhere could win.
        ridge = (0.1 * (outside + inside).diag().mean() + 1e-9) * torch.eye(len(outside))
        gains, moves = map(torch.from_numpy, scipy.linalg.eigh(inside.numpy(), (outside + ridge).numpy()))
        for move in moves.T[gains > 1e-6 * gains[-1]].flip(0)[:count]:
            move = move * move[move.abs().argmax()].sign()  # the same on any machine
            vector = lab.space.vector(move.float(), (inside @ move).float())
            findings.append(Finding(name, None, None, *region_trial(*_ends(lab, vector), region), vector))
    return findings


def by_scores(lab: Lab, scorer: Scorer) -> list[Finding]:
    """A picture's value is its score's linear fit. A move holds the other scores' fits (Shen et al. 2020)."""
    w, pictures, scores = lab.scored_samples(scorer)
    trial = ScoreTrial(scorer, pictures, scores)
    x = lab.space.coordinates(w)[:, : min(_COMPONENTS, len(w) // 8)]
    y = torch.from_numpy(np.stack([(values - values.mean()) / values.std() for values in scores.values()], 1))
    reads = F.normalize(torch.linalg.lstsq(x - x.mean(0), y.float()).solution.T)  # [scores, components]
    # The ridge lets scores that are nearly one and the same move together.
    moves = torch.linalg.solve(reads @ reads.T + 0.1 * torch.eye(len(reads)), reads)
    vectors = dict(zip(scores, map(lab.space.vector, moves, reads), strict=True))
    return [
        Finding(name, None, None, *trial(*_ends(lab, vector, None))[name], vector)
        for name, vector in vectors.items()
    ]
