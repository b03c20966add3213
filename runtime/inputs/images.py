"""Images and masks as users hand them over, to uint8 pixels."""

import io
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import InputError
from .frames import Mask, Pixels
from .masks import missing_from

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 256 << 20
FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .bmp .tif .tiff .webp .gif .ppm .pgm .pbm .pnm .avif".split()
)
_UNREAD_SUFFIXES = frozenset(
    ".heic .heif .hif .jxl .jp2 .tga .exr .dng .cr2 .cr3 .nef .arw .raf .orf .rw2".split()
)
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Read = TypeVar("Read")
ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | NDArray[Any]


def check_size(width: int, height: int) -> None:
    if width * height == 0:
        raise InputError(f"the image is empty ({width}x{height})")
    if width * height > MAX_PIXELS:
        raise InputError(
            f"the image is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels: scale it down"
        )


def check_layout(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Refuse arrays whose meaning would have to be guessed."""
    if dtype != np.uint8:
        raise InputError(f"the array is {dtype}, whose range is ambiguous: convert it to uint8, 0 to 255")
    if len(shape) == 3 and shape[0] in (1, 3, 4) and shape[2] > 4:
        raise InputError(f"the array {shape} has its channels first: transpose it to [H, W, 3]")
    if len(shape) != 2 and (len(shape) != 3 or shape[2] not in (1, 3, 4)):
        raise InputError(f"the array's shape is {shape}: give one image, [H, W, 3], [H, W, 4] or [H, W]")
    check_size(shape[1], shape[0])


def _reduce_jpeg(image: Image.Image, size: int) -> None:
    """Decode at a smaller scale where that moves no edge of the centre crop and leaves 2x to spare."""
    width, height = image.size
    for scale in (8, 4, 2):
        whole = width % scale == height % scale == (width - height) % (2 * scale) == 0
        if whole and min(width, height) >= 2 * size * scale:
            image.draft(None, (width // scale, height // scale))
            return


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    # Bytes 16 to 20 of an ICC profile name its colour space, which an editor may have left behind.
    if not profile or profile[16:20].strip() != (b"CMYK" if image.mode == "CMYK" else b"RGB"):
        return image if image.mode == "RGB" else image.convert("RGB")
    from PIL import ImageCms

    source = image if image.mode == "CMYK" else image.convert("RGB")
    converted = ImageCms.profileToProfile(
        source, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
    )
    assert converted is not None
    return converted


def _pixels(image: Image.Image) -> tuple[Pixels, Mask | None]:
    if image.mode == "F":
        raise InputError("its pixels are floats, whose range is ambiguous: save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        deep = np.asarray(image)
        if deep.min() < 0 or deep.max() > 0xFFFF:
            raise InputError("its pixels exceed 16 bits: save it with 8 or 16 bits")
        image = Image.fromarray(((deep.astype(np.uint32) + 128) // 257).astype(np.uint8))
    missing = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        missing = np.asarray(image.getchannel("A")) == 0
    return np.asarray(_to_srgb(image)), missing if missing is not None and missing.any() else None


def _upright(image: Image.Image) -> Image.Image:
    """Only the orientation is read. Pillow's own function rewrites every tag, and fails on a mistyped one."""
    image.load()  # which turns a TIFF by itself
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        transpose = _UPRIGHT.get(int(max(value) if isinstance(value, bytes | tuple) else value))
    except MemoryError:
        raise
    except Exception:  # junk in place of EXIF: viewers show the picture as it is stored
        transpose = None
    return image if transpose is None else image.transpose(transpose)


def _open(file: BinaryIO) -> Image.Image:
    start = file.read(12)
    if file.seek(0, os.SEEK_END) > MAX_FILE_BYTES:
        raise InputError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MB")
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError as error:
        if not start:
            raise InputError("it is empty, and so damaged. Save or copy it again") from error
        if start[4:].startswith(_HEIC_BRANDS):
            raise InputError("it is HEIC, which is not supported: convert it to JPEG or PNG") from error
        raise InputError(f"it is damaged, or none of {', '.join(FORMATS)}") from error


def _read(source: ImageLike, convert: Callable[[Image.Image], Read]) -> Read:
    """Run `convert` on the image, which may not be decoded yet, and name the cause of any failure."""

    def checked(image: Image.Image) -> Read:
        check_size(*image.size)
        return convert(image)

    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, Image.Image):
            return checked(source)
        if isinstance(source, bytes | bytearray | memoryview):
            return checked(_open(io.BytesIO(source)))
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                return checked(_open(file))
        raise InputError(f"it is a {type(source).__name__}: give a path, bytes, a PIL image or a uint8 array")
    except (InputError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {name}: {error}") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged data
        cause = getattr(error, "strerror", None) or f"it is damaged ({error}). Save or copy it again"
        if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
            cause = "this machine ran out of memory while decoding it. Free some, or scale the image down"
        raise InputError(f"cannot read {name}: {cause}") from error


def read_image(source: ImageLike, size: int | None = None) -> tuple[Pixels, Mask | None]:
    """sRGB pixels [H, W, 3], upright, and the fully transparent ones, which count as missing.

    Given the `size` that it will be resized to, a large JPEG may come back smaller.
    """
    if isinstance(source, np.ndarray):
        check_layout(source.shape, source.dtype)
        if source.ndim == 2 or source.shape[2] == 1:
            return np.repeat(source.reshape(*source.shape[:2], 1), 3, axis=2), None
        return source, None

    def convert(image: Image.Image) -> tuple[Pixels, Mask | None]:
        if size is not None and image is not source:  # the caller's own image keeps its size
            _reduce_jpeg(image, size)
        return _pixels(_upright(image))

    return _read(source, convert)


def _stored_mask(image: Image.Image) -> Mask:
    """From the values as stored: scaling to 8 bits, or a colour profile, would turn a 1 into a 0."""
    truncated = image.mode in ("RGB", "RGBA", "LA") and ";16" in str(getattr(image, "tile", ""))
    image = _upright(image)
    if image.mode != "F" and not image.mode.startswith("I"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    mask = missing_from(np.asarray(image))
    if truncated and not mask.any():
        raise InputError("it has 16-bit colour, in which a value of 1 cannot be read: save it as greyscale")
    return mask


def read_mask(source: ImageLike) -> Mask:
    """[H, W], true where pixels are missing: white, true, or 1 in a mask of only 0 and 1.

    In a mask of one colour on a transparent background, the opaque pixels are missing.
    """
    if not isinstance(source, np.ndarray):
        return _read(source, _stored_mask)
    if source.dtype == np.bool_ and source.ndim == 2:
        return source.view(np.uint8) != 0  # one quick pass, and a copy that the caller cannot change
    if source.dtype.kind in "bifu" and source.dtype != np.uint8:
        if source.dtype != np.bool_ and not np.isin(source, (0, 1)).all():
            raise InputError(f"the {source.dtype} mask has values other than 0 and 1: give a boolean array")
        source = source.astype(np.uint8)
    if source.ndim != 2 or source.dtype != np.uint8:
        check_layout(source.shape, source.dtype)
    return missing_from(source)


def find_images(paths: Iterable[Path], recursive: bool = False) -> list[Path]:
    """Files as they are, and the images in folders by name. Hidden files are passed over.

    A picture in a format that cannot be read is listed too, so that reading it reports it, unless a
    readable copy of the same name lies beside it.
    """
    found = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
            continue
        inside = path.rglob("*") if recursive else path.iterdir()
        visible = [f for f in inside if not f.name.startswith(".") and not f.is_dir()]
        images = [f for f in visible if f.suffix.lower() in SUFFIXES]
        copies = {f.with_suffix("") for f in images}
        images += [
            f for f in visible if f.suffix.lower() in _UNREAD_SUFFIXES and f.with_suffix("") not in copies
        ]
        if not images:
            raise InputError(f"{path} holds no images ({', '.join(FORMATS)})")
        found += sorted(images)
    return found
