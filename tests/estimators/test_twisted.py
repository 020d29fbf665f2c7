"""The learnt guide is unbiased, follows θ, starts without particles and takes large states."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats
from truth import assert_unbiased, kalman

from pymc_pmmh import MarkovProcess, compile_likelihood
from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.estimators.noise import sample_log_z
from pymc_pmmh.estimators.protocol import Method
from pymc_pmmh.estimators.twisted import workspace
from pymc_pmmh.estimators.twisted.centring import DEFENCE, LIGHT_DEFENCE

pytestmark = pytest.mark.usefixtures("only_twisted")


def guided(model, point, particles=16, latent=None, **changes):
    """A function from a point and a number of runs to their log Ẑ, with a guide learnt once."""
    likelihood = Likelihood(model, latent, "auto")
    [estimator], theta = likelihood.estimators, likelihood.parameters.from_point
    settings = estimator.learn(Method.TWISTED, theta(point), particles)._replace(**changes)
    run = estimator.workspace(settings)

    def log_z(point, runs):
        rng = np.random.default_rng(0)
        return sample_log_z(run, estimator.units, theta(point), runs, rng).sum(axis=1)

    log_z.workspace = run
    return log_z


def delayed(lags, length=40):
    """A long delay line with a vague start, of which the data read a weighted sum."""
    weights, y = np.linspace(1, 0.1, lags) / lags, np.sin(np.arange(length) / 3)
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma")

        def step(x):
            return pt.concatenate(
                [pm.Normal.dist(0.5 * x[0] + x @ weights / 4, sigma)[None], x[:-1]]
            )

        x = MarkovProcess("x", pm.Normal.dist(0, 3, shape=lags), step, shape=(length, lags))
        pm.Normal("y", x @ weights * np.linspace(1, 2, length), 0.1, observed=y)

    def exact(sigma):
        F, Q = np.eye(lags, k=-1), np.zeros((lags, lags))
        F[0], Q[0, 0] = weights / 4 + 0.5 * np.eye(lags)[0], sigma**2
        H = np.linspace(1, 2, length)[:, None, None] * weights
        return kalman(y, np.zeros(lags), 9 * np.eye(lags), F, Q, H, 0.01)

    return model, exact


@pytest.mark.parametrize("lags", [3, 45])
def test_the_guide_of_a_linear_model_is_all_but_perfect_at_any_size(lags):
    model, exact = delayed(lags)
    log_z = guided(model, {"sigma": 1.0})
    assert log_z.workspace._parts.frame.signals == 1
    for sigma in (1.0, 2.5):
        found = log_z({"sigma": sigma}, 40)
        # Only the defensive draws, which are all but lost, make it vary.
        assert found.std() < 0.5
        assert np.exp(found - exact(sigma)).mean() == pytest.approx(1, abs=4 * 0.5 / 40**0.5)


def test_loops_and_unrolled_code_give_the_same_estimates(monkeypatch):
    with pm.Model() as model:
        start = pm.Normal.dist(shape=2)
        x = MarkovProcess("x", start, lambda x: pm.Normal.dist(pt.sin(x[::-1])), shape=(5, 2))
        pm.Poisson("y", pt.exp(x[:, 0] * x[:, 1] / 4 + x[:, 0]), observed=[1, 4, 0, 2, 7])
    unrolled = guided(model, {})({}, 5)
    monkeypatch.setattr(workspace, "UNROLLED_FIT", 0)
    np.testing.assert_allclose(guided(model, {})({}, 5), unrolled, rtol=1e-6)


def shifted_counts(length):
    y = np.random.default_rng(0).poisson(20, length)
    with pm.Model() as model:
        level = pm.Normal("level")
        x = MarkovProcess("x", pm.Normal.dist(0, 2), lambda x: pm.Normal.dist(x, 0.2), shape=length)
        pm.Poisson("y", pt.exp(level + x), observed=y)

    def exact(level):
        grid = np.linspace(-4, 8, 1200) - level
        step, belief = np.diff(grid)[0], stats.norm.pdf(grid, 0, 2)
        move, total = stats.norm.pdf(grid, grid[:, None], 0.2) * step, 0.0
        for count in y:
            belief = belief * stats.poisson.pmf(count, np.exp(level + grid))
            total += np.log(mass := belief.sum() * step)
            belief = belief / mass @ move
        return total

    return model, exact


def test_one_guide_serves_a_theta_that_moves_the_path():
    model, exact = shifted_counts(100)
    log_z = guided(model, {"level": 0.0})
    for level in (0.0, 3.0, -3.0):
        found = log_z({"level": level}, 200)
        assert found.std() < 0.5
        assert np.exp(found - exact(level)).mean() == pytest.approx(1, abs=4 * 0.5 / 200**0.5)


def test_a_guide_that_has_moved_is_unbiased_with_one_particle():
    model, exact = shifted_counts(4)
    log_z = guided(model, {"level": 0.0}, particles=1)
    ratios = np.exp(log_z({"level": 2.0}, 20_000) - exact(2.0))
    assert ratios.mean() == pytest.approx(1, abs=4 * ratios.std() / 20_000**0.5)
    assert ratios.std() < 1


def test_an_estimate_does_not_depend_on_the_points_before_it():
    log_z = guided(shifted_counts(100)[0], {"level": 0.0})
    first = log_z({"level": 0.3}, 2)
    log_z({"level": 3.0}, 1)
    np.testing.assert_array_equal(log_z({"level": 0.3}, 2), first)


def test_a_vague_trend_needs_no_particles_to_start():
    """The data are gamma, and a slope with an sd of 10 overflows nearly every path."""
    y = np.random.default_rng(0).gamma(20, np.exp(8 + np.arange(80) / 40) / 20)

    def model(sd):
        with pm.Model() as model:
            x = MarkovProcess(
                "x", {"level": pm.Normal.dist(0, 10), "slope": pm.Normal.dist(0, sd)},
                lambda x: {"level": pm.Normal.dist(x.level + x.slope, 0.05), "slope": x.slope},
                shape=80,
            )  # fmt: skip
            pm.Gamma("y", 20, 20 / pt.exp(x.level), observed=y)
        return model

    vague, firm = (guided(model(sd), {})({}, 200) for sd in (10.0, 1.0))
    assert vague.std() < 0.5
    # The slope is all but known, so its prior only scales the likelihood.
    assert np.exp(vague + np.log(10) - firm.mean()).mean() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("foresight", [0, 3])
def test_prefixes_are_unbiased_beyond_the_foresight(foresight):
    y = np.array([0.0, 0.2, -0.1, 3.0, 3.2, 2.9])
    with pm.Model() as model:
        x = MarkovProcess("x", pm.Normal.dist(), pm.Normal.dist, shape=6)
        pm.Normal("y", x, 0.4, observed=y)
    run = guided(model, {}, particles=64, foresight=foresight).workspace
    for length in range(max(foresight, 1), 7):

        def prefix(point, random_seed, length=length):
            return run.filtered(np.empty(0), np.array([random_seed])).log_z[0, length - 1]

        assert_unbiased(prefix, {}, kalman(y[:length], 0, 1, 1, 1, 1, 0.16), 500, 0.02)


def test_a_guide_that_cannot_help_is_not_used():
    """A regime beside a real state, and a count that is seen exactly."""
    with pm.Model() as model:

        def step(x):
            z = pm.Bernoulli.dist(pt.switch(x.z, 0.9, 0.1))
            return {"z": z, "h": pm.Normal.dist(2 * z, 0.3), "n": x.n + pm.Poisson.dist(1)}

        x = MarkovProcess("x", {"z": 0, "h": 0.0, "n": 0}, step, shape=12)
        pm.StudentT("y", nu=5, mu=x.h, sigma=0.5, observed=np.repeat([0.0, 2.0, 1.0], 4))
        pm.DiracDelta("seen", x.n, observed=np.arange(12))
    noise = {
        guide: np.var([loglik({}, seed) for seed in range(300)])
        for guide in (None, "auto")
        for loglik in [compile_likelihood(model, num_particles=500, guide=guide)]
    }
    assert noise["auto"] < 1.3 * noise[None]


def test_the_noise_of_groups_falls_far_faster_than_one_over_the_count():
    rng, x = np.random.default_rng(0), np.linspace(-1, 1, 6)
    y = rng.logistic(size=(100, 6)) < rng.normal(size=(100, 1)) + rng.normal(size=(100, 1)) * x
    with pm.Model() as model:
        z = pm.Normal("z", 0, pm.HalfNormal("sd"), shape=(100, 2))
        pm.Bernoulli("y", logit_p=z[:, :1] + z[:, 1:] * x, observed=y)
    nodes, masses = np.polynomial.hermite_e.hermegauss(40)
    odds = 1.3 * (nodes[:, None, None] + nodes[:, None] * x)
    rows = special.expit(np.where(y[:, None, None], odds, -odds)).prod(axis=-1)
    exact = np.log(rows @ masses @ masses / masses.sum() ** 2).sum()
    for particles, most in [(9, 1.0), (16, 0.12), (32, 0.04), (300, 0.002)]:
        found = guided(model, {"sd": 1.0}, particles, ["z"])({"sd": 1.3}, 200)
        assert found.std() < most
        ratios = np.exp(found - exact)
        assert ratios.mean() == pytest.approx(1, abs=4 * ratios.std() / 200**0.5)


@pytest.mark.parametrize("particles", [8, 21])
def test_scouts_find_the_mode_of_a_group_that_its_guide_misses(particles):
    with pm.Model() as model:
        z = pm.Normal("z", pm.Normal("mean"), shape=2000)
        pm.Normal("y", z**2, 0.15, observed=np.ones(2000))
    likelihood, theta = Likelihood(model, ["z"], "auto"), np.array([0.3])
    [estimator] = likelihood.estimators
    settings = estimator.learn(Method.TWISTED, np.array([6.0]), particles)  # With one mode.
    rng = np.random.default_rng(0)
    runs = [likelihood.estimate(theta, likelihood.new_seeds(rng), (settings,)) for _ in range(10)]
    z = np.concatenate([likelihood.paths(run)["z"] for run in runs])
    weights = np.exp(np.concatenate([run.by_unit for run in runs]))
    grid = np.linspace(-3, 3, 6001)
    density = stats.norm.pdf(grid, 0.3) * stats.norm.pdf(1, grid**2, 0.15) * 1e-3
    for h in (np.ones_like, lambda z: z < 0, lambda z: z * (z > 0), lambda z: z > 1.05):
        terms = weights * h(z)
        assert terms.mean() == pytest.approx(density @ h(grid), abs=4 * terms.std() / len(z) ** 0.5)
    assert (z < 0).mean() > 0.04


def test_a_guide_follows_a_theta_that_moves_only_a_few_states():
    y, spike = np.random.default_rng(0).poisson(20, 100), np.arange(100) % 25 == 10
    with pm.Model() as model:
        x = MarkovProcess("x", pm.Normal.dist(), pm.Normal.dist, shape=100)
        pm.Poisson("y", pt.exp(3 + pm.Normal("jump") * spike + x), observed=y)
    assert guided(model, {"jump": 0.0})({"jump": 2.0}, 50).std() < 0.5


@pytest.mark.parametrize(
    ("bend", "square", "nu", "has_one_mode"),
    [(0, 0, np.inf, True), (0.1, 0, np.inf, False), (0, 1, np.inf, False), (0, 0, 5, False)],
)
def test_only_a_path_with_one_mode_is_lightly_defended(bend, square, nu, has_one_mode):
    likelihood = bent_series()
    theta = likelihood.parameters.from_point({"a": np.array([bend, square, 1 / nu + 1e-12])})
    anchor = likelihood.estimators[0].learn(Method.TWISTED, theta, 16).reference
    assert anchor.defence == (LIGHT_DEFENCE if has_one_mode else DEFENCE)


@cache
def bent_series():
    with pm.Model() as model:
        a = pm.Flat("a", shape=3)
        x = MarkovProcess(
            "x", pm.Normal.dist(1), lambda x: pm.Normal.dist(x + a[0] * pt.sin(x)), shape=20
        )
        misses = (x + a[1] * x**2 - 2) / 0.2
        pm.Potential("y", -pt.log1p(a[2] * misses**2) / (2 * a[2]))
    return Likelihood(model, guide="auto")
