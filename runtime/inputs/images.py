"""Images and masks as users hand them over, to uint8 pixels."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import InputError
from .frames import Mask, Pixels

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 256 << 20
FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
SUFFIXES = frozenset(
    [".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".pnm"]
)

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


def _decode(file: BinaryIO, size: int | None) -> tuple[Pixels, Mask | None]:
    if file.seek(0, os.SEEK_END) > MAX_FILE_BYTES:
        raise InputError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MB")
    image = Image.open(file, formats=FORMATS)
    check_size(*image.size)
    if size is not None:
        _reduce_jpeg(image, size)
    ImageOps.exif_transpose(image, in_place=True)
    return _pixels(image)


def read_image(source: ImageLike, size: int | None = None) -> tuple[Pixels, Mask | None]:
    """sRGB pixels [H, W, 3], upright, and the fully transparent ones, which count as missing.

    Given the `size` that it will be resized to, a large JPEG may come back smaller.
    """
    if isinstance(source, np.ndarray):
        check_layout(source.shape, source.dtype)
        if source.ndim == 2 or source.shape[2] == 1:
            return np.repeat(source.reshape(*source.shape[:2], 1), 3, axis=2), None
        return source, None
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, Image.Image):
            check_size(*source.size)
            return _pixels(ImageOps.exif_transpose(source))
        if isinstance(source, bytes | bytearray | memoryview):
            return _decode(io.BytesIO(source), size)
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                return _decode(file, size)
        raise InputError(f"it is a {type(source).__name__}: give a path, bytes, a PIL image or a uint8 array")
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read {name}: it is damaged, or none of {', '.join(FORMATS)}") from error
    except (InputError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {name}: {error}") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged data
        cause = getattr(error, "strerror", None) or f"it is damaged ({error}). Save or copy it again"
        raise InputError(f"cannot read {name}: {cause}") from error


def read_mask(source: ImageLike) -> Mask:
    """[H, W], true where pixels are missing: white, true, or 1 in a mask of only 0 and 1."""
    if isinstance(source, np.ndarray) and source.dtype.kind in "bifu" and source.dtype != np.uint8:
        if source.dtype != np.bool_ and not np.isin(source, (0, 1)).all():
            raise InputError(f"the {source.dtype} mask has values other than 0 and 1: give a boolean array")
        source = source.astype(np.uint8)
    if isinstance(source, np.ndarray) and source.ndim == 2 and source.dtype == np.uint8:
        level = source
    else:
        pixels, transparent = read_image(source)
        level = np.maximum(np.maximum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])
        level = level if transparent is None else level * ~transparent
    peak = level.max(initial=0)
    if 1 < peak < 128:
        raise InputError(f"the mask's brightest value is {peak}: make missing pixels white, and others black")
    return level >= (128 if peak > 1 else 1)


def find_images(paths: Iterable[Path], recursive: bool = False) -> list[Path]:
    """Files as they are, and the images in folders by name. Hidden files are passed over."""
    found = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
            continue
        inside = path.rglob("*") if recursive else path.iterdir()
        images = [
            f
            for f in inside
            if f.suffix.lower() in SUFFIXES and not f.name.startswith(".") and not f.is_dir()
        ]
        if not images:
            raise InputError(f"{path} holds no images ({', '.join(FORMATS)})")
        found += sorted(images)
    return found
