"""The papers' experiments. Each gives a table, and some also a plot."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..calibration.certify import certify
from ..calibration.plots import risk_histogram, width_bars
from ..calibration.scoring.evaluation import Evaluation, evaluate
from ..calibration.scoring.observe import Observed
from ..calibration.scoring.scores import Score, random_splits, score
from ..data.generated import generate
from ..data.samples import Purpose
from ..export import export
from ..runtime.bundle.folder import Bundle
from ..runtime.bundle.promise import Promise
from ..runtime.drawing.painter import Painter
from ..runtime.errors import InputError
from ..runtime.guarantee.intervals import Widener
from ..runtime.loading import load
from ..training import train
from ..training.loops.devices import device
from ..training.networks.perceptual import Lpips, shrunk
from ..training.pictures import from_pixels
from ..training.saved import GENERATOR
from .baselines import eager_intervals
from .latency import predicting
from .timing import interleave

Table = list[Sequence[str]]

_TASKS = {"super-resolution": ("clean", "down"), "inpainting": ("clean", "mask", "speckle")}
_ABLATION_WEIGHTS = (0, 1, 10)
_ABLATION_ENCODER = ("encoder.steps=1000", "encoder.batch=16", "encoder.perceptual_batch=2")
_PICTURES = 48
_FACTOR_COLUMNS = 6


def _means(splits: Sequence[Score], *fields: str) -> list[str]:
    return [
        format(np.mean([getattr(s, field) for s in splits]), ".1%" if "width" in field else ".3f")
        for field in fields
    ]


@dataclass(frozen=True)
class Study:
    """Experiments on `bundle`, or on the `clevr` preset, which is trained into `folder` on first use."""

    folder: Path
    bundle: str | None = None
    data: Path | None = None
    n: int = 5000
    settings: Sequence[str] = ()

    def run(self, name: str) -> Table:
        experiments: dict[str, Callable[[], Table]] = {
            "risk": self.risk,
            "size": self.size,
            "perceptual": self.perceptual,
            "krcps": self.krcps,
            "ablation": self.ablation,
            "real": self.real,
            "fast": self.fast,
        }
        if name not in experiments:
            raise InputError(f"unknown experiment {name!r}: use {', '.join(experiments)}")
        self.folder.mkdir(parents=True, exist_ok=True)
        return experiments[name]()

    def _trained(self, name: str, preset: str, settings: Sequence[str] = ()) -> str:
        run = self.folder / name
        bundle = self.folder / f"{name}-bundle"
        first = self.folder / "clevr"
        if (first / GENERATOR).exists() and not run.exists():  # every run shares one generator
            shutil.copytree(first, run, ignore=shutil.ignore_patterns("encoder.*", "*.checkpoint"))
        train(preset, run, [*settings, *self.settings])
        if not bundle.exists():
            export(run, bundle, precisions=["fp32", "int8"], n=min(self.n, 2000))
        return str(bundle)

    def _subject(self) -> str:
        return self.bundle or self._trained("clevr", "clevr")

    def _refuse_bundle(self) -> None:
        if self.bundle:
            raise InputError("this experiment trains its own encoders: leave out --bundle")

    def _tasks(self) -> dict[str, Evaluation]:
        """Fresh rows for each kind of corruption, as the paper treats them apart."""
        bundle = self._subject()
        known = Bundle.open(bundle).manifest.corruptions
        chosen = {
            task: tuple(name for name in known if name.startswith(kinds)) for task, kinds in _TASKS.items()
        }
        return {
            task: evaluate(bundle, precision="fp32", n=self.n, corruptions=names)
            for task, names in chosen.items()
            if set(names) - {"clean"}
        }

    def risk(self) -> Table:
        """Risk over 100 random splits, before and after calibration."""
        table: Table = [("task", "risk before", "risk after", "lowest", "highest")]
        for task, found in self._tasks().items():
            splits = random_splits(found.manifest, Promise(), found.rows)
            risk_histogram(splits, Promise().alpha).savefig(self.folder / f"risk-{task}.png")
            risks = [split.risk for split in splits]
            table.append(
                (task, *_means(splits, "risk_before", "risk"), f"{min(risks):.3f}", f"{max(risks):.3f}")
            )
        return table

    def size(self) -> Table:
        """Set size by difficulty, over all the factors and for each of the first few."""
        found = evaluate(self._subject(), precision="fp32", n=self.n)
        scores = found.by_corruption()
        width_bars(scores).savefig(self.folder / "size.png")
        shown = found.manifest.names[:_FACTOR_COLUMNS]
        easiest = next(iter(scores.values()))
        table: Table = [("corruption", "width", "risk", f"width over {next(iter(scores))}", *shown)]
        for name, whole in scores.items():
            widths = [f"{part.width:.1%}" for part in found.by_factor(name).values()][: len(shown)]
            table.append(
                (name, *_means([whole], "width", "risk"), f"{whole.width / easiest.width:.2f}", *widths)
            )
        return table

    @torch.no_grad()
    def _distances(self, bundle: str, corruptions: Sequence[str], lpips: Lpips) -> tuple[float, float]:
        """Mean LPIPS between an interval's ends, and between the best guess and the true picture."""
        ends = []
        guesses = []
        with (
            load(bundle, precision="fp32") as model,
            closing(Painter(model.bundle, model.engine, None)) as painter,
        ):
            count = min(self.n, _PICTURES)
            factors = range(len(model.names))
            degraded, clean = (
                generate(model.bundle, count, 0, Purpose.EVALUATION, names, camera=())
                for names in (corruptions, ["clean"])
            )
            for sample, original in zip(degraded, clean, strict=True):
                result = model.predict(sample.pixels, sample.mask)
                styles = painter.styles(result)
                pictures = (*painter.ends(styles, factors, result), painter.draw(styles), original.pixels)
                lower, upper, guess, truth = (
                    shrunk(from_pixels(p[None], device()), len(original.frame)) for p in pictures
                )
                ends.append(float(lpips(lower, upper)))
                guesses.append(float(lpips(guess, truth)))
        return float(np.mean(ends)), float(np.mean(guesses))

    def perceptual(self) -> Table:
        """Perceptual distance between the ends, with every factor moved, by difficulty."""
        bundle = self._subject()
        lpips = Lpips()
        names = Bundle.open(bundle).manifest.corruptions
        return [
            ("corruption", "LPIPS between ends"),
            *((name, f"{self._distances(bundle, [name], lpips)[0]:.4f}") for name in names),
        ]

    def krcps(self) -> Table:
        """Each method on the same 100 splits."""
        methods = {
            "RCPS": Promise(),
            "RCPS, Hoeffding-Bentkus": Promise(bound="hb"),
            "K-RCPS, direct": Promise(method="krcps"),
            "K-RCPS, convex": Promise(method="krcps", allocation="convex"),
            "RCPS, additive": Promise(scaling="additive"),
            "K-RCPS, additive": Promise(method="krcps", scaling="additive"),
            "per-factor control": Promise(control="factor"),
        }
        found = evaluate(self._subject(), precision="fp32", n=self.n)
        rows = [
            (name, *_means(random_splits(found.manifest, promise, found.rows), "risk", "width"))
            for name, promise in methods.items()
        ]
        return [("method", "risk", "width"), *rows]

    def ablation(self) -> Table:
        """The weight of the LPIPS loss, on short runs of the `fast` encoder."""
        self._refuse_bundle()
        lpips = Lpips()
        table = []
        for weight in _ABLATION_WEIGHTS:
            bundle = self._trained(f"lpips-{weight}", "fast", [*_ABLATION_ENCODER, f"encoder.lpips={weight}"])
            found = evaluate(bundle, precision="fp32", n=min(self.n, 2000))
            distance = self._distances(bundle, found.manifest.corruptions, lpips)[1]
            table.append(
                (str(weight), *_means([found.overall], "risk_before", "risk", "width"), f"{distance:.4f}")
            )
        return [("LPIPS weight", "risk before", "risk after", "width", "LPIPS of the best guess"), *table]

    def fast(self) -> Table:
        """The `fast` encoder against the paper's recipe: time side by side, and width at the same risk."""
        self._refuse_bundle()
        recipe = self._subject()
        small = self._trained("fast", "fast")
        with load(recipe) as large, load(small) as quick:
            samples = list(generate(large.bundle, 32, 0, Purpose.EVALUATION))
            lines = {
                "ResNet-18, eager PyTorch": (recipe, "fp32", eager_intervals(large.bundle.manifest, samples)),
                f"ResNet-18, {large.engine}": (recipe, large.precision, predicting(large, samples)),
                f"fast, {quick.engine}": (small, quick.precision, predicting(quick, samples)),
            }
            timings = interleave({name: call for name, (*_, call) in lines.items()}, min(self.n / 2000, 3))
        table: Table = [("encoder", "p50, ms", "speed", "risk", "width")]
        eager = next(iter(timings.values())).p50
        for name, (bundle, precision, _) in lines.items():
            found = evaluate(bundle, precision=precision, n=self.n)
            time = timings[name].p50
            splits = random_splits(found.manifest, Promise(), found.rows)
            table.append((name, f"{time:.3f}", f"{eager / time:.1f}x", *_means(splits, "risk", "width")))
        return table

    def real(self) -> Table:
        """Generated rows against inverted real ones, each calibrated on its own kind over 100 splits."""
        if self.bundle is None or self.data is None:
            raise InputError("this experiment needs --bundle, and --data with a folder from `semint invert`")
        generated, real = (
            evaluate(self.bundle, data=data, precision="fp32", n=self.n, domain_check=False)
            for data in (None, self.data)
        )
        manifest = generated.manifest
        by_width = sorted(generated.by_corruption().items(), key=lambda item: item[1].width)
        easy = by_width[0][0]
        hard = by_width[-1][0]

        def widths(calibrating: Observed, rows: Observed) -> tuple[Score, list[str]]:
            widen = Widener(
                float(certify(manifest, Promise(), calibrating).lam), Promise(), manifest.reported
            )
            parts = [score(manifest, rows[rows.corruption == name], widen) for name in (easy, hard)]
            whole = score(manifest, rows, widen)
            assert whole is not None  # every row has a label
            return whole, [f"{part.width_before:.1%} / {part.width:.1%}" if part else "" for part in parts]

        table: Table = [
            ("scored on", "calibrated on", "risk before", "risk after", f"width, {easy}", f"width, {hard}")
        ]
        for name, found in (("generated", generated), ("real", real)):
            splits = random_splits(manifest, Promise(), found.rows)
            risk_histogram(splits, Promise().alpha).savefig(self.folder / f"risk-{name}.png")
            table.append(
                (name, name, *_means(splits, "risk_before", "risk"), *widths(found.rows, found.rows)[1])
            )
        across, sizes = widths(generated.rows, real.rows)
        return [*table, ("real", "generated", *_means([across], "risk_before", "risk"), *sizes)]
