"""How a bundle's promise holds when the camera changes. Needs the `video` extra and opencv-python-headless.

    python examples/camera_changes.py [BUNDLE] [SCENES]

Each change is made with Pillow, OpenCV or FFmpeg, and never with semint's own camera variation.
"""

import csv
import io
import sys
import tempfile
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image, ImageChops, ImageEnhance, ImageFilter, ImageOps

from semint.calibration import sample
from semint.runtime import load

rng = np.random.default_rng(0)
NEAREST = Image.Resampling.NEAREST
BOX = Image.Resampling.BOX


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return Image.open(file).convert("RGB")


def by_opencv(change):
    return lambda image: Image.fromarray(change(np.asarray(image)))


def warped(matrix):
    return by_opencv(
        lambda p: cv2.warpAffine(p, np.float32(matrix), p.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    )


def lower(pixels):
    return warped([[1, 0, 0], [0, 1, pixels]])


def square(image, colour):
    """16 px, anywhere in the lower middle of the picture, where the vehicle is."""
    image = image.convert("RGBA" if len(colour) == 4 else "RGB")
    left = rng.integers(32, 81)
    top = rng.integers(48, 89)
    image.paste(colour, (left, top, left + 16, top + 16))
    return image


def noisy(image, deviation):
    return Image.fromarray(
        np.rint(np.asarray(image) + rng.normal(0, deviation, (*image.size, 3))).clip(0, 255).astype(np.uint8)
    )


def coded(image, codec, options):
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream(codec, rate=30, options=options)
        stream.width, stream.height, stream.pix_fmt = *image.size, "yuv420p"
        container.mux(stream.encode(av.VideoFrame.from_image(image)) + stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as container:
        return next(container.decode(video=0)).to_image()


def wrong_matrix(pixels):
    """Encoded by BT.709, and decoded by BT.601."""
    luma = np.array([0.2126, 0.7152, 0.0722])
    matrix = [[*luma, 0], [*(np.eye(3)[0] - luma) / 1.5748, 128], [*(np.eye(3)[2] - luma) / 1.8556, 128]]
    return cv2.cvtColor(cv2.transform(pixels, np.array(matrix)), cv2.COLOR_YCrCb2RGB)


def barrel(pixels):
    camera = np.array([[160, 0, 63.5], [0, 160, 63.5], [0, 0, 1]])
    return cv2.undistort(pixels, camera, np.array([-0.15, 0, 0, 0]))


def rain(pixels):
    wet = pixels.copy()
    for x, y in rng.integers(0, 128, (25, 2)).tolist():
        cv2.line(wet, (x, y), (x + 3, y + 12), (220, 220, 230), 1, cv2.LINE_AA)
    return cv2.addWeighted(pixels, 0.5, wet, 0.5, 0)


def glare(pixels):
    sun = cv2.circle(np.zeros_like(pixels), rng.integers((0, 0), (128, 50)).tolist(), 14, (255, 240, 200), -1)
    return cv2.add(pixels, cv2.GaussianBlur(sun, (0, 0), 14))


def interlaced(pixels):
    combed = np.roll(pixels, 1, 1)
    combed[::2] = np.roll(pixels, -1, 1)[::2]
    return combed


def dead_pixels(pixels):
    chance = rng.random((*pixels.shape[:2], 1))
    return np.where(chance < 0.005, 0, np.where(chance > 0.995, 255, pixels)).astype(np.uint8)


def fringed(image):
    red, green, blue = image.split()
    return Image.merge("RGB", (ImageChops.offset(red, 1, 0), green, ImageChops.offset(blue, -1, 0)))


COVERED = {
    "None": lambda image: image,
    "1 px lower": lower(1),
    "4 px lower": lower(4),
    "Rolled by 2 degrees": lambda image: image.rotate(2, Image.Resampling.BILINEAR),
    "Black 16 px patch, no mask": lambda image: square(image, (0, 0, 0)),
    "Masked 16 px patch": lambda image: square(image, (0, 0, 0, 0)),
    "Exposure x 0.9": lambda image: ImageEnhance.Brightness(image).enhance(0.9),
    "Gamma 0.9": lambda image: image.point(lambda v: round(255 * (v / 255) ** 0.9)),
    "Limited range read as full": lambda image: image.point(lambda v: round(16 + v * 219 / 255)),
    "10% fog": lambda image: Image.blend(image, Image.new("RGB", image.size, (230, 230, 230)), 0.1),
    "Gaussian blur of 4 px": lambda image: image.filter(ImageFilter.GaussianBlur(4)),
    "9 px of motion": by_opencv(lambda pixels: cv2.blur(pixels, (9, 1))),
    "Resized to 64 px by nearest": lambda image: image.resize((64, 64), NEAREST),
    "`down8` enlarged by nearest": lambda image: image.resize((16, 16), BOX).resize(image.size, NEAREST),
    "Noise, then `down4`": lambda image: noisy(image, 25).resize((32, 32), BOX),
    "H.264 at QP 38": lambda image: coded(image, "libx264", {"qp": "38"}),
    "GIF": lambda image: saved(image, "GIF"),
    "BT.709 read as BT.601": by_opencv(wrong_matrix),
    "Median filter, 5 px": by_opencv(lambda pixels: cv2.medianBlur(pixels, 5)),
    "Lens distortion": by_opencv(barrel),
}
UNTRAINED = {
    "WebP at quality 30": lambda image: saved(image, "WEBP", quality=30),
    "Sun glare": by_opencv(glare),
    "Diagonal motion, 7 px": by_opencv(lambda pixels: cv2.filter2D(pixels, -1, np.eye(7) / 7)),
    "Bayer mosaic, demosaiced": by_opencv(
        lambda p: cv2.cvtColor(
            np.take_along_axis(p, np.tile([[0, 1], [1, 2]], (64, 64))[..., None], 2), cv2.COLOR_BayerRGGB2RGB
        )
    ),
    "Colour fringes, 1 px": fringed,
    "Dead pixels, 1%": by_opencv(dead_pixels),
    "Rain streaks": by_opencv(rain),
    "Interlacing, 2 px": by_opencv(interlaced),
    "Rolling shutter, 3 px": warped([[1, 3 / 128, -1.5], [0, 1, 0]]),
    "Histogram equalised": ImageOps.equalize,
}


def main(bundle="road", scenes="1000"):
    with tempfile.TemporaryDirectory() as folder, load(bundle) as model:
        sample(bundle, int(scenes), Path(folder, "clean"), seed=11, corruptions=["clean"], without=["all"])
        with Path(folder, "clean", "truth.csv").open() as file:
            rows = list(csv.DictReader(file))
        images = [Image.open(Path(folder, "clean", row["file"])).convert("RGB") for row in rows]
        truth = np.array([[float(row[name]) for name in model.names] for row in rows])
        ranges = [factor.span[1] - factor.span[0] for factor in model.factors]
        for title, changes in (("Change", COVERED), ("Not trained on", UNTRAINED)):
            print(f"\n| {title} | Flagged | Missed, in domain | Width |\n|---|---|---|---|")
            for name, change in changes.items():
                results = model.predict_batch(map(change, images))
                kept = np.array([result.in_domain for result in results])
                lower_ends, upper_ends = (
                    np.array([getattr(r, end) for r in results]) for end in ("lower", "upper")
                )
                missed = ((truth < lower_ends) | (truth > upper_ends))[kept]
                width = ((upper_ends - lower_ends) / ranges)[kept]
                scores = f"{missed.mean():.3f} | {width.mean():.1%}" if kept.any() else " | "
                print(f"| {name} | {1 - kept.mean():.1%} | {scores} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
