"""Simulations in which the true risk is known."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from scipy import optimize, stats

from semint.calibration import krcps, rcps, sample_quantiles

ALPHA = DELTA = 0.1
SCALES = np.array([0.3, 0.5, 1, 1, 2, 4])
LEVELS = np.array([0.4, 1, 2.5])  # a row's difficulty, which the quantiles know nothing of


@dataclass
class World:
    """Errors are scale x level x noise. Every row has the same quantiles, `lower` and `upper`."""

    n: int = 300
    noise: object = stats.norm()
    clip: int = 1
    ordered: bool = False
    lower: tuple = (-1.0,) * 6
    upper: tuple = (1.0,) * 6

    def draw(self, rng):
        levels = rng.choice(LEVELS, (self.n, 1))
        truth = (self.noise.rvs((self.n, 6), random_state=rng) * SCALES * levels).astype(np.float32)
        if self.ordered:
            truth = truth[np.argsort(np.abs(truth / SCALES).sum(1))]
        truth = truth.repeat(self.clip, 0)
        quantiles = (np.broadcast_to(np.float32(row), truth.shape) for row in (0, self.lower, self.upper))
        return (truth, *quantiles), {
            "sequences": np.arange(self.n).repeat(self.clip)
        } if self.clip > 1 else {}

    def risks(self, calibration):
        """[levels, factors], exactly."""
        lower, upper = calibration.apply(
            np.zeros(6, np.float32), np.float32(self.lower), np.float32(self.upper)
        )
        spread = SCALES * LEVELS[:, None]
        return self.noise.cdf(np.nextafter(lower, -np.inf) / spread) + self.noise.sf(upper / spread)


WORLDS = {
    "plain": World(),
    "small": World(n=40),
    "clips": World(n=150, clip=8),
    "sorted": World(ordered=True),
    "heavy tails": World(noise=stats.t(1.5)),
    "ties": World(noise=stats.randint(-4, 5)),
    "crossed": World(lower=(0.5, -1, 0, -1, -1, 0), upper=(-0.5, 1, 0, 1, 1, 1)),
}
METHODS = {
    "rcps": rcps,
    "rcps additive": partial(rcps, scaling="additive"),
    "krcps": partial(krcps, k=3),
    "krcps additive": partial(krcps, k=3, scaling="additive"),
    "krcps convex": partial(krcps, k=2, allocation="convex", scaling="additive"),
}


def within_delta(violations):
    return np.sum(violations) <= stats.binom.ppf(0.9995, len(violations), DELTA)


def repeated(world, method, runs, **options):
    """[runs, levels, factors]"""
    rng, risks = np.random.default_rng(0), []
    for _ in range(runs):
        arrays, extra = world.draw(rng)
        risks.append(world.risks(method(*arrays, ALPHA, DELTA, **extra, **options)))
    return np.array(risks)


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("bound", ["wsr", "hb", "hoeffding", "crc"])
def test_risk_is_controlled(world, method, bound):
    world = WORLDS[world]
    if bound == "hoeffding" and world.n < 160:
        world = World(**vars(world) | {"n": 160})
    runs = (150 if method == "rcps" else 50 if bound == "wsr" else 15) // (3 if "convex" in method else 1)
    risks = repeated(world, METHODS[method], runs, bound=bound).mean((1, 2))
    if bound == "crc":
        assert risks.mean() <= ALPHA + 3.5 * stats.sem(risks)
    else:
        assert within_delta(risks > ALPHA)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("bound", "least"), [("wsr", 0.095), ("hb", 0.092), ("hoeffding", 0.088), ("crc", 0.097)]
)
def test_risk_is_close_to_alpha_at_large_n(method, bound, least):
    assert least < repeated(World(n=20_000), METHODS[method], 3, bound=bound).mean() < 0.102


def test_the_simulation_catches_frames_taken_as_independent():
    def careless(*arrays, sequences):
        return rcps(*arrays)

    assert not within_delta(repeated(World(n=50, clip=40), careless, 80).mean((1, 2)) > ALPHA)


@pytest.mark.parametrize("world", ["plain", "clips", "ties", "heavy tails", "crossed"])
def test_every_factor_is_controlled_at_once(world):
    risks = repeated(WORLDS[world], rcps, 60 if world == "clips" else 300, control="factor").mean(1)
    assert within_delta(risks.max(1) > ALPHA)
    assert world == "ties" or risks.mean(0).min() > 0.02


def test_per_factor_crc_controls_each_expectation():
    risks = repeated(World(), rcps, 300, control="factor", bound="crc").mean(1)
    assert np.all((risks.mean(0) > 0.09) & (risks.mean(0) < ALPHA + 3.5 * stats.sem(risks)))


@pytest.mark.parametrize(("method", "options"), [(rcps, {}), (krcps, {}), (rcps, {"control": "factor"})])
def test_every_stratum_is_controlled(method, options):
    rng, world, worst = np.random.default_rng(0), World(), []
    for _ in range(100):
        strata = rng.integers(3, size=900)
        truth = rng.normal(size=(900, 6)) * SCALES * LEVELS[strata, None]
        zero = np.zeros_like(truth)
        risks = world.risks(method(truth, zero, zero - 1, zero + 1, strata=strata, **options))
        worst.append(risks.max() if options else risks.mean(1).max())
    assert within_delta(np.array(worst) > ALPHA)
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
