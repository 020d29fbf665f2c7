"""`find_maximum` agrees with a plain optimiser on an independent Kalman filter."""

import numpy as np
import pymc as pm
import pytest
from fits import Autoregression
from scipy import optimize, special, stats
from truth import kalman

from pymc_pmmh import MarkovProcess, find_maximum

Y = Autoregression(60).y + 2


def exact(level, noise, sigma):
    return kalman(Y - level, 0, 1, 0.8, sigma**2, 1, noise**2)


def best(objective, start):
    found = optimize.minimize(lambda x: -objective(*x), start, method="Nelder-Mead", tol=1e-9)
    return found.x, -found.fun


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        level, sigma = pm.Normal("level", 0, 0.5), pm.HalfNormal("sigma", 0.5)
        x = MarkovProcess("x", pm.Normal.dist(), lambda x: pm.Normal.dist(0.8 * x, sigma), shape=60)
        pm.Normal("y", level + x, pm.HalfNormal("noise", 2), observed=Y)
    return model


@pytest.mark.parametrize(("guide", "tolerance"), [("auto", 0.02), (None, 0.25)])
def test_the_maximum_and_its_curvature(model, guide, tolerance):
    point, top = best(exact, [2, 0.7, 0.8])
    steps = 1e-3 * np.eye(3)
    corners = [
        [exact(*point + a + b) - exact(*point + a - b) for b in steps] for a in (*steps, *-steps)
    ]
    errors = np.diag(np.linalg.inv(-np.subtract(corners[:3], corners[3:]) / 4e-6)) ** 0.5
    found = find_maximum(model, guide=guide, random_seed=1, progressbar=False)
    assert (abs([*found.point.values()] - point) < 2 * tolerance * errors).all()
    np.testing.assert_allclose([*found.standard_errors.values()], errors, rtol=1.5 * tolerance)
    assert abs(found.log_likelihood - exact(**found.point)) < 4 * found.se + 1e-6
    assert found.log_likelihood == pytest.approx(top, abs=tolerance)


def test_the_prior_counts_without_its_jacobian(model):
    def log_posterior(level, noise, sigma):
        return (
            exact(level, noise, sigma)
            + stats.norm.logpdf([level, noise, sigma], 0, [0.5, 2, 0.5]).sum()
        )

    found = find_maximum(model, prior=True, random_seed=1, progressbar=False)
    np.testing.assert_allclose(
        [*found.point.values()], best(log_posterior, [1, 1, 1])[0], atol=3e-3
    )


@pytest.mark.parametrize("sigma", [0.0, 0.4])
def test_a_profile_inside_the_range_and_on_its_bound(model, sigma):
    found = find_maximum(model, fixed={"sigma": sigma}, random_seed=1, progressbar=False)
    assert (found.point["sigma"], found.standard_errors["sigma"]) == (sigma, 0)
    assert found.log_likelihood == pytest.approx(
        best(lambda *x: exact(*x, sigma), [2, 1])[1], abs=1e-3
    )


def test_a_maximum_on_a_bound_and_the_higher_of_two():
    with pm.Model() as model:
        a, sd = pm.Normal("a", 1, 2), pm.HalfNormal("sd")
        pm.Normal("y", [a**2, a], [0.1, 4], observed=[3, -3])
        pm.Normal("alike", 0, (1 + sd**2) ** 0.5, observed=np.full(20, 0.5))
    point = find_maximum(model, latent=[], random_seed=1, progressbar=False).point
    assert point["a"] == pytest.approx(-(3**0.5), abs=0.01)
    assert point["sd"] < 0.03


@pytest.mark.parametrize(("noise", "tolerance", "squares"), [(0, 0.01, 9), (0.1, 0.12, 35)])
def test_many_correlated_parameters_take_few_estimates(noise, tolerance, squares):
    """A logistic regression. To measure the curvature at every step takes over 50 squares."""
    rng, calls = np.random.default_rng(0), []
    x = (rng.normal(size=(1000, 25)) + 2 * rng.normal(size=(1000, 1))) * np.geomspace(0.2, 5, 25)
    y = rng.random(1000) < special.expit(x @ rng.normal(0, 0.1, 25))

    def estimator(point, rng):
        calls.append(odds := x @ point["b"])
        return y @ odds - np.logaddexp(0, odds).sum() + rng.normal(-(noise**2) / 2, noise)

    with pm.Model():
        pm.Normal("b", 0, 0.5, shape=25)
        found = find_maximum(estimator=estimator, random_seed=1, progressbar=False)
    point = np.zeros(25)
    for _ in range(12):
        chance = special.expit(x @ point)
        covariance = np.linalg.inv(x.T * (chance * (1 - chance)) @ x)
        point += covariance @ x.T @ (y - chance)
    errors = np.diag(covariance) ** 0.5
    assert (abs(found.point["b"] - point) < tolerance * errors).all()
    np.testing.assert_allclose(found.standard_errors["b"], errors, rtol=tolerance)
    assert len(calls) < squares * 25**2


@pytest.mark.parametrize("fixed", [{}, {"sd": 2.0}])
def test_potentials_count_as_likelihood(fixed):
    """Two thirds of the rows are censored, and the prior is far from the maximum."""
    y = np.random.default_rng(0).normal(3, 2, 600)
    seen, censored = y[y < 2], (y >= 2).sum()

    def log_likelihood(mu, sd=2.0):
        return stats.norm.logpdf(seen, mu, sd).sum() + censored * stats.norm.logsf(2, mu, sd)

    with pm.Model():
        mu, sd = pm.Normal("mu", 0, 0.1), pm.HalfNormal("sd")
        pm.Normal("y", mu, sd, observed=seen)
        pm.Potential("censored", censored * pm.logcdf(pm.Normal.dist(-mu, sd), -2))
        pm.Potential("constraint", pm.math.switch(mu > -1, 0, -np.inf))
        found = find_maximum(latent=[], fixed=fixed, random_seed=1, progressbar=False)
    point, top = best(log_likelihood, [3, 2][: 2 - len(fixed)])
    np.testing.assert_allclose([*found.point.values()][: len(point)], point, atol=5e-3)
    assert found.log_likelihood == pytest.approx(top, abs=1e-3)


def test_refusals(model):
    with pytest.raises(KeyError, match="'sigam'"):
        find_maximum(model, fixed={"sigam": 1})
    with pytest.raises(ValueError, match="outside its parameter's range"):
        find_maximum(model, fixed={"sigma": -1})
    with pm.Model():
        pm.Normal("y", pm.Poisson("k", 3), observed=2)
        with pytest.raises(ValueError, match="'k' is an integer"):
            find_maximum(latent=[])
