"""demo, inspect and doctor."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from . import options
from .printing import plain, print_calibrations, print_error, print_json, print_table
from .results import print_result

if TYPE_CHECKING:
    from ..runtime import Factor, Promise
    from ..runtime.bundle.factors import SideInput

_DEMO_SCENES = ("clean", "down16", "down32", "mask60")


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the panels.")] = Path("semint-demo"),
) -> None:
    """Degrade a few road scenes, print their intervals beside the truth, and draw them."""
    from ..data.generated import generate
    from ..data.samples import Purpose
    from ..runtime import load
    from ..runtime.bundle.folder import BUILT_IN

    with load(BUILT_IN / "road") as model:
        out.mkdir(parents=True, exist_ok=True)
        print(f"road, on {model.engine}. {model.guarantee}\n")
        for seed, name in enumerate(_DEMO_SCENES):
            (sample,) = generate(model.bundle, 1, seed, Purpose.SAMPLE, [name])
            result = model.predict(sample.pixels, sample.mask)
            model.panel(result).save(out / f"{name}.png")
            print_result(f"{name} ({out / name}.png)", result, sample.truth.tolist())


def _between(low: float, high: float) -> str:
    return " to ".join(f"{round(end, 30) + 0:.4g}" for end in (low, high))


def _factor_row(factor: "Factor", promise: "Promise", reported: bool) -> tuple[str, ...]:
    side = promise.sides_of(factor.name)
    return (
        factor.name,
        factor.group or "",
        factor.unit,
        f"channel {factor.channel}" if factor.kind == "channel" else factor.kind,
        _between(*factor.span),
        "none" if factor.limits == (None, None) else _between(factor.least, factor.most),
        ("both ends" if side == "both" else f"{side} end") if reported else "not calibrated",
        f"{promise.alpha_of(factor.name):g}" if reported else "",
    )


def _input_row(side_input: "SideInput", by_name: bool) -> tuple[str, ...]:
    least, most = side_input.allowed
    if by_name:
        return side_input.name, "by name", _between(*side_input.span), _between(least, most)
    shares = _between(max(least, 0), min(most, 1))
    return side_input.name, "by the box, as a share of the frame", _between(*side_input.span), shares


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
    rules = manifest.preprocessing
    promise = manifest.promise
    generator = manifest.generator
    fit = "the largest centred crop" if rules.fit == "crop" else "the whole frame, stretched"
    print(f"{plain(opened.label)}: {plain(manifest.description)}")
    print(f"Reads {rules.width}x{rules.height} px ({fit}){' and a mask' if rules.mask else ''}.")
    if manifest.needs_box:
        print("Learnt from boxes, so it refuses a whole frame: give it a detector's boxes.")
    if generator is None:
        print("Has no generator, so it gives intervals but does not redraw the scene.")
    else:
        print(f"Draws {generator.resolution} px from {generator.styles} styles.")
    print(f"Corruptions: {plain(', '.join(manifest.corruptions))}")
    print(f"Camera variation: {', '.join(promise.camera) or 'none'}")
    print(f"Method: {promise.method}, {promise.bound}, {promise.scaling}. Format {manifest.format}.\n")
    print_table(
        ("factor", "group", "unit", "kind", "known range", "limits", "promise", "alpha"),
        [_factor_row(factor, promise, factor.name in manifest.names) for factor in manifest.factors],
        left=7,
    )
    if manifest.inputs:
        print_table(
            ("side input", "given", "range in training", "in domain"),
            [_input_row(each, each in manifest.user_inputs) for each in manifest.inputs],
            left=4,
        )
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

    statuses, problems = examine()
    if as_json:
        print_json({"engines": [vars(status) for status in statuses], "problems": problems})
    else:
        print_table(
            ("engine", "works", ""),
            [(each.engine, "yes" if each.works else "no", each.detail) for each in statuses],
            left=3,
        )
    for problem in problems:
        print_error(problem)
    if problems:
        raise Exit(1)
