"""The bounds, the exact search, and what is refused."""

import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

from semint.calibration import Calibration, krcps, rcps, rows_needed, sample_quantiles
from semint.calibration.risk.bounds import hb_p_value, mean_certifies
from semint.runtime import CalibrationError


def problem(n, *shape, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    point, error = rng.normal(size=(2, n, *shape))
    return [
        array.astype(dtype)
        for array in (point + error, point, point - rng.random(point.shape), point + rng.random(point.shape))
    ]


def risk(calibration, truth, *quantiles):
    lower, upper = calibration.apply(*quantiles)
    return np.mean((truth < lower) | (truth > upper))


def test_hoeffding_bentkus_has_its_known_values():
    assert brentq(lambda level: hb_p_value(0, 100, level) - 0.1, 1e-6, 0.5) == pytest.approx(
        0.02276, abs=1e-5
    )
    assert rows_needed(0.1, 0.1, "hb") == 22


@pytest.mark.parametrize("bound", ["wsr", "hb", "hoeffding", "crc"])
@pytest.mark.parametrize(("alpha", "delta"), [(0.1, 0.1), (0.05, 0.01), (0.3, 0.2)])
@pytest.mark.parametrize(("control", "sequences"), [("average", False), ("factor", False), ("factor", True)])
def test_rows_needed_is_enough_and_no_fewer_are_accepted(bound, alpha, delta, control, sequences):
    n = rows_needed(alpha, delta, bound, control=control, factors=3, sequences=sequences)

    def run(n):
        arrays = problem(n, 3)
        return risk(
            rcps(
                *arrays,
                alpha,
                delta,
                bound=bound,
                control=control,
                sequences=np.arange(n) if sequences else None,
            ),
            *arrays,
        )

    assert run(n) < alpha / 2
    with pytest.raises(CalibrationError, match=f"need at least {n}"):
        run(n - 1)


@given(
    st.integers(0, 999),
    st.sampled_from(["hb", "hoeffding", "crc"]),
    st.sampled_from(["multiplicative", "additive"]),
    st.integers(1, 9),
)
def test_the_search_finds_the_least_lambda(seed, bound, scaling, width):
    arrays = problem(200, width, seed=seed)
    found = rcps(*arrays, bound=bound, scaling=scaling)
    assert mean_certifies(risk(found, *arrays), 200, 0.1, 0.1, bound)
    assert not mean_certifies(
        risk(replace(found, lam=found.lam - 1e-4 * (1 + abs(found.lam))), *arrays), 200, 0.1, 0.1, bound
    )


@given(
    st.integers(0, 999),
    st.integers(-8, 8),
    st.integers(0, 5),
    st.sampled_from(["multiplicative", "additive"]),
    st.sampled_from([np.float32, np.float64]),
)
def test_rounding_never_uncovers_what_was_counted(seed, scale, offset, scaling, dtype):
    """Every row is the same, so the whole risk hangs on the last bit."""
    truth, point, lower, upper = problem(1, 1, seed=seed)
    row = truth, point, lower - 0.05, upper + 0.05  # a side that rounds to no width would be refused
    arrays = [((array + 10**offset) * 10.0**scale).astype(dtype).repeat(60, 0) for array in row]
    for method in (rcps, krcps):
        assert risk(method(*arrays, scaling=scaling), *arrays) == 0


def test_shapes_types_and_repeatability():
    truth, *quantiles = problem(200, 5, 7)
    found = krcps(truth, *quantiles, k=4)
    assert found.lam.shape == found.groups.shape == (5, 7)
    assert len(np.unique(found.lam)) <= 4
    np.testing.assert_array_equal(found.lam, krcps(truth, *quantiles, k=4).lam)
    np.testing.assert_array_equal(found.lam, krcps(truth, *quantiles, k=4, seed=found.seed).lam)
    assert found.apply(*(q[0] for q in quantiles))[0].shape == (5, 7)
    flat = problem(200)
    assert isinstance(rcps(*(array.tolist() for array in flat)).lam, float)
    assert risk(krcps(*flat), *flat) < 0.1
    pixels = [(array * 20 + 128).astype(np.uint8) for array in problem(200, 4)]
    assert 0.03 < risk(rcps(*pixels, scaling="additive"), *pixels) < 0.1


def test_named_groups_share_a_lambda():
    lam = krcps(*problem(400, 4), groups=["a", "b", "a", "b"]).lam
    assert lam[0] == lam[2] != lam[1] == lam[3]


@pytest.mark.parametrize("scaling", ["multiplicative", "additive"])
def test_units_make_the_result_free_of_each_factors_scale(scaling):
    arrays, units = problem(400, 3), np.float32([1, 1024, 1 / 64])
    plain = krcps(*arrays, scaling=scaling, seed=1).lam
    scaled = krcps(*(array * units for array in arrays), scaling=scaling, units=units, seed=1).lam
    np.testing.assert_allclose(scaled, plain * (units if scaling == "additive" else 1), rtol=1e-4)


@pytest.mark.parametrize("method", [rcps, krcps])
def test_memory_maps_cost_under_twice_one_input(method, tmp_path):
    arrays = problem(2000, 2000)
    for i, array in enumerate(arrays):
        np.save(tmp_path / f"{i}.npy", array)
    tracemalloc.start()
    found = method(*(np.load(tmp_path / f"{i}.npy", mmap_mode="r") for i in range(4)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * arrays[0].nbytes
    np.testing.assert_array_equal(found.lam, method(*arrays).lam)


def with_value(value):
    arrays = problem(100, 3)
    arrays[2][57, 1] = value
    return arrays


@pytest.mark.parametrize("method", [rcps, krcps])
@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        (problem(10, 3), {}, "too few.*Add rows"),
        (problem(0, 3), {}, "too few"),
        (problem(100, 0), {}, "one shape"),
        (problem(100, 3), {"sequences": np.arange(100) // 20}, "sequences.* too few"),
        (problem(100, 3), {"strata": ["rare"] * 5 + ["usual"] * 95}, "of 'rare'"),
        (problem(100, 3), {"sequences": [1, 2]}, "one label each"),
        (with_value(np.nan), {}, "lower has NaN or infinity in row 57"),
        (with_value(-np.inf), {}, "row 57"),
        ([*problem(100, 3)[:3], np.zeros((100, 1))], {}, r"upper \(100, 1\)"),
        ([["a"]] * 4, {}, "real numbers"),
        ([[[1], [1, 2]]] * 4, {}, "rectangular"),
        (problem(100, 3), {"alpha": 10}, "between 0 and 1"),
        (problem(100, 3), {"delta": 0}, "between 0 and 1"),
        (problem(100, 3), {"alpha": float("nan")}, "between 0 and 1"),
        (problem(100, 3), {"bound": "clt"}, "unknown bound"),
        (problem(100, 3), {"scaling": "log"}, "unknown scaling"),
        (problem(100, 3), {"alpha": [0.1, 0.2, 0.3]}, 'control="factor"'),
        (problem(100, 3), {"alpha": [0.1, 0.1]}, "one for each coordinate"),
        (problem(100, 3), {"alpha": [0.1, 0.1, 1]}, "between 0 and 1"),
        (problem(100, 3), {"sides": ["lower", "left", "both"]}, "unknown sides 'left'"),
        (problem(100, 3), {"known": np.ones(100, bool)}, "truth's shape"),
        (problem(100, 3), {"known": np.zeros((100, 3), bool)}, "0 rows with labels"),
        (problem(100, 3), {"sequences": np.where(np.arange(100) % 2, np.nan, np.arange(100))}, "position 1"),
        ([np.full((100, 3), np.nan), *problem(100, 3)[1:]], {}, "known="),
        ([problem(100, 3)[i] for i in (0, 1, 3, 2)], {}, "lower is above upper"),
        ([problem(100, 3)[i] for i in (0, 1, 3, 2)], {"scaling": "additive"}, "lower is above upper"),
        ([(30 * a).astype(np.int64) + 17 * 10**17 for a in problem(100, 3)], {}, "subtract one offset"),
        ([a * 1e-58 for a in problem(100, 3, dtype=np.float64)], {}, "rescale"),
        (problem(100, 3), {"units": [1, 0, 1]}, "positive"),
        ([np.full((100, 1), 1e30, np.float32), *np.zeros((3, 100, 1), np.float32)], {}, "rescale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(method, arrays, options, cause):
    with pytest.raises(CalibrationError, match=cause):
        method(*arrays, **options)


@pytest.mark.parametrize("method", [rcps, krcps, partial(rcps, control="factor")])
@pytest.mark.parametrize(("spread", "cause"), [(-0.1, "crossed"), (0, "crossed"), (1e-5, "almost no width")])
def test_sides_of_no_width_are_refused_and_the_remedy_works(method, spread, cause):
    truth, point, *_ = problem(4000, 2)
    lower, upper = point - 1, point + 1
    upper[::20] = point[::20] + spread
    with pytest.raises(CalibrationError, match=f"5.00% of the quantiles.* {cause}.* use additive scaling"):
        method(truth, point, lower, upper, 0.01)
    low, high = method(truth, point, lower, upper, 0.01, scaling="additive").apply(point, lower, upper)
    assert (high - low).mean() < 7
    assert np.max(method(truth, point, lower, upper, 0.1).lam) < 2.5  # they fit within this alpha


def test_spreads_that_collapse_on_tied_labels_are_refused():
    """Most labels are exactly 0, and a trained model is all but certain of that, sometimes wrongly."""
    rng = np.random.default_rng(0)
    sure = rng.random(5000) < 0.8
    truth = np.where(sure & (rng.random(5000) < 0.97), 0, rng.exponential(size=5000))
    point, spread = np.where(sure, 1e-6, 0.7), np.where(sure, np.exp(rng.normal(-11, 1, 5000)), 1)
    with pytest.raises(CalibrationError, match="almost no width"):
        rcps(truth, point, point - spread, point + spread, 0.01)


def test_a_model_with_points_alone_gets_constant_intervals():
    truth, point, *_ = problem(2000, 2)
    low, high = rcps(truth, point, point, point).apply(point, point, point)
    np.testing.assert_allclose(high - low, 2 * 1.645, rtol=0.06)


@pytest.mark.parametrize("scaling", ["multiplicative", "additive"])
def test_extreme_numbers_are_covered(scaling):
    times = [(30 * array).astype(np.int64) + 2**52 for array in problem(1000, 2)]
    tiny = [array * [1, 1e-58] for array in problem(1000, 2, dtype=np.float64)]
    for truth, point, *_ in (times, tiny):
        quantiles = point, point - np.abs(truth - point).max(0), point + np.abs(truth - point).max(0)
        low, high = rcps(truth, *quantiles, scaling=scaling, control="factor").apply(*quantiles)
        assert np.all(np.mean((truth < low) | (truth > high), 0) < 0.1)


def test_tensors_give_the_same_result_as_their_values():
    import torch

    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        truth, *quantiles = tensors = [torch.tensor(a).to(dtype).requires_grad_() for a in problem(200, 3)]
        plain = [tensor.detach().float().numpy() for tensor in tensors]
        found = rcps(list(truth), *quantiles, known=truth == truth, sequences=torch.arange(200) // 2)
        assert found.lam == rcps(*plain, sequences=np.arange(200) // 2).lam
        np.testing.assert_array_equal(found.apply(*quantiles), found.apply(*plain[1:]))


@pytest.mark.parametrize("scaling", ["multiplicative", "additive"])
@pytest.mark.parametrize("method", [rcps, krcps, partial(rcps, alpha=[0.02, 0.1], control="factor")])
def test_a_one_sided_bound_is_tighter_and_its_other_end_is_free(method, scaling):
    truth, point, *_ = problem(4000, 2)
    below = np.float32([1, 3])
    lower, upper = point - below, point + 2 * below
    both = method(truth, point, lower, point + below, scaling=scaling).apply(point, lower, point + below)
    found = method(truth, point, lower, upper, scaling=scaling, sides="lower")
    low, high = found.apply(point, lower, upper)
    assert np.all(high == np.inf)
    assert np.all(low > both[0])
    assert np.mean(truth < low) < np.mean(found.alpha)
    # The free quantile is not read, and an upper bound is the mirror image.
    mirrored = -truth, -point, np.full_like(point, -np.inf), -lower
    above = method(*mirrored, scaling=scaling, sides="upper", seed=found.seed)
    np.testing.assert_array_equal(above.apply(*mirrored[1:]), (-high, -low))


@pytest.mark.parametrize("clips", [None, np.arange(900) // 3])
def test_each_factor_uses_its_own_labelled_rows(clips):
    truth, *quantiles = problem(900, 2)
    known = np.random.default_rng(1).random((900, 2)) < [0.9, 0.3]
    options = {"control": "factor", "bound": "hb"}
    found = rcps(
        np.where(known, truth, np.nan), *quantiles, [0.05, 0.2], known=known, sequences=clips, **options
    )
    for i, (rows, alpha) in enumerate(zip(known.T, [0.05, 0.2], strict=True)):
        own = [array[rows, i] for array in (truth, *quantiles)]
        assert (
            found.lam[i]
            == rcps(*own, alpha, 0.05, sequences=clips if clips is None else clips[rows], **options).lam
        )
    with pytest.raises(
        CalibrationError, match=r"with labels are too few for speed: alpha=0.01 .* at least 299"
    ):
        rcps(truth, *quantiles, [0.1, 0.01], known=known, sequences=clips, names=["gap", "speed"], **options)
    assert rows_needed([0.1, 0.01], **options) == 299


@pytest.mark.parametrize("method", [rcps, krcps])
def test_missing_values_and_unlabelled_clips_count_for_nothing(method):
    truth, *quantiles = problem(600, 3)
    known, clips = np.random.default_rng(1).random((600, 3)) < [0.7, 0.7, 0], np.arange(600) // 2
    known[:100] = False
    found = method(np.where(known, truth, 1e30), *quantiles, known=known, sequences=clips, seed=1)
    fewer = method(*(a[100:] for a in (truth, *quantiles)), known=known[100:], sequences=clips[100:], seed=1)
    np.testing.assert_array_equal(found.lam, fewer.lam)
    assert found.n == fewer.n <= len(np.unique(clips[known.any(1)]))


@pytest.mark.parametrize(
    "found",
    [
        rcps(*problem(200), seed=2**70),
        rcps(*problem(200, 2), [0.05, 0.1], control="factor", sides=["lower", "both"]),
        krcps(*problem(200, 2, 3, dtype=np.float64), scaling="additive", sides="upper"),
    ],
)
def test_a_calibration_survives_a_file(found, tmp_path):
    found.save(tmp_path / "saved")
    loaded, quantiles = Calibration.load(tmp_path / "saved"), problem(5, *found.shape)[1:]
    np.testing.assert_equal(vars(loaded), vars(found))
    assert [type(value) for value in vars(loaded).values()] == [type(value) for value in vars(found).values()]
    np.testing.assert_array_equal(loaded.apply(*quantiles), found.apply(*quantiles))


def test_a_bad_calibration_file_is_refused(tmp_path):
    found, path = rcps(*problem(200, 2)), tmp_path / "saved"
    for changes in ({"lam": np.nan}, {"lam": np.ones(3)}, {"sides": "left"}, {"lam": np.array([{}])}):
        replace(found, **changes).save(path)
        with pytest.raises(CalibrationError, match="cannot load"):
            Calibration.load(path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(CalibrationError, match="damaged"):
        Calibration.load(path)


def test_other_refusals():
    found = rcps(*problem(100, 3))
    for quantiles in (problem(5, 4)[1:], with_value(np.nan)[1:]):
        with pytest.raises(CalibrationError):
            found.apply(*quantiles)
    with pytest.raises(CalibrationError, match="at least 19"):
        sample_quantiles(np.zeros((4, 18, 2)))


@pytest.mark.parametrize("method", [rcps, krcps])
def test_pandas_tables_give_the_same_result_as_their_values(method):
    arrays = problem(400, 3, dtype=np.float64)
    arrays[0][::7, 1] = np.nan
    clips = np.arange(400) // 2
    index = pd.MultiIndex.from_arrays([["drive"] * 400, [f"{clip:03}" for clip in clips]])
    columns = pd.MultiIndex.from_product([["car"], ["x", "y", "z"]])
    tables = [pd.DataFrame(array, index, columns).astype("Float64") for array in arrays]
    known = tables[0].notna().astype("boolean")
    found = method(*tables, known=known, sequences=index, names=columns)
    expected = method(*arrays, known=~np.isnan(arrays[0]), sequences=clips)
    np.testing.assert_array_equal(found.lam, expected.lam)
    np.testing.assert_array_equal(found.apply(*tables[1:]), expected.apply(*arrays[1:]))
    with pytest.raises(CalibrationError, match=r"truth has NaN.*known="):
        method(*tables)


DAYS = pd.Series(pd.date_range("2026-01-01", periods=100)).where(np.arange(100) != 3)


@pytest.mark.parametrize("option", ["sequences", "strata"])
@pytest.mark.parametrize(
    "labels",
    [
        DAYS,
        DAYS - DAYS[0],
        DAYS.dt.tz_localize("UTC"),
        DAYS.dt.to_period("D"),
        DAYS.dt.day_of_year.astype("Int64"),
        DAYS.dt.day_name().astype("string"),
        DAYS.dt.day_name().astype("category"),
        pd.MultiIndex.from_arrays([np.arange(100), DAYS]),
        np.ma.masked_equal(np.arange(100), 3),
    ],
)
def test_a_missing_clip_or_stratum_is_refused_however_it_is_marked(option, labels):
    with pytest.raises(CalibrationError, match=f"{option} has no label at position 3"):
        rcps(*problem(100, 3), **{option: labels})


@pytest.mark.parametrize(("value", "cause"), [("1.5", "real numbers"), (2**60, "subtract one offset")])
def test_nullable_tables_are_checked_like_arrays(value, cause):
    table = pd.DataFrame([[value, value], [None, value]] * 50, dtype=object).convert_dtypes()
    with pytest.raises(CalibrationError, match=cause):
        rcps(table, *problem(100, 2)[1:], known=table.notna())
