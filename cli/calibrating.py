"""sample, calibrate and build."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options
from .printing import print_calibrations, tell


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
    data: options.Folders = None,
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
    as_recorded: options.AsRecorded = None,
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
            as_recorded=as_recorded,
            source=source,
            k=k,
            groups=named,
            allocation=allocation,
            domain_check=domain_check,
        )
    )


def build(
    bundle: options.BundleName,
    out: Annotated[Path, Option(metavar="DEPLOYED", help="A folder to create, or the bundle itself.")],
    precision: options.Precision = "auto",
    data: options.Folders = None,
    n: options.Rows = None,
    seed: options.Seed = 0,
) -> None:
    """Build TensorRT plans for this GPU, and calibrate the bundle's promise on them."""
    from .. import calibration

    print_calibrations(calibration.build(bundle, out, precision=precision, data=data, n=n, seed=seed))
