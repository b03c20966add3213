"""Calibrating and evaluating bundles."""

import re
import shutil

import numpy as np
import pytest
from helpers import python

from semint.benchmarks import verify
from semint.calibration import calibrate, evaluate, procedure, rows_needed, sample
from semint.calibration.request import Request
from semint.calibration.scoring.report import write_report
from semint.data.ledger import Ledger
from semint.runtime import CalibrationError, InputError, load
from semint.runtime.bundle.folder import Bundle

ONE = {"backend": "onnxruntime", "precision": "fp32"}


@pytest.fixture(scope="module")
def labelled(tiny, tmp_path_factory):
    """Stands for real data: its labels are noisier than the generator's. Each clip is two rows."""
    folder = tmp_path_factory.mktemp("labelled") / "data"
    sample(tiny.folder, 800, folder, seed=1, without=["all"])
    header, *lines = (folder / "truth.csv").read_text().splitlines()
    rng = np.random.default_rng(0)
    rows = [line.split(",") for line in lines]
    rows = [
        [*row[:3], *(str(float(v) + rng.normal(0, 1.5)) for v in row[3:]), f"clip{i // 2}"]
        for i, row in enumerate(rows)
    ]
    (folder / "truth.csv").write_text("\n".join([f"{header},sequence", *map(",".join, rows)]))
    return folder


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"alpha": 0.2, "bound": "hb"}, "at most 20%"),
        ({"bound": "crc", "scaling": "additive"}, "In expectation"),
        ({"method": "krcps"}, "averaged over factors"),
        ({"groups": [["first", "metres"]], "allocation": "convex", "scaling": "additive"}, "at least 90%"),
        ({"control": "factor", "per_corruption": True}, "every factor's own.*at every calibrated corruption"),
        ({"domain_check": False}, "for inputs like"),
    ],
    ids=str,
)
def test_each_promise_is_stored_served_and_kept(tiny_copy, changes, words):
    (entry,) = calibrate(tiny_copy.folder, n=1500, **ONE, **changes).manifest.calibrations
    model = load(tiny_copy.folder)
    assert re.search(words, model.guarantee)
    assert isinstance(entry.lam, tuple) == bool(changes.keys() & {"method", "groups", "control", "scaling"})
    found, alpha = evaluate(tiny_copy.folder, n=1500), model.promise.alpha
    assert 0.35 * alpha < found.overall.risk < alpha + 3.5 * found.overall.error
    if "control" in changes:
        assert all(
            s.risk < alpha + 3 * s.error
            for name in found.by_corruption()
            for s in found.by_factor(name).values()
        )


def test_evaluation_scores_what_predict_serves(tiny):
    from semint.data.generated import generate
    from semint.data.samples import Purpose

    model, samples = load(tiny.folder), list(generate(tiny, 400, 0, Purpose.EVALUATION))
    pairs = [(s.truth, r) for s in samples if (r := model.predict(s.pixels, s.mask)).in_domain]
    found = evaluate(tiny.folder, n=400).overall
    assert found.n == len(pairs)
    assert found.risk == pytest.approx(np.mean([(t < r.lower) | (t > r.upper) for t, r in pairs]))


def test_a_new_engine_inherits_the_promise_and_keeps_the_others(tiny_copy):
    calibrate(tiny_copy.folder, n=200, alpha=0.2, **ONE)
    bundle = calibrate(tiny_copy.folder, n=200, backend="onnxruntime", precision="int8")
    assert bundle.manifest.promise.alpha == 0.2
    assert [entry.precision for entry in bundle.manifest.calibrations] == ["fp32", "int8"]
    assert {path.name for path in bundle.folder.iterdir()} == {*bundle.manifest.files, "manifest.json"}


def test_sources(tiny, labelled, tmp_path):
    def calibrated(source, data=labelled):
        return calibrate(
            tiny.folder, data=data, out=tmp_path / str(source), source=source, n=1000, **ONE
        ).manifest.calibrations[-1]

    generated, data, both, pooled = (
        calibrated("generated", None),
        calibrated(None),
        calibrated("both"),
        calibrated("pooled"),
    )
    assert generated.lam < pooled.lam < 0.9 * min(data.lam, both.lam)
    assert both.lam == pytest.approx(data.lam, rel=0.15)
    assert 285 < data.n <= 300  # 400 clips, less those that fit the domain check or fail it
    with pytest.raises(CalibrationError, match="--data DIR"):
        calibrate(tmp_path / "None", **ONE)
    seen = evaluate(tmp_path / "None", data=labelled)
    assert not seen.held_out
    assert seen.overall.n <= 400


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 10}, "too few"),
        ({"n": 40, "per_corruption": True}, "40 rows are too few: this promise needs at least 75"),
        ({"alpha": 5}, "alpha"),
        ({"method": "krcps", "control": "factor"}, "per-factor"),
        ({"method": "rcps", "k": 2}, "belong to K-RCPS"),
        ({"groups": [["nothing"]]}, "unknown"),
        ({"source": "both"}, "--data"),
        ({"alpha": {"nothing": 0.1}}, "no factor is named"),
        ({"without": ["lens"]}, "no part of camera variation"),
        ({"alhpa": 0.1}, "unknown keyword 'alhpa'"),
        ({"unit": "frame"}, "unknown keyword 'unit'"),
    ],
    ids=str,
)
def test_a_refusal_changes_nothing(tiny_copy, options, cause):
    with pytest.raises((CalibrationError, InputError), match=cause):
        calibrate(tiny_copy.folder, **ONE, **options)
    assert Bundle.open(tiny_copy.folder).manifest == tiny_copy.manifest


def test_a_built_in_bundle_is_never_changed():
    with pytest.raises(InputError, match="--out"):
        calibrate("road")


@pytest.mark.parametrize(
    ("function", "count", "alpha"), [("fsync", 1, 0.1), ("replace", 2, 0.1), ("unlink", 3, 0.3)]
)
def test_killed_at_any_point_the_bundle_still_loads(tiny_copy, function, count, alpha):
    code = """
        import os, sys
        from pathlib import Path
        from semint.calibration import calibrate
        owner = os if sys.argv[2] == "fsync" else Path
        real, left = getattr(owner, sys.argv[2]), [int(sys.argv[3])]
        def dying(*args, **kwargs):
            left[0] -= 1
            return real(*args, **kwargs) if left[0] else os._exit(9)
        setattr(owner, sys.argv[2], dying)
        calibrate(sys.argv[1], n=100, alpha=0.3, backend="onnxruntime", precision="fp32")
    """
    assert python(code, tiny_copy.folder, function, count, check=False).returncode == 9
    assert load(tiny_copy.folder).promise.alpha == alpha


def test_the_report_is_one_page_and_text_stays_text(tiny, labelled, tmp_path):
    data = shutil.copytree(labelled, tmp_path / "data")
    (data / "truth.csv").write_text((data / "truth.csv").read_text().replace("down8", r"<script>$\x$"))
    write_report(evaluate(tiny.folder, data=data), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count('src="data:image/png') == page.count("<img") == 5
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "http" not in page.replace("base64", "").split("data:image")[0]


def test_one_side_an_alpha_for_each_and_a_subset(tiny, tmp_path):
    def served(name, **changes):
        calibrate(tiny.folder, out=tmp_path / name, n=1500, factors=["first", "metres"], **ONE, **changes)
        return load(tmp_path / name)

    both = served("both", alpha={"metres": 0.02})
    one = served("one", alpha={"metres": 0.02}, sides={"metres": "lower"})
    assert one.names == ("first", "metres")
    assert "(2% for metres; metres has only its lower end)" in one.guarantee
    wide, tight = (model.predict(tiny.probes()[0]) for model in (both, one))
    assert wide["metres"].lower < tight["metres"].lower
    assert (tight["metres"].upper, tight.to_dict()["factors"]["metres"]["upper"]) == (np.inf, None)
    assert re.fullmatch(r"first: \S+ sd \(.* to .*\)\nmetres: \S+ m \(at least .*\)", str(tight))
    assert one.panel(tight).width > 100
    scores = evaluate(tmp_path / "one", n=1500).by_factor()
    assert 0.005 < scores["metres"].risk < 0.03
    assert 0.06 < scores["first"].risk < 0.12


def test_enough_rows_are_chosen_for_a_strict_promise(tiny):
    strict = {"alpha": 0.001, "delta": 0.01, "control": "factor", "per_corruption": True}
    assert Request.of(tiny.manifest, Ledger(), strict).n > 3 * rows_needed(
        0.001, 0.01, control="factor", factors=3
    )


def test_every_corruption_is_promised_only_where_the_data_name_theirs(tiny, labelled, tmp_path):
    data = shutil.copytree(labelled, tmp_path / "data")
    (data / "truth.csv").write_text((data / "truth.csv").read_text().replace("corruption", "note"))
    with pytest.raises(CalibrationError, match="needs a `corruption` column"):
        calibrate(tiny.folder, data=data, out=tmp_path / "out", per_corruption=True)


def test_seen_rows_are_recognised_one_by_one_and_half_a_promise_is_not_verified(tiny, labelled, tmp_path):
    bundle = calibrate(tiny.folder, data=labelled, out=tmp_path / "both", source="both", n=300, **ONE).folder
    data = shutil.copytree(labelled, tmp_path / "data")
    (data / "000000.png").rename(data / "renamed.png")
    lines = (data / "truth.csv").read_text().replace("\n000000", "\nrenamed").splitlines()
    (data / "truth.csv").write_text("\n".join(lines[:-1]))
    for options, cause in (({"data": data}, "were trained or calibrated on"), ({}, "--data DIR")):
        with pytest.raises(CalibrationError, match=cause):
            verify(bundle, **options)
    assert "labelled pictures" in evaluate(bundle, n=50).unchecked


def test_a_second_calibration_is_refused_while_one_runs_and_loading_goes_on(tiny_copy, monkeypatch):
    real, early = procedure.calibrate_engines, Bundle.open(tiny_copy.folder)

    def meanwhile(*arguments):
        monkeypatch.undo()
        with pytest.raises(InputError, match="another command is changing"):
            calibrate(tiny_copy.folder, n=100, alpha=0.05, **ONE)
        assert load(tiny_copy.folder).promise.alpha == 0.1
        return real(*arguments)

    monkeypatch.setattr(procedure, "calibrate_engines", meanwhile)
    calibrate(tiny_copy.folder, n=100, alpha=0.2, **ONE)
    assert load(tiny_copy.folder).promise.alpha == 0.2
    early.check()  # a load that had just begun, whose domain checks have now been deleted
    with pytest.raises(InputError, match="has just changed"):
        procedure.rewrite(early, None, lambda bundle: bundle)
