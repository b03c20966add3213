"""Decode a video, and tell which frames are not as they were recorded. FFmpeg hides most damage by design."""

import os
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer
from av.error import InvalidDataError
from av.video.frame import PictureType
from av.video.stream import VideoStream

from ..errors import InputError

Marked = tuple[av.VideoFrame, bool]
"""A frame, and whether it is damaged."""

_TRANSPORT_PACKET_BYTES = (188, 192, 204)
_SEGMENT = 0x18538067  # the element that holds a Matroska file's content
_MOST_B_FRAMES = 16  # in a row, in H.264 and HEVC


def _ebml_number(file: BinaryIO) -> tuple[int, int] | None:
    """An element's ID or size, and its marker bit, whose place gives its length (RFC 8794, section 4)."""
    first = file.read(1)
    length = 9 - first[0].bit_length() if first else 1
    data = first + file.read(length - 1)
    return (int.from_bytes(data, "big"), 1 << 7 * length) if len(data) == length else None


def _matroska_is_cut(file: BinaryIO, end: int) -> bool:
    """Whether an element runs past the `end` of the file. A live recording leaves some sizes unknown."""
    while file.tell() < end:
        element = _ebml_number(file)
        stored = _ebml_number(file)
        if element is None or stored is None or stored[0] < stored[1]:
            return True
        size = stored[0] - stored[1]
        if size == stored[1] - 1:  # unknown: its children follow
            continue
        if element[0] == _SEGMENT or file.tell() + size > end:
            return file.tell() + size > end
        file.seek(size, os.SEEK_CUR)
    return False


def _is_cut(path: Path, demuxer: str, read_to: int) -> bool:
    """For the formats whose demuxers may just stop where the file does. The last packet ended at `read_to`."""
    if not path.is_file():  # a pipe cannot be read again
        return False
    end = path.stat().st_size
    if demuxer == "mpegts":
        return all(end % size for size in _TRANSPORT_PACKET_BYTES)
    if demuxer == "yuv4mpegpipe":
        return end - read_to > len(b"FRAME\n")
    with open(path, "rb") as file:
        if demuxer == "avi":  # "RIFF", then the size of the rest, which is all ones if it was never filled in
            return end - 8 < int.from_bytes(file.read(8)[4:], "little") < 0xFFFFFFFF
        if (
            demuxer == "flv"
        ):  # each tag is a type, the size of its data, 7 bytes, the data, and its whole size
            file.seek(end - 4)
            size = int.from_bytes(file.read(4), "big")
            file.seek(max(end - 4 - size, 0))
            return int.from_bytes(file.read(4)[1:], "big") != size - 11
        return demuxer.startswith("matroska") and _matroska_is_cut(file, end)


def _jpeg_frames(packet: "av.Packet[VideoStream]") -> list[Marked]:
    """Motion JPEG's decoder marks nothing. It either fails on damage, or passes over it in silence."""
    try:
        return [(frame, False) for frame in packet.decode()]
    except InvalidDataError:
        return [(frame, True) for frame in av.CodecContext.create("mjpeg", "r").decode(packet)]


def _decoded(path: Path, container: InputContainer, stream: VideoStream) -> Generator[Marked]:
    """Each frame as it is shown, marked if it is itself damaged or follows lost data."""
    demuxer = container.format.name
    jpeg = stream.codec_context.name == "mjpeg"
    if jpeg:
        stream.codec_context.options = {"err_detect": "explode"}
    stream.thread_type = "AUTO"
    gaps: set[int] = set()  # the packets that follow a break in a transport stream
    after_gaps: set[int | None] = set()  # their timestamps

    def marked(frames: Iterable[av.VideoFrame]) -> list[Marked]:
        found = [(frame, frame.is_corrupt or frame.pts in after_gaps) for frame in frames]
        after_gaps.difference_update(frame.pts for frame, _ in found)
        return found

    read_to = 0
    for index, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
        if packet.is_corrupt and demuxer != "mpegts":
            cut = True
            break
        if packet.is_corrupt:
            # The flag is on the frame before the break, and FFmpeg's parser moves it back by one more.
            gaps.add(index + 2)
        if index in gaps and not packet.is_keyframe:  # whole segments that were joined break at a key frame
            after_gaps.add(packet.pts)
        read_to = (packet.pos or 0) + packet.size
        yield from _jpeg_frames(packet) if jpeg else marked(packet.decode())
    else:
        cut = _is_cut(path, demuxer, read_to)
    last = marked(stream.decode(None))
    if not cut:
        yield from last
        return
    # Frames that belong before the very last ones may be missing, which would give those the wrong numbers.
    yield from last[: max(len(last) - stream.codec_context.reorder_depth, 0)]
    raise InputError("it is damaged or cut short")


def _groups(frames: Iterable[Marked]) -> Generator[list[Marked]]:
    """Each run of B-frames together with the frame that ends it, from which they are predicted."""
    group: list[Marked] = []
    for frame, corrupt in frames:
        group.append((frame, corrupt))
        if frame.pict_type != PictureType.B or len(group) > _MOST_B_FRAMES:
            yield group
            group = []
    yield group


def checked_frames(path: Path, container: InputContainer, stream: VideoStream) -> Generator[Marked]:
    """Damage spreads to every frame that is predicted from it, and so lasts until a good key frame."""
    damaged = False
    for group in _groups(_decoded(path, container, stream)):
        damaged |= any(corrupt for _, corrupt in group)
        for frame, corrupt in group:
            if frame.key_frame and not corrupt:
                damaged = False
            yield frame, damaged
