"""demo, predict, inspect and doctor."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from . import options
from .printing import plain, print_calibrations, print_error, print_json, print_table

if TYPE_CHECKING:
    from ..runtime import Model, Result

_DEMO_SCENES = ("clean", "down16", "down32", "mask60")


def _print_result(title: str, model: "Model", result: "Result", truth: Sequence[float] = ()) -> None:
    from ..runtime.result import Interval, format_interval

    print(
        plain(title)
        + ("" if result.in_domain else ": OUT OF DOMAIN. No guarantee applies to these intervals.")
    )
    rows = [[f.name, f.unit, *format_interval(f, result[f.name])] for f in model.factors]
    for row, factor, value in zip(rows, model.factors, truth, strict=False):
        lower, _, upper = result[factor.name]
        row += [
            format_interval(factor, Interval(value, value, value))[1],
            "yes" if lower <= value <= upper else "no",
        ]
    print_table(
        ["factor", "unit", "lower", "point", "upper", *["truth", "covered"] * bool(truth)], rows, left=2
    )


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the panels.")] = Path("semint-demo"),
) -> None:
    """Degrade a few road scenes, print their intervals beside the truth, and draw them."""
    from ..calibration.data.samples import Purpose, generate
    from ..runtime import load

    with load("road") as model:
        out.mkdir(parents=True, exist_ok=True)
        print(f"road, on {model.engine}. {model.guarantee}\n")
        for seed, name in enumerate(_DEMO_SCENES):
            (sample,) = generate(model.bundle, 1, seed, Purpose.SAMPLE, [name])
            result = model.predict(sample.pixels, sample.mask)
            model.panel(result).save(out / f"{name}.png")
            _print_result(f"{name} ({out / name}.png)", model, result, sample.truth.tolist())


def _panel_paths(files: Sequence[Path], folder: Path) -> list[Path]:
    """A name for each panel that is no other panel's, and no input's."""
    paths, counts = [], {}
    taken = {
        file.name.casefold()
        for file in files
        if ".panel." in file.name and file.parent.resolve() == folder.resolve()
    }
    for file in files:
        name = f"{file.stem}.panel.png"
        while name.casefold() in taken:
            counts[file.stem] = counts.get(file.stem, 1) + 1
            name = f"{file.stem}-{counts[file.stem]}.panel.png"
        taken.add(name.casefold())
        paths.append(folder / name)
    return paths


def predict(
    bundle: options.BundleName,
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Image files, or folders of them.")],
    as_json: options.Json = False,
    panel: Annotated[
        Path | None, Option(metavar="DIR", help="Also draw each result, as NAME.panel.png.")
    ] = None,
    mask: Annotated[
        Path | None, Option(metavar="FILE", help="White where pixels are missing, for every input.")
    ] = None,
    region: Annotated[
        tuple[int, int, int, int] | None, Option(metavar="LEFT TOP WIDTH HEIGHT", help="Read only this part.")
    ] = None,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Intervals for images. A bad file is reported, the rest are done, and the exit status is 1."""
    from ..runtime import InputError, load
    from ..runtime.inputs.images import find_images

    files, failed = [], False
    for path in inputs:
        try:
            files += find_images([path])
        except InputError as error:
            print_error(error)
            failed = True
    with load(bundle, backend=backend, precision=precision, threads=threads) as model:
        results = model.stream(files, mask, region=region, depth=16, errors="yield")
        panels: Sequence[Path | None] = [None] * len(files) if panel is None else _panel_paths(files, panel)
        guaranteed = False
        for file, result, target in zip(files, results, panels, strict=True):
            if isinstance(result, InputError):
                print_error(result if str(file) in str(result) else f"{file}: {result}")
                failed = True
                continue
            extra: dict[str, Any] = {}
            if target is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                model.panel(result).save(target, compress_level=1)
                extra["panel"] = str(target)
            if as_json:
                print_json(
                    {
                        "file": str(file),
                        **result.to_dict(),
                        "backend": model.backend,
                        "precision": model.precision,
                        **extra,
                    }
                )
            else:
                _print_result(str(file), model, result)
            guaranteed |= result.in_domain
        if guaranteed and not as_json:
            print(model.guarantee)
    if failed:
        raise Exit(1)


def inspect(bundle: options.BundleName, as_json: options.Json = False) -> None:
    """What a bundle holds and promises. Checks every file's hash."""
    from ..runtime.bundle.folder import Bundle

    opened = Bundle.open(bundle)
    opened.check()
    manifest = opened.manifest
    if as_json:
        hidden = {"calibrations": {"__all__": {"probes", "probe_scores"}}}
        print_json(manifest.model_dump(mode="json", exclude=hidden) | {"guarantee": str(manifest.promise)})
        return
    rules, promise = manifest.preprocessing, manifest.promise
    print(f"{plain(opened.label)}: {plain(manifest.description)}")
    print(
        f"Reads {rules.size} px{' and a mask' * rules.mask}. "
        f"Draws {manifest.generator.resolution} px from {manifest.generator.styles} styles."
    )
    print(f"Corruptions: {plain(', '.join(manifest.corruptions))}")
    print(f"Method: {promise.method}, {promise.bound}, {promise.scaling}. Format {manifest.format}.\n")
    rows = [
        (f.name, f.group or "", f.unit, f.channel, f"{f.span[0]:.3g} to {f.span[1]:.3g}")
        for f in manifest.factors
    ]
    print_table(("factor", "group", "unit", "style", "span"), rows, left=3)
    print_calibrations(opened)
    if manifest.plans:
        print_table(
            ("plan", "built with", "for"),
            [(plan.file, plan.tensorrt, plan.gpu) for plan in manifest.plans],
            left=3,
        )
    print_table(("file", "kB"), [(name, file.size // 1000) for name, file in manifest.files.items()])


def doctor(as_json: options.Json = False) -> None:
    """Which engines work here, and why the others do not."""
    from ..runtime.doctor import examine

    findings, problems = examine()
    if as_json:
        print_json({"engines": [vars(finding) for finding in findings], "problems": problems})
    else:
        print_table(
            ("engine", "works", ""),
            [(f.engine, "yes" if f.works else "no", f.detail) for f in findings],
            left=3,
        )
    for problem in problems:
        print_error(problem)
    if problems:
        raise Exit(1)
