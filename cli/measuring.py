"""bench, verify and experiment."""

import math
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Exit, Option

from . import options
from .printing import plain, print_error, print_json, print_table


def _digits(milliseconds: float) -> str:
    """Four significant figures, and never an exponent."""
    return f"{milliseconds:.{max(3 - math.floor(math.log10(max(milliseconds, 1e-3))), 0)}f}"


def _print_timings(title: str, timings: dict[str, dict[str, Any]], compare: bool = True) -> None:
    first = next(iter(timings.values()))["p50"]
    header = [f"{title}, ms", "p50", "p90", "p99", "max", "calls"]
    rows = []
    for name, timing in timings.items():
        row = [f"{name} *" if timing["unstable"] else name]
        row += [_digits(timing[key]) for key in ("p50", "p90", "p99", "max")]
        row.append(timing["count"])
        if compare:
            row.append(f"{timing['p50'] / first:.2f}x")
        rows.append(row)
    print_table([*header, "time"] if compare else header, rows)


def _print_leads(default: str, leads: list[dict[str, Any]]) -> None:
    for rank, lead in enumerate(leads):
        rival = "the fastest baseline" if rank == 0 else "the fastest that reads every pixel"
        aliasing = ", which aliases" if lead["aliases"] else ""
        print(f"{default} is {lead['ratio']:.2f} times as fast as {rival}: {lead['baseline']}{aliasing}.")
    if leads:
        print()


def _print_bench(report: dict[str, Any]) -> None:
    machine = report["machine"]
    print(f"{plain(report['bundle'])}: {plain(report['description'])}")
    print(
        f"{machine['cpu']}, {report['threads']} of {machine['cpus']} CPUs "
        f"({' '.join(machine['features'])}), {machine['system']}"
    )
    print(", ".join(f"{name} {version}" for name, version in machine["versions"].items()) + "\n")
    frame = report["frame"]
    title = f"{frame['width']}x{frame['height']} {frame['layout']}"
    if frame["boxes"]:
        title += f", {frame['boxes']} boxes" if frame["boxes"] > 1 else ", 1 box"
    _print_timings(f"{title} at {report['fps']:g} fps" if report["fps"] else title, report["intervals"])
    _print_leads(report["default"], report["leads"]["intervals"])
    if report["paced"]:
        _print_timings(f"{title} at 30 fps", report["paced"])
        _print_leads(report["default"], report["leads"]["paced"])
    rows = [
        (
            name,
            *(
                ("-", "-")
                if t["risk"] is None
                else (f"{t['risk']:.3f} +- {t['error']:.3f}", f"{t['width']:.1%}")
            ),
            *(f"{t[key]:.1f}" for key in ("import_ms", "load_ms", "first_call_ms")),
            "-" if t["peak_mb"] is None else f"{t['peak_mb']:.0f}",
        )
        for name, t in report["intervals"].items()
        if "risk" in t
    ]
    print_table(("engine", "risk", "width", "import ms", "load ms", "first call ms", "peak MB"), rows)
    if not report["intervals"][report["default"]]["rows"]:
        print("Risk and width need labelled pictures: give --data DIR.\n")
    if report["pictures"]:
        _print_timings("one picture", report["pictures"])
    _print_timings(f"stages on {report['default']}", report["stages"], compare=False)
    print_table(
        ("batch", "frames/s"), [(size, f"{rate:.0f}") for size, rate in report["frames_per_second"].items()]
    )
    if report["jobs"]:
        print_table(
            ("job", "size", "ms"), [(job["job"], job["size"], _digits(job["ms"])) for job in report["jobs"]]
        )
    if any(
        t["unstable"] for part in ("intervals", "paced", "pictures", "stages") for t in report[part].values()
    ):
        print("* Unstable: its median moved by over 20% during the run. Stop other work, or fix the clocks.")
    for name, reason in report["skipped"].items():
        print(f"Skipped {name}: {plain(reason)}")


def bench(
    bundle: options.BundleName,
    as_json: options.Json = False,
    seconds: Annotated[float, Option(help="Time given to each line.")] = 1.0,
    fps: Annotated[float | None, Option(help="Pace calls like a camera, instead of back to back.")] = None,
    frame: Annotated[
        str | None,
        Option(metavar="WIDTHxHEIGHT", help="Time a camera's frames, such as 1920x1080, resize included."),
    ] = None,
    layout: Annotated[
        str, Option(help="Of those frames: rgb, bgr, nv12, yuyv and so on.", parser=str.lower, metavar="TEXT")
    ] = "rgb",
    boxes: Annotated[int, Option(min=0, help="Time `predict_regions` on so many boxes in each frame.")] = 0,
    budget_ms: Annotated[
        float | None, Option(help="Exit with status 1 if the default engine's p99 is over this.")
    ] = None,
    baselines: Annotated[
        bool,
        Option("--baselines", help="Also time OpenCV's quickest resizes with stock engines, and at 30 fps."),
    ] = False,
    jobs: Annotated[
        bool, Option("--jobs", help="Also time files, videos, batches and streams, small and large.")
    ] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a PNG chart. Needs the report extra.")
    ] = None,
    n: Annotated[int | None, Option("-n", "--rows", min=1, help="Samples for risk and width.")] = None,
    data: options.Folders = None,
    clip_frames: options.ClipFrames = None,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Latency of every engine that works here, beside its risk and width."""
    from .. import benchmarks

    latency_chart = None
    if plot is not None:
        from ..benchmarks.plot import latency_chart
    report = benchmarks.bench(
        bundle,
        backend=backend,
        precision=precision,
        threads=threads,
        seconds=seconds,
        fps=fps,
        n=n,
        baselines=baselines,
        jobs=jobs,
        frame=options.frame_size(frame),
        layout=cast(Any, layout),
        boxes=boxes,
        data=data or None,
        clip_frames=clip_frames,
    )
    (print_json if as_json else _print_bench)(report)
    if latency_chart and plot:
        latency_chart(report).savefig(plot, format="png")
    p99 = report["intervals"][report["default"]]["p99"]
    if budget_ms is not None and not p99 <= budget_ms:
        print_error(f"p99 on {report['default']} is {_digits(p99)} ms, over the budget of {budget_ms:g} ms")
        raise Exit(1)


def verify(
    bundle: options.BundleName,
    data: options.Folders = None,
    clip_frames: options.ClipFrames = None,
    budget_ms: Annotated[float, Option(help="The most that p99 may be.")] = 33.0,
    n: options.Rows = None,
    as_json: options.Json = False,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """A board's acceptance test: parity with fp32, held-out risk and p99. A failure exits with status 1."""
    from .. import benchmarks

    engine, checks = benchmarks.verify(
        bundle,
        backend=backend,
        precision=precision,
        threads=threads,
        data=data or None,
        clip_frames=clip_frames,
        n=n,
        budget_ms=budget_ms,
    )
    failed = [check.name for check in checks if not check.passed]
    if as_json:
        print_json({**vars(engine), "passed": not failed, "checks": [vars(check) for check in checks]})
    else:
        rows = [(c.name, f"{c.value:.4g}", f"{c.limit:.4g}", "pass" if c.passed else "FAIL") for c in checks]
        print_table((str(engine), "measured", "limit", ""), rows)
    if failed:
        print_error(f"failed: {'; '.join(failed)}")
        raise Exit(1)


def experiment(
    name: Annotated[str, Argument(help="risk, size, perceptual, krcps, ablation, fast or real.")],
    out: Annotated[
        Path, Option(metavar="DIR", help="Keeps the trained models between experiments, and gets the plots.")
    ] = Path("runs/paper"),
    bundle: Annotated[
        str | None, Option(help="Use this bundle, instead of training the clevr preset.")
    ] = None,
    data: options.Data = None,
    n: options.Rows = None,
    settings: options.Settings = None,
) -> None:
    """Reproduce one of the papers' experiments."""
    from ..benchmarks.experiments import Study
    from ..training.loops.devices import keep_freed_memory

    keep_freed_memory()
    header, *rows = Study(out, bundle, data, settings=settings or (), **options.given(n=n)).run(name)
    print_table(header, rows)
