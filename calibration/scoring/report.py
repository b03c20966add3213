"""An evaluation as one self-contained HTML page. It needs the `report` extra."""

import base64
import io
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined

from ...data.samples import Purpose
from ...runtime.bundle.atomic import write_file
from ...runtime.bundle.folder import Location
from ...runtime.errors import CalibrationError
from ...runtime.loading import load
from ..plots import replay_curves, risk_histogram, width_bars
from ..risk.confidence import CONFIDENCE
from .record import record
from .replay import worst
from .scores import Score, random_splits, score
from .table import Evaluation
from .verdict import at_most, figure, percent

_TEMPLATE = Path(__file__).with_name("report.html")
_PANELS = 3
_MOST_PLOTTED = 6
_MOST_SEARCHED = 400  # rows that are tried as examples
_REPEATS = 100


def _embedded(save: Callable[..., object]) -> str:
    file = io.BytesIO()
    save(file, format="png")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _resamples(evaluation: Evaluation) -> list[Score]:
    """The served intervals on clips drawn with replacement, each draw counting as a clip of its own."""
    rows = evaluation.rows
    rng = np.random.default_rng(evaluation.seed)
    order = np.argsort(rows.clip, kind="stable")
    _, starts, sizes = np.unique(rows.clip[order], return_index=True, return_counts=True)
    scores = []
    for drawn in rng.integers(len(sizes), size=(_REPEATS, len(sizes))):
        lengths = sizes[drawn]
        chosen = rows[
            order[np.arange(lengths.sum()) + np.repeat(starts[drawn] - lengths.cumsum() + lengths, lengths)]
        ]
        chosen.clip[:] = np.arange(len(drawn)).repeat(lengths)
        scores.append(score(evaluation.manifest, chosen, evaluation.widen))
    return [found for found in scores if found]


def _panels(evaluation: Evaluation, corruptions: Sequence[str]) -> dict[str, str]:
    """A panel of the first evaluated row of each corruption that is in domain."""
    panels = {}
    engine = evaluation.engine
    with load(
        evaluation.bundle.folder,
        backend=engine.backend,
        precision=engine.precision,
        threads=evaluation.threads,
    ) as model:
        for sample in islice(evaluation.source.samples(Purpose.EVALUATION), _MOST_SEARCHED):
            if sample.corruption in corruptions and sample.corruption not in panels:
                result = model.predict_prepared(sample.frame, sample.inputs)
                if result.in_domain:
                    panels[sample.corruption] = _embedded(model.panel(result).save)
            if len(panels) == len(set(corruptions)):
                break
    return {name: panels[name] for name in corruptions if name in panels}


def _histogram(evaluation: Evaluation) -> tuple[str, bool]:
    """The picture, and whether it is of random splits rather than resamples."""
    manifest = evaluation.manifest
    split = True
    try:
        scores = random_splits(manifest, manifest.promise, evaluation.rows, _REPEATS)
    except CalibrationError:  # half of the rows cannot certify this promise
        scores = _resamples(evaluation)
        split = False
    return _embedded(risk_histogram(scores, evaluation.overall.alpha, split).savefig), split


def write_report(evaluation: Evaluation, path: Location) -> None:
    manifest = evaluation.manifest
    facts = record(evaluation)
    by_width = dict(sorted(evaluation.by_corruption().items(), key=lambda item: item[1].width))
    names = list(by_width)
    shown = [names[round(i * (len(names) - 1) / (_PANELS - 1))] for i in range(_PANELS)]
    widths = evaluation.widths()
    blind = np.mean([widths[each.name][1] / each.range for each in manifest.reported if each.name in widths])
    promised = {
        ", ".join(filter(None, (cell.factor or "all factors", cell.group))): found
        for cell, found in evaluation.controlled("stratum").items()
    }
    histogram, split = _histogram(evaluation)
    plotted = worst(evaluation.replays, _MOST_PLOTTED)
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": figure, "percent": percent, "at_most": at_most, "count": "{:,}".format}
    page = environment.from_string(_TEMPLATE.read_text("utf-8")).render(
        title=evaluation.bundle.folder.name,
        evaluation=evaluation,
        promise=manifest.promise,
        factors=manifest.reported,
        lams=np.broadcast_to(evaluation.calibration.lam, len(manifest.names)).tolist(),
        record=facts,
        promised=promised,
        confirmed=sum(found.upper <= found.alpha for found in promised.values()),
        widths=widths,
        confidence=percent(CONFIDENCE),
        split=split,
        repeats=_REPEATS,
        histogram=histogram,
        bars=_embedded(width_bars(by_width, float(blind)).savefig),
        curves=_embedded(replay_curves(plotted).savefig) if plotted else None,
        plotted=len(plotted),
        panels=_panels(evaluation, shown),
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_file(Path(path), page.encode())
