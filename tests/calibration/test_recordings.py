"""What `certify` secures on recordings and on a log scale, by simulation."""

import numpy as np
import pytest
from scipy.stats import norm

from semint.calibration.certify import certify
from semint.calibration.scoring.observe import Observed
from semint.calibration.yardstick import blind_widths, mean_widths, no_better_remarks
from semint.runtime import Factor, Promise
from semint.runtime.bundle.manifest import Manifest, Outputs, Preprocessing
from semint.runtime.guarantee.intervals import Widener


def manifest_of(widening="linear", **promise):
    return Manifest(
        description="",
        preprocessing=Preprocessing(width=8, height=8, mask=False),
        outputs=Outputs(summary=1),
        networks={},
        factors=(Factor(name="y", span=(1, 9), widening=widening),),
        corruptions=("clean",),
        promise=Promise(source="data", **{"control": "factor"} | promise),
    )


def observed(truth, ends, clip, recording):
    n = len(truth)
    ends = np.broadcast_to(np.array(ends, np.float32).reshape(-1, 3, 1), (n, 3, 1))
    names = np.full(n, "recorded")
    empty = np.zeros((n, 0), np.float32)
    truth = truth.astype(np.float32)[:, None]
    return Observed(truth, ends, empty, names, names, clip, np.zeros(n, bool), empty, recording.astype(str))


def drives(rng, scales, clips):
    """Recordings of so many clips of four frames, whose errors have their own `scales`. Raw spreads are 1."""
    recording = np.repeat(np.arange(len(scales)), np.multiply(clips, 4))
    truth = rng.normal(size=len(recording)) * np.asarray(scales)[recording]
    return observed(truth, [-1, 0, 1], np.arange(len(recording)) // 4, recording)


def test_with_the_recording_as_the_unit_the_promise_holds_on_new_ones():
    rng = np.random.default_rng(0)
    fresh = np.exp(0.6 * norm.ppf(np.linspace(0.001, 0.999, 999)))
    failures = {"clip": 0, "recording": 0}
    for _ in range(100):
        rows = drives(rng, np.exp(rng.normal(0, 0.6, 32)), [30] * 32)
        for unit, held_out in (("clip", ()), ("recording", np.unique(rows.recording).tolist())):
            manifest = manifest_of(unit=unit)
            lam = certify(manifest, manifest.promise, rows, held_out).lam
            failures[unit] += np.mean(2 * norm.sf(lam / fresh)) > 0.1
    assert failures["recording"] <= 10 < 20 < failures["clip"]


@pytest.mark.parametrize(
    "promise", [{}, {"scaling": "additive"}, {"control": "average", "method": "krcps"}], ids=str
)
@pytest.mark.parametrize("clips", [6, 150])
def test_lambda_holds_on_each_recording_that_training_never_saw(promise, clips):
    rows = drives(np.random.default_rng(1), [1, 1, 3], [600, 100, clips])
    manifest = manifest_of(unit="clip", **promise)
    hard = rows[rows.recording == "2"]

    def risk(held_out):
        lam = np.asarray(certify(manifest, manifest.promise, rows, held_out).lam).tolist()
        lower, upper = Widener(lam, manifest.promise, manifest.reported)(hard.quantiles)
        return np.mean((hard.truth < lower) | (hard.truth > upper))

    assert 0.03 < risk(["1", "2"]) <= 0.1 < 0.2 < risk([])


def test_a_log_scale_keeps_the_promise_and_positive_ends():
    rng = np.random.default_rng(0)
    point = rng.uniform(1, 9, 6000)
    truth = point * np.exp(rng.normal(0, 0.8, 6000))
    truth[::50] = 0  # which no positive interval covers
    rows = observed(truth, point[:, None] * [0.8, 1, 1.25], np.arange(6000), np.full(6000, ""))
    manifest = manifest_of("log")
    lam = certify(manifest, manifest.promise, rows[np.arange(3000)]).lam
    tests = rows[np.arange(3000, 6000)]
    lower, upper = Widener(lam.tolist(), manifest.promise, manifest.reported)(tests.quantiles)
    assert lower.min() > 0
    assert 0.07 < np.mean((tests.truth < lower) | (tests.truth > upper)) < 0.11


def test_the_yardstick_is_the_labels_own_central_interval():
    rows = drives(np.random.default_rng(0), [2], [5000])
    manifest = manifest_of()
    assert blind_widths(manifest, rows) == pytest.approx(2 * 2 * norm.ppf(0.95), rel=0.03)
    assert blind_widths(manifest_of(sides="lower"), rows) == pytest.approx(2 * norm.ppf(0.9), rel=0.03)
    for lam, remarks in ((1, 0), (3.3, 1)):
        widths = mean_widths(rows, Widener(lam, manifest.promise, manifest.reported))
        assert len(no_better_remarks(["y"], widths, blind_widths(manifest, rows))) == remarks


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"unit": "clip"}, "It does not cover a new recording, such as"),
        ({"unit": "clip", "recordings": 2}, "held on each of 2 recordings that training never saw"),
        ({"unit": "recording", "recordings": 40}, "It covers a new recording"),
    ],
)
def test_the_promise_says_whether_it_covers_a_new_recording(fields, words):
    assert words in str(Promise(source="data", **fields))
