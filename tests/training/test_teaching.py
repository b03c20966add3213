"""Teachers: what they may see, what is kept of their work, and when they are believed."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from capture import replayable_stages

from semint.data.dataset import Role
from semint.export import export
from semint.runtime import InputError
from semint.training import open_run, run, train
from semint.training.config import EncoderConfig
from semint.training.loops.labelled import _labelled_places
from semint.training.teaching import teachers
from semint.training.teaching.kernel import components, kernel_ridge

SMALL = ["encoder.depth=10", "encoder.widths=[8,16,16,32]", "encoder.size=32", "encoder.batch=32"]
BRIEF = [*SMALL, "encoder.steps=1"]


@pytest.fixture(scope="module")
def squares(tmp_path_factory, write_squares):
    return write_squares(tmp_path_factory.mktemp("teaching") / "squares", 200)


@pytest.fixture(scope="module")
def frozen(timm_folder):
    return timm_folder("test_resnet")


@pytest.fixture(autouse=True)
def small_pictures(monkeypatch):
    monkeypatch.setattr(teachers, "_AREA", 96 * 96)


@pytest.fixture
def lessons(monkeypatch):
    """Each run's lessons, and its rows."""
    found = []
    prepare = run.prepare_lessons

    def noting(teacher, encoder, factors, rows, *rest):
        found.append((prepare(teacher, encoder, factors, rows, *rest), rows))
        return found[-1][0]

    monkeypatch.setattr(run, "prepare_lessons", noting)
    return found


def errors(trained, rows, k=0):
    encoder = open_run(trained).encoder
    frames = np.stack([sample.frame for sample in teachers.load_rows(rows, open_run(trained).rules)])
    points = encoder.unwarped(encoder(torch.from_numpy(frames)).point)[:, k].numpy()
    return np.abs(points - [row.truth[k] for row in rows]).mean()


def test_held_out_pictures_are_not_taught_on_even_if_they_come_as_unlabelled(
    squares, frozen, lessons, write_squares, tmp_path
):
    others = write_squares(tmp_path / "others", 30, seed=1)
    train(squares, tmp_path / "run", BRIEF, factors=["level"], teacher=frozen, unlabelled=[squares, others])
    ((taught, rows),) = lessons
    held_out = {row.picture.pixels for row in rows.rows if row.role is not Role.TRAIN}
    assert not held_out & {row.picture.pixels for row in taught.rows}
    assert len(taught.rows) == len(rows.rows_of(Role.TRAIN)) + 30
    assert all(open_run(tmp_path / "run").ledger.role_of(row) is Role.TRAIN for row in taught.rows)


@pytest.mark.parametrize(("factors", "mirror"), [(["level"], True), (["level", "place"], False)])
def test_a_mirror_is_used_only_if_it_leaves_every_label_alone(
    factors, mirror, squares, frozen, lessons, tmp_path
):
    train(squares, tmp_path / "run", BRIEF, factors=factors, teacher=frozen)
    assert lessons[0][0].mirror is mirror
    assert not lessons[0][0].values.isnan().any()


def test_a_teacher_that_knows_no_more_than_a_guess_does_not_teach(
    write_squares, frozen, lessons, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "semint")
    squares = write_squares(tmp_path / "squares", 1000)  # on a few tuning rows, a teacher can be lucky
    assert train(squares, tmp_path / "run", BRIEF, factors=["luck"], teacher=frozen)
    assert lessons[0][0] is None
    assert "it will not teach that" in caplog.text


def test_a_stopped_teacher_reads_only_what_is_left(squares, timm_folder, lessons, tmp_path, monkeypatch):
    options = {"factors": ["level"], "teacher": timm_folder("test_vit")}
    monkeypatch.setattr(teachers, "_CHUNK", 32)
    reading = teachers.FrozenModel.__call__
    counts = []

    def stopping(teacher, samples):
        counts.append(len(samples))
        if len(counts) == 3:
            raise KeyboardInterrupt
        return reading(teacher, samples)

    monkeypatch.setattr(teachers.FrozenModel, "__call__", stopping)
    with pytest.raises(KeyboardInterrupt):
        train(squares, tmp_path / "run", BRIEF, **options)
    train(squares, tmp_path / "run", BRIEF, **options)
    rows = lessons[0][1]
    assert sum(counts) - counts[2] == len(rows.rows_of(Role.TRAIN)) + 2 * len(rows.rows_of(Role.TUNE))


def test_a_taught_step_reads_nothing_back(squares, frozen, write_squares, tmp_path):
    others = write_squares(tmp_path / "others", 30, seed=1)
    with replayable_stages() as checked:
        train(
            squares,
            tmp_path / "a",
            [*SMALL, "encoder.steps=2000"],
            factors=["level"],
            teacher=frozen,
            unlabelled=others,
        )
        train(squares, tmp_path / "b", factors=["level"], inputs=["luck"], backbone=frozen, teacher=frozen)
    assert checked == ["encoder", "encoder"]


def test_a_teacher_that_is_wrong_about_unlabelled_pictures_is_not_followed(
    squares, frozen, tmp_path, monkeypatch
):
    prepare = run.prepare_lessons
    tests = []

    def misleading(teacher, encoder, factors, rows, *rest):
        tests.extend(rows.rows_of(Role.TEST))
        taught = prepare(teacher, encoder, factors, rows, *rest)
        return replace(taught, values=-taught.values)

    monkeypatch.setattr(run, "prepare_lessons", misleading)
    trained = train(
        squares, tmp_path / "run", [*SMALL, "encoder.steps=80"], factors=["place"], teacher=frozen
    )
    assert errors(trained, tests) < 5.5 / 2  # half of a constant guess's


def test_a_bundle_teaches_and_what_it_learnt_from_never_judges_its_student(
    squares, lessons, write_squares, tmp_path
):
    first = train(
        squares, tmp_path / "first", [*SMALL, "encoder.steps=80"], factors=["place"], units={"place": "px"}
    )
    teacher = export(first, tmp_path / "teacher", precisions=["fp32"]).folder
    others = write_squares(tmp_path / "others", 40, seed=1)
    options = {"factors": ["level", "place"], "teacher": teacher, "unlabelled": others}
    train(squares, tmp_path / "second", [*BRIEF, "seed=1"], **options)
    ((taught, rows),) = lessons
    seen = open_run(first).ledger
    assert all(seen.role_of(row) >= Role.CALIBRATE for row in rows.rows_of(Role.CALIBRATE, Role.TEST))
    assert taught.values[:, 0].isnan().all()  # it knows nothing of `level`
    places = [float(line.split(",")[2]) for line in (others / "truth.csv").read_text().splitlines()[1:]]
    assert np.corrcoef(taught.values[-40:, 1], places)[0, 1] > 0.8
    with pytest.raises(InputError, match="none of the factors"):
        train(squares, tmp_path / "third", BRIEF, factors=["level"], teacher=teacher)
    with pytest.raises(InputError, match="use one unit"):
        train(squares, tmp_path / "third", BRIEF, factors=["place"], units={"place": "m"}, teacher=teacher)


def test_a_few_labels_among_many_pictures_come_round_no_more_often_than_they_would_alone():
    settings = EncoderConfig(steps=1600, batch=64)
    assert _labelled_places(270, 0, settings) == (64, 1)
    assert _labelled_places(1800, 8000, settings) == (20, 1)
    assert _labelled_places(270, 8000, settings) == (6, 0.3)


def test_kernel_ridge_learns_a_curve_from_the_labels_that_are_there():
    torch.manual_seed(0)
    features = torch.randn(500, 3)
    truth = torch.stack([features[:, 0].square(), features[:, 1]], 1)
    labels = truth[:400].clone()
    labels[::2, 1] = torch.nan
    guess = kernel_ridge(features[:400], labels, np.arange(400).astype(str))(features[400:])
    assert ((guess - truth[400:]).abs().mean(0) < 0.2 * truth.std(0)).all()
    assert components(features, 2)(features).float().square().mean() == pytest.approx(1, abs=0.02)


def test_a_generator_leaves_the_labels_estimates_exactly_as_they_were(squares, data, tmp_path):
    settings = [*SMALL, "encoder.steps=10", "encoder.style_steps=10"]
    plain, drawing = (
        open_run(train(squares, tmp_path / name, settings, factors=["place"], generator=generator)).encoder
        for name, generator in (("plain", None), ("drawing", data / "psp.pt"))
    )
    frames = torch.randint(256, (4, 32, 32, 4), dtype=torch.uint8)
    first, second = (
        (encoder.unwarped(found.point), found.below, found.above, found.summary)
        for encoder in (plain, drawing)
        for found in [encoder(frames)]
    )
    torch.testing.assert_close(first, second)
    assert drawing.styles(drawing(frames).features).std(0).max() > 0
