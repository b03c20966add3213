"""An evaluation as one self-contained HTML page. It needs the `report` extra."""

import base64
import io
from collections.abc import Callable
from pathlib import Path

from jinja2 import Environment

from ...runtime.bundle.atomic import write_file
from ...runtime.bundle.folder import Location
from ...runtime.errors import CalibrationError
from ...runtime.loading import load
from ..data.generated import generate
from ..data.labelled import load_entries, read_labels
from ..data.samples import Purpose
from ..plots import risk_histogram, width_bars
from .evaluation import Evaluation
from .scores import random_splits

_TEMPLATE = Path(__file__).with_name("report.html")
_PANELS = 3


def _embedded(save: Callable[..., object]) -> str:
    file = io.BytesIO()
    save(file, format="png")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def write_report(
    evaluation: Evaluation, bundle: Location, path: Location, data: Location | None = None
) -> None:
    """`bundle` and `data` are those that were evaluated."""
    manifest, corruptions = evaluation.manifest, evaluation.by_corruption()
    by_width = dict(sorted(corruptions.items(), key=lambda item: item[1].width))
    try:
        splits, too_few = random_splits(manifest, manifest.promise, evaluation.rows), None
    except CalibrationError as error:
        splits, too_few = [], str(error)
    names = list(by_width)
    shown = dict.fromkeys(names[round(i * (len(names) - 1) / (_PANELS - 1))] for i in range(_PANELS))
    with load(bundle, **vars(evaluation.engine), threads=evaluation.threads) as model:
        if data is None:
            samples = [
                next(generate(model.bundle, 1, seed, Purpose.EVALUATION, [name]))
                for seed, name in enumerate(shown)
            ]
        else:
            examples = {entry.corruption or "recorded": entry for entry in read_labels(data, manifest)}
            samples = list(
                load_entries([examples[name] for name in shown if name in examples], manifest.preprocessing)
            )
        panels = {
            sample.corruption: _embedded(model.panel(model.predict(sample.pixels, sample.mask)).save)
            for sample in samples
        }
        title = model.bundle.folder.name
    page = (
        Environment(autoescape=True)
        .from_string(_TEMPLATE.read_text("utf-8"))
        .render(
            title=title,
            evaluation=evaluation,
            promise=manifest.promise,
            labelled=data is not None,
            corruptions=by_width,
            splits=splits,
            too_few=too_few,
            histogram=_embedded(risk_histogram(splits, manifest.promise.alpha).savefig) if splits else None,
            bars=_embedded(width_bars(by_width).savefig),
            panels=panels,
        )
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_file(Path(path), page.encode())
