"""Damaged, cut and joined videos: each frame is as recorded or is marked, and a cut is reported."""

import gc

import av
import numpy as np
import pytest
from helpers import encoded
from PIL import Image

from semint.runtime import InputError
from semint.runtime.inputs.video import is_video, read_video

_BLOBS = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 48, 3), np.uint8))
_SCENE = np.asarray(_BLOBS.resize((192, 96), Image.Resampling.BICUBIC))
FRAMES = [np.ascontiguousarray(_SCENE[:, 3 * i : 3 * i + 96]) for i in range(30)]
# A key frame every 10, and three B-frames in a row. Without its assembly, x264 is the same on every CPU.
X264 = {"x264-params": "keyint=10:scenecut=0:bframes=3:b-adapt=0:threads=1:asm=0"}
BIT_EXACT = 0x2 | 0x40000 | 0x80000  # swscale's BILINEAR, ACCURATE_RND and BITEXACT
CODECS = {".webm": "libvpx", ".mjpeg": "mjpeg", ".y4m": "rawvideo"}


def save(path, codec=None, container=None, **tags):
    codec = codec or CODECS.get(path.suffix, "libx264")
    with av.open(path, "w", {".264": "h264"}.get(path.suffix), options=container or {}) as file:
        stream = file.add_stream(codec, 25, options=X264 if codec == "libx264" else {"g": "10"})
        stream.width = stream.height = 96
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for i, pixels in enumerate(FRAMES):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                format=stream.pix_fmt, interpolation=BIT_EXACT
            )
            frame.pts = i
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def read(path):
    """The frames that come, and the error that ends them, if one does."""
    frames = []
    try:
        frames.extend(read_video(path))
    except InputError as error:
        return frames, str(error)
    return frames, None


def same(first, second):
    return np.array_equal(first.buffer()[0], second.buffer()[0])


def packets(path):
    with av.open(path) as file:
        return [(packet.pos, packet.size) for packet in file.demux() if packet.size]


def test_a_flipped_byte_marks_all_that_it_spoils_until_the_next_key_frame(tmp_path):
    path = save(tmp_path / "v.mp4")
    data = path.read_bytes()
    whole, _ = read(path)
    spread_back = 0
    for start, size in packets(path)[10:20]:
        for place in range(start + size // 2, start + size, size // 8 + 1):
            path.write_bytes(data[:place] + bytes([data[place] ^ 0xFF]) + data[place + 1 :])
            frames, error = read(path)
            marked = [frame.number for frame in frames if frame.damaged]
            if error or not marked:  # some flips decode as another valid picture, which no decoder can tell
                continue
            assert marked == list(range(marked[0], 20)) and marked[0] >= 10
            assert all(frame.damaged or same(frame, whole[frame.number]) for frame in frames)
            spread_back += not frames[marked[0]].decoded.is_corrupt
    assert spread_back  # to B-frames that are shown before the frame that was hit


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("v.mkv", {}),
        ("v.mkv", {"live": "1"}),
        ("v.webm", {}),
        ("v.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("v.avi", {}),
        ("v.flv", {}),
        ("v.ts", {}),
        ("v.y4m", {}),
    ],
)
def test_a_cut_is_reported_after_frames_that_are_right(tmp_path, name, options):
    path = save(tmp_path / name, container=options)
    whole, error = read(path)
    assert error is None and not any(frame.damaged for frame in whole)
    assert [frame.time for frame in whole] == pytest.approx(np.arange(30) / 25)
    start, size = packets(path)[16]
    path.write_bytes(path.read_bytes()[: start + size // 2 | 1])
    frames, error = read(path)
    assert "cut short" in error and len(frames) >= 10
    assert all(frame.damaged or same(frame, whole[frame.number]) for frame in frames)


@pytest.mark.parametrize(
    ("name", "codec"), [("v.ts", None), ("v.ts", "mpeg2video"), ("v.264", None), ("v.mjpeg", None)]
)
def test_joined_files_give_every_frame_on_one_clock(tmp_path, name, codec):
    path = save(tmp_path / name, codec)
    path.write_bytes(path.read_bytes() * 2)
    frames, error = read(path)
    assert is_video(path) and error is None and not any(frame.damaged for frame in frames)
    assert [frame.time for frame in frames] == pytest.approx(np.arange(60) / 25)
    assert all(map(same, frames[:30], frames[30:]))


@pytest.mark.parametrize("lost", [11, 13, 15])
def test_a_frame_lost_from_a_transport_stream_marks_those_that_need_it(tmp_path, lost):
    path = save(tmp_path / "v.ts")
    whole = {round(frame.time, 3): frame for frame in read(path)[0]}
    data = path.read_bytes()
    start = packets(path)[lost][0]
    path.write_bytes(data[:start] + data[start + 188 :])
    frames, error = read(path)
    assert error is None and any(frame.damaged for frame in frames)
    assert all(frame.damaged or same(frame, whole[round(frame.time, 3)]) for frame in frames)
    assert not any(frame.damaged for frame in frames[:10] + frames[-10:])


def test_a_cameras_raw_jpegs_are_read_upright_and_a_torn_one_is_marked(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    jpegs = [encoded(Image.fromarray(np.rot90(p)), "JPEG", exif=exif, quality=95) for p in FRAMES[:5]]
    jpegs[2] = jpegs[2][: len(jpegs[2]) // 2]
    (tmp_path / "v.mjpg").write_bytes(b"".join(jpegs))
    frames, error = read(tmp_path / "v.mjpg")
    assert error is None and [frame.damaged for frame in frames] == [False, False, True, False, False]
    errors = [np.abs(frames[4].rgb() - np.rot90(FRAMES[4], k).astype(int)).mean() for k in range(4)]
    assert np.argmin(errors) == 0


@pytest.mark.parametrize("transfer", [9, 10])  # ITU-T H.273's two logarithmic curves
def test_a_transfer_tag_changes_nothing(tmp_path, transfer):
    tagged = next(read_video(save(tmp_path / "log.mp4", color_trc=transfer)))
    np.testing.assert_array_equal(tagged.rgb(), next(read_video(save(tmp_path / "v.mp4"))).rgb())


def test_frames_are_freed_without_the_garbage_collector(tmp_path):
    path = save(tmp_path / "v.mp4")
    gc.collect()
    gc.disable()
    try:
        for frame in read_video(path):
            frame.buffer()
            frame.rgb()
        assert sum(type(each) is av.VideoFrame for each in gc.get_objects()) < 5
    finally:
        gc.enable()
