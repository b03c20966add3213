"""Labelled folders, as users and spreadsheets save them."""

from contextlib import suppress

import numpy as np
import pytest
from helpers import damaged
from hypothesis import given
from PIL import Image

from semint.calibration import sample
from semint.data.folder import Role, read_folder
from semint.data.generated import generate
from semint.data.labelled import load_entries, read_labels
from semint.data.samples import Purpose
from semint.runtime import InputError
from semint.runtime.bundle.folder import Bundle
from semint.runtime.inputs.preprocess import prepare

ROAD = Bundle.open("road")
CLEAN = """file,corruption,mask,offset,distance,height,width,paint,brake
a.png,clean,,-0.25,8.5,1.5,1.75,120,0
b.png,mask30,m/b.png,1.125,15,2.25,2,33.5,99.5
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "m").mkdir()
    for name in ("a.png", "b.png", "m/b.png"):
        (tmp_path / name).touch()

    def read_text(text):
        (tmp_path / "Truth.CSV").write_bytes(text if isinstance(text, bytes) else text.encode())
        return [
            (e.file, e.mask, e.corruption, e.truth.tolist()) for e in read_labels(tmp_path, ROAD.manifest)
        ]

    return read_text


def european(text):
    return text.replace(",", ";").replace(".", ",").replace(",png", ".png")


SAVED = {
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": european(CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "sep line": "sep=;\n" + european(CLEAN),
    "title": "Drive of 3 May, camera 2,,\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,,,,,,\n\n"),
    "case and spaces": CLEAN.replace("file", " File ")
    .replace("distance", "DISTANCE")
    .replace("clean", "Clean")
    .replace(",", ", "),
    "quoted": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "extra columns": "\n".join(f",{line},note,," for line in CLEAN.splitlines()),
    "Windows paths": CLEAN.replace("m/b", "m\\b"),
    "exponents and minus signs": CLEAN.replace("-0.25", "\N{MINUS SIGN}2.5E-01"),
}


@pytest.mark.parametrize("way", SAVED)
def test_spreadsheet_forms_read_as_the_clean_one(read, way):
    assert read(CLEAN)[0][3] == [-0.25, 8.5, 1.5, 1.75, 120, 0]
    assert read(SAVED[way]) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("distance", "range"), "no column named distance"),
        (CLEAN.replace("mask,", "paint,"), "two columns"),
        (CLEAN.replace("8.5", "inf"), "line 2: distance"),
        (CLEAN.replace("8.5", "8.5 m"), "no unit"),
        (CLEAN.replace("8.5", '"8,5"'), "other decimal mark"),
        (CLEAN.replace("8.5", "8,5"), "more cells than columns"),
        (CLEAN.replace("99.5", "995"), "line 3: brake is 995, outside its limits of 0 to 100"),
        (CLEAN.splitlines()[0] + '\na.png,,,"1,125",8,2,2,30,0', "thousands or decimals"),
        (CLEAN.replace("a.png", "c.png"), "no file 'c.png'"),
        (CLEAN.replace("a.png", "b.png"), "listed twice"),
        (CLEAN.splitlines()[0], "no rows"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("", "no column"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_is_ambiguous_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@given(data=damaged(CLEAN.encode()))
def test_fuzz_tables(read, data):
    with suppress(InputError):
        assert all(np.isfinite(row[3]).any() and not np.isinf(row[3]).any() for row in read(data))


def test_sample_writes_exactly_what_calibration_reads(tmp_path):
    sample("road", 30, tmp_path / "out", seed=3)
    entries = read_labels(tmp_path / "out", ROAD.manifest)
    assert any(entry.mask for entry in entries)
    for entry, found, made in zip(
        entries,
        load_entries(entries, ROAD.manifest.preprocessing),
        generate(ROAD, 30, 3, Purpose.SAMPLE),
        strict=True,
    ):
        assert found.corruption == made.corruption
        np.testing.assert_array_equal(found.truth, made.truth)
        np.testing.assert_array_equal(found.frame, made.frame)
        np.testing.assert_array_equal(prepare(ROAD.manifest.preprocessing, entry.file), made.frame)
    with pytest.raises(InputError, match="already exists"):
        sample("road", 1, tmp_path / "out")


def test_no_seed_makes_two_purposes_share_a_row():
    rows = [
        s.truth.tobytes() for purpose in Purpose for seed in (0, 1) for s in generate(ROAD, 2, seed, purpose)
    ]
    assert len(set(rows)) == len(rows)


@pytest.mark.parametrize("cell", ["", "NaN", "NA", "#N/A"])
def test_an_empty_label_is_missing_for_its_factor_alone(read, cell):
    np.testing.assert_array_equal(read(CLEAN.replace("8.5", cell))[0][3], [-0.25, np.nan, 1.5, 1.75, 120, 0])


@pytest.fixture
def rows(tmp_path):
    """Reads a table of a label `y`, whose files are made as they are named."""

    def read_rows(header, *lines, clip_frames=None):
        for line in lines:
            (tmp_path / line.split(",")[0]).write_text(line.split(",")[0])
        (tmp_path / "truth.csv").write_text("\n".join([header, *lines]))
        return read_folder(tmp_path, {"y": (-np.inf, np.inf)}, clip_frames)

    return read_rows


def clips(entries):
    return np.unique([entry.clip for entry in entries], return_inverse=True)[1].tolist()


def test_clips_come_from_sequences_cuts_and_files(rows):
    drives = [f"{i}.png,{i},{'ab'[i // 5]}" for i in range(8)]
    assert clips(rows("file,y,sequence", *drives)) == [0] * 5 + [1] * 3
    assert np.bincount(clips(rows("file,y,sequence", *drives, clip_frames=2))).tolist() == [2, 2, 2, 1, 1]
    boxes = rows("file,y,box_left,Box Top,box-width,BoxHeight", "a,1,0,0,9,9", "a,2,-1.5,4,9,9", "b,3,,,,")
    assert clips(boxes) == [0, 0, 1]
    assert [entry.box for entry in boxes] == [(0, 0, 9, 9), (-1.5, 4, 9, 9), None]
    assert [entry.role for entry in rows("file,y,Split", "a,1,Train", "b,2,TEST")] == [Role.TRAIN, Role.TEST]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("file,y,sequence a,1,x b,2, c,3,z d,4,", "line 3: sequence is empty under a filled cell"),
        ("file,y,split a,1,train b,2,", "line 3: split is ''"),
        ("file,y,sequence,split a,1,x,train b,2,x,test", "line 3: this clip is in two splits"),
        ("file,y,box_left,box_top a,1,0,0", "some columns of a box"),
        ("file,y,box_left,box_top,box_width,box_height a,1,0.1,0.1,0.5,0.5", "in pixels"),
        ("file,y a, b,", "no label in any row"),
    ],
)
def test_clips_splits_and_boxes_that_cannot_be_trusted_are_refused(rows, table, cause):
    with pytest.raises(InputError, match=cause):
        rows(*table.split())


def test_a_copy_of_a_training_picture_is_not_tested_on(rows, tmp_path):
    rows("file,y,split", "a,1,test", "b,1,train")
    (tmp_path / "a").write_text("b")
    assert [entry.role for entry in read_folder(tmp_path, {"y": (0, 9)})] == [Role.TRAIN]


@pytest.mark.parametrize("shuffled", [False, True])
def test_consecutive_frames_are_refused_until_they_are_in_clips(tmp_path, shuffled):
    rng = np.random.default_rng(0)
    scenery = np.asarray(Image.fromarray(rng.integers(0, 256, (4, 40, 3), np.uint8)).resize((320, 32)))
    lines = [f"frame{i}.png,{i}" for i in range(60)]
    for i in range(60):
        Image.fromarray(scenery[:, 2 * i : 2 * i + 32]).save(tmp_path / f"frame{i}.png")
    (tmp_path / "truth.csv").write_text(
        "\n".join(["file,y", *(rng.permutation(lines) if shuffled else lines)])
    )
    for clip_frames in (None, 10)[: 1 + shuffled]:  # cuts of a shuffled table are no clips
        with pytest.raises(InputError, match=r"consecutive frames.*--clip-frames"):
            read_folder(tmp_path, {"y": (0, 99)}, clip_frames)
    assert len(set(clips(read_folder(tmp_path, {"y": (0, 99)}, 1 if shuffled else 10)))) == (
        60 if shuffled else 6
    )
