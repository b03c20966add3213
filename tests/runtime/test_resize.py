"""The compiled resize against plain NumPy, every layout against OpenCV, and the fit of a region."""

import ctypes
import mmap
import platform
import sys
from contextlib import closing
from functools import cache
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import binding

from semint.runtime import InputError
from semint.runtime.bundle.manifest import Preprocessing
from semint.runtime.inputs.frames import fit_box
from semint.runtime.inputs.layouts import LAYOUTS, buffer_shape
from semint.runtime.inputs.preprocess import prepare, prepare_regions
from semint.runtime.inputs.resize import Samples, compiled, resample, resize, taps, weights
from semint.runtime.worker import Worker

SQUARE = Preprocessing(width=32, height=32, mask=True)
WIDE = Preprocessing(width=48, height=24, mask=False)
STRETCH = Preprocessing(width=48, height=24, mask=True, fit="stretch")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def plain(pixels, size):
    """The definition, before rounding."""
    values = pixels.astype(np.float32)
    for outputs in size:
        axis = taps(len(values), outputs)
        sums = sum(values[axis.start + i :: axis.block][: axis.blocks] for i in range(axis.block))
        first, second = axis.shares[..., None, None]
        values = (sums[axis.before] * first + sums[axis.after] * second).swapaxes(0, 1)
    return values


sides = st.integers(1, 20) | st.integers(1, 600)
VIEWS = {
    "compact": lambda pixels: pixels,
    "padded": lambda pixels: np.pad(pixels, ((1, 1), (2, 3), (0, 0)))[1:-1, 2:-3],
    "upside down": lambda pixels: pixels[::-1].copy()[::-1],
    "mirrored": lambda pixels: pixels[:, ::-1].copy()[:, ::-1],
    "channels reversed": lambda pixels: pixels[..., ::-1].copy()[..., ::-1],
    "a channel dropped": lambda pixels: np.pad(pixels, ((0, 0), (0, 0), (0, 1)))[..., :-1],
    "planar": lambda pixels: pixels.transpose(2, 0, 1).copy().transpose(1, 2, 0),
}
views = st.sampled_from(list(VIEWS.values()))


@given(sides, sides, st.integers(1, 4), st.tuples(st.integers(1, 70), st.integers(1, 70)), views)
def test_resize_is_its_definition_to_the_bit(height, width, channels, size, view):
    pixels = noise(height, width, channels, seed=height)
    np.testing.assert_array_equal(resize(view(pixels), size), np.rint(plain(pixels, size)))
    matrices = weights(height, size[0]) @ pixels[..., 0] @ weights(width, size[1]).T
    np.testing.assert_allclose(plain(pixels, size)[..., 0], matrices, atol=0.01)


@pytest.mark.parametrize("rows", [257, 258, 3000])
def test_a_tall_white_block_does_not_overflow(rows):
    assert np.all(resize(np.full((rows, 40, 3), 255, np.uint8), (1, 3)) == 255)


@pytest.mark.parametrize("size", [(128, 128), (61, 99), (5, 3)])
@pytest.mark.parametrize("layout", ["bgr", "nv12"])
def test_two_threads_make_the_frames_that_one_does(layout, size):
    rules = Preprocessing(width=size[1], height=size[0], mask=False, fit="stretch")
    image = noise(*buffer_shape(layout, 1400, 900))
    regions = prepare_regions(rules, image, [None, (1390, 890, 10, 10), (300, 10, 700, 801)], layout=layout)
    alone = regions.frames(0, 3)
    # Whichever thread starts first, and however far it gets before the other starts.
    helper_first = SimpleNamespace(both=lambda here, there: (there(), here()))
    with closing(Worker()) as worker:
        for sharing in (helper_first, *[worker] * 20):
            np.testing.assert_array_equal(regions.frames(0, 3, sharing), alone)
            np.testing.assert_array_equal(prepare(rules, image, layout=layout, worker=sharing), alone[0])


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
@given(sides, sides, st.integers(1, 4), st.tuples(st.integers(1, 70), st.integers(1, 70)), st.booleans())
def test_the_kernel_reads_nothing_outside_its_picture(height, width, channels, size, at_end):
    """A read of the page before or after the picture would end the process."""
    count = height * width * channels
    memory = np.frombuffer(mmap.mmap(-1, (count // mmap.PAGESIZE + 3) * mmap.PAGESIZE), np.uint8)
    for page in (memory, memory[-mmap.PAGESIZE :]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), mmap.PAGESIZE, 0) == 0
    inside = memory[mmap.PAGESIZE : -mmap.PAGESIZE]
    pixels = (inside[-count:] if at_end else inside[:count]).reshape(height, width, channels)
    pixels[...] = 7
    corner = slice(height - 1, height), slice(width - 1, width)
    whole = slice(0, height), slice(0, width)
    assert np.all(resample([Samples(pixels)], [corner, whole], size, tuple(range(channels))) == 7)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_the_narrowest_instruction_set_gives_the_same_bits(monkeypatch):
    images = {layout: noise(*buffer_shape(layout, 700, 422)) for layout in ("bgr", "nv12", "yuyv")}
    expected = [prepare(STRETCH, image, layout=layout) for layout, image in images.items()]
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "x86-64")
    monkeypatch.setattr(binding, "get_host_cpu_features", binding.FeatureMap)
    monkeypatch.setattr("semint.runtime.inputs.resize.compiled", cache(compiled.__wrapped__))
    np.testing.assert_array_equal(
        [prepare(STRETCH, image, layout=layout) for layout, image in images.items()], expected
    )


def test_the_definition_is_area_averaging_and_then_bilinear():
    pixels = noise(1080, 1080, 3)
    pooled = pixels.reshape(135, 8, 135, 8, 3).mean((1, 3))
    np.testing.assert_allclose(plain(pixels, (128, 128)), cv2.resize(pooled, (128, 128)), atol=0.01)


@given(
    st.sampled_from([(24, 48), (7, 300), (100, 131)]),
    st.sampled_from(["rgb", "bgr", "rgba", "bgra"]),
    views,
    st.booleans(),
)
def test_every_rgb_buffer_gives_the_same_frame(shape, layout, view, mask):
    pixels = noise(*shape, 3)
    stored = pixels[..., ::-1] if layout.startswith("bgr") else pixels
    stored = np.dstack([stored, noise(*shape)]) if len(layout) == 4 else stored.copy()
    frame = prepare(STRETCH.model_copy(update={"mask": mask}), view(stored), layout=layout)
    np.testing.assert_array_equal(frame[..., :3], np.rint(plain(pixels, (24, 48))))
    assert frame.shape[2] == 3 + mask and not frame[..., 3:].any()
    assert not np.shares_memory(frame, stored)


def yuv_buffer(family, y, u, v):
    """From full-size planes whose chroma is constant over each 2 x 2 pixels."""
    if family in ("yuyv", "uyvy"):
        chroma = np.dstack([u[:, ::2], v[:, ::2]]).reshape(y.shape)
        return np.dstack([y, chroma] if family == "yuyv" else [chroma, y])
    u, v = u[::2, ::2], v[::2, ::2]
    chroma = {"nv12": np.dstack([u, v]), "nv21": np.dstack([v, u]), "i420": np.stack([u, v])}[family]
    return np.concatenate([y, chroma.reshape(-1, y.shape[1])])


@pytest.mark.parametrize("family", ["nv12", "nv21", "i420", "yuyv", "uyvy"])
def test_yuv_families_agree_with_opencv(family):
    y = noise(120, 200) // 3 + 80  # within the gamut, since OpenCV clips before the resize
    u, v = (noise(60, 100, seed=seed).repeat(2, 0).repeat(2, 1) // 4 + 96 for seed in (1, 2))
    buffer = yuv_buffer(family, y, u, v)
    rgb = cv2.cvtColor(buffer, getattr(cv2, f"COLOR_YUV2RGB_{family.upper()}"))
    padded = np.pad(buffer, [(0, 0), (0, 8), (0, 0)][: buffer.ndim])[:, :200]
    for rules, region in ((SQUARE, (10, 20, 64, 64)), (STRETCH, (4, 2, 192, 96))):
        frame = prepare(rules, buffer, layout=family, region=region)
        assert np.abs(frame.astype(int) - prepare(rules, rgb, region=region)).max() <= 1
        for same in (buffer if family == "i420" else padded, buffer.reshape(len(buffer), -1)):
            np.testing.assert_array_equal(prepare(rules, same, layout=family, region=region), frame)


def test_a_padded_i420_buffer_is_read_whole_with_a_region():
    y, u, v = (noise(40, 128, seed=seed) for seed in range(3))
    padded = yuv_buffer("i420", y, u, v)
    with pytest.raises(InputError, match=r"region=\(0, 0, width, height\)"):
        prepare(STRETCH, padded[:, :100], layout="i420")
    compact = yuv_buffer("i420", y[:, :100], u[:, :100], v[:, :100])
    np.testing.assert_array_equal(
        prepare(STRETCH, padded, layout="i420", region=(0, 0, 100, 40)),
        prepare(STRETCH, compact, layout="i420"),
    )


# Red and green, from the equations of BT.601 and BT.709.
PRIMARIES = {
    "": ((81, 90, 240), (145, 54, 34)),
    "-709": ((63, 102, 240), (173, 42, 26)),
    "-full": ((76, 85, 255), (150, 44, 21)),
    "-709-full": ((54, 99, 255), (182, 30, 12)),
}


@pytest.mark.parametrize("layout", LAYOUTS[4:])
def test_each_standard_has_its_primaries(layout):
    for yuv, rgb in zip(PRIMARIES[layout[4:]], ((255, 0, 0, 0), (0, 255, 0, 0)), strict=True):
        buffer = yuv_buffer(layout[:4], *(np.full((6, 12), value, np.uint8) for value in yuv))
        assert np.abs(prepare(SQUARE, buffer, layout=layout).astype(int) - rgb).max() <= 1


@pytest.mark.parametrize(
    ("rules", "region", "expected"),
    [
        (SQUARE, None, (50, 0, 100, 100)),
        (WIDE, None, (0, 0, 200, 100)),
        (WIDE, (10, 10, 40, 60), (10, 30, 40, 20)),
        (STRETCH, (10.4, 9.6, 40.2, 60), (10, 10, 41, 60)),
        (STRETCH, (-30, 80.0, 50, 1e9), (0, 80, 20, 20)),
        (SQUARE, np.array([-30, 60, 50, 50], np.float32), (0, 70, 20, 20)),
        (STRETCH, (199.9, 5, 0.01, 0.01), (199, 5, 1, 1)),
    ],
)
def test_a_region_is_rounded_cut_to_the_frame_and_fitted(rules, region, expected):
    rows, columns = fit_box(rules, 100, 200, region)
    assert (columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start) == expected


@given(st.tuples(*[st.floats(-50, 150) | st.floats()] * 4), st.sampled_from([SQUARE, WIDE, STRETCH]))
def test_any_region_is_refused_or_lies_inside_the_frame(region, rules):
    try:
        box = fit_box(rules, 60, 100, region, (2, 2))
    except InputError:
        left, top, width, height = region
        assert not (0 <= left < 100 and 0 <= top < 60 and 0 < width < 1e300 and 0 < height < 1e300)
    else:
        for part, limit in zip(box, (60, 100), strict=True):
            assert 0 <= part.start < part.stop <= limit and part.start % 2 == part.stop % 2 == 0


def test_regions_share_a_mask_and_each_missing_pixel_reaches_its_outputs():
    pixels, mask = noise(90, 300, 3), noise(90, 300, seed=1) < 3
    regions = [None, (3, 5, 200, 70), (250, 0, 30, 11)]
    for region, frame in zip(regions, prepare_regions(STRETCH, pixels, regions, mask), strict=True):
        box = fit_box(STRETCH, 90, 300, region)
        missing = plain(mask[box][..., None], (24, 48)) > 0
        expected = np.dstack([np.rint(plain(pixels[box], (24, 48))) * ~missing, missing * 255])
        np.testing.assert_array_equal(frame, expected)
