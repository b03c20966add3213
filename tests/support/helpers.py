import io
import subprocess
import sys
import textwrap

import numpy as np
from hypothesis import strategies as st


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


def distance(model, first, second):
    """The largest move of any end, as a share of its factor's range."""
    return np.max(np.abs(ends(first) - ends(second)) / [factor.range for factor in model.factors])


@st.composite
def damaged(draw, data):
    """`data` with bytes changed, removed or added, mostly near the start, and sometimes cut short."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        place = draw(st.integers(0, min(len(data), 400)) | st.integers(0, len(data)))
        piece = draw(st.binary(max_size=4))
        data[place : place + draw(st.just(len(piece)) | st.integers(0, 8))] = piece
    return bytes(data[: draw(st.none() | st.none() | st.integers(0, len(data)))])
