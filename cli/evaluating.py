"""evaluate."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from . import options
from .printing import print_json, print_table, tell

if TYPE_CHECKING:
    from ..calibration import Evaluation, Score
    from ..runtime import Factor


def _share(value: float, alpha: float) -> str:
    """With two significant digits of the risk level, and one more."""
    return f"{value:.{max(3, 2 - math.floor(math.log10(alpha)))}f}"


def _print_scores(
    heading: str, scores: dict[str, "Score"], alpha: float, factors: Sequence["Factor"] = ()
) -> None:
    """With clips, the risk that counts each once is the promised one, and the frames' stands beside it."""
    clips, sizes = any(s.frames > s.n for s in scores.values()), {factor.name: factor for factor in factors}
    rows = [
        (
            name,
            s.n,
            _share(s.risk_before, alpha),
            _share(s.risk, alpha),
            _share(s.upper, alpha),
            *[s.frames, _share(s.frame_risk, alpha)] * clips,
            f"{s.width_before:.1%}",
            f"{s.width:.1%}",
            *([f"{s.width * sizes[name].range:.3g} {sizes[name].unit}".rstrip()] if sizes else []),
        )
        for name, s in scores.items()
    ]
    counts = (
        ["clips", "risk before", "risk", "at most", "frames", "by frame"]
        if clips
        else ["rows", "risk before", "risk", "at most"]
    )
    print_table((heading, *counts, "width before", "width", *["in units"] * bool(sizes)), rows)


def _print_evaluation(found: "Evaluation") -> None:
    promise, factors = found.manifest.promise, found.manifest.reported
    alpha = min(map(promise.alpha_of, found.manifest.names))
    print(f"{promise}\n")
    _print_scores(str(found.engine), {"all": found.overall}, alpha)
    _print_scores("factor", found.by_factor(), alpha, factors)
    _print_scores("corruption", found.by_corruption(), alpha)
    print(
        "'At most' has 95% confidence. Widths are shares of each factor's range. "
        f"{found.flagged:.1%} of rows were out of domain, and are left out."
    )
    if found.seen:
        print(
            f"The bundle has seen {found.seen:,} of the folder's rows{', which are left out' * found.held_out}."
        )


def evaluate(
    bundle: options.BundleName,
    data: options.Data = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Also write one HTML page with plots and panels.")
    ] = None,
    as_json: options.Json = False,
    n: options.Rows = None,
    seed: options.Seed = 0,
    corruptions: options.Corruptions = None,
    without: options.Without = None,
    clip_frames: options.ClipFrames = None,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Held-out risk and width, by factor and by corruption, before and after calibration."""
    from .. import calibration

    write_report = None
    if report is not None:  # a missing extra should be said before the work, not after
        from ..calibration.scoring.report import write_report
    found = calibration.evaluate(
        bundle,
        data=data,
        backend=backend,
        precision=precision,
        threads=threads,
        seed=seed,
        **options.given(n=n, corruptions=corruptions, without=without, clip_frames=clip_frames),
    )
    print_json(found.to_dict()) if as_json else _print_evaluation(found)
    if write_report and report:
        write_report(found, bundle, report, data)
        tell(f"Wrote {report}")
