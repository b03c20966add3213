"""One picture gives one answer, however it was saved, and bad input is refused with its cause."""

import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from helpers import damaged, encoded, ends
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from semint.runtime import InputError
from semint.runtime.bundle.manifest import Preprocessing
from semint.runtime.inputs.images import read_image
from semint.runtime.inputs.preprocess import prepare

RULES = Preprocessing(width=128, height=128, mask=True)


def turned(image, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(
        image.transpose(Image.Transpose.ROTATE_90),
        kind,
        exif=exif,
        **({"quality": 95} if kind == "JPEG" else {}),
    )


def sixteen_bit_png(image):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    rows = b"".join(
        b"\0" + (row.astype(np.uint16) * 257).astype(">u2").tobytes() for row in np.asarray(image)
    )
    header = struct.pack(">IIBBBBB", *image.size, 16, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def read_only(image):
    array = np.array(image)
    array.flags.writeable = False
    return array


def letterboxed(image, width, height):
    sheet = Image.new("RGB", (width, height), "magenta")
    side = min(width, height)
    sheet.paste(
        image.resize((side, side), Image.Resampling.LANCZOS), ((width - side) // 2, (height - side) // 2)
    )
    return sheet


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
LOSSLESS = {
    "PIL": lambda image: image,
    "PNG": lambda image: encoded(image, "PNG"),
    "BMP": lambda image: encoded(image, "BMP"),
    "PPM": lambda image: encoded(image, "PPM"),
    "TIFF": lambda image: encoded(image, "TIFF", compression="tiff_lzw"),
    "WebP": lambda image: encoded(image, "WEBP", lossless=True),
    "RGBA": lambda image: encoded(image.convert("RGBA"), "PNG"),
    "CMYK": lambda image: encoded(image.convert("CMYK"), "TIFF"),
    "ICC": lambda image: encoded(image, "PNG", icc_profile=SRGB),
    "16-bit": sixteen_bit_png,
    "EXIF PNG": lambda image: turned(image, "PNG"),
    "EXIF TIFF": lambda image: turned(image, "TIFF"),
    "tripled": lambda image: image.resize((384, 384), Image.Resampling.NEAREST),
    "wider": lambda image: letterboxed(image, 228, 128),
    "Fortran order": lambda image: np.asfortranarray(image),
    "strided": lambda image: np.asarray(image).repeat(2, 1)[:, ::2],
    "read-only": read_only,
    "RGBX array": lambda image: np.pad(image, ((0, 0), (0, 0), (0, 1))),
}
LOSSY = {
    "JPEG": lambda image: encoded(image, "JPEG", quality=90),
    "progressive": lambda image: encoded(image, "JPEG", quality=90, progressive=True),
    "CMYK JPEG": lambda image: encoded(image.convert("CMYK"), "JPEG", quality=90),
    "EXIF JPEG": lambda image: turned(image, "JPEG"),
    "WebP": lambda image: encoded(image, "WEBP", quality=90),
    "palette": lambda image: encoded(image.quantize(method=Image.Quantize.MAXCOVERAGE), "PNG"),
    "200 px": lambda image: image.resize((200, 200)),
    "portrait": lambda image: letterboxed(image, 333, 500),
    "1080p": lambda image: letterboxed(image, 1920, 1080),
    "12 MP JPEG": lambda image: encoded(letterboxed(image, 4032, 3024), "JPEG"),
}


@pytest.mark.parametrize("way", LOSSLESS)
def test_lossless_forms_give_the_same_result(model, scenes, way):
    saved = LOSSLESS[way](Image.fromarray(scenes[0].pixels))
    np.testing.assert_array_equal(ends(model.predict(saved)), ends(model.predict(scenes[0].pixels)))


@pytest.mark.parametrize("way", LOSSY)
def test_lossy_forms_give_nearly_the_same_result(model, scenes, way):
    for scene in scenes[:3]:
        result = model.predict(LOSSY[way](Image.fromarray(scene.pixels)))
        assert result.in_domain
        moved = np.abs(ends(result) - ends(model.predict(scene.pixels)))
        assert np.all(moved < [0.1 * factor.range for factor in model.factors])


def test_grey_forms_agree(scenes):
    grey = Image.fromarray(scenes[0].pixels).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    forms = (np.asarray(grey), np.asarray(grey)[..., None], grey.convert("LA"), grey.convert("P"))
    for form in (*forms, *(encoded(deep, kind) for kind in ("PNG", "TIFF", "PPM"))):
        np.testing.assert_array_equal(prepare(RULES, form), prepare(RULES, grey.convert("RGB")))


def test_paths_layouts_and_regions(scenes, tmp_path):
    pixels, frame = scenes[0].pixels, scenes[0].frame
    Image.fromarray(pixels).save(tmp_path / "Ünïcode .PNG")
    padded = np.pad(pixels, ((5, 40), (9, 2), (0, 0)))
    for found in (
        prepare(RULES, tmp_path / "Ünïcode .PNG"),
        prepare(RULES, pixels[..., ::-1].copy(), layout="bgr"),
        prepare(RULES, np.pad(pixels[..., ::-1], ((0, 0), (0, 0), (0, 1))), layout="bgra"),
        prepare(RULES, padded, region=(9, 5, 128, 128)),
    ):
        np.testing.assert_array_equal(found, frame)


def test_masks_in_every_form_agree_and_hide_what_is_under_them(scenes):
    pixels = scenes[0].pixels.repeat(3, 0).repeat(3, 1)[:300, :300]
    mask = np.zeros((300, 300), bool)
    mask[101:203, 50:177] = True
    expected = prepare(RULES, pixels, mask)
    assert expected[60, 50].tolist() == [0, 0, 0, 255]
    white = Image.fromarray(mask)
    for form in (
        mask.astype(np.uint8),
        mask * np.uint8(255),
        mask.astype(float),
        mask.astype(int),
        white,
        encoded(white.convert("RGB"), "PNG"),
    ):
        np.testing.assert_array_equal(prepare(RULES, pixels, form), expected)
    np.testing.assert_array_equal(
        prepare(RULES, np.where(mask[..., None], 255 - pixels, pixels), mask), expected
    )
    transparent = Image.fromarray(np.dstack([pixels, ~mask * np.uint8(255)]))
    np.testing.assert_array_equal(prepare(RULES, encoded(transparent, "PNG")), expected)
    with pytest.raises(InputError, match="without masks"):
        prepare(Preprocessing(width=128, height=128, mask=False), pixels, mask)


BLACK = np.zeros((40, 40, 3), np.uint8)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8))


@pytest.mark.parametrize(
    ("image", "options", "cause"),
    [
        (BLACK.astype(np.float32), {}, "float32"),
        (np.full((8, 8, 3), np.nan), {}, "float64"),
        (BLACK.transpose(2, 0, 1), {}, "channels first"),
        (BLACK[None], {}, "one image"),
        (BLACK[:0], {}, "empty"),
        (np.broadcast_to(np.uint8(0), (10_000, 10_000, 3)), {}, "over the limit"),
        (encoded(Image.new("1", (9000, 9000)), "PNG"), {}, "over the limit"),
        (Image.new("F", (8, 8)), {}, "floats"),
        (b"", {}, "damaged"),
        (encoded(NOISE, "PNG")[:-200], {}, "damaged"),
        (encoded(NOISE, "JPEG")[:-100], {}, "damaged"),
        (encoded(NOISE, "EPS"), {}, "none of"),
        ("missing.png", {}, "missing.png: No such file"),
        ([[0]], {}, "list"),
        (None, {}, "NoneType"),
        (BLACK, {"mask": np.zeros((4, 4), bool)}, "the mask is 4x4"),
        (BLACK, {"mask": np.full((40, 40), 0.5)}, "other than 0 and 1"),
        (BLACK, {"mask": np.full((40, 40), 7, np.uint8)}, "make missing pixels white"),
        (BLACK, {"region": (40, 0, 20, 20)}, "no part inside"),
        (BLACK, {"region": (0.5, 0, 2)}, "four numbers"),
        (BLACK, {"layout": "yuv"}, "unknown layout"),
        (BLACK, {"layout": "nv12"}, "NV12"),
        (NOISE, {"layout": "bgr"}, "describes an array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(model, image, options, cause):
    with pytest.raises(InputError, match=cause):
        model.predict(image, **options)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(
        [encoded(NOISE, kind) for kind in ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")]
    ).flatmap(damaged)
)
def test_fuzz_images(data):
    with suppress(InputError):
        pixels, _ = read_image(data, 128)
        assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)
