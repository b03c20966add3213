"""Labelled folders, as users and spreadsheets save them."""

from contextlib import suppress

import numpy as np
import pytest
from helpers import damaged
from hypothesis import given

from semint.calibration import sample
from semint.calibration.data.corruptions import Corruption
from semint.calibration.data.folder import load_entries, read_folder
from semint.calibration.data.generated import generate
from semint.calibration.data.samples import Purpose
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
            (e.file, e.mask, e.corruption, e.truth.tolist()) for e in read_folder(tmp_path, ROAD.manifest)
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
        (CLEAN.replace("8.5", ""), "line 2: distance is ''"),
        (CLEAN.replace("8.5", "NaN"), "line 2: distance"),
        (CLEAN.replace("8.5", "8.5 m"), "no unit"),
        (CLEAN.replace("8.5", '"8,5"'), "other decimal mark"),
        (CLEAN.replace("8.5", "8,5"), "more cells than columns"),
        (CLEAN.replace("8.5", "85"), "outside this bundle's 6 to 16 m"),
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
        assert all(np.isfinite(row[3]).all() for row in read(data))


def test_sample_writes_exactly_what_calibration_reads(tmp_path):
    sample("road", 30, tmp_path / "out", seed=3)
    entries = read_folder(tmp_path / "out", ROAD.manifest)
    assert any(entry.mask for entry in entries)
    for entry, found, made in zip(
        entries, load_entries(entries, ROAD.manifest), generate(ROAD, 30, 3, Purpose.SAMPLE), strict=True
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


def test_corruptions(scenes):
    rng, pixels = np.random.default_rng(0), scenes[0].pixels
    for kind in ("mask", "speckle"):
        hidden = [
            np.mean([Corruption(kind, level)(pixels, rng)[1] for _ in range(20)]) for level in (30, 60, 90)
        ]
        assert 0.1 < hidden[0] < 0.35 < hidden[1] < 0.75 < hidden[2]
    errors = [
        np.std(Corruption.named(f"DOWN{level}")(pixels, rng)[0] - pixels.astype(int))
        for level in (4, 8, 16, 32)
    ]
    assert errors == sorted(errors)
    for name in ("blur", "down1", "mask100", "down"):
        with pytest.raises(InputError, match="unknown corruption"):
            Corruption.named(name)
