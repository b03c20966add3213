"""Videos as cameras and phones save them give the frames that a player shows."""

import json
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import python

from semint.runtime import InputError
from semint.runtime.bundle.manifest import Preprocessing
from semint.runtime.inputs.preprocess import prepare
from semint.runtime.inputs.video import read_video

PATCHES = np.kron(
    np.uint8(
        [[[200, 30, 40], [20, 180, 60], [40, 50, 220]], [[20, 20, 20], [235, 235, 235], [230, 200, 30]]]
    ),
    np.ones((32, 32, 1), np.uint8),
)
MATRICES = {"ITU709": 1, "ITU601": 6, "BT2020": 9}  # the tags of ITU-T H.273


def save(path, frames, matrix="ITU709", levels="MPEG", turn=None, ticks=None, layout="yuv444p", **tags):
    """Lossless H.264, with `ticks` of a twentieth of a second."""
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", 20, options={"qp": "0", "preset": "ultrafast"})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], layout
        tags |= {"colorspace": MATRICES[matrix], "color_range": {"MPEG": 1, "JPEG": 2}[levels]}
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        for i, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame = frame.reformat(format=layout, dst_colorspace=matrix, dst_color_range=levels)
            frame.pts = ticks[i] if ticks else i
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def centres(pixels):
    return pixels[16::32, 16::32].astype(int)


@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("levels", ["MPEG", "JPEG"])
@pytest.mark.parametrize("layout", ["yuv420p", "yuv420p10le"])
def test_colour_tags_are_honoured(tmp_path, matrix, levels, layout):
    (frame,) = read_video(save(tmp_path / "v.mkv", [PATCHES], matrix, levels, layout=layout))
    pixels, layout = frame.buffer()
    seen = prepare(Preprocessing(width=96, height=64, mask=False), pixels, layout=layout)
    assert np.abs(np.stack([centres(frame.rgb()), centres(seen)]) - centres(PATCHES)).max() <= 2


@pytest.mark.parametrize("quarters", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_come_upright(tmp_path, quarters, mirrored):
    stored = np.rot90(PATCHES[:, ::-1] if mirrored else PATCHES, -quarters)
    (frame,) = read_video(save(tmp_path / "v.mov", [stored], turn=(90 * quarters, mirrored)))
    assert np.abs(frame.buffer()[0].astype(int) - PATCHES).max() <= 2


def test_narrow_pixels_are_made_square(tmp_path):
    (frame,) = read_video(save(tmp_path / "v.mp4", [PATCHES[:, ::2]], sample_aspect_ratio=Fraction(2)))
    assert np.abs(centres(frame.rgb()) - centres(PATCHES)).max() <= 2


@pytest.mark.parametrize("name", ["v.ts", "v.avi", "v.h264"])
def test_time_starts_at_zero_in_every_container(tmp_path, name):
    times = [frame.time for frame in read_video(save(tmp_path / name, [PATCHES] * 4))]
    assert times == pytest.approx([0, 0.05, 0.1, 0.15])


def test_json_lines_and_an_annotated_copy(cli, model, scenes, tmp_path):
    frames = [scene.pixels for scene in scenes[:5]] + [np.zeros((128, 128, 3), np.uint8)]
    video = save(tmp_path / "drive.MOV", frames, ticks=[0, 1, 2, 5, 6, 7])
    status, out, err = cli("predict", "road", video, "--json", "--panel", tmp_path)
    lines = list(map(json.loads, out.splitlines()))
    assert (status, err, [line["frame"] for line in lines]) == (0, "", list(range(6)))
    assert [line["time"] for line in lines] == [0, 0.05, 0.1, 0.25, 0.3, 0.35]
    assert [line["in_domain"] for line in lines] == [True] * 5 + [False]
    for line, frame in zip(lines, read_video(video), strict=True):
        assert np.abs(frame.rgb().astype(int) - frames[frame.number]).max() <= 2
        assert line["factors"] == model.predict(frame.rgb()).to_dict()["factors"]
    copy = list(read_video(tmp_path / "drive.panel.mp4"))
    assert [frame.time for frame in copy] == pytest.approx([line["time"] for line in lines])
    assert np.abs(copy[0].rgb()[2:640:5, 2::5].astype(int) - frames[0]).mean() < 3
    red = [(frame.rgb()[640:].astype(int) @ [1, -1, 0] > 80).any() for frame in copy]
    assert red == [False] * 5 + [True]
    text = cli("predict", "road", video)[1].splitlines()
    assert ("frame 3 at 0.250 s" in text[3], "OUT OF DOMAIN" in text[5], text[6]) == (
        True,
        True,
        model.guarantee,
    )


def test_bad_videos_are_named_and_the_rest_are_done(cli, scenes, tmp_path):
    good = save(tmp_path / "good.mp4", [scene.pixels for scene in scenes[:10]])
    (tmp_path / "cut.mp4").write_bytes(good.read_bytes()[:-2000])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile good.mp4\n")
    save(tmp_path / "hdr.mp4", [PATCHES], color_trc=18)
    bad = [tmp_path / f"{name}.mp4" for name in ("cut", "empty", "list", "hdr", "gone")]
    status, out, err = cli("predict", "road", *bad, good, "--json")
    assert (status, out.count("good.mp4"), out.count("list.mp4")) == (1, 10, 0)
    causes = ["cut short", "not a video", "not a video", "HDR", "No such file"]
    for line, path, cause in zip(err.splitlines(), bad, causes, strict=True):
        assert str(path) in line and cause in line
    with pytest.raises(InputError, match="after frame"):
        list(read_video(bad[0]))


def test_memory_does_not_grow_with_the_video(cli, tmp_path):
    turned = save(tmp_path / "v.mp4", [np.zeros((480, 640, 3), np.uint8)] * 80, turn=(90,))
    tracemalloc.start()
    try:
        assert cli("predict", "road", turned, "--backend", "onnxruntime")[0] == 0
        assert tracemalloc.get_traced_memory()[1] < 35 * 480 * 640 * 3
    finally:
        tracemalloc.stop()


def test_the_extra_is_named(tmp_path):
    code = "import sys; sys.modules['av'] = None; from semint.cli import main; main()"
    assert "'.[video]'" in python(code, "predict", "road", "v.mp4", check=False, cwd=tmp_path).stderr
