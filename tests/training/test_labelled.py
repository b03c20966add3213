"""From a folder of labelled frames to a served bundle, and real pictures for a learnt generator."""

import json
import shutil

import numpy as np
import pytest
from capture import replayable_stages
from PIL import Image

from semint.benchmarks import verify
from semint.calibration import calibrate, evaluate, sample
from semint.data.dataset import Columns, Role
from semint.data.ledger import Ledger
from semint.data.sources import read_dataset
from semint.export import export
from semint.runtime import BundleError, CalibrationError, InputError, load
from semint.training import open_run, read_config, train
from semint.training.loops import batches
from semint.training.photos import split_photos

FACTORS = ["place", "glow", "lit"]
SMALL = ["encoder.depth=10", "encoder.widths=[8,16,16,32]", "encoder.features=32", "encoder.batch=32"]
QUICK = [*SMALL, "encoder.steps=20", "encoder.style_steps=20"]


def write_frames(folder, clips, seed=0):
    """A bar on noise. `glow` has a long tail and is often missing, and `lit` is mostly exactly 0."""
    rng, lines = np.random.default_rng(seed), ["file,place,glow,lit,sequence"]
    folder.mkdir()
    for clip in range(clips):
        place, level, lit = rng.uniform(5, 60), rng.uniform(0, 1), max(rng.uniform(-2, 1), 0)
        for frame in range(rng.integers(1, 4)):
            pixels = rng.integers(0, 40, (40, 72, 3)).astype(np.uint8)
            pixels[:, int(place) : int(place) + 6] = 200
            pixels[:12, :, 1], pixels[-12:, :, 0] = 20 + 200 * level, 200 * lit
            Image.fromarray(pixels).save(folder / f"{clip}-{frame}.png", compress_level=1)
            glow = "" if rng.random() < 0.3 else np.exp(6 * level)
            lines.append(f"{clip}-{frame}.png,{place},{glow},{lit},clip {clip}")
    (folder / "truth.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return write_frames(tmp_path_factory.mktemp("labelled") / "frames", 600)


@pytest.fixture(scope="module")
def run(frames):
    options = {"factors": FACTORS, "units": {"place": "px"}, "limits": {"lit": (0, np.inf)}}
    assert train(frames, frames.with_name("run"), [*SMALL, "encoder.steps=250"], **options)
    return frames.with_name("run")


@pytest.fixture(scope="module")
def bundle(run):
    return export(run, run.with_name("bundle"), precisions=["fp32", "int8"])


def test_every_clip_has_one_role_and_only_training_rows_were_trained_on(frames, run, bundle):
    ledger, entries = open_run(run).ledger, read_dataset(frames, Columns.of(bundle.manifest), Ledger()).rows
    assert Ledger.of(bundle) == ledger
    roles = {(entry.clip, ledger.role_of(entry)) for entry in entries}
    assert len(roles) == 600
    assert {role for _, role in roles} == set(Role) - {Role.GAP}
    places = [entry.truth[0] for entry in entries if ledger.role_of(entry) is Role.TRAIN]
    assert bundle.manifest.factors[0].span == (min(places), max(places))


def test_intervals_hold_and_are_narrow_for_missing_skewed_and_tied_labels(bundle, tmp_path):
    found = evaluate(bundle.folder, data=write_frames(tmp_path / "fresh", 400, seed=1))
    assert (found.seen, found.held_out, found.manifest.promise.unit) == (0, True, "clip")
    assert found.flagged < 0.04
    for name, score in found.by_factor().items():
        assert score.risk < 0.1 + 2 * score.error, name
        assert score.width < 0.4, name
        assert score.frames > score.n
    widths = found.by_corruption()
    assert widths["mask60"].width > 1.3 * widths["recorded"].width
    lower, upper = found.widen(found.rows.quantiles)
    glow, widths = found.rows.truth[:, 1], (upper - lower)[:, 1]
    assert np.median(widths[glow < 5]) < 0.3 * np.median(widths[glow > 150])


def test_evaluating_the_same_folder_scores_only_its_test_rows(frames, run, bundle, cli):
    ledger = open_run(run).ledger
    rows = read_dataset(frames, Columns.of(bundle.manifest), ledger).rows
    tests = sum(ledger.role_of(row) is Role.TEST for row in rows)
    found = evaluate(bundle.folder, data=frames, domain_check=False)
    assert (found.overall.frames, found.seen) == (tests, len(list(frames.glob("*.png"))) - tests)
    status, out, _ = cli("evaluate", bundle.folder, "--data", frames)
    assert (status, f"has seen {found.seen:,} of" in out, "by frame" in out) == (0, True, True)
    assert all(check.passed for check in verify(bundle.folder, data=frames, budget_ms=1e6, seconds=0.01)[1])


def test_calibrating_again_keeps_the_split(frames, bundle, tmp_path):
    again = calibrate(
        bundle.folder, data=frames, out=tmp_path / "b", alpha=0.2, seed=5, backend="onnxruntime"
    )
    assert Ledger.of(again) == Ledger.of(bundle)


def test_a_bundle_with_no_generator_serves_and_says_what_it_lacks(frames, bundle, cli, tmp_path):
    model = load(bundle.folder)
    result = model.predict(frames / "0-0.png")
    assert (result.frame.shape, model.factors[0].unit, result["lit"].lower >= 0) == ((48, 80, 4), "px", True)
    assert model.panel(result).width > 300
    with pytest.raises(BundleError, match="--generator"):
        model.render(result, "place")
    for call in (lambda: evaluate(bundle.folder), lambda: sample(bundle.folder, 1, tmp_path / "s")):
        with pytest.raises(InputError, match="--data DIR"):
            call()
    for command in (
        ["inspect"],
        ["predict", frames / "0-0.png"],
        ["bench", "--seconds", 0.01, "--backend", "onnxruntime"],
    ):
        assert cli(command[0], bundle.folder, *command[1:])[0] == 0


def test_probes_show_no_detail_of_the_users_frames(bundle):
    """The bar's edge is a step of 160 grey levels."""
    assert np.abs(np.diff(bundle.probes()[:, 20:28, :, 2].mean(1), axis=1)).max() < 45


def test_with_a_generator_the_ends_are_drawn(frames, data, tmp_path):
    train(
        frames,
        tmp_path / "run",
        QUICK,
        factors=["place"],
        generator=data / "psp.pt",
    )
    model = load(export(tmp_path / "run", tmp_path / "bundle", precisions=["fp32"]).folder)
    lower, point, upper = map(np.asarray, model.render(model.predict(frames / "0-0.png"), "place"))
    assert model.factors[0].kind == "label"
    assert (lower != point).any()
    assert (upper != point).any()


def test_too_little_data_is_refused_before_training_with_a_number_that_is_enough(tmp_path, cli):
    status, _, err = cli(
        "train", write_frames(tmp_path / "few", 40), "--factor", "place", "--out", tmp_path / "run"
    )
    assert (status, (tmp_path / "run").exists()) == (1, False)
    enough = write_frames(tmp_path / "enough", int(err.partition("at least ")[2].split()[0]))
    assert train(enough, tmp_path / "run", [*SMALL, "encoder.steps=1"], factors=["place"])
    with pytest.raises(InputError, match="--factor NAME"):
        train(enough, tmp_path / "other")


def test_a_run_refuses_changed_data_and_a_config_takes_settings(frames, run, tmp_path):
    data = shutil.copytree(frames, tmp_path / "data")
    config = read_config("labelled", SMALL, {"data": {"folder": str(data), "factors": ["place"]}})
    train(config, tmp_path / "run", ["encoder.steps=2"])
    assert json.loads((tmp_path / "run" / "run.json").read_text())["config"]["encoder"]["steps"] == 2
    (tmp_path / "run" / "encoder.safetensors").unlink()
    (data / "truth.csv").write_text("\n".join((data / "truth.csv").read_text().splitlines()[:-40]))
    with pytest.raises(InputError, match="have changed since"):
        train(config, tmp_path / "run", ["encoder.steps=2"])


def test_frames_beyond_the_cache_pass_through_it(frames, bundle, monkeypatch):
    entries, rules = (
        read_dataset(frames, Columns.of(bundle.manifest), Ledger()).rows[:100],
        bundle.manifest.preprocessing,
    )
    monkeypatch.setattr(batches, "CACHE_BYTES", 20 * np.prod(rules.shape))
    cache, places = batches.RowBatches(entries, rules, 16, 0), set()
    for _ in range(60):
        cache.refresh()
        places.update(cache()[1].tolist())
    assert len(cache._pictures) == 20
    assert places == set(range(100))


def test_the_encoders_step_reads_nothing_back(frames, data, tmp_path):
    with replayable_stages() as checked:
        train(frames, tmp_path / "a", [*SMALL, "encoder.steps=9"], factors=FACTORS, generator=data / "psp.pt")
        train("road", tmp_path / "b", [*SMALL, "encoder.batch=12", "encoder.steps=9", "generator.batch=2"])
    assert checked == ["encoder", "styles", "generator", "encoder"]


def test_a_learnt_generator_is_calibrated_on_real_pictures_or_refused(tiny_run, tiny, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    with pytest.raises(InputError, match=r"--photos DIR.*--source generated"):
        export(run, tmp_path / "bundle")
    sample(tiny.folder, 20, tmp_path / "few", corruptions=["clean"], without=["all"])
    with pytest.raises(InputError, match="needs at least 50"):
        export(run, tmp_path / "bundle", photos=tmp_path / "few")
    sample(tiny.folder, 56, tmp_path / "photos", corruptions=["clean"], without=["all"])
    made = export(run, tmp_path / "bundle", photos=tmp_path / "photos", precisions=["fp32"], n=100)
    assert made.manifest.promise.source == "data"
    assert len(list(run.glob("inverted-*/*.png"))) == 56
    with pytest.raises(CalibrationError, match="--data DIR"):
        calibrate(made.folder)


def test_pictures_that_train_a_generator_are_not_those_held_back(tmp_path):
    rng = np.random.default_rng(0)
    for i in range(300):
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(tmp_path / f"{i}.png")
    photos = split_photos(tmp_path, Ledger(), None, 0, True)
    assert [len(photos.rows_of(role)) for role in (Role.TRAIN, Role.CALIBRATE)] == [220, 80]
    assert all(photos.ledger.role_of(row) is row.role for row in photos.rows)
