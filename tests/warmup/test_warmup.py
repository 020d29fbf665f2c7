"""Warm-up finds hard posteriors, and the proposals that it fits are valid."""

from types import SimpleNamespace

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fits import Autoregression, assert_marginal, assert_mean, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from pymc_pmmh import MarkovProcess, compile_likelihood
from pymc_pmmh.estimators.twisted.workspace import TwistedFilter
from pymc_pmmh.mcmc.moves import Block, State
from pymc_pmmh.mcmc.proposals import Proposal
from pymc_pmmh.mcmc.shear import ShearMap
from pymc_pmmh.warmup.importance import Pool, density_of
from pymc_pmmh.warmup.search import Search

pytestmark = pytest.mark.usefixtures("only_twisted")


def with_noise(log_likelihood):
    return lambda point, rng: log_likelihood(point) + 0.7 * rng.normal() - 0.7**2 / 2


@pytest.mark.parametrize("size", [1, 8])
def test_correlated_parameters_of_very_different_scales(size):
    rng, scales = np.random.default_rng(0), np.logspace(-3, 3, size)
    root = (
        scales[:, None] * np.linalg.qr(rng.normal(size=(size, size)))[0] * np.logspace(-2, 0, size)
    )
    centre, whitener = 20 * scales * rng.normal(size=size), np.linalg.inv(root)
    with pm.Model() as model:
        pm.Normal("a", 0, 1e7, shape=size)
    estimator = with_noise(lambda point: -((whitener @ (point["a"] - centre)) ** 2).sum() / 2)
    white = (
        sample(model, 500, tune=500, estimator=estimator).posterior.a.values - centre
    ) @ whitener.T
    assert_mean(white, 0, 0.08)
    assert_mean(white**2, 1, 0.15)


def test_a_curved_ridge():
    with pm.Model() as model:
        pm.Normal("a"), pm.Normal("b", 0, 100)
    estimator = with_noise(lambda point: -(((point["b"] - point["a"] ** 2) / 0.2) ** 2) / 2)
    posterior = sample(model, 1000, tune=500, estimator=estimator).posterior
    assert_mean(posterior.a, 0, 0.06)
    assert_mean(posterior.a**2, 1, 0.12)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_thin_ridge_is_followed_round_its_corner(seed):
    """The data fix a rate times a share. Half of the mass lies where the share's logit bends."""
    with pm.Model() as model:
        pm.LogNormal("rate", 1.5, 1), pm.Uniform("share")
    estimator = with_noise(lambda p: -(((np.log(p["rate"] * p["share"]) - 0.8) / 0.02) ** 2) / 2)
    idata = sample(model, 300, chains=1, tune=250, seed=seed, estimator=estimator)
    grid = np.linspace(0, 1, 2001)[1:]
    density = stats.norm(1.5, np.hypot(1, 0.02)).pdf(0.8 - np.log(grid))
    assert_mean(idata.posterior.share > 0.8, density[grid > 0.8].sum() / density.sum(), 0.1)
    assert idata.sample_stats.accepted.mean() > 0.35, "the proposal has not followed the ridge"


@settings(derandomize=True, deadline=None, max_examples=12)
@given(seed=st.integers(0, 99), size=st.integers(2, 6))
def test_a_bend_straightens_a_ridge_that_no_coordinate_runs_along(seed, size):
    rng = np.random.default_rng(seed)
    draws = rng.normal(size=(600, size))
    # Two log scales whose squares add up to about one: an L, with an arm along each axis.
    draws[:, :2] = np.log(rng.dirichlet([1, 1], 600)) / 2 + 0.02 * draws[:, :1]
    shear = ShearMap.fit(draws)
    straight = shear.straighten(draws)
    assert np.linalg.det(np.cov(straight.T)) < np.linalg.det(np.cov(draws.T)) / 10
    np.testing.assert_allclose(straight @ shear.driver, draws @ shear.driver, atol=1e-9)
    np.testing.assert_allclose(straight[0] + shear.shift(straight[0]), draws[0], atol=1e-9)


def test_a_guide_leaves_no_mode_of_a_chaotic_path_to_rare_huge_estimates():
    """The Ricker map folds, so two pasts explain a count. A chain sticks at a huge estimate."""
    rng, x, y = np.random.default_rng(3), 2.0, []
    for _ in range(100):
        x += 3.8 - np.exp(x) + 0.3 * rng.normal()
        y.append(rng.poisson(10 * np.exp(x)))
    with pm.Model() as model:
        x = MarkovProcess(
            "x", pm.Normal.dist(-1.6, 0.3), lambda x: pm.Normal.dist(3.8 + x - pt.exp(x), 0.3),
            shape=100,
        )  # fmt: skip
        pm.Poisson("y", 10 * pt.exp(x), observed=y)
    loglik = compile_likelihood(model, num_particles=32, guide="auto")
    log_z = np.array([loglik({}, random_seed=seed) for seed in range(30_000)])
    assert log_z.max() - np.median(log_z) < 3
    assert log_z.var() < 0.3, "stray particles have taken over"


def test_a_guide_that_sees_one_of_two_modes_is_dropped_or_harmless():
    """The data show only x², so by symmetry each state is as often positive as negative."""
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", 2)
        x = MarkovProcess(
            "x", pm.Normal.dist(0, 3), lambda x: pm.Normal.dist(0.7 * x, sigma), shape=10
        )
        pm.Normal("y", x**2 / 4, 0.5, observed=[2, 3, 0.1, 1, 4, 2, 0.3, 0, 2, 3])
    idata = sample(model, 1000, tune=500)
    assert_mean(idata.posterior.x > 0, 0.5, 0.04)
    assert az.ess(idata, var_names="sigma").sigma > 400


def banana(seed, size, count=1500):
    draws = np.random.default_rng(seed).gamma(3, size=(count, size))
    draws[:, -1] += (size > 1) * draws[:, 0] ** 2
    return draws


@settings(derandomize=True, deadline=None, max_examples=12)
@given(seed=st.integers(0, 99), size=st.integers(1, 12))
def test_a_packed_proposal_proposes_the_same(seed, size):
    proposal = density_of(draws := banana(seed, size), 1500)
    packed = proposal.pack()
    assert len(packed) == Proposal.packed_size(size)
    first, second = (
        p.propose(draws[0], np.random.default_rng(0))
        for p in (proposal, Proposal.unpack(packed, size))
    )
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize("share", [0.0, 1.0], ids=["walk", "independent"])
def test_each_kind_of_proposal_leaves_its_target_unchanged(share):
    """From exact draws, one move must again give exact draws, under a fit to something else."""
    fitted, rng = density_of(banana(0, 2), 1500), np.random.default_rng(1)
    assert fitted.shear is not None
    assert len(fitted.fit.weights) > 1
    proposal, before = (
        Proposal(fitted.fit, fitted.shear, share=share),
        rng.normal([3, 12], [1, 5], (40_000, 2)),
    )
    moved, log_ratio, _ = map(
        np.array, zip(*(proposal.propose(x, rng) for x in before), strict=True)
    )
    log_ratio += (
        stats.norm([3, 12], [1, 5]).logpdf(moved) - stats.norm([3, 12], [1, 5]).logpdf(before)
    ).sum(axis=1)
    accept = np.exp(np.minimum(log_ratio, 0))[:, None]
    for power in (1, 2):
        change = accept * (moved**power - before**power)
        assert (abs(change.mean(axis=0)) < 4 * change.std(axis=0) / 200).all()


def test_chains_arrive_though_covariates_are_large_and_uncentred():
    """A jitter of one in such a coefficient would put the rate out by a factor of e**40."""
    rng = np.random.default_rng(0)
    covariates = 40 + 10 * rng.normal(size=(30, 6))
    with pm.Model() as model:
        slopes, sigma = pm.Normal("slopes", shape=6), pm.HalfNormal("sigma", 0.5)
        x = MarkovProcess("x", 0.0, lambda x: pm.Normal.dist(0.7 * x, sigma), shape=30)
        rate = pt.exp(pm.Normal("level", 0, 10) + covariates @ slopes + x)
        pm.Poisson("y", rate, observed=(y := rng.poisson(20, 30)))
    idata = sample(model, 1, chains=4, tune=30, num_particles=64, moves_per_draw=1)
    assert idata.sample_stats.log_z_hat.min() > stats.poisson(20).logpmf(y).sum() - 20


@pytest.mark.parametrize("sharpness", [0.3, 0.01])
def test_every_chain_finds_both_modes_and_moves_between_them(sharpness):
    """The data fix a², so the prior alone weighs the two signs."""
    with pm.Model() as model:
        pm.Normal("a", 0.5, 2), pm.Normal("beside", shape=2)
    estimator = with_noise(lambda point: -(((point["a"] ** 2 - 3.2) / sharpness) ** 2) / 2)
    a = sample(model, 600, chains=6, tune=500, estimator=estimator).posterior.a.values
    assert_mean(a > 0, special.expit(3.2**0.5 / 4), 0.02)
    assert (abs((a > 0).mean(axis=1) - 0.61) < 0.15).all()


def test_a_guide_that_fails_over_part_of_the_posterior_is_dropped(monkeypatch):
    truth, estimate = Autoregression(30, noise=0.4), TwistedFilter.estimate
    edge = np.interp(0.6, truth.posterior().cumsum(), truth.grid)

    def failing(self, theta, *args, **kwargs):
        factors = estimate(self, theta, *args, **kwargs)
        return factors._replace(log_z=factors.log_z - 50 * (theta[0] > edge))

    monkeypatch.setattr(TwistedFilter, "estimate", failing)
    # In many dimensions the few points of the guide's own trial would miss the failure.
    monkeypatch.setattr("pymc_pmmh.warmup.particles.falls_short", lambda *noises: False)
    monkeypatch.setattr("pymc_pmmh.warmup.particles._Trial._beats", lambda *noises: True)
    start = {"initvals": {"sigma": 0.6 * edge}}
    sigma = sample(truth.model(), 1000, chains=4, tune=500, sample_options=start).posterior.sigma
    assert_marginal(sigma, truth.grid, truth.posterior())


def test_pooled_weights_sum_to_the_mass_in_whatever_order_the_batches_came():
    rng, target = np.random.default_rng(0), stats.multivariate_normal([3, 12], [1, 25])
    batches = []
    for seed, count in enumerate([500, 3000, 1500]):
        density = density_of(banana(seed, 2) + seed, 1500).widened(1.2)
        positions = density.draws(count, rng)
        batches.append(Pool.of(density, positions, np.log(7) + target.logpdf(positions)))
    a, b, c = batches
    weights = np.exp(a.joined(b).joined(c).log_weights)
    np.testing.assert_allclose(weights, np.exp(a.joined(b.joined(c)).log_weights))
    assert abs(weights.sum() - 7) < 4 * weights.std() * len(weights) ** 0.5 < 2


def test_groups_that_do_not_differ_prolong_nothing(monkeypatch):
    """The log of their sd has a long tail, in which the estimate has no noise."""
    calls, estimate = [], TwistedFilter.estimate
    monkeypatch.setattr(
        TwistedFilter, "estimate", lambda *a, **k: calls.append(1) or estimate(*a, **k)
    )
    rng, group, spent = np.random.default_rng(0), np.repeat(np.arange(300), 5), []
    for spread in (1, 0):
        y = rng.logistic(size=1500) < spread * rng.normal(size=300)[group]
        with pm.Model() as model:
            z = pm.Normal("z", pm.Normal("level"), pm.HalfNormal("sigma", 2), shape=300)
            pm.Bernoulli("y", logit_p=z[group], observed=y)
        idata = sample(model, 1000, tune=500, latent=["z"])
        assert az.ess(idata, var_names="sigma").sigma > 600
        spent.append(len(calls) - sum(spent))
    assert spent[1] < 2 * spent[0]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_estimates_that_are_nearly_all_zero_do_not_collapse_the_fit():
    with pm.Model() as model:
        pm.Normal("a", shape=2)
    a = sample(model, 400, tune=500, estimator=lambda _, rng: 0 if rng.random() < 0.04 else -np.inf)
    assert_mean(a.posterior.a**2, 1, 0.15)


def test_a_cliff_in_the_estimates_does_not_shrink_the_axes_of_a_search():
    def visit(_, x):
        return State(x, -x @ x / 2, 0.0, SimpleNamespace(log_z=-1000.0 * (x[0] > 1.1)))

    search = Search(Block(np.arange(3), -1), visit, np.random.default_rng(1))
    search.axes = np.eye(3)
    list(search.by_parabola(visit(None, np.zeros(3))))
    np.testing.assert_allclose(search.axes @ search.axes.T, np.eye(3), atol=1e-6)
