"""What a freshly fitted domain check catches, above all with few tuning clips, and what it says."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from foreign_pictures import blank_frames, noise_frames
from PIL import Image
from scipy.stats import sem
from side_bundle import side_bundle

from semint.calibration import calibrate
from semint.calibration.detector import fit_detector
from semint.calibration.domain_check import fit_domain_checks
from semint.calibration.scoring.observe import observe, observe_model
from semint.data.generated import generate
from semint.data.samples import GENERATED, Purpose
from semint.runtime import load
from semint.runtime.backends.engines import Engine
from semint.runtime.bundle.folder import Bundle
from semint.runtime.bundle.graphs import OutputLayout
from semint.runtime.guarantee.calibrated import SCORE_TOLERANCE
from semint.runtime.guarantee.domain import LEVEL, Detector, verdict

ONE = {"backend": "onnxruntime", "precision": "fp32"}
MOST_FLAGGED = 0.1  # of familiar frames, beyond which `evaluate` fails a bundle


def in_domain(model, pictures):
    return np.mean([result.in_domain for result in model.predict_batch(pictures)])


@pytest.fixture(scope="module")
def old(data):
    """A barely trained encoder of format 1, at 32 px."""
    return Bundle.open(data / "format1" / "bundle")


@pytest.fixture(scope="module")
def rows(old):
    return list(generate(old, 500, 0, Purpose.SAMPLE))


def fitted(bundle, familiar, tuning, runner=None):
    """A function from samples to the share of them that the fitted check flags."""
    runner = runner or Engine(**ONE).open(bundle, "encoder")
    tuned = observe(bundle.manifest, [runner], tuning)
    (detector,) = fit_domain_checks(bundle.manifest, [runner], familiar, tuned, [GENERATED])
    return lambda samples: 1 - observe(bundle.manifest, [runner], samples)[0].in_domain(detector).mean()


def test_an_old_bundle_with_ten_tuning_clips_flags_blank_frames_and_noise(old, tmp_path, caplog):
    folder = tmp_path / "labelled"
    folder.mkdir()
    clean = list(generate(old, 400, 1, Purpose.SAMPLE, ["clean"]))
    with (folder / "truth.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", *old.manifest.names, "sequence"])
        for i, sample in enumerate(clean[:200]):
            Image.fromarray(sample.pixels).save(folder / f"{i}.png")
            table.writerow([f"{i}.png", *sample.truth, f"clip {i // 4}"])
    with caplog.at_level("INFO", "semint"):
        calibrate(old.folder, data=folder, out=tmp_path / "new", n=50, **ONE)
    assert "in 10 clips to tune" in caplog.text
    assert "the domain check flags" in caplog.text
    assert "lets some" not in caplog.text
    rng = np.random.default_rng(0)
    with load(tmp_path / "new", **ONE) as model:
        covered = rng.normal(8, 4, (20, 32, 32, 3)).clip(0, 255).astype(np.uint8)
        results = model.predict_batch([*blank_frames(rng, 100), *noise_frames(rng, 40), *covered])
        assert not any(result.in_domain for result in results)
        assert max(result.p_value for result in results) <= LEVEL + 1e-12
        assert in_domain(model, [sample.pixels for sample in clean[200:]]) > 1 - MOST_FLAGGED


def test_black_frames_among_the_familiar_ones_are_still_flagged(old, rows):
    black = replace(rows[0], frame=np.zeros_like(rows[0].frame))
    mixed = [black if i % 25 == 0 else row for i, row in enumerate(rows)]
    flagged = fitted(old, mixed[:200], mixed[200:300])
    assert flagged([black]) == 1
    assert flagged(rows[300:]) < MOST_FLAGGED


def test_a_model_of_flat_colours_keeps_its_own_frames_and_says_that_the_check_is_weak(old, rows, caplog):
    flat = []
    colours = np.random.default_rng(0).integers(60, 200, (len(rows), 3))
    colours[-1] = 255, 0, 255
    for row, colour in zip(rows, colours, strict=True):
        frame = np.zeros_like(row.frame)
        frame[..., :3] = colour
        flat.append(replace(row, frame=frame))
    with caplog.at_level("INFO", "semint"):
        flagged = fitted(old, flat[:200], flat[200:300])
    assert flagged(flat[300:]) < MOST_FLAGGED
    assert flagged(flat[-1:]) == 1
    assert "lets some blank frames" in caplog.text
    assert "weak against" in caplog.text
    assert "100 tuning clips" in caplog.text


class WithShape:
    """An encoder whose summary ends with its box's shape, as those that read boxes do."""

    def __init__(self, bundle):
        self._runner = Engine(**ONE).open(bundle, "encoder")
        self._column = OutputLayout.of(bundle.manifest).summary.stop - 1
        self.input = self._runner.input
        self.side_inputs = self._runner.side_inputs

    def run(self):
        outputs = self._runner.run()
        outputs[:, self._column] = np.log(self.side_inputs[:, 3] / self.side_inputs[:, 2])
        return outputs


def test_a_model_of_wide_boxes_flags_tall_ones_with_ten_tuning_clips(tmp_path, scenes):
    """The shapes are those of cars and of people. A distance alone passes nearly all of them."""
    rng = np.random.default_rng(0)
    bundle = side_bundle(tmp_path / "boxes", names=())

    def boxes(count, ratio):
        heights = 0.1 * rng.lognormal(np.log(ratio), 0.3, count)
        return [
            replace(scenes[i % len(scenes)], clip=str(i // 4), inputs=np.float32([0.4, 0.4, 0.1, height]))
            for i, height in enumerate(heights)
        ]

    flagged = fitted(bundle, boxes(120, 0.7), boxes(40, 0.7), WithShape(bundle))
    assert flagged(boxes(100, 2.6)) > 0.5
    assert flagged(boxes(100, 0.7)) < MOST_FLAGGED


def test_calibration_and_serving_exclude_the_same_rows(tmp_path, scenes):
    bundle = side_bundle(tmp_path / "speed", names=["speed"], boxes=False)
    least, most = bundle.manifest.inputs[0].allowed
    speeds = [least - 0.01, least, most, most + 0.01]
    samples = [replace(scenes[0], inputs=np.float32([speed])) for speed in speeds]
    with load(bundle.folder, **ONE) as model:
        served = [model.predict(scenes[0].pixels, inputs={"speed": speed}) for speed in speeds]
        assert [result.in_domain for result in served] == [False, True, True, False]
        assert served[0].p_value <= LEVEL
        assert observe_model(model, samples).in_domain(None).tolist() == [False, True, True, False]


def simulated(rng, count):
    """Summaries with heavy tails, whose outliers lie close enough for the penalty to touch familiar rows."""
    fitting, reference, fresh = np.split(rng.standard_t(6, (1300 + count, 12)), [300, 300 + count])
    centres = {"blank frames": 1.2, "noise": -1.2, "blobs": np.resize([1, -1], 12)}
    outliers = {kind: centre + 0.4 * rng.normal(size=(60, 12)) for kind, centre in centres.items()}
    detector = fit_detector(fitting, [(reference, None)], outliers)
    return Detector.decode(detector.encode(), 12), fresh.astype(np.float32), outliers


@pytest.mark.parametrize(("count", "least"), [(30, LEVEL), (400, 0.003)])
def test_p_values_stay_valid_with_a_penalty(count, least):
    """Below the flagging level, a small reference's p-values are only an extrapolation."""
    rng = np.random.default_rng(0)
    levels = np.array([least, LEVEL, 0.05, 0.3])
    shares = []
    bets = []
    for _ in range(40):
        detector, fresh, outliers = simulated(rng, count)
        scores = detector.score(fresh)
        p_values = np.array([detector.p_value(score) for score in scores.tolist()])
        assert np.array_equal(scores > detector.limit, p_values <= LEVEL + 1e-12)
        assert (
            detector.score(outliers["noise"]).min()
            > detector.limit
            > np.median(detector.distance(outliers["noise"]))
        )
        shares.append((p_values[:, None] <= levels + 1e-12).mean(0))
        bets.append(np.mean(0.5 / np.sqrt(p_values)))
    # The flagged share alone may be over its level, by the familiar rows that look blank.
    assert np.all(np.mean(shares, 0) <= np.where(levels == LEVEL, 1.5 * LEVEL, levels) + 3 * sem(shares))
    assert np.mean(bets) <= 1 + 3 * sem(bets)  # what the drift monitor's false alarm rate rests on


def test_one_row_and_many_get_the_same_score_and_an_enormous_one_is_flagged():
    detector, fresh, outliers = simulated(np.random.default_rng(1), 100)
    summaries = np.concatenate([fresh[:50], outliers["noise"]], dtype=np.float32)
    singly = [detector.score(row) for row in summaries]
    np.testing.assert_allclose(detector.score(summaries), singly, rtol=SCORE_TOLERANCE)
    with np.errstate(all="ignore"):
        passed, p_value = verdict(detector, float(detector.score(np.full(12, 1e30, np.float32))), False)
    assert not passed
    assert p_value <= LEVEL


@pytest.mark.parametrize("width", [1, 6])
def test_a_summary_that_never_varies_among_familiar_rows_still_gives_a_check(width):
    same = np.ones((40, width), np.float32)
    others = np.random.default_rng(0).normal(size=(30, width)).astype(np.float32)
    detector = fit_detector(same, [(same, None)], {"blank frames": same, "noise": others, "blobs": others})
    assert detector.score(same[0]) <= detector.limit < detector.score(others).min()
