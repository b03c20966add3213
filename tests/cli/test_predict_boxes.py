"""`predict` with a table of boxes and side inputs, for pictures and videos."""

import json
import re

import numpy as np
import pytest
from helpers import encoded, python
from PIL import Image
from side_bundle import side_bundle

from semint.runtime import load
from semint.runtime.drawing.bars import DARK
from semint.runtime.inputs.video import read_video, video_writer


@pytest.fixture(scope="module")
def boxed(tmp_path_factory):
    return side_bundle(tmp_path_factory.mktemp("boxed"), names=["speed"], needs_box=True).folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return side_bundle(tmp_path_factory.mktemp("whole"), boxes=False).folder


@pytest.fixture
def street(scenes, tmp_path, monkeypatch):
    """Frames of 640 x 256 with two scenes each, as street/*.png and as drive.mp4, in the working folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "street").mkdir()
    with video_writer(tmp_path / "drive.mp4") as add:
        for i in range(4):
            frame = np.full((256, 640, 3), 90, np.uint8)
            frame[64:192, 32:160] = scenes[2 * i].pixels
            frame[100:228, 400:528] = scenes[2 * i + 1].pixels
            Image.fromarray(frame).save(f"street/{i}.png")
            add(i / 10, frame)
    return tmp_path


def run(cli, folder, bundle, source, table, *options):
    (folder / "boxes.csv").write_text(table)
    status, out, err = cli("predict", bundle, source, "--boxes", "boxes.csv", "--json", *options)
    return status, list(map(json.loads, out.splitlines())), err


def test_a_videos_boxes_are_predicted_and_drawn(cli, street, boxed):
    table = """Frame;xmin;ymin;xmax;ymax;speed;track
        3;32;64;160;192;2,5;a
        0;32;64;160;192;1;a
        0;400;100;528;228;900;b"""
    status, lines, err = run(cli, street, boxed, "drive.mp4", table, "--panel", "out")
    assert status == 0 and "track" in err and "2 of the 4 frames" in err
    assert [(line["frame"], line["line"], line["box"], line["inputs"]) for line in lines] == [
        (0, 3, [32, 64, 128, 128], {"speed": 1}),
        (0, 4, [400, 100, 128, 128], {"speed": 900}),
        (3, 2, [32, 64, 128, 128], {"speed": 2.5}),
    ]
    assert not lines[1]["in_domain"]
    frames = list(read_video(street / "drive.mp4"))
    with load(boxed) as model:
        pixels, layout = frames[3].buffer()
        expected = model.predict(pixels, layout=layout, region=(32, 64, 128, 128), inputs={"speed": 2.5})
    assert lines[2]["factors"] == expected.to_dict()["factors"]
    drawn = [frame.rgb().astype(int) for frame in read_video(street / "out" / "drive.panel.mp4")]
    palette = np.array([(90, 90, 90), DARK.guaranteed, DARK.warning])
    assert len(drawn) == 4 and np.abs(palette - drawn[0][160, 400:402].mean(0)).sum(1).argmin() == 2
    assert np.abs(drawn[1][:256] - frames[1].rgb()).mean() < 2


@pytest.mark.parametrize("prefix", ["", "street/", ".\\street\\", "C:\\Data\\Street\\", "/old/street/"])
def test_a_folders_rows_find_their_files(cli, street, boxed, prefix):
    rows = [f"{prefix}2.png,400,100,128,128", f"{prefix}0.png,32,64,128,128", "/old/other/0.png,1,1,9,9"]
    table = "\n".join(["filename,bb_left,bb_top,bb_width,bb_height", *rows[: 3 if "old" in prefix else 2]])
    status, lines, err = run(cli, street, boxed, "street", table, "--input", "speed=4", "--panel", "out")
    assert status == 0 and "2 of the 4 files have no row" in err
    assert ("Left out 1 rows" in err) == ("old" in prefix)
    with load(boxed) as model:
        for line, name in zip(lines, ("street/0.png", "street/2.png"), strict=True):
            assert (
                line["factors"]
                == model.predict(name, region=line["box"], inputs={"speed": 4}).to_dict()["factors"]
            )
    assert tuple(np.asarray(Image.open("out/0.panel.png"))[150, 32]) == DARK.guaranteed


def test_side_inputs_need_no_boxes(cli, street, whole):
    with load(whole) as model:
        expected = model.predict("street/1.png", inputs={"speed": 7, "tilt": -0.5})
    table = "file,speed\n0.png,2\n1.png,7\n"
    _, lines, _ = run(cli, street, whole, "street", table, "--input", "tilt=-0.5", "--panel", "out")
    _, out, _ = cli("predict", whole, "street/1.png", "--input", "tilt=-0.5", "--input", "speed=7", "--json")
    assert lines[1]["factors"] == json.loads(out)["factors"] == expected.to_dict()["factors"]
    status, lines, _ = run(cli, street, whole, "drive.mp4", "frame,tilt,speed\n1,0,3\n2,0,4\n")
    assert (status, [(line["frame"], line["inputs"]["speed"]) for line in lines]) == (0, [(1, 3), (2, 4)])


HEADER = "frame,left,top,width,height,speed\n"


def test_a_bad_row_is_named_and_the_rest_are_done(cli, street, boxed):
    table = HEADER + "0,900,0,50,50,1\n0,0,0,50,50,1\n4,0,0,50,50,1\n"
    status, lines, err = run(cli, street, boxed, "drive.mp4", table)
    assert (status, [line["line"] for line in lines]) == (1, [3])
    assert "line 2 of the table" in err and "count from 0 to 3" in err


@pytest.mark.parametrize(
    ("source", "table", "options", "cause"),
    [
        ("drive.mp4", HEADER + "0,0,0,50,50,\n", "", "line 2: speed is empty"),
        ("drive.mp4", HEADER + "0,0,0,50,50,inf\n", "", "line 2: speed is 'inf'"),
        ("drive.mp4", HEADER + "0.5,0,0,50,50,1\n", "", "line 2: .* whole number"),
        ("drive.mp4", HEADER + "0,0,0,50,50,1\n1,,,,,1\n", "", "line 3: this bundle learnt from boxes"),
        ("drive.mp4", "frame,left,top,width,height\n0,0,0,50,50\n", "", "no column named speed"),
        ("drive.mp4", "frame,x,y,w,h,speed\n0,0,0,50,50,1\n", "", "corner or its centre"),
        ("drive.mp4", "frame,a,b,c,d\n0,0,0,50,50\n", "--input speed=1", "has no boxes"),
        ("drive.mp4", HEADER + "0,0,0,50,50,1\n", "--region 0 0 9 9", "leave out --region"),
        ("street", HEADER + "0,0,0,50,50,1\n", "", "no column named file"),
        ("street", "file,left,top,width,height,speed\n7.png,0,0,50,50,1\n", "", "not among the inputs"),
        ("street", None, "--input speed=1", "--boxes FILE, or --region"),
        ("street", None, "--region 0 0 9 9", "--input speed=VALUE"),
        ("street", None, "--input speed=nan", "finite number"),
        ("street", None, "--input sped=1", "this bundle reads speed"),
        ("street", None, "--input speed=1 --input speed=2", "given twice"),
    ],
)
def test_refusals_come_before_any_result(cli, street, boxed, source, table, options, cause):
    if table:
        (street / "boxes.csv").write_text(table)
        options += " --boxes boxes.csv"
    status, out, err = cli("predict", boxed, source, *options.split())
    assert (status, out) == (1, "") and re.search(cause, err.splitlines()[-1])


@pytest.mark.parametrize(
    "command", ["predict road a.png --region 0 0 9 9 --region 1 1 9 9", "demo --out a --out=b"]
)
def test_an_option_given_twice_is_refused(cli, command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(*command.split())
    assert (status, out, "times" in err) == (2, "", True)


def test_inspect_says_what_to_give(cli, boxed):
    out = cli("inspect", boxed)[1]
    assert "refuses a whole frame" in out and re.search(r"speed +by name +0 to 10 +-5 to 15", out)


def test_damaged_frames_are_reported_once_and_not_guaranteed(cli, scenes, tmp_path):
    jpegs = [encoded(Image.fromarray(scene.pixels), "JPEG", quality=95) for scene in scenes[:4]]
    torn = [jpeg[:-60] for jpeg in jpegs[1:3]]  # which spoils one corner, too little for the domain check
    (tmp_path / "v.mjpeg").write_bytes(b"".join([jpegs[0], *torn, jpegs[3]]))
    status, out, err = cli("predict", "road", tmp_path / "v.mjpeg", "--json")
    lines = list(map(json.loads, out.splitlines()))
    assert [(line["in_domain"], "damaged" in line) for line in lines] == [
        (True, False),
        (False, True),
        (False, True),
        (True, False),
    ]
    assert (status, err.count("\n"), "frame 1 is damaged" in err) == (1, 1, True)


def test_predict_starts_without_what_it_does_not_use(street):
    code = """
        import atexit, sys
        heavy = {"av", "scipy", "pandas", "charset_normalizer", "semint.calibration"}
        atexit.register(lambda: print(heavy & set(sys.modules)))
        from semint.cli import main
        main()
    """
    assert python(code, "predict", "road", "street/0.png").stdout.endswith("set()\n")
