"""The out-of-domain check and the drift monitor."""

import numpy as np
import pytest
from PIL import Image
from scipy.signal import lfilter
from scipy.stats import binom, norm, sem

from semint.calibration.detector import fit_detector, reference_scores
from semint.runtime import DriftMonitor, InputError
from semint.runtime.guarantee.domain import LEVEL, Detector


def test_blank_frames_noise_and_textures_are_flagged(model):
    rng = np.random.default_rng(0)
    blank = [
        np.full((64, 64, 3), colour, np.uint8) for colour in (0, 128, 255, *rng.integers(0, 256, (40, 3)))
    ]
    noise = [
        Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize((128, 128))
        for side in range(2, 129, 3)
    ]
    results = model.predict_batch([*blank, *noise])
    assert not any(result.in_domain for result in results)
    assert max(result.p_value for result in results) <= LEVEL


def test_p_values_are_uniform_and_survive_a_round_trip():
    rng = np.random.default_rng(0)
    flagged = []
    small = []
    for _ in range(60):
        fitting, reference, fresh = np.split(rng.standard_t(4, (1099, 12)).astype(np.float32), [200, 599])
        detector = Detector.decode(fit_detector(fitting, [(reference, None)]).encode(), 12)
        scores = [float(detector.score(row)) for row in fresh]
        assert all((score > detector.limit) == (detector.p_value(score) <= LEVEL + 1e-12) for score in scores)
        flagged.append(np.mean(np.array(scores) > detector.limit))
        small.append(np.mean([detector.p_value(score) <= 0.3 for score in scores]))
    assert np.mean(flagged) == pytest.approx(LEVEL, abs=0.003)
    assert np.mean(small) == pytest.approx(0.3, abs=0.015)


def clip_scores(rng, count, shared):
    """Skewed scores of `count` clips, and their ids. Long clips are the easy ones."""
    own = rng.normal(size=count)
    clips = np.arange(count).repeat(np.where(own < 0, 30, 4))
    return np.exp(
        0.35 * (shared**0.5 * own[clips] + (1 - shared) ** 0.5 * rng.normal(size=len(clips)))
    ), clips


def check_of(scores):
    return Detector(np.zeros(1), np.ones((1, 1)), [scores])


def flagged_share(detector):
    """Exactly, for a frame of a new clip."""
    return norm.sf(np.log(detector.limit) / 0.35)


@pytest.mark.parametrize("shared", [0.5, 0.95])
@pytest.mark.parametrize("count", [10, 30, 100, 400])
def test_about_one_frame_in_a_hundred_is_flagged_with_unequal_clips(count, shared):
    rng = np.random.default_rng(0)
    checks = [check_of(reference_scores(*clip_scores(rng, count, shared))) for _ in range(400)]
    flagged = [flagged_share(check) for check in checks]
    assert LEVEL / 10 < np.mean(flagged) < 1.2 * LEVEL
    assert sem(flagged) < LEVEL / 6  # so twice the level would be far outside
    assert np.median([check.limit for check in checks]) < 1.6 * np.exp(0.35 * norm.isf(LEVEL))


def test_the_simulation_catches_frames_ranked_as_independent():
    rng = np.random.default_rng(0)
    checks = [check_of(clip_scores(rng, 10, 0.95)[0]) for _ in range(100)]
    assert np.mean([flagged_share(check) for check in checks]) > 5 * LEVEL


def test_a_longer_clip_has_no_more_say():
    rng = np.random.default_rng(0)
    summaries = rng.normal(size=(1200, 5)).astype(np.float32)
    clips = np.arange(1200) // 3
    longer = np.concatenate([np.arange(1200), np.tile(np.arange(30), 50)])
    first, second = (
        fit_detector(summaries, [(summaries[rows], clips[rows])]) for rows in (slice(None), longer)
    )
    assert first.encode() == second.encode()


def first_alarm(p_values, **options):
    monitor = DriftMonitor(**options)
    return next((i for i, p in enumerate(p_values.tolist()) if monitor.update(p)), None)


def slowly_changing(rng, count, frames):
    """Uniform p-values whose correlation falls to 1 / e over `frames`."""
    keep = np.exp(-1 / frames)
    walk = lfilter([np.sqrt(1 - keep**2)], [1, -keep], rng.normal(size=count), zi=[keep * rng.normal()])[0]
    return norm.cdf(walk)


@pytest.mark.parametrize(
    ("frames", "gap", "holds"), [(1e-9, 1, True), (10, 30, True), (100, 300, True), (100, 1, False)]
)
def test_false_alarms_are_as_rare_as_stated_when_the_gap_is_long_enough(frames, gap, holds):
    """Over a tenth of the stated interval, an alarm has a chance of at most a tenth."""
    rng = np.random.default_rng(1)
    runs = 100
    length = 6000
    options = {"frames_between_false_alarms": 10 * length, "gap": gap}
    alarms = sum(
        first_alarm(slowly_changing(rng, length, frames), **options) is not None for _ in range(runs)
    )
    assert (alarms <= binom.ppf(0.999, runs, 0.1)) == holds


@pytest.mark.parametrize("count", [10, 40, 300])
def test_a_reference_of_unequal_clips_gives_no_more_false_alarms_than_stated(count):
    """The stream shows a new clip at each reading. Over a quarter of the stated interval, at most a quarter alarm."""
    rng = np.random.default_rng(0)
    runs = 100
    length = 1000

    def alarms(fit, drift=0.0, runs=runs):
        total = 0
        for _ in range(runs):
            check = check_of(fit(*clip_scores(rng, count, 0.95)))
            p_values = np.array(
                [check.p_value(score) for score in np.exp(0.35 * rng.normal(drift, 1, length))]
            )
            total += first_alarm(p_values, frames_between_false_alarms=4 * length, gap=1) is not None
        return total

    allowed = binom.ppf(0.999, runs, 0.25)
    assert binom.cdf(allowed, runs, 0.5) < 0.02
    assert alarms(reference_scores) <= allowed < alarms(lambda scores, _: scores)
    assert alarms(reference_scores, drift=3, runs=20) >= 18


def test_sudden_and_gradual_drift_raise_the_alarm():
    rng = np.random.default_rng(2)
    assert 3000 < first_alarm(np.concatenate([rng.random(3000), np.full(300, 0.0005)])) < 3200
    gradual = np.maximum(norm.cdf(rng.normal(size=20_000) - np.linspace(0, 2.5, 20_000)), 0.0005)
    assert 2000 < first_alarm(gradual) < 15_000


def test_a_fogging_lens_raises_the_alarm_until_reset(model, scenes):
    monitor = DriftMonitor(gap=1)
    assert not any(monitor.update(model.predict(scene.pixels)) for scene in scenes)
    assert any(monitor.update(model.predict(scene.pixels // 2 + 110)) for scene in scenes)
    assert monitor.update(1.0)
    monitor.reset()
    assert not monitor.update(1.0)
    with pytest.raises(InputError):
        monitor.update(float("nan"))
