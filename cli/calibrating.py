"""sample, calibrate, evaluate and build."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from . import options
from .printing import print_calibrations, print_json, print_table, tell

if TYPE_CHECKING:
    from ..calibration import Evaluation, Score
    from ..runtime import Factor


def sample(
    bundle: options.BundleName,
    out: options.NewFolder,
    n: Annotated[int, Option("-n", "--rows", min=1, help="The number of pictures.")] = 100,
    seed: options.Seed = 0,
    corruptions: options.Corruptions = None,
    without: options.Without = None,
) -> None:
    """Write degraded PNGs from the bundle's generator, and truth.csv."""
    from .. import calibration

    calibration.sample(bundle, n, out, seed=seed, corruptions=corruptions or (), without=without or ())
    tell(f"Wrote {n} pictures and truth.csv to {out}")


def calibrate(
    bundle: options.BundleName,
    data: options.Data = None,
    out: Annotated[
        Path | None, Option(metavar="BUNDLE", help="Write a copy here, instead of updating in place.")
    ] = None,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
    n: options.Rows = None,
    seed: options.Seed = 0,
    alpha: options.Alpha = None,
    delta: options.Delta = None,
    sides: options.Sides = None,
    factors: Annotated[
        list[str] | None,
        Option("--factor", metavar="NAME", help="Calibrate and report only these. Repeatable."),
    ] = None,
    method: Annotated[str | None, options.choice("rcps, or krcps for a lambda per group of factors.")] = None,
    bound: Annotated[
        str | None, options.choice("wsr, hb (Hoeffding-Bentkus), hoeffding, or crc (in expectation only).")
    ] = None,
    scaling: Annotated[str | None, options.choice("multiplicative or additive.")] = None,
    control: options.Control = None,
    per_corruption: options.PerCorruption = None,
    source: options.Source = None,
    without: options.Without = None,
    clip_frames: options.ClipFrames = None,
    k: Annotated[int | None, Option("-k", "--k", help="K-RCPS: the number of groups to find.")] = None,
    groups: Annotated[
        list[str] | None,
        Option("--group", metavar="A,B", help="K-RCPS: factors that share a lambda. Repeatable."),
    ] = None,
    allocation: Annotated[
        str | None, options.choice("K-RCPS: direct, or convex for the published relaxation.")
    ] = None,
    domain_check: Annotated[
        bool | None, Option("--domain-check/--no-domain-check", help="Flag unfamiliar inputs.")
    ] = None,
) -> None:
    """Calibrate on this machine's engines. Options left out keep the bundle's promise."""
    from .. import calibration

    named = None if groups is None else [[name.strip() for name in group.split(",")] for group in groups]
    print_calibrations(
        calibration.calibrate(
            bundle,
            data=data,
            out=out,
            backend=backend,
            precision=precision,
            threads=threads,
            n=n,
            seed=seed,
            **options.levels(alpha, sides),
            factors=factors,
            without=without,
            clip_frames=clip_frames,
            delta=delta,
            method=method,
            bound=bound,
            scaling=scaling,
            control=control,
            per_corruption=per_corruption,
            source=source,
            k=k,
            groups=named,
            allocation=allocation,
            domain_check=domain_check,
        )
    )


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


def build(
    bundle: options.BundleName,
    out: Annotated[Path, Option(metavar="DEPLOYED", help="A folder to create, or the bundle itself.")],
    precision: options.Precision = "auto",
    data: options.Data = None,
    n: options.Rows = None,
    seed: options.Seed = 0,
) -> None:
    """Build TensorRT plans for this GPU, and calibrate the bundle's promise on them."""
    from .. import calibration

    print_calibrations(calibration.build(bundle, out, precision=precision, data=data, n=n, seed=seed))
