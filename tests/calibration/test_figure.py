"""The figure of one picture at rising degradation."""

import numpy as np
import pytest
from helpers import python
from PIL import Image

from semint.calibration import sample
from semint.calibration.scoring.figure import _GREEN, _SCALE, degradation_figure
from semint.data.generated import generate
from semint.data.samples import Purpose
from semint.runtime.drawing.bars import LIGHT


def marks(figure):
    """The width in pixels of each interval's bar, and the column of each truth mark from the scale's left."""
    scale = np.asarray(figure)[40:, -_SCALE - 32 : -31]
    blue, green = ((scale == colour).all(2) for colour in (LIGHT.guaranteed, _GREEN))
    bars = np.flatnonzero(np.diff(blue.any(1).astype(int)) == 1) + 1
    return [np.ptp(np.flatnonzero(blue[row])) for row in bars], green.nonzero()[1]


def test_it_marks_the_truth_beside_intervals_that_widen(model):
    widths, truth = marks(degradation_figure(model, "distance", seed=2))
    assert len(widths) == 5  # clean, and the four levels of downsampling
    assert widths[-1] > 1.5 * widths[0]
    (original,) = generate(model.bundle, 1, 2, Purpose.EVALUATION)
    assert truth.mean() == pytest.approx((original.truth[1] - 6) / 10 * _SCALE, abs=1.5)


def test_the_command_takes_a_labelled_picture_without_torch(tmp_path):
    sample("road", 1, tmp_path / "data", corruptions=["clean"])
    code = """
        import atexit, sys
        from semint.cli import main
        atexit.register(lambda: print({"torch", "matplotlib"} & set(sys.modules)))
        main()
    """
    arguments = (
        "figure road --data data --factor offset --corruption clean --corruption down8 --out new/f.png"
    )
    assert python(code, *arguments.split(), cwd=tmp_path).stdout.strip() == "set()"
    header, row = (line.split(",") for line in (tmp_path / "data" / "truth.csv").read_text().splitlines())
    offset = float(row[header.index("offset")])
    assert marks(Image.open(tmp_path / "new" / "f.png"))[1].mean() == pytest.approx(
        (offset + 1.3) / 2.6 * _SCALE, abs=1.5
    )


@pytest.mark.parametrize(
    ("arguments", "cause"), [("--factor speed --out f.png", "there are offset"), ("--out figures", ".png")]
)
def test_a_mistake_is_named(cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("figure", "road", *arguments.split())
    assert status == 1
    assert cause in err
