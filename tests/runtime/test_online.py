"""The online bound holds against sequences built to break it, and a sound stream pays little for it."""

import copy
import heapq
import math
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import norm

from semint.runtime import CalibrationError, Factor, InputError, OnlineCalibrator, Promise, Result, load

PLAIN = Factor(name="x", span=(-5, 5))
LIMITED = Factor(name="x", span=(0.1, 0.7), limits=(0.1, 0.7))  # float32 holds neither exactly
RELATIVE = Factor(name="x", span=(1, 100), widening="log")
FRAMES = 12_000


@pytest.fixture
def calibrator(model):
    """For made-up results of one factor."""

    def make(factor=PLAIN, path=None, **promise):
        stand_in = SimpleNamespace(
            factors=(factor,), names=("x",), promise=Promise(**promise), bundle=model.bundle
        )
        return OnlineCalibrator(stand_in, path)

    return make


@pytest.fixture(scope="module")
def real(model, scenes):
    return model.predict(scenes[0].pixels)


def result_of(factor, lower, point, upper, in_domain=True):
    ends = np.array([[lower], [point], [upper]], np.float32)
    return Result((factor,), *ends, in_domain, None, np.zeros(0, np.float32), None)


def stated_bound(alpha, labels, lag):
    """As docs/online.md has it."""
    return alpha * labels + 4 * lag + 301


def stream(online, result, truth_at, frames=FRAMES, delay_at=lambda _: 0):
    """Serve `result` at every frame. `truth_at(frame, lower, upper)` sees what was served, and is None for no label.

    Returns each label's miss, in the order of arrival, the longest lag, and each frame's ends.
    """
    waiting = []
    misses = []
    ends = []
    lag = 0
    for frame in range(frames):
        served = online.apply(result)
        lower, upper = served.lower.item(), served.upper.item()
        ends.append((lower, upper))
        if (truth := truth_at(frame, lower, upper)) is not None:
            heapq.heappush(waiting, (frame + delay_at(frame), frame, served, truth, len(misses)))
        while waiting and waiting[0][0] <= frame:
            _, _, old, truth, labels_then = heapq.heappop(waiting)
            online.update(old, {"x": truth})
            lag = max(lag, len(misses) - labels_then)
            misses.append(not old.lower[0] <= np.float32(truth) <= old.upper[0])
    ends = np.array(ends)
    assert (ends[:, 0] <= result.lower).all()
    assert (ends[:, 1] >= result.upper).all()
    return np.array(misses), lag, ends


def assert_bounded(online, misses, lag, alpha=0.1):
    """At every moment, and not only at the end."""
    bounds = stated_bound(alpha, np.arange(1, len(misses) + 1), lag)
    assert bounds[-1] < len(misses) / 3  # or the bound would say little
    assert (misses.cumsum() < bounds).all()
    assert online.status["x"][:3] == (len(misses), misses.sum(), pytest.approx(bounds[-1]))


def dodging(factor):
    """The nearest value outside the served interval, wherever there is one."""
    least = max(factor.least, -3e38)
    most = min(factor.most, 3e38)

    def truth_at(frame, lower, upper):
        outside = [
            float(np.nextafter(np.float32(end), np.float32(direction)))
            for end, direction in ((lower, -np.inf), (upper, np.inf))
        ]
        possible = [value for value in outside if least <= value <= most]
        return possible[frame % len(possible)] if possible else most

    return truth_at


NOISE = np.random.default_rng(0).normal(size=FRAMES)
DELAYS = {
    "at once": lambda _: 0,
    "late": lambda _: 20,
    "out of order": lambda frame: frame * 7919 % 150,
    "in batches": lambda frame: -frame % 200,
}
SEQUENCES = {
    "jumps": lambda frame, *_: NOISE[frame] * 0.5 + (0, 3, -40, 0, 1e6, -1e20)[frame // 2000],
    "slow drift": lambda frame, *_: NOISE[frame] * 0.5 + frame / 500,
    "ties": lambda frame, *_: float(np.clip(np.rint(NOISE[frame // 10]), -1, 1)) * 5,
    "dodging": dodging(PLAIN),
    "one label in three": lambda frame, *ends: None if frame % 3 else dodging(PLAIN)(frame, *ends),
}


@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize("sequence", SEQUENCES)
def test_the_bound_holds_for_hostile_sequences(calibrator, sequence, delay):
    online = calibrator()
    result = result_of(PLAIN, -1, 0, 1, in_domain=False)  # flagged frames count like any other
    misses, lag, _ = stream(online, result, SEQUENCES[sequence], delay_at=DELAYS[delay])
    assert_bounded(online, misses, lag)


@pytest.mark.parametrize(
    ("factor", "ends", "promise"),
    [
        (PLAIN, (0, 0, 0), {}),
        (PLAIN, (5, 5, 5.5), {"alpha": 0.01}),
        (PLAIN, (-1, 0, math.inf), {"sides": "lower"}),
        (PLAIN, (-math.inf, 0, 0), {"control": "factor", "factor_sides": {"x": "upper"}, "alpha": 0.2}),
        (LIMITED, (0.7, 0.9, 0.7), {}),
        (RELATIVE, (8, 10, 14), {}),
        (RELATIVE, (0, 1e-30, 0), {}),
        (RELATIVE, (-math.inf, 10, 14), {"sides": "upper"}),
    ],
)
def test_the_bound_holds_for_every_kind_of_interval(calibrator, factor, ends, promise):
    online = calibrator(factor, **promise)
    misses, lag, served = stream(online, result_of(factor, *ends), dodging(factor), 6000, DELAYS["late"])
    assert_bounded(online, misses, lag, promise.get("alpha", 0.1))
    assert np.float32(factor.least) <= served.min()
    assert served.max() <= np.float32(factor.most)


def test_a_label_at_a_limit_is_covered_by_an_end_at_that_limit(calibrator):
    online = calibrator(LIMITED)
    for truth in (0.1, 0.7, np.float32(0.1), np.float32(0.7)):
        online.update(online.apply(result_of(LIMITED, 0.1, 0.4, 0.7)), {"x": truth})
    assert online.status["x"][:2] == (4, 0)


@pytest.mark.parametrize("delay", [0, 20, 200])
def test_a_jump_is_met_with_finite_intervals_and_then_forgotten(calibrator, delay):
    """Errors triple for a while. A fixed interval that held alpha would be three times as wide."""
    scale = np.repeat([0.55, 1.8, 0.55], [1000, 5000, 6000])
    online = calibrator()
    result = result_of(PLAIN, -1, 0, 1)
    misses, _, ends = stream(online, result, lambda i, *_: NOISE[i] * scale[i], delay_at=lambda _: delay)
    settled = slice(3500, 6000)
    assert np.isfinite(ends).all()
    assert misses[settled].mean() < 0.125
    assert np.diff(ends[settled]).mean() < 2 * 3 * 1.25
    assert tuple(ends[-1]) == (-1, 1)


def test_a_gross_jump_is_met_before_the_bound_forces_it(calibrator):
    """The truth leaves by ten widths, and every interval misses until one reaches it."""
    result = result_of(PLAIN, -1, 0, 1)
    misses, _, ends = stream(calibrator(), result, lambda i, *_: 20 + NOISE[i], 1000, DELAYS["late"])
    assert misses.argmin() < 301
    assert np.isfinite(ends).all()


def correlated(rng, frames, correlation):
    return lfilter([math.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=frames))


@pytest.mark.parametrize(
    ("errors", "risk"),
    [
        (lambda rng, frames: rng.normal(size=frames), 0.1),
        (lambda rng, frames: correlated(rng, frames, 0.95), 0.09),
        (lambda rng, frames: rng.normal(size=frames // 30).repeat(30), 0.08),
    ],
    ids=["independent", "correlated", "in runs of 30"],
)
def test_a_sound_stream_costs_under_3_percent_in_width(calibrator, errors, risk):
    result = result_of(PLAIN, -1, 0, 1)
    widths = []
    for seed in range(4):
        truth = errors(np.random.default_rng(seed), FRAMES) / norm.isf(risk / 2)
        ends = stream(calibrator(), result, lambda i, *_, truth=truth: truth[i], delay_at=DELAYS["late"])[2]
        widths.append(np.diff(ends).mean())
    assert np.mean(widths) < 2 * 1.03


def test_width_goes_to_the_side_that_misses_and_stops_where_the_labels_do(calibrator):
    ends = stream(calibrator(), result_of(PLAIN, 1, 2, 3), lambda i, *_: 5.0 if i % 4 else 2.0, 3000)[2]
    assert ends[:, 1].max() == 5
    assert (1 - ends[1000:, 0]).mean() < (ends[1000:, 1] - 3).mean() / 4


def test_a_log_factor_is_widened_in_proportion(calibrator):
    online = calibrator(RELATIVE)
    stream(online, result_of(RELATIVE, 8, 10, 14), lambda i, *_: (2, 50)[i % 2], 20)
    near, far = (online.apply(result_of(RELATIVE, 4 * k, 5 * k, 7 * k))["x"] for k in (1, 4))
    assert near.lower < 4
    assert np.array(far) == pytest.approx(4 * np.array(near), rel=1e-5)


def test_each_factor_follows_its_own_labels_and_alpha(model, real):
    promise = Promise(control="factor", factor_alphas={"offset": 0.3})
    online = OnlineCalibrator(SimpleNamespace(**vars(model) | {"promise": promise}))
    for frame in range(200):  # a fifth are missed, which is too many only for `distance`
        served = online.apply(real)
        for name in ("distance", "offset"):
            online.update(served, {name: real[name].point if frame % 5 < 4 else real[name].upper + 5})
    served = online.apply(real)
    assert [name for name in model.names if served[name] != real[name]] == ["distance"]
    assert (served.in_domain, served.p_value) == (real.in_domain, real.p_value)
    assert online.status["height"].labels == 0
    assert model.panel(served).size == model.panel(real).size


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ({"speed": 1}, "no factor is named"),
        ({"distance": math.nan}, "finite"),
        ({"paint": math.inf}, "finite"),
        ({"paint": 1e300}, "finite"),
        ({"distance": -1}, "from 0 to inf"),
        ({"distance": "8"}, "one number"),
        ({"distance": None}, "one number"),
        ({"distance": np.ones(2)}, "one number"),
        ({"distance": 10**400}, "one number"),
        ({"height": 2}, "already has a label"),
    ],
)
def test_a_bad_label_changes_nothing(model, real, tmp_path, label, message):
    online = OnlineCalibrator(model)
    served = online.apply(real)
    online.update(copy.copy(served), {"height": 2})
    online.save(tmp_path / "before")
    with pytest.raises(InputError, match=message):
        online.update(served, {"offset": 9.0, **label})
    online.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()
    online.update(served, {"offset": 9.0})
    assert online.status["offset"][:2] == (1, 1)


def test_only_its_own_results_are_taken(model, real):
    online = OnlineCalibrator(model)
    served = online.apply(real)
    for call, message in [
        (lambda: online.update(real, {"offset": 0}), "that apply returned"),
        (lambda: online.update(served, [0] * 6), "by name"),
        (lambda: OnlineCalibrator(model).update(served, {"offset": 0}), "another OnlineCalibrator"),
        (lambda: online.update(pickle.loads(pickle.dumps(served)), {"offset": 0}), "before a restart"),
        (lambda: online.apply(served), "as the model gave it"),
        (lambda: online.apply([real]), "one result"),
        (lambda: online.apply(result_of(PLAIN, -1, 0, 1)), "another bundle"),
        (online.save, "give a path"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_restart_goes_on_exactly_where_it_stopped(calibrator, tmp_path):
    result = result_of(PLAIN, -1, 0, 1)
    path = tmp_path / "state" / "online.json"
    first = calibrator(path=path)
    stream(first, result, lambda i, *_: 4 * NOISE[i], 500, DELAYS["late"])
    first.save()
    second = calibrator(path=path)
    assert second.status == first.status
    assert first.status["x"].growth > 0
    ends = [stream(each, result, lambda i, *_: 4 * NOISE[-i], 500)[2] for each in (first, second)]
    assert np.array_equal(*ends)


def test_a_failed_save_leaves_the_old_state(model, real, tmp_path, monkeypatch):
    online = OnlineCalibrator(model, tmp_path / "online.json")
    online.save()
    online.update(online.apply(real), {"offset": 9})

    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        online.save()
    assert list(tmp_path.iterdir()) == [online.path]
    assert OnlineCalibrator(model, online.path).status["offset"].labels == 0


def test_a_state_belongs_to_one_calibration(model, road_copy, tmp_path):
    path = tmp_path / "online.json"
    OnlineCalibrator(model).save(path)
    with load(road_copy.folder) as same:
        assert OnlineCalibrator(same, path).status == OnlineCalibrator(model).status
    entries = tuple(entry.model_copy(update={"n": entry.n + 1}) for entry in road_copy.manifest.calibrations)
    road_copy.updated({}, calibrations=entries)
    with (
        load(road_copy.folder) as changed,
        pytest.raises(CalibrationError, match="another bundle or calibration"),
    ):
        OnlineCalibrator(changed, path)
    text = path.read_text()
    for damaged in (
        text[:90],
        "",
        text.replace('"debt": 0.0', '"debt": NaN'),
        text.replace('n": 1.0', 'n": 0'),
    ):
        path.write_text(damaged)
        with pytest.raises(CalibrationError, match="damaged"):
            OnlineCalibrator(model, path)


def test_threads_lose_no_label_and_count_none_twice(calibrator, tmp_path):
    online = calibrator(path=tmp_path / "online.json")
    results = [online.apply(result_of(PLAIN, -1, 0, 1)) for _ in range(3000)]

    def label_all(_):
        taken = 0
        for i, served in enumerate(results):
            try:
                online.update(served, {"x": 2.0 * (i % 2)})
            except InputError:
                continue
            taken += 1
        online.save()
        return taken

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert sum(pool.map(label_all, range(4))) == 3000
    finally:
        sys.setswitchinterval(interval)
    assert calibrator(path=online.path).status["x"][:2] == (3000, 1500)


def test_memory_is_constant_even_if_most_labels_never_come(calibrator):
    online = calibrator()
    result = result_of(PLAIN, -1, 0, 1)
    tracemalloc.start()
    try:
        for frame in range(5000):
            served = online.apply(result)
            if frame % 2:
                online.update(served, {"x": NOISE[frame]})
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 2 * 5000  # under one reference for each label
