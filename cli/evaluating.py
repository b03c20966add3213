"""evaluate."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from . import options
from .printing import plain, print_json, print_table, tell

if TYPE_CHECKING:
    from ..calibration import Evaluation, Score

_MOST_LINES = 20  # of recordings


def _share(found: "Evaluation", value: float) -> str:
    """With two significant digits of the smallest risk level, and one more."""
    alpha = min(map(found.manifest.promise.alpha_of, found.manifest.names))
    return f"{value:.{max(3, 2 - math.floor(math.log10(alpha)))}f}"


def _sized(found: "Evaluation", name: str, width: float) -> str:
    from ..calibration.scoring.verdict import figure

    factor = found.manifest.reported[found.manifest.names.index(name)]
    return f"{figure(width)} {factor.unit}".rstrip()


def _print_scores(
    found: "Evaluation",
    heading: str,
    scores: Mapping[str, "Score"],
    unit: str,
    more: Mapping[str, Sequence[str]],
) -> None:
    """The risk that counts each of `unit` once is the promised one, and the frames' stands beside it.

    `more` holds further columns by their headings.
    """
    listed = list(scores.values())
    columns: dict[str, Sequence[object]] = {
        heading: list(scores),
        unit: [each.n for each in listed],
        "risk before": [_share(found, each.risk_before) for each in listed],
        "risk": [_share(found, each.risk) for each in listed],
        "at most": [_share(found, each.upper) for each in listed],
    }
    if unit != "rows":
        columns["frames"] = [each.frames for each in listed]
        columns["by frame"] = [_share(found, each.frame_risk) for each in listed]
    columns["width before"] = [f"{each.width_before:.1%}" for each in listed]
    columns["width"] = [f"{each.width:.1%}" for each in listed]
    columns |= more
    print_table(list(columns), zip(*columns.values(), strict=True))


def _in_units(found: "Evaluation", scores: Mapping[str, "Score"]) -> dict[str, list[str]]:
    """A column of widths, unless they are averages over several factors."""
    factor, *others = found.manifest.reported
    if others:
        return {}
    return {"in units": [_sized(found, factor.name, each.width * factor.range) for each in scores.values()]}


def _print_recordings(found: "Evaluation") -> None:
    scores = found.by_recording()
    if len(scores) > _MOST_LINES:
        print(f"The {_MOST_LINES} of {len(scores):,} recordings with the highest risk (--json has all):")
        scores = dict(sorted(scores.items(), key=lambda item: -item[1].risk)[:_MOST_LINES])
    if scores:
        unit = "clips" if any(each.n < each.frames for each in scores.values()) else "rows"
        flagged = [f"{found.flagged_in[name]:.1%}" for name in scores]
        _print_scores(found, "recording", scores, unit, _in_units(found, scores) | {"flagged": flagged})
    if unscored := [name for name, share in found.flagged_in.items() if share == 1]:
        print(plain(f"These recordings have no row in domain: {', '.join(unscored)}."))


def _print_replays(found: "Evaluation") -> None:
    from ..calibration.scoring.replay import worst

    print(f"\nOnline, with {found.schedule}. Every true value is scored, and flagged rows count too.")
    if len(found.replays) > _MOST_LINES:
        print(
            f"The {_MOST_LINES} of {len(found.replays):,} in which the bundle missed the most (--json has all):"
        )
    header = (
        "recording",
        "factor",
        "values",
        "labels",
        "bundle missed",
        "online",
        "bundle width",
        "online",
        "added",
    )
    rows = [
        (
            each.recording or "all rows",
            each.factor,
            len(each.frames),
            each.labels,
            _share(found, each.bundle.risk),
            _share(found, each.online.risk),
            _sized(found, each.factor, each.bundle.width),
            _sized(found, each.factor, each.online.width),
            f"{each.added_width:.1%}",
        )
        for each in worst(found.replays, _MOST_LINES)
    ]
    print_table(header, rows, left=2)


def _print_evaluation(found: "Evaluation") -> None:
    widths = found.widths()
    yardstick = {
        "in units": [_sized(found, name, own) for name, (own, _) in widths.items()],
        "ignoring the picture": [_sized(found, name, blind) for name, (_, blind) in widths.items()],
    }
    corruptions = found.by_corruption()
    print(f"{found.manifest.promise}\n")
    _print_scores(found, str(found.engine), {"all": found.overall}, found.unit, {})
    _print_scores(found, "factor", found.by_factor(), found.unit, yardstick)
    _print_scores(found, "corruption", corruptions, found.unit, _in_units(found, corruptions))
    _print_recordings(found)
    print(
        "'At most' has 95% confidence. A width in % is of each factor's range. "
        f"{found.flagged:.1%} of rows were out of domain, and are left out."
    )
    if found.seen:
        ending = ", which are left out." if found.held_out else "."
        print(f"The bundle has seen {found.seen:,} of the folder's rows{ending}")
    for remark in found.width_remarks():
        print(plain(remark))
    if found.replays:
        _print_replays(found)


def evaluate(
    bundle: options.BundleName,
    data: options.Folders = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Also write one HTML page with plots and panels.")
    ] = None,
    online: Annotated[
        bool, Option("--online", help="Also replay each recording through an OnlineCalibrator.")
    ] = False,
    delay: Annotated[
        int, Option(min=0, metavar="N", help="With --online: labels arrive N labelled frames late.")
    ] = 0,
    label_every: Annotated[
        int, Option(min=1, metavar="N", help="With --online: only one frame in N gives its labels.")
    ] = 1,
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
    """Held-out risk and width, by factor, corruption and recording. The last line is the verdict."""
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
        n=n,
        seed=seed,
        corruptions=corruptions or (),
        without=without or (),
        clip_frames=clip_frames,
        online=online,
        delay=delay,
        label_every=label_every,
    )
    if as_json:
        print_json(found.to_dict())
    else:
        _print_evaluation(found)
    if write_report and report:
        write_report(found, report)
        tell(f"Wrote {report}")
    if as_json:
        tell(found.verdict)
    else:
        print(plain(found.verdict))
