import io
import subprocess
import sys
import textwrap

import numpy as np
from hypothesis import strategies as st

from semint.runtime.guarantee.intervals import TOLERANCE


def python(code, *arguments, check=True, timeout=60, **options):
    """Run code in a new process."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def ends(result):
    return np.stack([result.lower, result.point, result.upper])


# How far one engine's ends may be from another's, in interval widths. fp32 keeps to the padding of served ends,
# and the others to the limits of `semint verify`.
WIDTHS_APART = {"fp32": TOLERANCE, "fp16": 0.05, "bf16": 0.1, "int8": 0.25}


def assert_alike(found, expected, precision="fp32", points_only=False):
    """Two lists of results for the same frames agree as closely as `precision` promises.

    Use `points_only` for two calibrations, which have different lambdas.
    """
    first = np.array(list(map(ends, found)))
    second = np.array(list(map(ends, expected)))
    assert first.shape == second.shape
    widths = (second[:, 2] - second[:, 0]).mean(0)
    moved = np.abs(first - second)[:, 1] if points_only else np.abs(first - second)
    assert np.all(moved <= WIDTHS_APART[precision] * widths), np.max(moved / widths)


def assert_resized_alike(model, results, shown, frames):
    """For a GPU's resize, whose promise is about pixels: they are within a grey level of the host's `frames`.

    `shown` are the `results` again with an empty mask, which brings back the pixels that the encoder read.
    """
    read = np.array([result.frame for result in shown])
    assert np.abs(read.astype(int) - frames).max() <= 1
    assert_alike(results, [model.predict(frame[..., :3]) for frame in read], model.precision)


@st.composite
def damaged(draw, data):
    """`data` with bytes changed, removed or added, mostly near the start, and sometimes cut short."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        place = draw(st.integers(0, min(len(data), 400)) | st.integers(0, len(data)))
        piece = draw(st.binary(max_size=4))
        data[place : place + draw(st.just(len(piece)) | st.integers(0, 8))] = piece
    return bytes(data[: draw(st.none() | st.none() | st.integers(0, len(data)))])
