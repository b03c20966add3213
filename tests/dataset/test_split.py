"""No table gets a leak past `split`, and whatever may be trained on may be calibrated."""

import shutil
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from PIL import Image

from semint.calibration.promise import LABELS_PROMISE, needs_of
from semint.data.dataset import Columns, Role
from semint.data.ledger import Ledger
from semint.data.pictures import load_rows, shuffled
from semint.data.sources import read_dataset
from semint.data.spans import declared_factors
from semint.data.split import split
from semint.runtime import CalibrationError, InputError
from semint.runtime.bundle.manifest import Preprocessing
from semint.runtime.inputs.video import video_writer

COLUMNS = Columns(declared_factors(["label"], {}, {}))
SCENE = 8  # frames
FRAMES = 130 * SCENE
HELD_OUT = (Role.CALIBRATE, Role.TEST)


def frame(number):
    """Each scene drifts a little from frame to frame."""
    scene = np.random.default_rng(number // SCENE).integers(20, 220, (2, 2, 3)).repeat(8, 0).repeat(8, 1)
    return (scene + 3 * (number % SCENE)).astype(np.uint8)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """The pictures of every table here."""
    folder = tmp_path_factory.mktemp("pool")
    for number in range(FRAMES):
        Image.fromarray(frame(number)).save(folder / f"{number}.bmp")
        Image.new("RGB", (16, 16)).save(folder / f"black{number // SCENE}.bmp")
    for number in range(40):
        shutil.copy(folder / f"{number}.bmp", folder / f"copy{number}.bmp")
    return folder


def write(folder, pool, numbers=range(FRAMES), extra=(), **columns):
    """Each of `columns` gives a frame's cell from its number. `extra` rows are pairs of a name and a number."""
    columns = {"label": lambda i: i} | {name: cell for name, cell in columns.items() if cell}
    lines = [",".join(["file", *columns])]
    for name, number in [*((f"{i}.bmp", i) for i in numbers), *extra]:
        lines.append(",".join([str(pool / name), *(str(cell(number)) for cell in columns.values())]))
    folder.mkdir(exist_ok=True)
    (folder / "truth.csv").write_text("\n".join(lines))
    return folder


def splitting(folder, use="train", ledger=None, unseen=False, **options):
    ledger = Ledger() if ledger is None else Ledger.decode(ledger.encode())
    dataset = read_dataset(folder, COLUMNS, ledger, **options)
    return split(dataset, ledger, needs_of(LABELS_PROMISE, ["label"], use, unseen=unseen))


def roles(rows):
    return {int(row.truth[0]): row.role for row in rows.rows}


def by_scene(i):
    return i // SCENE


def in_turn(names, length):
    return lambda i: names[i // length % len(names)]


def at_random(i):
    return np.random.default_rng(i).choice(["train", "train", "calibrate", "test"])


@settings(max_examples=settings.default.max_examples)
@given(
    count=st.sampled_from([FRAMES, 800]),
    sequence=st.sampled_from([by_scene, by_scene, None, lambda i: i + 1, lambda i: i // 200]),
    recording=st.sampled_from([None, lambda i: i // 520, lambda i: i // 208, lambda i: i // 16]),
    given_split=st.sampled_from(
        [
            None,
            None,
            at_random,
            in_turn(["train"] * 5 + ["test"], 16),
            in_turn(["train"] * 6 + ["val", "test"], 40),
            in_turn(["train", "calibrate", "train", "test"], 8),
        ]
    ),
    clip_frames=st.sampled_from([None, 8, 10, 2]),
    copies=st.booleans(),
    shuffle=st.sampled_from([False, False, True]),
)
def test_fuzz_a_table_is_refused_or_keeps_its_roles_apart(
    pool, tmp_path, count, sequence, recording, given_split, clip_frames, copies, shuffle
):
    numbers = np.random.default_rng(count).permutation(count) if shuffle else range(count)
    extra = [(f"copy{i}.bmp", count - 1 - i) for i in range(0, 40, 9)] if copies else []
    write(tmp_path, pool, numbers, extra, sequence=sequence, recording=recording, split=given_split)
    try:
        trained = splitting(tmp_path, clip_frames=clip_frames)
    except InputError:
        event("refused")
        return
    exported = splitting(tmp_path, "calibrate", trained.ledger, usual_clip_frames=clip_frames)
    assert (exported.digest, exported.unit, exported.held_out) == (
        trained.digest,
        trained.unit,
        trained.held_out,
    )
    shared = defaultdict(set)
    for row in exported.rows:
        shared[row.clip].add(row.role)
        shared[row.picture.pixels].add(row.role)
    assert all(len(own) == 1 for own in shared.values())
    # Where a table is cut across a scene, its two parts may differ in role. They never take turns.
    originals = {int(row.truth[0]): row.role for row in exported.rows if row.file.stem.isdigit()}
    for scene in range(count // SCENE):
        run = [originals[i] for i in range(scene * SCENE, (scene + 1) * SCENE) if i in originals]
        assert sum(first is not second for first, second in zip(run, run[1:], strict=False)) <= 2
    training = {number // SCENE for number, role in originals.items() if role is Role.TRAIN}
    beside = [number // SCENE in training for number, role in originals.items() if role is Role.CALIBRATE]
    assert np.mean(beside) < 0.15


@pytest.mark.parametrize(
    ("options", "clip_frames"),
    [
        ({}, None),
        ({"split": at_random}, 10),
        ({"sequence": lambda i: i + 1}, None),
        ({"sequence": lambda i: i + 1}, 10),
        ({"numbers": np.random.default_rng(0).permutation(FRAMES)}, 10),
        ({"numbers": np.random.default_rng(0).permutation(FRAMES), "sequence": lambda i: "drive"}, 10),
        ({"sequence": lambda i: i // SCENE if i < 400 else ""}, None),
    ],
)
def test_neighbouring_frames_that_would_count_as_independent_are_refused(
    pool, tmp_path, options, clip_frames
):
    with pytest.raises(InputError, match=r"consecutive frames.*--clip-frames"):
        splitting(write(tmp_path, pool, **options), clip_frames=clip_frames)


def test_the_users_word_for_independence_is_not_carried_over(pool, tmp_path):
    first = splitting(write(tmp_path / "a", pool, range(300)), clip_frames=1)
    assert splitting(tmp_path / "a", "calibrate", first.ledger, usual_clip_frames=1).digest == first.digest
    options = {"use": "calibrate", "ledger": first.ledger, "usual_clip_frames": 1}
    with pytest.raises(InputError, match="consecutive frames"):
        splitting(write(tmp_path / "b", pool, range(400, 670)), **options)
    with pytest.raises(CalibrationError, match=r"0 clips .* too few"):
        splitting(write(tmp_path / "c", pool, range(400, 670), sequence=lambda i: i // 45), **options)


@pytest.mark.parametrize("kind", ["renamed", "lossy"])
def test_pictures_that_are_saved_again_are_known(pool, tmp_path, kind):
    trained = splitting(write(tmp_path / "old", pool, sequence=by_scene))
    (tmp_path / "new").mkdir()
    for i in range(FRAMES):
        picture = Image.fromarray(frame(i))
        if kind == "renamed":
            picture.save(tmp_path / "new" / f"{FRAMES - i}.bmp", "PNG")
        else:
            picture.resize((64, 64), Image.NEAREST).save(
                tmp_path / "new" / f"{i}.bmp", "JPEG", quality=90, subsampling=0
            )
    extra = [(f"{FRAMES - i if kind == 'renamed' else i}.bmp", i) for i in range(FRAMES)]
    write(tmp_path / "new", tmp_path / "new", (), extra, sequence=by_scene)
    assert roles(splitting(tmp_path / "new", "calibrate", trained.ledger)) == roles(trained)


def test_a_black_frame_in_every_clip_joins_none(pool, tmp_path):
    extra = [(f"black{i // SCENE}.bmp", i) for i in range(0, FRAMES, SCENE)]
    trained = splitting(write(tmp_path, pool, extra=extra, sequence=by_scene))
    assert len({row.clip for row in trained.rows}) == FRAMES // SCENE
    assert splitting(tmp_path, "calibrate", trained.ledger).digest == trained.digest


def test_the_digest_follows_labels_clips_and_roles_but_not_places(pool, tmp_path):
    def digest(name, **columns):
        columns = {"sequence": by_scene, "split": in_turn(["train", "val", "calibrate"], 16)} | columns
        return splitting(write(tmp_path / name, pool, **columns)).digest

    assert digest("a") == digest("b", numbers=range(FRAMES)[::-1], sequence=lambda i: f"scene {i // SCENE}")
    others = [
        digest("c", label=lambda i: i + (i == 5)),
        digest("d", sequence=lambda i: max(i // SCENE, 1)),
        digest("e", split=in_turn(["val", "train", "calibrate"], 16)),
    ]
    assert len({digest("a"), *others}) == 4


def test_a_wrapped_model_needs_a_split_or_the_users_word(pool, tmp_path):
    with pytest.raises(InputError, match="--unseen"):
        splitting(write(tmp_path, pool, sequence=by_scene), "wrap")
    assert splitting(tmp_path, "wrap", unseen=True).rows_of(Role.CALIBRATE)
    marked = in_turn(["train", "test"], SCENE)
    found = roles(splitting(write(tmp_path, pool, sequence=by_scene, split=marked), "wrap"))
    assert {role for i, role in found.items() if marked(i) == "train"} == {Role.TRAIN}
    assert set(found.values()) == set(Role) - {Role.GAP}


def test_one_drive_calibrates_on_long_stretches_apart_from_training(pool, tmp_path):
    rows = splitting(write(tmp_path, pool), clip_frames=SCENE)
    order = [row.role for row in rows.rows]
    changes = [
        {first, second} for first, second in zip(order, order[1:], strict=False) if first is not second
    ]
    assert (rows.unit, rows.held_out) == ("clip", ())
    assert len(changes) <= 12
    assert not any(Role.TRAIN in change and change.intersection(HELD_OUT) for change in changes)


@pytest.mark.parametrize(
    ("length", "unit", "count"), [(352, "clip", 1), (176, "clip", 2), (16, "recording", 30)]
)
def test_recordings_are_kept_wholly_out_of_training(pool, tmp_path, length, unit, count):
    rows = splitting(write(tmp_path, pool, sequence=by_scene, recording=lambda i: i // length))
    assert rows.unit == unit
    assert len(rows.held_out) >= count
    assert all(row.role in HELD_OUT for row in rows.rows if row.recording in rows.held_out)


def test_a_new_folder_calibrates_beside_the_old_and_is_held_out_only_if_its_recording_is_new(pool, tmp_path):
    old = write(tmp_path / "old", pool, range(800), sequence=by_scene, recording=lambda i: "monday")
    trained = splitting(old)
    for name, held_out in (("Monday", ()), ("Tuesday", ("tuesday",))):
        new = write(
            tmp_path / name,
            pool,
            range(800, FRAMES),
            sequence=lambda i: i // SCENE - 100,
            recording=lambda i, name=name: name,
        )
        both = splitting([old, new], "calibrate", trained.ledger)
        assert roles(both).items() > roles(trained).items()
        assert Counter(role for i, role in roles(both).items() if i >= 800)[Role.CALIBRATE] >= 180
        assert both.held_out == held_out
        again = splitting([new, old], "calibrate", both.ledger)
        assert (again.digest, again.held_out) == (both.digest, held_out)


def test_no_unlabelled_picture_among_held_out_frames_is_taught_on(pool, tmp_path):
    (tmp_path / "all").mkdir()
    for i in range(FRAMES):
        shutil.copy(pool / f"{i}.bmp", tmp_path / "all")
    sparse = write(tmp_path / "sparse", pool, range(0, FRAMES, 2), sequence=lambda i: i // 12)
    holes = write(tmp_path / "holes", pool, label=lambda i: i if i // SCENE % 4 else "")
    for rows in (splitting(sparse, unlabelled=tmp_path / "all"), splitting(holes, clip_frames=SCENE)):
        held = {
            int(row.file.stem) + step for row in rows.rows_of(Role.TUNE, *HELD_OUT) for step in (-1, 0, 1)
        }
        taught = {int(row.file.stem) for row in rows.unlabelled}
        assert len(taught) > 50
        assert not held & taught
        assert all(rows.ledger.role_of(row) is Role.TRAIN for row in rows.unlabelled)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Five frames a second, so that a clip of the usual length has ten."""
    folder = tmp_path_factory.mktemp("video")
    with video_writer(folder / "drive.mp4") as add:
        for number in range(FRAMES):
            add(number / 5, frame(number))
    return folder


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("file,frame,label", lambda i: f"drive.mp4,{i},{i}"),
        ("Time,label", lambda i: f"{i / 5 + 0.02:.2f},{i}\n{i / 5 + 0.06:.2f},-1"),
    ],
    ids=["by frame", "by time, twice a frame"],
)
def test_a_video_gives_each_row_its_own_frame(video, header, line):
    order = np.random.default_rng(0).permutation(FRAMES)
    (video / "truth.csv").write_text("\n".join([header, *map(line, order)]))
    rows = splitting(video)
    assert [(row.frame, row.truth[0]) for row in rows.rows] == [(i, i) for i in range(FRAMES)]
    assert len({row.clip for row in rows.rows}) == FRAMES // 10
    assert splitting(video, "calibrate", rows.ledger).digest == rows.digest
    some = [*shuffled(rows.rows[::97], np.random.default_rng(0)), rows.rows[40]]
    for sample in load_rows(some, Preprocessing(width=16, height=16, mask=False)):
        errors = [np.abs(sample.frame - frame(i).astype(int)).mean() for i in range(0, FRAMES, SCENE)]
        assert np.argmin(errors) == sample.truth[0] // SCENE


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (f"frame,label\n{FRAMES},1", f"count from 0 to {FRAMES - 1}"),
        ("time,label\n1700000000,1", "seconds from its start"),
        ("file,label\ndrive.mp4,1", "`frame` or a `time`"),
        ("frame,label\n3,1\n3,2", "frame 3 of drive.mp4 is listed twice"),
    ],
)
def test_a_row_that_picks_no_single_frame_is_refused(video, table, cause):
    (video / "truth.csv").write_text(table)
    with pytest.raises(InputError, match=cause):
        splitting(video)
