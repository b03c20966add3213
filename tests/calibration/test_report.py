"""The report states what was measured, and its verdict follows the evidence."""

import csv
import html
import json
import re
from dataclasses import replace
from datetime import datetime, timezone

import numpy as np
import pytest
from scipy.stats import beta

from semint.calibration import evaluate, sample
from semint.calibration.scoring import report
from semint.calibration.scoring.replay import Schedule, replay
from semint.runtime import BundleError, InputError, OnlineCalibrator
from semint.runtime.bundle.manifest import Widths
from semint.runtime.bundle.promise import Promise
from semint.runtime.guarantee.intervals import Widener


@pytest.fixture(scope="module")
def evaluation():
    return evaluate("road", n=30, seed=5)


@pytest.fixture
def staged(evaluation, road_copy):
    """`road` under another promise, on made-up rows whose `errors` [n, 6] are in half-widths."""

    def make(errors, clips=None, recordings="", **promise):
        bundle = road_copy.updated({}, promise=Promise(**promise))
        factors = bundle.manifest.reported
        n = len(errors)
        middle, half = np.array([(np.mean(f.span), f.range / 20) for f in factors], np.float32).T
        views = replace(
            evaluation.views[np.zeros(n, int)],
            truth=middle + half * errors,
            ends=np.tile([middle - half, middle, middle + half], (n, 1, 1)),
            corruption=np.resize(["clean", "<b>fog"], n),
            clip=np.arange(n) if clips is None else clips,
            recording=np.full(n, recordings),
        )
        return replace(
            evaluation,
            bundle=bundle,
            views=views,
            widen=Widener(1.0, bundle.manifest.promise, factors),
            folders=["frames"] if promise.get("source") == "data" else [],
            flagged=0.0,
            flagged_in={name: 0.0 for name in views.recording.tolist() if name},
        )

    return make


@pytest.fixture
def written(tmp_path, monkeypatch):
    """The page's text, with a mark for each picture."""
    monkeypatch.setattr(report, "_REPEATS", 5)

    def write(evaluation, panels=False):
        with monkeypatch.context() as patch:
            if not panels:
                patch.setattr(report, "_panels", lambda *_: {})
            report.write_report(evaluation, tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text("utf-8").partition("</style>")[2]
        page = re.sub(r'<img src="data:image/png[^>]*>', "[picture]", page)
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())

    return write


def test_the_record_identifies_what_was_measured(evaluation, written):
    days = [datetime.now(timezone.utc)]
    text = written(evaluation, panels=True)
    entry = evaluation.calibration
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
    errors[:2, 1] = -2
    errors[2:500, 1] = 2  # not on the bound's side
    found = staged(errors, alpha=0.001, control="factor", factor_sides={"distance": "lower"})
    assert found.by_factor()["distance"].upper == pytest.approx(beta.ppf(0.95, 3, 4998))
    text = written(found)
    assert "PASS No promised risk" in text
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
    assert "PASS No promised risk" in written(staged(errors))
    assert "FAIL 1 of 7 checks failed: held-out risk offset: 25%" in written(staged(errors, control="factor"))
    seen = written(replace(staged(errors), held_out=False))
    assert "NO VERDICT" in seen
    assert "PASS" not in seen
    errors[:, 0] = np.nan
    text = written(staged(errors, alpha=0.001))
    assert "PASS, in part" in text
    assert "Not checked: offset" in text
    assert "at least 1,000 independent rows to show, where one promised risk has 400" in text


def test_clips_count_once_and_frames_are_shown_beside_them(staged, written):
    clips = np.arange(40).repeat([61] + [1] * 39)
    found = staged(np.where(clips[:, None] == 0, 2.0, np.zeros(6)), clips, unit="clip")
    assert "offset 61 of 100 61% 40 2.5%" in written(found)
    assert beta.ppf(0.95, 2, 39) < found.by_factor()["offset"].upper < 0.2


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


def test_a_high_recording_is_named_even_if_the_promise_holds(staged, written):
    recordings = np.repeat(["<i>rain", "monday"], [100, 900])
    errors = np.where(np.arange(1000)[:, None] < 40, 2.0, np.zeros(6))
    found = staged(errors, np.arange(1000) // 2, recordings, source="data", unit="clip")
    found = replace(found, flagged_in=found.flagged_in | {"night": 1.0})
    assert {name: each.risk for name, each in found.by_recording().items()} == {"<i>rain": 0.4, "monday": 0}
    assert found.verdict.outcome == "PASS"
    assert "sampling error: <i>rain, at 40%. The promise does not cover a new recording" in str(found.verdict)
    assert found.to_dict()["recordings"]["night"] == {"flagged": 1.0, "factors": {}}
    text = written(found)
    assert "<i>rain 240 of 600 40% 50 40%" in text
    assert "night no row is in domain" in text


def test_recordings_count_once_where_they_are_the_unit(staged, written):
    recordings = np.arange(20).repeat([810] + [10] * 19).astype(str)
    errors = np.where(recordings[:, None] == "0", 2.0, np.zeros(6))
    promise = {"source": "data", "unit": "recording"}
    found = staged(errors, np.arange(1000) // 5, recordings, **promise)
    assert (found.overall.n, found.overall.risk, found.by_recording()["0"].n) == (20, 0.05, 162)
    assert "PASS No promised risk" in written(found)
    assert "0, at 100%. The promise is about the average over recordings" in str(found.verdict)
    assert staged(errors[:810], None, "0", **promise).verdict.outcome == "NO VERDICT"
    assert "not every row names its `recording`" in str(staged(errors[810:], **promise).verdict)


def test_widths_stand_beside_the_yardstick(staged, written):
    """Every interval is two half-widths wide. Only `offset` has labels that vary by less."""
    errors = np.linspace(-1, 1, 1001)[:, None] * [1, 5, 5, 5, 5, 5]
    found = staged(errors, source="data")
    widths = Widths(served=(1.5,) + (1,) * 5, as_recorded=(1,) * 6, blind=(9,) * 6)
    found = replace(found, calibration=found.calibration.model_copy(update={"widths": widths}))
    assert found.widths()["distance"] == pytest.approx((1, 4.5), rel=0.01)
    text = written(found)
    assert re.search(r"distance an interval \S+ 1(\.0\d)? m 4\.5 m", text)
    assert "The intervals for offset are no better than one that ignores the picture" in text
    assert "widens offset by 50%. --as-recorded" in text


def test_a_replay_gives_labels_on_schedule_and_starts_each_recording_afresh(staged, model):
    """Every value is missed at first, so the first wider interval shows when a label arrived."""
    errors = np.full((120, 6), 1.1)
    errors[:, 1:] = np.nan
    found = staged(errors, None, np.repeat(["a", "b"], 60))
    pictures = (np.arange(120) // 2).tolist()  # two boxes in each
    first, second = replay(model, found.widen, found.views, pictures, Schedule(delay=5, every=10))
    assert (first.recording, second.recording, first.factor, first.labels) == ("a", "b", "offset", 6)
    assert np.flatnonzero(first.online.widths > first.bundle.widths)[0] == 2 * 6
    assert np.array_equal(first.online.widths, second.online.widths)
    assert first.online.risk < first.bundle.risk == 1


@pytest.fixture(scope="module")
def drives(tmp_path_factory):
    """Two folders of road scenes, each one recording. In the second, every distance is 0.2 m more."""
    folders = [tmp_path_factory.mktemp("drives") / name for name in ("usual", "shifted")]
    for seed, folder in enumerate(folders):
        sample("road", 100, folder, seed=seed, corruptions=["clean"], without=["all"])
        rows = list(csv.DictReader((folder / "truth.csv").read_text().splitlines()))
        lines = [f"{row['file']},{float(row['distance']) + 0.2 * seed},{folder.name}" for row in rows]
        header = "file,distance,recording,offset,height,width,paint,brake"
        (folder / "truth.csv").write_text("\n".join([header, *(f"{line},,,,," for line in lines)]))
    return folders


def test_a_replay_is_what_a_users_own_loop_gives(drives, model):
    online = OnlineCalibrator(model)
    misses = []
    for row in csv.DictReader((drives[1] / "truth.csv").read_text().splitlines()):
        served = online.apply(model.predict(drives[1] / row["file"]))
        online.update(served, {"distance": float(row["distance"])})
        misses.append(online.status["distance"].misses)
    (found,) = evaluate("road", data=drives[1], clip_frames=1, online=True).replays
    assert found.online.missed.cumsum().tolist() == misses
    assert found.online.risk < found.bundle.risk


def test_the_command_ends_with_its_verdict(drives, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_REPEATS", 5)
    command = ["evaluate", "road", "--data", drives[0], "--data", drives[1], "--clip-frames", 1]
    command += ["--online", "--delay", 3, "--label-every", 2]
    status, out, _ = cli(*command, "--report", tmp_path / "report.html")
    assert status == 0
    assert re.fullmatch(r"FAIL\. .* shifted \(distance\), at .* Online, .*", out.splitlines()[-1])
    assert "ignoring the picture" in out
    assert re.search(r"shifted +distance +100 +48 ", out)
    assert "along each recording" in (tmp_path / "report.html").read_text()
    found = json.loads(cli(*command, "--json")[1])
    assert found["verdict"] == {"outcome": "FAIL", "text": out.splitlines()[-1]}
    assert found["recordings"]["usual"]["risk"] < 0.2 < found["recordings"]["shifted"]["risk"]
    assert [each["recording"] for each in found["online"]["replays"]] == ["usual", "shifted"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"online": True}, "give --data"),
        ({"online": True, "data": ".", "corruptions": ["down8"]}, "no --corruption"),
        ({"delay": 5}, "add --online"),
        ({"online": True, "label_every": 0}, "1 or more"),
    ],
)
def test_a_replay_that_cannot_be_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        evaluate("road", **options)
