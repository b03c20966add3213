"""Simulations in which the true risk is known."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, product

import numpy as np
import pytest
from scipy import optimize, special, stats

from semint.calibration import krcps, rcps, sample_quantiles
from semint.calibration.risk import allocation
from semint.calibration.risk.confidence import risk_bounds

# A large delta makes violations common, so that few runs tell a rate of delta from twice that.
ALPHA, DELTA, RUNS = 0.1, 0.25, 100
ALLOWED = stats.binom.ppf(0.999, RUNS, DELTA)
SCALES = np.array([0.3, 0.5, 1, 1, 2, 4])
LEVELS = np.array([0.4, 1, 2.5])  # a clip's difficulty, which the quantiles know nothing of
ALPHAS = np.array([0.03, 0.05, 0.1, 0.1, 0.2, 0.3])
MIXED_SIDES = ("lower", "upper", "both", "lower", "both", "upper")
NOISES = {  # how to draw, and the distribution function
    "normal": (lambda rng, shape: rng.normal(size=shape), special.ndtr),
    "heavy": (lambda rng, shape: rng.standard_t(1.5, shape), partial(special.stdtr, 1.5)),
    "ties": (lambda rng, shape: rng.integers(-4, 5, shape), lambda x: np.clip((np.floor(x) + 5) / 9, 0, 1)),
    "skewed": (
        lambda rng, shape: rng.exponential(size=shape) - 1,
        lambda x: -np.expm1(-np.maximum(x + 1, 0)),
    ),
}


@dataclass(frozen=True)
class World:
    """Errors are scale x level x noise. Every row has the same quantiles, `lower` and `upper`.

    A clip's length depends on its level, and its frames share most of their noise. `labelled` is
    each factor's chance of having a label in a clip.
    """

    n: int = 200
    noise: str = "normal"
    lengths: tuple = (1, 1, 1)
    ordered: bool = False
    lower: tuple = (-1.0,) * 6
    upper: tuple = (1.0,) * 6
    sides: str | tuple = "both"
    labelled: tuple = (1.0,) * 6

    def draw(self, rng):
        levels = rng.integers(3, size=self.n)
        clips = np.arange(self.n).repeat(np.array(self.lengths)[levels])
        noise, options = NOISES[self.noise][0](rng, (self.n, 6))[clips], {"sides": self.sides}
        if max(self.lengths) > 1:
            noise = 0.96 * noise + 0.28 * rng.normal(size=noise.shape)  # still of variance 1
            options["sequences"] = clips
        truth = (noise * SCALES * LEVELS[levels[clips], None]).astype(np.float32)
        if self.ordered:
            truth = truth[np.argsort(np.abs(truth / SCALES).sum(1))]
        if min(self.labelled) < 1:
            options["known"] = (rng.random((self.n, 6)) < self.labelled)[clips]
            truth[~options["known"]] = np.nan
        quantiles = (np.broadcast_to(np.float32(row), truth.shape) for row in (0, self.lower, self.upper))
        return (truth, *quantiles), options

    def risks(self, calibration):
        """[levels, factors], exactly."""
        lower, upper = calibration.apply(
            np.zeros(6, np.float32), np.float32(self.lower), np.float32(self.upper)
        )
        spread, cdf = SCALES * LEVELS[:, None], NOISES[self.noise][1]
        return cdf(np.nextafter(lower, -np.inf) / spread) + 1 - cdf(upper / spread)

    def weights(self):
        """[factors]: each one's expected part in the loss of a clip that has any label."""
        patterns = np.array(list(product([0, 1], repeat=6))[1:])
        chances = np.where(patterns, self.labelled, 1 - np.array(self.labelled)).prod(1)
        return chances @ (patterns / patterns.sum(1, keepdims=True)) / chances.sum()


SPARSE = (0.9, 0.3, 0.5, 0.5, 0.3, 0.4)
WORLDS = {
    "plain": World(),
    "small": World(n=30),
    "long clips hard": World(n=120, lengths=(1, 3, 12)),
    "long clips easy": World(n=120, lengths=(12, 3, 1)),
    "sorted": World(ordered=True),
    "heavy tails": World(noise="heavy"),
    "ties": World(noise="ties"),
    "one-sided": World(noise="skewed", sides=MIXED_SIDES),
    "missing labels": World(labelled=SPARSE),
    "all at once": World(lengths=(6, 2, 1), sides=MIXED_SIDES, labelled=SPARSE),
}
CROSSED = World(lower=(0.5, -1, 0, -1, -1, 0), upper=(-0.5, 1, 0, 1, 1, 1))
METHODS = {
    "rcps": rcps,
    "rcps additive": partial(rcps, scaling="additive"),
    "krcps": partial(krcps, k=3),
    "krcps additive": partial(krcps, k=3, scaling="additive"),
    "krcps convex": partial(krcps, k=2, allocation="convex", scaling="additive"),
}


@pytest.fixture
def quick_allocation(monkeypatch):
    """Validity owes nothing to how well K-RCPS's first step is done."""
    monkeypatch.setattr(allocation, "_SAMPLE", 64)


def repeated(worlds, method, runs=RUNS, alpha=ALPHA, delta=DELTA, **options):
    """Each run's true risk over clips: by factor [runs, factors], and on average [runs]. Worlds take turns."""
    rng, by_factor, average = np.random.default_rng(0), [], []
    for _, world in zip(range(runs), cycle(worlds), strict=False):
        arrays, extra = world.draw(rng)
        by_factor.append(world.risks(method(*arrays, alpha, delta, **extra, **options)).mean(0))
        average.append(by_factor[-1] @ world.weights())
    return np.array(by_factor), np.array(average)


def test_a_doubled_violation_rate_would_fail():
    assert stats.binom.cdf(ALLOWED, RUNS, 2 * DELTA) < 0.02

    # The binomial bound on one factor is exact, so its violation rate is very nearly the delta that it is given.
    def violations(delta):
        rng, zero = np.random.default_rng(0), np.zeros(2000)
        lams = [
            rcps(rng.normal(size=2000), zero, zero - 1, zero + 1, ALPHA, delta, control="factor").lam
            for _ in range(RUNS)
        ]
        return np.sum(2 * special.ndtr(-np.array(lams)) > ALPHA)

    assert ALLOWED / 3 < violations(DELTA) <= ALLOWED < violations(2 * DELTA)


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("method", ["rcps", "krcps additive"])
def test_risk_is_controlled_in_every_world(world, method, quick_allocation):
    _, risks = repeated([WORLDS[world]], METHODS[method])
    assert np.sum(risks > ALPHA) <= ALLOWED
    assert risks.mean() > (0.03 if world == "small" else 0.06)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("bound", ["wsr", "hb", "hoeffding", "crc"])
def test_risk_is_controlled_by_every_method_and_bound(method, bound, quick_allocation):
    worlds = [world for name, world in WORLDS.items() if name != "small" or bound != "hoeffding"]
    _, risks = repeated(worlds, METHODS[method], bound=bound)
    if bound == "crc":
        assert 0.08 < risks.mean() <= ALPHA + 3.1 * stats.sem(risks)
    else:
        assert np.sum(risks > ALPHA) <= ALLOWED


@pytest.mark.parametrize("method", [method for method in METHODS if method not in ("rcps", "krcps")])
def test_additive_scaling_controls_crossed_quantiles(method, quick_allocation):
    _, risks = repeated([CROSSED], METHODS[method])
    assert np.sum(risks > ALPHA) <= ALLOWED
    assert risks.mean() > 0.06


def test_the_default_delta_holds():
    _, risks = repeated([World()], rcps, 400, delta=0.1)
    assert np.sum(risks > ALPHA) <= stats.binom.ppf(0.999, 400, 0.1) < stats.binom.ppf(0.01, 400, 0.2)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("bound", "least"), [("wsr", 0.095), ("hb", 0.092), ("hoeffding", 0.088), ("crc", 0.097)]
)
def test_risk_is_close_to_alpha_at_large_n(method, bound, least):
    worlds = [replace(WORLDS[name], n=20_000) for name in ("plain", "one-sided", "missing labels")]
    assert least < repeated(worlds, METHODS[method], 3, delta=0.1, bound=bound)[1].mean() < 0.102


@pytest.mark.parametrize(
    ("world", "mistake"),
    [
        (World(n=60, lengths=(12, 3, 1)), lambda truth, options: (truth, options | {"sequences": None})),
        (WORLDS["missing labels"], lambda truth, options: (np.nan_to_num(truth), options | {"known": None})),
    ],
    ids=["frames taken as independent", "missing labels taken as covered"],
)
def test_the_simulation_catches_a_mistake(world, mistake):
    def careless(truth, *arguments, **options):
        truth, options = mistake(truth, options)
        return rcps(truth, *arguments, **options)

    assert np.sum(repeated([world], careless)[1] > ALPHA) > ALLOWED


@pytest.mark.parametrize("name", [name for name in WORLDS if name not in ("small", "sorted")])
def test_every_factor_holds_its_own_alpha_at_once(name):
    risks, _ = repeated([replace(WORLDS[name], n=600)], rcps, alpha=ALPHAS, control="factor")
    assert np.sum((risks > ALPHAS).any(1)) <= ALLOWED
    used = risks.mean(0) / ALPHAS
    assert used[2 if name == "ties" else 0 :].min() > 0.35  # one tied value outweighs the smallest alphas


def test_a_small_one_sided_alpha_is_nearly_used_up():
    world = World(n=30_000, noise="skewed", sides=MIXED_SIDES)
    risks, _ = repeated([world], rcps, 4, alpha=ALPHAS / 10, control="factor")
    assert np.all((risks.mean(0) > 0.07 * ALPHAS) & (risks.mean(0) < 0.1 * ALPHAS))


def test_per_factor_crc_controls_each_expectation():
    risks, _ = repeated([World(n=300), CROSSED], rcps, 300, control="factor", bound="crc", scaling="additive")
    assert np.all((risks.mean(0) > 0.09) & (risks.mean(0) < ALPHA + 3.5 * stats.sem(risks)))


@pytest.mark.parametrize(("method", "options"), [(rcps, {}), (krcps, {}), (rcps, {"control": "factor"})])
def test_every_stratum_is_controlled(method, options, quick_allocation):
    rng, world, worst = np.random.default_rng(0), World(), []
    for _ in range(RUNS):
        strata = rng.integers(3, size=900)
        truth = rng.normal(size=(900, 6)) * SCALES * LEVELS[strata, None]
        zero = np.zeros_like(truth)
        risks = world.risks(method(truth, zero, zero - 1, zero + 1, ALPHA, DELTA, strata=strata, **options))
        worst.append(risks.max() if options else risks.mean(1).max())
    assert np.sum(np.array(worst) > ALPHA) <= ALLOWED
    assert np.mean(worst) > 0.06


@pytest.mark.parametrize("scaling", ["multiplicative", "additive"])
@pytest.mark.parametrize(
    "noise",
    [np.repeat([0.02, 0.2], 2048), np.repeat([0.2, 0.03], [600, 3496]), np.geomspace(0.02, 0.3, 4096)],
    ids=["halves", "few", "graded"],
)
def test_krcps_is_within_five_percent_of_the_oracle(noise, scaling):
    def best_reach(price):  # equal densities at every end
        return noise * np.sqrt(2 * np.maximum(np.log(price / noise), 0))

    oracle = (
        2
        * best_reach(
            optimize.brentq(lambda p: 2 * stats.norm.sf(best_reach(p) / noise).mean() - ALPHA, 1e-6, 1e6)
        ).mean()
    )
    truth = (np.random.default_rng(0).normal(size=(512, 4096)) * noise).astype(np.float32)
    point = np.zeros_like(truth)
    quantiles = point, point - 0.05, point + 0.05
    direct, convex, shared = (
        np.subtract(
            *method(truth, *quantiles, scaling=scaling).apply(*(q[0] for q in quantiles))[::-1]
        ).mean()
        for method in (krcps, partial(krcps, allocation="convex"), rcps)
    )
    assert oracle < direct < 1.05 * oracle
    assert direct < convex < shared


@pytest.mark.parametrize(("m", "alpha"), [(19, 0.1), (50, 0.1), (9, 0.2), (64, 0.5)])
def test_sample_quantiles_cover_the_next_sample(m, alpha):
    samples = np.random.default_rng(0).standard_cauchy((400, m + 1, 10, 10))
    point, lower, upper = sample_quantiles(samples[:, :m], alpha)
    assert (
        1 - alpha - 0.006
        < np.mean((lower <= samples[:, m]) & (samples[:, m] <= upper))
        < 1 - alpha + 2 / (m + 1)
    )
    np.testing.assert_allclose(point, np.median(samples[:, :m], 1))


@pytest.mark.parametrize(
    ("draw", "risk", "binary", "widest"),
    [
        (lambda rng: rng.random(2000) < 0.002, 0.002, True, 0.005),
        (lambda rng: rng.binomial(6, 0.08, 500) / 6, 0.08, False, 0.03),
        (lambda rng: np.sort(rng.beta(0.1, 0.9, 60)), 0.1, False, 0.17),
        (lambda rng: rng.binomial(6, 0.001, 5000) / 6, 0.001, False, 0.002),
        (lambda rng: (rng.random(100) < 0.01) * 0.9, 0.009, False, 0.06),
    ],
    ids=["one factor", "six factors", "sorted clips", "a small risk", "rare bad clips"],
)
def test_confidence_bounds_hold_and_are_close(draw, risk, binary, widest):
    rng = np.random.default_rng(0)
    samples = [draw(rng) for _ in range(RUNS)]
    low, high = np.array([risk_bounds(losses, binary, 1 - DELTA) for losses in samples]).T
    assert np.sum(low > risk) <= ALLOWED
    assert np.sum(high < risk) <= ALLOWED
    assert np.mean([np.ptp(risk_bounds(losses, binary)) for losses in samples[:20]]) < widest


def test_a_confidence_bound_hardly_depends_on_the_order_of_the_rows():
    rng = np.random.default_rng(0)
    losses = rng.beta(0.5, 0.5, 180)
    margins = [risk_bounds(rng.permutation(losses), False)[1] - losses.mean() for _ in range(50)]
    assert 1.9 * stats.sem(losses) < min(margins) < max(margins) < 3 * stats.sem(losses)


def test_binary_bounds_are_clopper_pearsons():
    exact = stats.binomtest(3, 1000).proportion_ci(0.9)
    assert risk_bounds(np.arange(1000) < 3, binary=True) == pytest.approx(exact)
    assert risk_bounds(np.zeros(3000), binary=False) == pytest.approx((0, 0.001), rel=0.01)
