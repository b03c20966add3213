"""sample, calibrate, evaluate and build."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from . import options
from .printing import print_calibrations, print_json, print_table, tell

if TYPE_CHECKING:
    from ..calibration import Score


def sample(
    bundle: options.BundleName,
    out: options.NewFolder,
    n: options.Rows = 100,
    seed: options.Seed = 0,
    corruptions: options.Corruptions = None,
) -> None:
    """Write degraded PNGs from the bundle's generator, and truth.csv."""
    from .. import calibration

    calibration.sample(bundle, n, out, seed=seed, corruptions=corruptions or ())
    tell(f"Wrote {n} pictures and truth.csv to {out}")


def _choice(help: str) -> object:
    return Option(help=help, parser=str.lower, metavar="TEXT")


def calibrate(
    bundle: options.BundleName,
    data: options.Data = None,
    out: Annotated[
        Path | None, Option(metavar="BUNDLE", help="Write a copy here, instead of updating in place.")
    ] = None,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
    n: options.Rows = 5000,
    seed: options.Seed = 0,
    alpha: options.Alpha = None,
    delta: options.Delta = None,
    method: Annotated[str | None, _choice("rcps, or krcps for a lambda per group of factors.")] = None,
    bound: Annotated[
        str | None, _choice("wsr, hb (Hoeffding-Bentkus), hoeffding, or crc (in expectation only).")
    ] = None,
    scaling: Annotated[str | None, _choice("multiplicative or additive.")] = None,
    control: Annotated[
        str | None, _choice("average over factors, or factor for each one's own risk.")
    ] = None,
    per_corruption: Annotated[
        bool | None, Option("--per-corruption/--on-the-mix", help="Control risk at every corruption.")
    ] = None,
    source: Annotated[
        str | None,
        _choice("generated, data (the default with --data), both (each on its own rows) or pooled."),
    ] = None,
    k: Annotated[int | None, Option("-k", "--k", help="K-RCPS: the number of groups to find.")] = None,
    groups: Annotated[
        list[str] | None,
        Option("--group", metavar="A,B", help="K-RCPS: factors that share a lambda. Repeatable."),
    ] = None,
    allocation: Annotated[
        str | None, _choice("K-RCPS: direct, or convex for the published relaxation.")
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
            alpha=alpha,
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


def print_scores(heading: str, scores: dict[str, "Score"]) -> None:
    rows = [
        (
            name,
            s.n,
            f"{s.risk_before:.3f}",
            f"{s.risk:.3f} +- {s.error:.3f}",
            f"{s.width_before:.1%}",
            f"{s.width:.1%}",
        )
        for name, s in scores.items()
    ]
    print_table((heading, "rows", "risk before", "risk", "width before", "width"), rows)


def evaluate(
    bundle: options.BundleName,
    data: options.Data = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Also write one HTML page with plots and panels.")
    ] = None,
    as_json: options.Json = False,
    n: options.Rows = 5000,
    seed: options.Seed = 0,
    corruptions: options.Corruptions = None,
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
        n=n,
        seed=seed,
        corruptions=tuple(corruptions or ()),
    )
    if as_json:
        print_json(found.to_dict())
    else:
        print(f"{found.manifest.promise}\n")
        print_scores(str(found.engine), {"all": found.overall})
        print_scores("factor", found.by_factor())
        print_scores("corruption", found.by_corruption())
        print(
            f"Widths are shares of each factor's range. "
            f"{found.flagged:.1%} of rows were out of domain, and are left out."
        )
    if write_report and report:
        write_report(found, bundle, report, data)
        tell(f"Wrote {report}")


def build(
    bundle: options.BundleName,
    out: Annotated[Path, Option(metavar="DEPLOYED", help="A folder to create, or the bundle itself.")],
    precision: options.Precision = "auto",
    data: options.Data = None,
    n: options.Rows = 5000,
    seed: options.Seed = 0,
) -> None:
    """Build TensorRT plans for this GPU, and calibrate the bundle's promise on them."""
    from .. import calibration

    print_calibrations(calibration.build(bundle, out, precision=precision, data=data, n=n, seed=seed))
