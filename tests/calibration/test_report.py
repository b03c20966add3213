"""The report states what was measured, and its verdict follows the evidence."""

import html
import json
import re
from dataclasses import replace
from datetime import datetime, timezone

import numpy as np
import pytest
from scipy.stats import beta

from semint.calibration import evaluate
from semint.calibration.scoring import report
from semint.calibration.scoring.findings import Findings
from semint.calibration.scoring.observe import Observed
from semint.runtime import BundleError
from semint.runtime.bundle.promise import Promise
from semint.runtime.guarantee.intervals import Widener


@pytest.fixture(scope="module")
def evaluation():
    return evaluate("road", n=30, seed=5)


@pytest.fixture
def staged(evaluation, road_copy):
    """`road` under another promise, on made-up rows whose `errors` [n, 6] are in half-widths."""

    def make(errors, clips=None, **promise):
        bundle = road_copy.updated({}, promise=Promise(**promise))
        factors, n = bundle.manifest.reported, len(errors)
        middle, half = np.array([(np.mean(f.span), f.range / 20) for f in factors], np.float32).T
        views = Observed(
            truth=middle + half * errors,
            ends=np.tile([middle - half, middle, middle + half], (n, 1, 1)),
            summaries=np.zeros((n, 1)),
            corruption=np.resize(["clean", "<b>fog"], n),
            view=np.full(n, "generated"),
            clip=np.arange(n) if clips is None else clips,
            blank=np.zeros(n, bool),
        )
        widen = Widener(1.0, bundle.manifest.promise, factors)
        return replace(evaluation, bundle=bundle, views=views, widen=widen, flagged=0.0)

    return make


@pytest.fixture
def written(tmp_path, monkeypatch):
    """The page's text, with a mark for each picture."""
    monkeypatch.setattr(report, "_REPEATS", 5)

    def write(evaluation, panels=False):
        with monkeypatch.context() as patch:
            if not panels:
                patch.setattr(report, "_panels", lambda *_: {})
            report.write_report(evaluation, evaluation.bundle.folder, tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text("utf-8").partition("</style>")[2]
        page = re.sub(r'<img src="data:image/png[^>]*>', "[picture]", page)
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())

    return write


def test_the_record_identifies_what_was_measured(evaluation, written):
    days = [datetime.now(timezone.utc)]
    text, entry = written(evaluation, panels=True), evaluation.calibration
    assert any(f"{day:%Y-%m-%d}" in text for day in [*days, datetime.now(timezone.utc)])
    for fact in (
        json.loads((evaluation.bundle.folder / "manifest.json").read_text())["checksum"],
        f"{evaluation.engine}, {evaluation.threads} thread",
        entry.version,
        f"{entry.n:,} rows (shuffle seed {entry.seed})",
        f"{np.max(entry.lam):.7g}",
        f"{len(evaluation.rows)} in domain Seed 5",
        f"{evaluation.overall.misses} of {evaluation.overall.values} true values",
        "Example:",
    ):
        assert fact in text


def test_a_small_one_sided_alpha_reads_well(staged, written):
    errors = np.zeros((5000, 6))
    errors[:2, 1], errors[2:500, 1] = -2, 2  # only the first two are on the bound's side
    found = staged(errors, alpha=0.001, control="factor", factor_sides={"distance": "lower"})
    assert Findings.of(found).factors["distance"].upper == pytest.approx(beta.ppf(0.95, 3, 4998))
    text = written(found)
    assert "PASS No measured risk" in text
    assert "5 of the 6 promised risks" in text
    assert "distance 2 of 5,000 0.04% 0.126% 0.1%" in text
    assert "offset 0 of 5,000 0% 0.0599% 0.1%" in text
    assert re.search(r"distance a lower bound \S+ 0\.50\d m", text)
    assert "<b>fog" in text
    assert text.count("[picture]") == 2
    assert not re.search(r"\b(inf|nan|\de-0\d)\b", text)


def test_the_verdict_follows_the_evidence(staged, written):
    errors = np.zeros((400, 6))
    errors[:100, 0] = 2
    assert "PASS No measured risk" in written(staged(errors))
    assert "FAIL 1 of 7 checks failed: held-out risk offset: 25%" in written(staged(errors, control="factor"))
    seen = written(replace(staged(errors), held_out=False))
    assert "NO VERDICT" in seen
    assert "PASS" not in seen
    errors[:, 0] = np.nan
    text = written(staged(errors, alpha=0.001))
    assert "PASS, in part" in text
    assert "Not checked: offset" in text
    assert "400 independent rows are too few" in text


def test_clips_count_once_and_frames_are_shown_beside_them(staged, written):
    clips = np.arange(40).repeat([61] + [1] * 39)
    found = staged(np.where(clips[:, None] == 0, 2.0, np.zeros(6)), clips, unit="clip")
    assert "offset 61 of 100 61% 40 2.5%" in written(found)
    assert beta.ppf(0.95, 2, 39) < Findings.of(found).factors["offset"].upper < 0.2


def test_varied_views_are_a_promised_risk_of_their_own(staged, written):
    varied = np.arange(400) >= 200
    errors = np.where((varied & (np.arange(400) % 10 == 0))[:, None], 2.0, np.zeros(6))
    found = staged(errors, np.arange(400) % 200, source="data")
    text = written(replace(found, views=replace(found.views, view=np.where(varied, "varied", "recorded"))))
    assert "all factors, varied 120 of 1,200 10%" in text
    assert "1 of the 2 promised risks" in text


def test_a_bundle_that_changed_meanwhile_gets_no_report(staged, written):
    found = staged(np.zeros((50, 6)))
    found.bundle.updated({}, description="another")
    with pytest.raises(BundleError, match="changed since"):
        written(found)
