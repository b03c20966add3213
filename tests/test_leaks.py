"""The commands keep each row to one role, from `train` to `evaluate`."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from semint.calibration import calibrate, evaluate, sample
from semint.data.dataset import Role
from semint.data.ledger import Ledger
from semint.export import export
from semint.runtime import BundleError, CalibrationError, InputError, load
from semint.runtime.bundle.folder import Bundle
from semint.runtime.bundle.manifest import encode
from semint.training import invert, train
from semint.training.photos import split_photos

SCENES = runpy.run_path(Path(__file__).with_name("data") / "format2" / "scenes.py")
TINY = ["encoder.depth=10", "encoder.widths=[8,8,16,16]", "encoder.features=16", "encoder.size=32"]
TINY += ["encoder.batch=16", "encoder.steps=20"]
ONE = {"backend": "onnxruntime", "precision": "fp32"}


def rewrite(folder, change):
    """`change` takes each line of truth.csv with its number, from 0 for the header."""
    lines = (folder / "truth.csv").read_text().splitlines()
    (folder / "truth.csv").write_text("\n".join(change(line, i) for i, line in enumerate(lines)))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder whose split is only train and test, its run, and its bundle."""
    root = tmp_path_factory.mktemp("made")
    frames = SCENES["write"](root / "frames")
    rewrite(frames, lambda line, i: f"{line},{'split' if i == 0 else 'test' if i > 200 else 'train'}")
    train(frames, root / "run", TINY, factors=["place"])
    return frames, root / "run", export(root / "run", root / "bundle", precisions=["fp32"])


def test_a_split_of_train_and_test_exports_and_tests_on_its_test_rows(made):
    frames, _, bundle = made
    found = evaluate(bundle.folder, data=frames, domain_check=False)
    assert (found.seen, found.overall.frames) == (200, 40)


def test_changed_labels_are_refused_and_leave_the_run_untouched(made, tmp_path):
    frames = shutil.copytree(made[0], tmp_path / "frames")
    run = shutil.copytree(made[1], tmp_path / "run")
    before = (run / "run.json").read_bytes()
    rewrite(frames, lambda line, i: "0-0.bmp,0.5,clip 0,train" if i == 1 else line)
    for _ in ("finished", "unfinished"):
        with pytest.raises(InputError, match="have changed since"):
            train(run, run, data=frames)
        assert (run / "run.json").read_bytes() == before
        (run / "encoder.safetensors").unlink(missing_ok=True)


def test_a_moved_folder_can_be_named_and_replaced_pictures_are_refused(made, tmp_path):
    frames = shutil.copytree(made[0], tmp_path / "frames")
    run = shutil.copytree(made[1], tmp_path / "run")
    assert train(run, run, data=frames)
    moved = frames.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--data DIR"):
        train(run, run)
    assert train(moved, run, TINY, factors=["place"])
    for file in moved.glob("*.bmp"):
        Image.fromarray(np.asarray(Image.open(file)) // 2).save(file)
    with pytest.raises(InputError, match="changed or replaced since training"):
        export(run, tmp_path / "bundle")


def test_other_clips_drop_other_engines_and_a_stale_calibration_is_never_served(made, tmp_path):
    frames, _, bundle = made
    engines = len(bundle.manifest.calibrations)
    same = calibrate(bundle.folder, data=frames, out=tmp_path / "same", **ONE)
    assert len(same.manifest.calibrations) == engines
    other = shutil.copytree(frames, tmp_path / "other")
    rewrite(other, lambda line, i: line.replace("test", "calibrate"))
    changed = calibrate(bundle.folder, data=other, out=tmp_path / "changed", **ONE)
    assert len(changed.manifest.calibrations) == 1
    assert not evaluate(changed.folder, data=frames).held_out
    stale = same.manifest.model_copy(update={"split": changed.manifest.split})
    (same.folder / "manifest.json").write_bytes(encode(stale))
    with pytest.raises(BundleError, match="of other rows"):
        load(same.folder)


def test_as_recorded_drops_the_degraded_mix_and_the_yardstick_is_printed(made, cli, tmp_path):
    frames, _, bundle = made
    options = ["--data", frames, "--out", tmp_path / "b", "--backend", "onnxruntime", "--as-recorded"]
    status, out, _ = cli("calibrate", bundle.folder, *options)
    assert status == 0
    assert "with no added degradation" in out
    assert "ignoring the picture" in out
    (entry,) = Bundle.open(tmp_path / "b").manifest.calibrations
    assert entry.widths.served == entry.widths.as_recorded
    assert set(evaluate(tmp_path / "b", data=frames).by_corruption()) == {"recorded"}


def test_an_inverted_picture_is_known_by_its_photo(tiny, tiny_run, tmp_path):
    photos = tmp_path / "photos"
    sample(tiny.folder, 56, photos, corruptions="clean", without="all")
    for seed in (0, 1):
        invert(tiny_run, photos, tmp_path / str(seed), steps=1 + seed, seed=seed)
    bundle = calibrate(tiny.folder, data=tmp_path / "0", out=tmp_path / "bundle", n=100, **ONE)
    assert not evaluate(bundle.folder, data=tmp_path / "1").held_out

    run = shutil.copytree(tiny_run, tmp_path / "run")
    trained = split_photos(photos, Ledger(), None, 0, hold_back=False)
    assert len(trained.rows_of(Role.TRAIN)) == 56
    (run / "ledger.npz").write_bytes(trained.ledger.encode())
    for data in (photos, tmp_path / "0"):
        with pytest.raises(CalibrationError, match="0 rows"):
            export(run, tmp_path / "leak", data=data)
