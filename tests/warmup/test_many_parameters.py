"""With all defaults, models of dozens of parameters give their exact posterior."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from fits import assert_marginal, assert_mean, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax

from pymc_pmmh import MarkovProcess, resume, stored_proposals
from pymc_pmmh.estimators.twisted.approximation import GaussianApproximation
from pymc_pmmh.mcmc.surrogate import evaluate
from pymc_pmmh.warmup import schedule
from pymc_pmmh.warmup.surrogate.gradients import learn
from pymc_pmmh.warmup.surrogate.gradients.fit import fit_to_gradients
from pymc_pmmh.warmup.surrogate.values.fit import find_groups, fit_to_values

pytestmark = pytest.mark.usefixtures("only_twisted")

TIMES, PREDICTORS = 80, 30


@pytest.fixture(scope="module")
def regression(only_twisted):
    """Centred coefficients with a shared scale, and a random walk as the error."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(TIMES, PREDICTORS)) * np.logspace(-1, 1, PREDICTORS)
    y = X @ (0.5 * rng.normal(size=PREDICTORS)) + 0.3 * rng.normal(size=TIMES).cumsum()
    y += 0.5 * rng.normal(size=TIMES)
    with pm.Model(coords={"time": range(TIMES)}) as model:
        b = pm.Normal("b", 0, pm.HalfNormal("tau", 1), shape=PREDICTORS)
        x = MarkovProcess(
            "x", pm.Normal.dist(0, 0.3), lambda x: pm.Normal.dist(x, 0.3), dims="time"
        )
        pm.Normal("y", X @ b + x, 0.5, observed=y, dims="time")
    return model, X, y, sample(model, 1000, tune=500)


def misleading(self, theta, true=GaussianApproximation.evaluate):
    value, gradient = true(self, theta)
    return value - 25 * theta[: PREDICTORS + 1].sum(), gradient - 25 * (
        np.arange(len(gradient)) <= PREDICTORS
    )


ROUTES = {
    "gradients": (),
    "kicks alone": (learn, "CLOSE_FIT", 0),
    "values": (schedule, "learn_by_gradients", lambda *_: iter(())),
    "a false approximation": (GaussianApproximation, "evaluate", misleading),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_hierarchical_regression_and_its_path(regression, route, monkeypatch):
    model, X, y, idata = regression
    if ROUTES[route]:
        monkeypatch.setattr(*ROUTES[route])
        idata = sample(model, 1000, tune=500)
    walk = 0.3**2 * (1 + np.minimum.outer(np.arange(TIMES), np.arange(TIMES)))
    grid, weights, means, squares = np.linspace(0.15, 1.3, 300), [], [], []
    reads = np.c_[X, np.eye(TIMES)]
    for tau in grid:
        prior = np.pad(walk, (PREDICTORS, 0)) + np.diag(np.r_[[tau**2] * PREDICTORS, [0] * TIMES])
        cov = reads @ prior @ reads.T + 0.5**2 * np.eye(TIMES)
        gain = np.linalg.solve(cov, reads @ prior).T
        weights.append(stats.multivariate_normal(cov=cov).pdf(y) * stats.halfnorm.pdf(tau))
        means.append(gain @ y)
        squares.append(means[-1] ** 2 + np.diag(prior - gain @ reads @ prior))
    weights = np.array(weights) / sum(weights)
    mean, posterior = weights @ means, idata.posterior
    white = (np.dstack([posterior.b, posterior.x]) - mean) / np.sqrt(weights @ squares - mean**2)
    assert_marginal(posterior.tau, grid, weights)
    assert_mean(white, 0, 0.05)
    assert_mean(white**2, 1, 0.08)
    assert az.rhat(idata, var_names=["b"]).b.max() < 1.01


def test_resume_goes_on_with_the_stored_proposal_or_else_learns_one(regression, tmp_path):
    model, _, _, idata = regression
    options = {
        "model": model,
        "cores": 1,
        "progressbar": False,
        "compute_convergence_checks": False,
    }
    assert idata.sample_stats.proposal_tuning.shape[2] < 15 * PREDICTORS
    idata.to_netcdf(tmp_path / "fit.nc")
    for kept, is_stored in ((slice(-50, None), True), (slice(-2, None), False)):
        sliced = xr.load_datatree(tmp_path / "fit.nc").isel(chain=[0], draw=kept)
        stats = resume(sliced, 100, random_seed=1, **options).sample_stats
        checksums = stats.proposal_tuning.values[0, :, stored_proposals.CHECKSUM]
        assert (checksums[0] == checksums[-1]) == is_stored
        assert stats.accepted[0, -100:].mean() > 0.5


def test_effects_of_crossed_groups_beside_those_integrated_out():
    """Each of 40 places has its own parameter, and three latent effects that only it reads."""
    rng, place = np.random.default_rng(0), np.repeat(np.arange(40), 3)
    y = 1 + rng.normal(size=40)[place] + rng.normal(size=120)
    with pm.Model() as model:
        level, own = pm.Normal("level", 0, 3), pm.Normal("own", shape=40)
        pm.Normal("y", level + own[place] + pm.Normal("z", 0, 0.6, shape=120), 0.8, observed=y)
    posterior = sample(model, 1000, tune=500, latent=["z"]).posterior
    reads = np.c_[np.ones(120), np.eye(40)[place]]
    cov = np.linalg.inv(reads.T @ reads + np.diag([1 / 9, *[1] * 40]))
    white = (
        np.dstack([posterior["level"].values[..., None], posterior.own.values]) - cov @ reads.T @ y
    ) / np.sqrt(np.diag(cov))
    assert_mean(white, 0, 0.05)
    assert_mean(white**2, 1, 0.08)


def test_a_fit_by_groups_agrees_with_one_of_all_features_together():
    rng, reads = np.random.default_rng(0), np.c_[np.ones((6, 2), bool), np.eye(6, dtype=bool)]
    features = rng.normal(size=(200, 8))
    log_z = -np.array([(features @ (own * rng.normal(size=8)) - 1) ** 2 for own in reads]).T
    groups, whole = find_groups(reads), find_groups(np.ones_like(reads))
    assert (groups.shared, groups.size, whole.size) == ([0, 1], 3, 8)
    apart, together = (fit_to_values(features, log_z, np.ones(200), own) for own in (groups, whole))
    np.testing.assert_allclose(apart.curvature, together.curvature, atol=1e-6)
    np.testing.assert_allclose(apart.linear, together.linear, atol=1e-6)


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(0, 2**32), st.integers(3, 12), st.sampled_from([0, 0.2]))
def test_a_fit_to_gradients_recovers_a_polynomial_despite_a_bias(seed, size, bias):
    rng = np.random.default_rng(seed)
    root, (i, j, k) = np.eye(size) + rng.normal(0, 0.1, (size, size)), rng.integers(size, size=3)

    def polynomial(x):
        return x.sum(-1) - ((x @ root) ** 2).sum(-1) + 0.1 * x[..., i] * x[..., j] * x[..., k]

    x = rng.normal(size=(300, size))
    slopes = polynomial(x[:, None] + 1e-20j * np.eye(size)).imag * 1e20
    surrogate = fit_to_gradients(
        x, polynomial(x), slopes + bias, np.ones(300), np.zeros(size, bool), True
    )
    fresh, memory = rng.normal(0, 0.7, (20, size)), (np.zeros(size), np.zeros((5, size + 1)))
    assert np.std([evaluate(surrogate, own, *memory) - polynomial(own) for own in fresh]) < 0.01


def test_a_centred_random_walk_whose_scale_may_be_zero():
    y = np.random.default_rng(0).normal(size=30)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", 0.3)
        walk = pm.GaussianRandomWalk("walk", sigma=sd, init_dist=pm.Normal.dist(), shape=30)
        pm.Normal("y", walk + pm.Normal("z", 0, 0.6, shape=30), 0.8, observed=y)
    grid, steps = np.linspace(1e-4, 1, 2000), np.minimum.outer(np.arange(30), np.arange(30))
    weights = [stats.multivariate_normal(cov=1 + np.eye(30) + s**2 * steps).pdf(y) for s in grid]
    weights *= stats.norm.pdf(grid, 0, 0.3)
    posterior = sample(model, 1000, tune=500, latent=["z"]).posterior
    assert_marginal(posterior.sd, grid, weights / weights.sum())


def test_a_change_point_beside_many_coefficients():
    rng, times = np.random.default_rng(0), np.arange(40)
    X = rng.normal(size=(40, 14))
    y = X @ rng.normal(size=14) + 2 * (times > 25) + rng.normal(size=40)
    with pm.Model() as model:
        mean = X @ pm.Normal("b", shape=14) + 2 * (times > pm.DiscreteUniform("k", 0, 39))
        pm.Normal("y", mean + pm.Normal("z", 0, 0.6, shape=40), 0.8, observed=y)
    left, cov = y - 2 * (times > times[:, None]), X @ X.T + np.eye(40)
    weights = softmax(stats.multivariate_normal(cov=cov).logpdf(left))
    posterior = sample(model, 1000, tune=500, latent=["z"]).posterior
    assert_mean(posterior.k, weights @ times, 0.2)
    assert_mean(posterior.k == weights.argmax(), weights.max(), 0.03)
    assert_mean(posterior.b, X.T @ np.linalg.solve(cov, weights @ left), 0.02)


def test_a_shared_scale_is_not_lost_in_the_neck_of_its_funnel():
    """Sixty places say little each, and the chain starts with their scale near zero."""
    rng, place = np.random.default_rng(1), np.repeat(np.arange(60), 2)
    y = rng.normal(size=60)[place] + rng.normal(size=120)
    with pm.Model() as model:
        own = pm.HalfNormal("sd", 2) * pm.Normal("raw", shape=60)
        pm.Normal("y", own[place] + pm.Normal("z", 0, 0.6, shape=120), 0.8, observed=y)
    start = {"initvals": {"sd": 0.05}}
    sd = sample(model, 500, tune=500, latent=["z"], sample_options=start).posterior.sd
    grid, means = np.linspace(0.01, 3, 1000), y.reshape(60, 2).mean(axis=1, keepdims=True)
    weights = stats.norm.pdf(means, 0, np.sqrt(grid**2 + 0.5)).prod(axis=0) * stats.norm.pdf(
        grid / 2
    )
    assert_marginal(sd, grid, weights / weights.sum())


def test_sharp_data_far_from_the_start():
    """Counts of a million put the posterior thousands of its sds from the prior's centre."""
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(60), rng.normal(size=(60, 14))]
    y = rng.poisson(np.exp(X @ np.r_[13, 0.3 * rng.normal(size=14)]))

    def estimator(point, rng):
        log_rate = X @ point["b"]
        return y @ log_rate - np.exp(log_rate).sum() + 0.3 * rng.normal()

    with pm.Model() as model:
        pm.Normal("b", 0, 10, shape=15)
    mode = np.linalg.lstsq(X, np.log(y))[0]
    for _ in range(5):
        precision = X.T * np.exp(X @ mode) @ X
        mode += np.linalg.solve(precision, X.T @ (y - np.exp(X @ mode)))
    draws = sample(model, 500, tune=500, estimator=estimator).posterior.b.values
    white = (draws - mode) @ np.linalg.cholesky(precision)
    assert_mean(white, 0, 0.06)
    assert_mean(white**2, 1, 0.1)


def test_a_direction_that_the_data_leave_to_the_prior():
    """Only the effects plus an offset are seen, so they can all slide together against it."""
    y = np.random.default_rng(0).normal(size=40)

    def estimator(point, rng):
        return -50 * ((point["a"] + point["offset"] - y) ** 2).sum() + 0.3 * rng.normal()

    with pm.Model() as model:
        pm.Normal("a", pm.Normal("mean"), 1, shape=40), pm.Normal("offset")
    posterior = sample(model, 1000, tune=500, estimator=estimator).posterior
    slide = (posterior["mean"] - posterior.offset) / 2**0.5
    assert_mean(slide, 0, 0.05)
    assert_mean(slide**2, 1, 0.07)
