"""The bounds, the exact search, and what is refused."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

from semint.calibration import krcps, rcps, rows_needed, sample_quantiles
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
    from dataclasses import replace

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
    arrays = [
        ((array + 10**offset) * 10.0**scale).astype(dtype).repeat(60, 0) for array in problem(1, 1, seed=seed)
    ]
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
        (problem(100, 3), {"units": [1, 0, 1]}, "positive"),
        ([np.full((100, 1), 1e30, np.float32), *np.zeros((3, 100, 1), np.float32)], {}, "rescale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(method, arrays, options, cause):
    with pytest.raises(CalibrationError, match=cause):
        method(*arrays, **options)


def test_other_refusals():
    found = rcps(*problem(100, 3))
    for quantiles in (problem(5, 4)[1:], with_value(np.nan)[1:]):
        with pytest.raises(CalibrationError):
            found.apply(*quantiles)
    with pytest.raises(CalibrationError, match="at least 19"):
        sample_quantiles(np.zeros((4, 18, 2)))
