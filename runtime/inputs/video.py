"""Video files, one frame at a time. PyAV comes with the `video` extra, and is imported when first used."""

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

SUFFIXES = frozenset(
    ".mp4 .m4v .mov .3gp .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .flv .wmv .h264 .h265 .hevc .y4m".split()
)
# FFmpeg goes by content, and some of its other formats are playlists that would open further files or URLs.
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,h264,hevc,yuv4mpegpipe"
_TICK = Fraction(1, 90_000)  # MPEG's clock, which the usual frame rates divide
# swscale's BILINEAR, ACCURATE_RND and FULL_CHR_H_INT. By default it truncates, and darkens by a level or two.
_EXACT = 0x2 | 0x40000 | 0x2000
# By the matrix's number in ITU-T H.273. An untagged video (2) is BT.601, as FFmpeg and OpenCV take it.
_MATRICES = {1: "-709", 2: "", 5: "", 6: ""}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _upright(pixels: Pixels, matrix: bytes) -> Pixels:
    """Phones store frames as the sensor lay, with a matrix that shows pixel (x, y) at (ax + cy, bx + dy)."""
    (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


@dataclass(frozen=True)
class VideoFrame:
    """`number` counts from 0, `time` is in seconds since the first frame, and `width` is in square pixels."""

    number: int
    time: float
    width: int
    decoded: "av.VideoFrame"

    def rgb(self) -> Pixels:
        """As a player shows it: upright, and by the frame's own colour matrix and range."""
        pixels = self.decoded.reformat(self.width, format="rgb24", interpolation=_EXACT).to_ndarray()
        matrix = self.decoded.side_data.get("DISPLAYMATRIX")
        return pixels.view(np.uint8) if matrix is None else _upright(pixels.view(np.uint8), bytes(matrix))

    def buffer(self) -> tuple[Pixels, Layout]:
        """The same picture for `predict`. The usual video stays in YUV, since converting costs more than decoding."""
        frame = self.decoded
        as_stored = frame.width == self.width and frame.side_data.get("DISPLAYMATRIX") is None
        planar = frame.format.name in ("yuv420p", "yuvj420p") and frame.width % 2 == frame.height % 2 == 0
        if not (as_stored and planar and frame.colorspace in _MATRICES):
            return self.rgb(), "rgb"
        full = frame.color_range == 2 or frame.format.name == "yuvj420p"
        return frame.to_ndarray().view(np.uint8), cast(
            Layout, f"i420{_MATRICES[frame.colorspace]}{'-full' * full}"
        )


def _decode(container: "InputContainer") -> Generator[VideoFrame]:
    from av.video.reformatter import ColorTrc

    best = container.streams.best("video")  # and not a cover picture
    if best is None:
        raise InputError("it has no video stream")
    stream = next(found for found in container.streams.video if found.index == best.index)
    stream.thread_type = "AUTO"
    number, time, start, step = 0, 0.0, 0.0, 1 / float(stream.guessed_rate or 25)
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise InputError("it is damaged or cut short")
        for frame in packet.decode():
            width = round(frame.width * (stream.sample_aspect_ratio or 1))
            check_size(width, frame.height)
            if frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):
                raise InputError("it is HDR, and would look washed out to the model: convert it to SDR")
            time = time + step if frame.pts is None else frame.time  # a bare H.264 stream has no clock
            start = start if number else time
            yield VideoFrame(number, time - start, width, frame)
            number += 1


def read_video(path: Path) -> Generator[VideoFrame]:
    """The frames in the order in which they are shown. A damaged video raises `InputError` where it breaks."""
    import av
    from av.error import FFmpegError

    count, options = 0, {"format_whitelist": _DEMUXERS}
    try:
        # Without the prefix, FFmpeg would read a name with a colon as a URL.
        with av.open(f"file:{path}", "r", options=options, metadata_errors="replace") as container:
            for frame in _decode(container):
                yield frame
                count += 1
    except MemoryError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (FFmpegError, InputError) as error:
        cause = error if isinstance(error, InputError) else "it is damaged, or is not a video"
        raise InputError(f"cannot read {path}{f' after frame {count - 1}' * (count > 0)}: {cause}") from error
    if not count:
        raise InputError(f"cannot read {path}: it holds no frames")


@contextmanager
def video_writer(path: Path) -> Generator[Callable[[float, Pixels], None]]:
    """Yield a function that adds a frame at a time in seconds. The file is H.264 in MP4, of the first frame's size."""
    import av
    from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

    with av.open(f"file:{path}", "w", "mp4") as container:
        stream = container.add_stream("libx264", options={"preset": "veryfast", "crf": "20"})
        codec, converter, last = stream.codec_context, VideoReformatter(), -1
        codec.time_base = _TICK
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG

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
