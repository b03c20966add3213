"""Fit each engine's domain check, try it on outliers, and say what it catches."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ..data.samples import Sample
from ..runtime.bundle.graphs import Runner
from ..runtime.bundle.manifest import Manifest
from ..runtime.errors import CalibrationError
from ..runtime.guarantee.domain import Detector
from ..runtime.progress import track
from .detector import ENOUGH_CLIPS, fit_detector
from .outliers import ALWAYS, SHAPES, outliers
from .scoring.observe import Observed, observe

log = logging.getLogger(__name__)

_FITTED = {
    "blank frames": 768,
    "noise": 704,
    "blobs": 96,
    "inverted pictures": 96,
    "upside-down pictures": 96,
}
_UNFITTED = ("sideways pictures", "pictures with red and blue swapped")
_FITTED_SHAPES = 64
_TRIED = 50
_KEPT_FRAMES = 128
_RELIABLE = 0.9  # some made-up blank frames and noise have the very colour of a blurred familiar frame
_WEAK = 0.5


def _sampled(samples: Iterable[Sample], kept: list[Sample], rng: np.random.Generator) -> Iterator[Sample]:
    """Pass `samples` on, and leave a uniform choice of them in `kept` (reservoir sampling)."""
    for i, sample in enumerate(samples):
        if len(kept) < _KEPT_FRAMES:
            kept.append(sample)
        elif (place := rng.integers(i + 1)) < _KEPT_FRAMES:
            kept[place] = sample
        yield sample


def _fitted(views: Collection[str], fitting: Observed, tuning: Observed, made_up: Observed) -> Detector:
    fitting = fitting[~fitting.excluded]
    held_out = [tuning[(tuning.view == view) & ~tuning.excluded] for view in views]
    if not len(fitting) or not all(map(len, held_out)):
        raise CalibrationError(
            "every row for the domain check is wholly masked, or has a side input far from training's: add others"
        )
    kinds = dict.fromkeys(made_up.corruption.tolist())
    by_kind = {kind: made_up.summaries[made_up.corruption == kind] for kind in kinds}
    return fit_detector(fitting.summaries, [(rows.summaries, rows.clip) for rows in held_out], by_kind)


def _listed(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def _report(flagged: Mapping[str, float], clips: int) -> None:
    shares = [f"{share:.0%} of {kind}" for kind, share in flagged.items()]
    log.info("On %d made-up inputs of each kind, the domain check flags %s", _TRIED, _listed(shares))
    if passed := [kind for kind in ALWAYS if flagged[kind] < _RELIABLE]:
        log.warning(
            "The domain check lets some %s pass, since this encoder finds them like your own frames: "
            "do not rely on `in_domain` to notice a failed camera",
            _listed(passed),
        )
    if weak := [kind for kind, share in flagged.items() if share < _WEAK and kind not in ALWAYS]:
        remedy = f" Its limit rests on {clips} tuning clips or rows, and more would tighten it."
        log.info(
            "The domain check is weak against %s: most pass as in domain.%s",
            _listed(weak),
            remedy if clips < ENOUGH_CLIPS else "",
        )


def fit_domain_checks(
    manifest: Manifest,
    runners: Sequence[Runner],
    familiar: Iterable[Sample],
    tuning: Sequence[Observed],
    views: Collection[str],
) -> list[Detector]:
    """A detector for each of `runners`, whose outputs on the `tuning` rows are given in the same order.

    `familiar` samples, which may be training's, fit it. A frame need resemble only one of the tuning rows' `views`.
    """
    rng = np.random.default_rng(0)
    kept: list[Sample] = []
    fitting = observe(manifest, runners, _sampled(familiar, kept, rng))
    kept = [sample for sample in kept if sample.mask is None] or kept
    kept = [kept[i] for i in rng.permutation(len(kept))]

    def made_up(label: str, sources: Sequence[Sample], counts: Mapping[str, int]) -> list[Observed]:
        return observe(manifest, runners, track(outliers(sources, counts, rng), label, sum(counts.values())))

    counts = _FITTED | dict.fromkeys(SHAPES if manifest.reads_boxes else (), _FITTED_SHAPES)
    taught = made_up("Showing it outliers", kept[::2], counts)
    detectors = [_fitted(views, *rows) for rows in zip(fitting, tuning, taught, strict=True)]

    # The trial's outliers are fresh ones, made from other frames. The worst engine's shares are reported.
    counts = dict.fromkeys([*counts, *_UNFITTED], _TRIED)
    tried = made_up("Trying it on others", kept[1::2] or kept, counts)
    passed = np.array([rows.in_domain(detector) for rows, detector in zip(tried, detectors, strict=True)])
    flagged = {kind: 1 - passed[:, tried[0].corruption == kind].mean(1).max() for kind in counts}
    _report(flagged, len(np.unique(tuning[0].clip)))
    return detectors
