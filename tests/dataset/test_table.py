"""Labelled folders, as users and spreadsheets save them."""

import re
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from helpers import damaged
from hypothesis import given
from PIL import Image

from semint.calibration import sample
from semint.data.dataset import Columns, Role
from semint.data.generated import generate
from semint.data.ledger import Ledger
from semint.data.pictures import load_rows
from semint.data.samples import Purpose
from semint.data.sources import read_dataset
from semint.data.spans import declared_factors
from semint.runtime import InputError
from semint.runtime.bundle.folder import Bundle
from semint.runtime.inputs.preprocess import prepare

ROAD = Bundle.open("road")
LABEL = declared_factors(["label"], {}, {})
CLEAN = """file,corruption,mask,offset,distance,height,width,paint,brake
a.png,clean,,-0.25,8.5,1.5,1.75,120,0
b.png,mask30,m/b.png,1.125,15,2.25,2,33.5,99.5
"""


def road_rows(folder):
    return read_dataset(folder, Columns.of(ROAD.manifest), Ledger()).rows


@pytest.fixture
def read(tmp_path):
    (tmp_path / "m").mkdir()
    for level, name in enumerate(("a.png", "b.png", "m/b.png", "é.png")):
        Image.new("L", (4, 4), level).save(tmp_path / name)

    def read_text(text):
        (tmp_path / "Truth.CSV").write_bytes(text if isinstance(text, bytes) else text.encode())
        return [(e.file, e.mask, e.corruption, e.truth.tolist()) for e in road_rows(tmp_path)]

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
    "another machine's paths": CLEAN.replace("a.png", "/home/pi/run/a.png").replace("m/b", "D:\\Run\\M\\B"),
    "filename": CLEAN.replace("file", "Filename"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "a note of two lines": CLEAN.replace("brake", "brake,note").replace(",0\n", ',0,"wet, dark\nand late"\n'),
    "a comma at the end of each row": CLEAN.replace(",0\n", ",0,\n").replace("99.5", "99.5,"),
    "exponents and minus signs": CLEAN.replace("-0.25", "\N{MINUS SIGN}2.5E-01"),
}


@pytest.mark.parametrize("form", SAVED)
def test_spreadsheet_forms_read_as_the_clean_one(read, form):
    assert read(CLEAN)[0][3] == [-0.25, 8.5, 1.5, 1.75, 120, 0]
    assert read(SAVED[form]) == read(CLEAN)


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
        (CLEAN.replace("brake", "brake,note").replace(",0\n", ',0,"5 inch\n'), 'line 2: a " opens'),
        (
            CLEAN.replace("\n", ',"\n').replace('brake,"', "brake,note").replace(",", "\t"),
            'line 2: a " opens',
        ),
        ("", "no column"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_is_ambiguous_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_excels_encodings_keep_names(read, encoding):
    assert read(CLEAN.replace("a.png", "é.png").encode(encoding))[0][0].name == "é.png"


@pytest.mark.parametrize("cell", ['"1,250.5"', "1 250.5", "1'250.5", "\uff11\uff12\uff15\uff10.5"])
def test_marks_that_cannot_be_decimal_ones_are_read(read, cell):
    assert read(CLEAN.replace("8.5", cell))[0][3][1] == 1250.5


@given(data=damaged(CLEAN.encode()))
def test_fuzz_tables(read, data):
    with suppress(InputError):
        assert all(np.isfinite(row[3]).any() and not np.isinf(row[3]).any() for row in read(data))


def test_sample_writes_exactly_what_calibration_reads(tmp_path):
    sample("road", 30, tmp_path / "out", seed=3)
    entries = road_rows(tmp_path / "out")
    assert any(entry.mask for entry in entries)
    for entry, found, made in zip(
        entries,
        load_rows(entries, ROAD.manifest.preprocessing),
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
    """Reads a table of a `label`, with rows between spaces, whose 40 x 20 pictures are made as they are named."""

    def read_rows(text, inputs=(), **options):
        header, *lines = text.split(" ")
        for name in {re.split("[,\t]", line)[0] for line in lines}:
            Image.new("L", (40, 20), ord(name[0])).save(tmp_path / name, "PNG")
        (tmp_path / "truth.csv").write_text("\n".join([header.replace("+", " "), *lines]))
        return read_dataset(tmp_path, Columns(LABEL, inputs), Ledger(), **options).rows

    return read_rows


def sizes(rows):
    return list(Counter(row.clip for row in rows).values())


def test_clips_come_from_sequences_cuts_and_files(rows):
    drives = "file,label,sequence " + " ".join(f"{i},{i},{'ab'[i // 5]}" for i in range(8))
    assert sizes(rows(drives)) == sizes(rows(drives, clip_frames=1)) == [5, 3]
    assert sizes(rows(drives, clip_frames=2)) == [2, 2, 1, 2, 1]
    assert [row.recording for row in rows(drives, clip_frames=2)] == [*"aaaaabbb"]
    assert sizes(rows("file,label,recording,sequence a,1,x,1 b,2,x,1 c,3,z,1")) == [2, 1]
    boxes = rows("file,label,box_left,Box+Top,box-width,BoxHeight a,1,0,0,9,9 a,2,-1.5,4,9,9 b,3,,,,")
    assert sizes(boxes) == [2, 1]
    assert [row.box for row in boxes] == [(0, 0, 9, 9), (-1.5, 4, 9, 9), None]
    assert [row.role for row in rows("file,label,Split a,1,Train b,2,TEST")] == [Role.TRAIN, Role.TEST]


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("xmin,ymin,xmax,ymax", "4,2,14,8"),
        ("width,height,XMin,YMin,XMax,YMax", "40,20,4,2,14,8"),
        ("x1,y1,x2,y2", "4,2,14,8"),
        ("x0,y0,x1,y1", "4,2,14,8"),
        ("bb_left,bb_top,bb_width,bb_height", "4,2,10,6"),
        ("bbox_left,bbox_top,bbox_right,bbox_bottom", "4,2,14,8"),
        ("Left+(px),Top+(px),Width+(px),Height+(px)", "4,2,10,6"),
        ("x_center,y_center,w,h", "9,5,10,6"),
    ],
)
def test_boxes_are_read_under_their_usual_names(rows, names, cells):
    (row,) = rows(f"file,label,speed,{names} a,1,7,{cells}", inputs=["speed"])
    assert row.box == (4, 2, 10, 6)
    np.testing.assert_allclose(row.inputs, [0.1, 0.1, 0.25, 0.3, 7])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("file,label,sequence a,1,x b,2, c,3,z d,4,", "line 3: sequence is empty under a filled cell"),
        ("file,label,split a,1,train b,2,", "line 3: split is ''"),
        ("file,label,sequence,split a,1,x,train b,2,x,test", "line 3: this clip is in two splits"),
        ("file,label,box_left,box_top a,1,0,0", "some columns of a box"),
        ("file,label,xmin,ymin,xmax a,1,0,0,5", "some columns of a box"),
        ("file,label,box_x,box_y,box_w,box_h a,1,0,0,5,5", "corner or its centre"),
        ("file,label,bbox_x,bbox_y,bbox_width,bbox_height a,1,0,0,5,5", "corner or its centre"),
        ('file,label,bbox a,1,"[0,0,5,5]"', "a whole box in its column"),
        ("file,label,box_left,box_top,box_width,box_height a,1,0.1,0.1,0.5,0.5", "in pixels"),
        ("file,label,xmin,ymin,xmax,ymax a,1,0,0,5,5 b,1,50,0,55,5", "line 3: .* no part inside 40x20"),
        ("file\tlabel a\t950 b\t1.250", "line 3: .* thousands or decimals"),
        ("file,label,note a,9, b,10,5,", "line 3: there are more cells than columns"),
        ("file,label,note a,9,5, b,10,5,", "line 2: there are more cells than columns"),
        ("file,label a, b,", "no label in any row"),
    ],
)
def test_what_cannot_be_trusted_is_refused(rows, table, cause):
    with pytest.raises(InputError, match=cause):
        rows(table)


def test_a_side_input_is_needed_in_every_row(rows):
    with pytest.raises(InputError, match="line 3: speed is empty"):
        rows("file,label,speed a,1,2 b,2,", inputs=["speed"])


def test_nothing_is_passed_over_without_a_word(rows, caplog):
    with caplog.at_level("INFO", "semint"):
        found = rows("file,label,split,weather a1,1,test,wet a2,1,train,dry")
    assert [row.role for row in found] == [Role.TRAIN]  # a copy of a training picture is no test
    assert "are not used: weather" in caplog.text
    assert "Left out 1 rows" in caplog.text
