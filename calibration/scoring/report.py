"""An evaluation as one self-contained HTML page. It needs the `report` extra."""

import base64
import io
from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING, Context
from itertools import islice
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined

from ...data.samples import Purpose
from ...runtime.bundle.atomic import write_file
from ...runtime.bundle.folder import Location
from ...runtime.errors import CalibrationError
from ...runtime.loading import load
from ..plots import risk_histogram, width_bars
from ..risk.confidence import CONFIDENCE
from .evaluation import Evaluation
from .findings import Findings, gaps, record
from .scores import Score, random_splits, score

_TEMPLATE = Path(__file__).with_name("report.html")
_PANELS = 3
_MOST_SEARCHED = 400  # rows that are tried as examples
_REPEATS = 100


def figure(value: float) -> str:
    """Three significant digits, and never an exponent, so that 0.0004 does not print as 0.000."""
    return np.format_float_positional(value, 3, unique=False, fractional=False, trim="-")


def percent(share: float) -> str:
    return f"{figure(100 * share)}%"


def at_most(share: float) -> str:
    """A percentage that is rounded up, as a bound must be."""
    return percent(float(Context(prec=3, rounding=ROUND_CEILING).create_decimal_from_float(share)))


def _embedded(save: Callable[..., object]) -> str:
    file = io.BytesIO()
    save(file, format="png")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _resamples(evaluation: Evaluation) -> list[Score]:
    """The served intervals on clips drawn with replacement, each draw counting as a clip of its own."""
    rows, rng = evaluation.rows, np.random.default_rng(evaluation.seed)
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


def _panels(evaluation: Evaluation, bundle: Location, corruptions: Sequence[str]) -> dict[str, str]:
    """A panel of the first evaluated row of each corruption that is in domain."""
    panels = {}
    with load(bundle, **vars(evaluation.engine), threads=evaluation.threads) as model:
        for sample in islice(evaluation.source.samples(Purpose.EVALUATION), _MOST_SEARCHED):
            if sample.corruption in corruptions and sample.corruption not in panels:
                result = model.predict(sample.pixels, sample.mask)
                if result.in_domain:
                    panels[sample.corruption] = _embedded(model.panel(result).save)
            if len(panels) == len(set(corruptions)):
                break
    return {name: panels[name] for name in corruptions if name in panels}


def write_report(
    evaluation: Evaluation, bundle: Location, path: Location, data: Location | None = None
) -> None:
    """`bundle` and `data` are those that were evaluated."""
    manifest, findings, facts = evaluation.manifest, Findings.of(evaluation), record(evaluation, data)
    by_width = dict(sorted(evaluation.by_corruption().items(), key=lambda item: item[1].width))
    names = list(by_width)
    shown = [names[round(i * (len(names) - 1) / (_PANELS - 1))] for i in range(_PANELS)]
    try:
        scores, split = random_splits(manifest, manifest.promise, evaluation.rows, _REPEATS), True
    except CalibrationError:  # half of the rows cannot certify this promise
        scores, split = _resamples(evaluation), False
    bounded = findings.promised.values()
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
        findings=findings,
        record=facts,
        gaps=gaps(evaluation, findings),
        promised=len(bounded),
        confirmed=sum(finding.upper <= finding.alpha for finding in bounded),
        confidence=percent(CONFIDENCE),
        clips=findings.overall.score.n < findings.overall.score.frames,
        labelled=data is not None,
        split=split,
        repeats=_REPEATS,
        histogram=_embedded(risk_histogram(scores, findings.overall.alpha, split).savefig),
        bars=_embedded(width_bars(by_width).savefig),
        panels=_panels(evaluation, bundle, shown),
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_file(Path(path), page.encode())
