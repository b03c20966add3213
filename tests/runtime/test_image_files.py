"""Masks, metadata and formats as other programs write them."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
from helpers import encoded, python
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from semint.runtime import InputError
from semint.runtime.inputs.images import find_images, read_image, read_mask

MASK = np.zeros((24, 40), bool)
MASK[5:14, 3:21] = True
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 5, 3), np.uint8)).resize((40, 24))
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(200)


def grey(dtype, white, kind):
    return encoded(Image.fromarray((MASK * white).astype(dtype)), kind)


def layer(inside, outside):
    return np.where(MASK[..., None], inside, outside).astype(np.uint8)


def png(array, **options):
    return encoded(Image.fromarray(array), "PNG", **options)


def deep_colour_png(white):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + (row.repeat(3) * white).astype(">u2").tobytes() for row in MASK)
    header = struct.pack(">IIBBBBB", 40, 24, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"])
    )


MASKS = {
    **{
        f"{np.dtype(dtype)} {kind} of {white}": grey(dtype, white, kind)
        for dtype, kind in [
            (np.uint16, "PNG"),
            (np.uint16, "TIFF"),
            (np.uint16, "PPM"),
            (np.int32, "TIFF"),
            (np.float32, "TIFF"),
        ]
        for white in (1, 255, 65535)
    },
    "16-bit PIL image": Image.fromarray(MASK.astype(np.uint16)),
    "16-bit colour": deep_colour_png(65535),
    "colour profile": png(
        layer([1] * 3, [0] * 3),
        icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
    ),
    "alpha on black": png(layer([0, 0, 0, 255], [0] * 4)),
    "alpha of 1": png(layer([0, 0, 0, 1], [0] * 4)),
    "alpha on white": png(layer([255] * 4, [255, 255, 255, 0])),
    "grey and alpha": png(layer([0, 255], [0, 0])),
    "alpha in an array": layer([0, 0, 0, 255], [0] * 4),
    "translucent dark brush": png(layer([0, 0, 90, 100], [0] * 4)),
    "white on opaque black": png(layer([255] * 4, [0, 0, 0, 255])),
    "padded array": layer([255, 255, 255, 0], [0] * 4),
    "black keyed out": png(MASK * np.uint8(255), transparency=0),
}


@pytest.mark.parametrize("form", MASKS)
def test_a_mask_file_is_the_same_as_its_array(form):
    np.testing.assert_array_equal(read_mask(MASKS[form]), MASK)


@pytest.mark.parametrize("colour", [(0, 0, 0, 0), (255, 255, 255, 0), (0, 0, 0, 255)])
def test_an_empty_layer_hides_nothing(colour):
    assert not read_mask(Image.new("RGBA", (4, 4), colour)).any()


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (grey(np.uint16, 4095, "PNG"), "brightest value is 4095"),
        (grey(np.float32, 0.5, "TIFF"), "fractional"),
        (grey(np.float32, np.nan, "TIFF"), "fractional"),
        (grey(np.int32, -1, "TIFF"), "negative"),
        (deep_colour_png(1), "save it as greyscale"),
        (png(layer([255, 255, 255, 0], [0, 0, 0, 255])), "either could be"),
        (png(np.dstack([PICTURE, ~MASK * np.uint8(255)])), "give it as the image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_mask_is_refused(mask, cause):
    with pytest.raises(InputError, match=cause):
        read_mask(mask)


def exif(*tags):
    """Each tag is (number, type, count, up to four bytes)."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_every_orientation_agrees_with_pillow(kind):
    for orientation in range(1, 9):
        tags = Image.Exif()
        tags[274] = orientation
        data = encoded(PICTURE, kind, exif=tags)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert expected.size == ((24, 40) if orientation > 4 else (40, 24))
        opened = Image.open(io.BytesIO(data))
        for source in (data, opened, opened):  # reading must not turn the caller's image
            np.testing.assert_array_equal(read_image(source)[0], expected)


TURNED = (274, 3, 1, b"\6")


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "tags",
    [
        [TURNED, (282, 2, 3, b"72")],  # a resolution as text
        [(271, 11, 1, b"\0\0\x80?"), TURNED],  # the maker as a float
        [TURNED, (34665, 4, 1, b"\xff\xff\xff\x7f")],  # a directory past the end
        [(274, 4, 1, b"\6")],
        [(274, 2, 2, b"6")],
        [(274, 1, 1, b"\6")],
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_mistyped_exif_is_read_upright(tags, kind):
    stored = read_image(encoded(PICTURE, kind))[0]
    np.testing.assert_array_equal(
        read_image(encoded(PICTURE, kind, exif=exif(*tags)))[0], np.rot90(stored, -1)
    )


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from([b"", b"II*\0", b"MM\0*\0\0\0\x08"]),
    st.binary(max_size=40),
    st.sampled_from(["PNG", "JPEG"]),
)
def test_junk_exif_is_ignored(start, junk, kind):
    pixels, _ = read_image(encoded(PICTURE, kind, exif=b"Exif\0\0" + start + junk))
    np.testing.assert_array_equal(pixels, read_image(encoded(PICTURE, kind))[0])


def test_no_picture_in_a_folder_is_passed_over(tmp_path):
    PICTURE.save(tmp_path / "a.avif", quality=95, subsampling="4:4:4")
    PICTURE.save(tmp_path / "c.jpg")
    for name in ("b.HEIC", "c.heic", "d.jxl", "notes.txt"):
        (tmp_path / name).write_bytes(HEIC if "heic" in name.lower() else b"other")
    avif, heic, _, jxl = found = find_images([tmp_path])
    assert [path.name for path in found] == ["a.avif", "b.HEIC", "c.jpg", "d.jxl"]
    assert np.abs(read_image(avif)[0] - np.asarray(PICTURE, int)).mean() < 2
    with pytest.raises(InputError, match=r"b\.HEIC: it is HEIC"):
        read_image(heic)
    with pytest.raises(InputError, match="none of PNG"):
        read_image(jxl)


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory through /proc")
def test_running_out_of_memory_is_named(tmp_path):
    Image.new("1", (8000, 8000)).save(tmp_path / "large.png")
    code = """
        import resource, sys
        from semint.runtime.inputs.images import read_image
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (48 << 20),) * 2)
        read_image(sys.argv[1])
    """
    last = python(code, tmp_path / "large.png", check=False).stderr.splitlines()[-1]
    assert "large.png: this machine ran out of memory" in last
