"""Video files, one frame at a time. PyAV comes with the `video` extra, and is imported when first used."""

import math
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from ..errors import InputError
from .frames import Pixels
from .images import check_size
from .layouts import Layout

if TYPE_CHECKING:
    import av
    from av.container import InputContainer
    from av.video.stream import VideoStream

SUFFIXES = frozenset(
    ".mp4 .m4v .mov .3gp .3g2 .mkv .webm .avi .ts .mts .m2ts .m2t .mpg .mpeg .m2v .vob .flv .wmv .asf .ivf "
    ".h264 .264 .avc .h265 .265 .hevc .mjpeg .mjpg .y4m".split()
)
# FFmpeg goes by content, and some of its other formats are playlists that would open further files or URLs.
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ivf,h264,hevc,mjpeg,jpeg_pipe,mpjpeg,yuv4mpegpipe"
_TICK = Fraction(1, 90_000)  # MPEG's clock, which the usual frame rates divide
# swscale's BILINEAR, ACCURATE_RND and FULL_CHR_H_INT. By default it truncates, and darkens by a level or two.
_EXACT = 0x2 | 0x40000 | 0x2000
# By the matrix's number in ITU-T H.273. An untagged video (2) is BT.601, as FFmpeg and OpenCV take it.
_MATRICES = {1: "-709", 2: "", 5: "", 6: ""}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _display_matrix(frame: "av.VideoFrame") -> tuple[float, float, float, float] | None:
    """Phones store frames as the sensor lay, with (a, b, c, d) that show pixel (x, y) at (ax + cy, bx + dy)."""
    from av.sidedata.sidedata import SideDataContainer

    try:
        # In PyAV 17, `frame.side_data` makes a cycle that holds the pixels until the next full collection.
        stored = SideDataContainer(frame).get("DISPLAYMATRIX")  # pyright: ignore[reportCallIssue]
    except ValueError:  # PyAV 17 lists nothing beside a type that it does not know, such as a JPEG's EXIF
        angle = math.radians(frame.rotation)
        return (math.cos(angle), -math.sin(angle), math.sin(angle), math.cos(angle)) if angle else None
    if stored is None:
        return None
    a, b, _, c, d = np.frombuffer(bytes(stored), np.int32)[:5].tolist()
    return a, b, c, d


def _upright(pixels: Pixels, matrix: tuple[float, float, float, float]) -> Pixels:
    a, b, c, d = matrix
    if abs(b) > abs(a):
        return _upright(pixels.swapaxes(0, 1), (c, d, a, b))
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


@dataclass(frozen=True)
class VideoFrame:
    """`number` counts from 0, `time` is in seconds since the first frame, and `width` is in square pixels.

    A `damaged` frame was patched up by the decoder, or predicted from one that was. No guarantee covers it.
    """

    number: int
    time: float
    width: int
    decoded: "av.VideoFrame"
    damaged: bool = False

    def rgb(self) -> Pixels:
        """As a player shows it: upright, and by the frame's own colour matrix and range."""
        pixels = self.decoded.reformat(self.width, format="rgb24", interpolation=_EXACT).to_ndarray()
        matrix = _display_matrix(self.decoded)
        return pixels.view(np.uint8) if matrix is None else _upright(pixels.view(np.uint8), matrix)

    def buffer(self) -> tuple[Pixels, Layout]:
        """The same picture for `predict`. The usual video stays in YUV, since converting costs more than decoding."""
        frame = self.decoded
        as_stored = frame.width == self.width and _display_matrix(frame) is None
        planar = frame.format.name in ("yuv420p", "yuvj420p") and frame.width % 2 == frame.height % 2 == 0
        if not (as_stored and planar and frame.colorspace in _MATRICES):
            return self.rgb(), "rgb"
        layout = "i420" + _MATRICES[frame.colorspace]
        if frame.color_range == 2 or frame.format.name == "yuvj420p":
            layout += "-full"
        return frame.to_ndarray().view(np.uint8), cast(Layout, layout)


class _Clock:
    """Seconds since the first frame. It runs on where timestamps are missing, or start again at a join."""

    def __init__(self, container: "InputContainer", stream: "VideoStream") -> None:
        self._by_dts = container.format.name == "avi"  # which stores no other, so its pts is a guess
        self._tick = float(stream.time_base or 0)
        self._step = 1 / float(stream.guessed_rate or 25)
        self._start: float | None = None
        self._time = -self._step

    def time_of(self, frame: "av.VideoFrame") -> float:
        stamp = frame.dts if self._by_dts else frame.pts
        expected = self._time + self._step
        if stamp is None:
            self._time = expected
            return expected
        shown = stamp * self._tick
        if self._start is None or (frame.key_frame and shown - self._start < self._time):
            self._start = shown - expected
        self._time = shown - self._start
        return self._time


def _decode(path: Path, container: "InputContainer") -> Generator[VideoFrame]:
    from av.video.reformatter import ColorPrimaries, ColorTrc

    from .video_damage import checked_frames

    best = container.streams.best("video")  # and not a cover picture
    if best is None:
        raise InputError("it has no video stream")
    stream = next(found for found in container.streams.video if found.index == best.index)
    clock = _Clock(container, stream)
    for number, (frame, damaged) in enumerate(checked_frames(path, container, stream)):
        width = round(frame.width * (stream.sample_aspect_ratio or 1))
        check_size(width, frame.height)
        if frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):
            raise InputError("it is HDR, and would look washed out to the model: convert it to SDR")
        # Neither is converted, but PyAV 17 refuses to give RGB for some of their values.
        frame.color_trc = ColorTrc.UNSPECIFIED
        frame.color_primaries = ColorPrimaries.UNSPECIFIED
        yield VideoFrame(number, clock.time_of(frame), width, frame, damaged)


def read_video(path: Path) -> Generator[VideoFrame]:
    """The frames in the order in which they are shown.

    Those that the decoder could patch up are marked `damaged`. A video that is cut short, or has a frame that
    cannot be decoded at all, raises `InputError` there.
    """
    import av
    from av.error import FFmpegError

    count = 0
    options = {"format_whitelist": _DEMUXERS}
    try:
        # Without the prefix, FFmpeg would read a name with a colon as a URL.
        with av.open(f"file:{path}", "r", options=options, metadata_errors="replace") as container:
            for frame in _decode(path, container):
                yield frame
                count += 1
    except MemoryError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (FFmpegError, InputError) as error:
        cause = error if isinstance(error, InputError) else "it is damaged, or is not a video"
        place = f"{path} after frame {count - 1}" if count else path
        raise InputError(f"cannot read {place}: {cause}") from error
    if not count:
        raise InputError(f"cannot read {path}: it holds no frames")


@contextmanager
def video_writer(path: Path) -> Generator[Callable[[float, Pixels], None]]:
    """Yield a function that adds a frame at a time in seconds. The file is H.264 in MP4, of the first frame's size."""
    import av
    from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

    with av.open(f"file:{path}", "w", "mp4") as container:
        stream = container.add_stream("libx264", options={"preset": "veryfast", "crf": "20"})
        converter = VideoReformatter()
        last = -1
        codec = stream.codec_context
        codec.time_base = _TICK
        codec.colorspace = Colorspace.ITU709
        codec.color_range = ColorRange.MPEG

        def add(time: float, pixels: Pixels) -> None:
            nonlocal last
            if last < 0:
                stream.height, stream.width = (side + side % 2 for side in pixels.shape[:2])
            frame = converter.reformat(
                av.VideoFrame.from_ndarray(pixels, "rgb24"),
                stream.width,
                stream.height,
                "yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            frame.pts = last = max(round(time / _TICK), last + 1)
            frame.time_base = _TICK
            container.mux(stream.encode(frame))

        try:
            yield add
        finally:
            if last >= 0:
                container.mux(stream.encode())
