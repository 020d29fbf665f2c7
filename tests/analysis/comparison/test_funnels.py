"""The evidence and the scores of a hierarchy count the neck of its funnel."""

import numpy as np
import pymc as pm
import pytest
from fits import sample
from scipy import integrate, stats
from scipy.special import logsumexp

from pymc_pmmh import PMMH, MarkovProcess, evidence, lfo
from pymc_pmmh.analysis.comparison.coordinates import Coordinates, Hierarchy
from pymc_pmmh.estimators.likelihood import Likelihood


def test_effects_that_the_data_hardly_need():
    y = np.random.default_rng(1).normal(size=20)
    with pm.Model():
        effect = pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=20)
        level = pm.Normal("level", effect, 0.6, shape=20)
        pm.Normal("y", level, 0.8, observed=y)
        idata = pm.sample(
            500, step=PMMH(latent=[level]), chains=2, cores=1, random_seed=1, progressbar=False,
            compute_convergence_checks=False,
        )  # fmt: skip
        found = evidence(idata, draws=3000, random_seed=1, progressbar=False)

    def joint(tau):
        return stats.norm.pdf(y, 0, np.hypot(1, tau)).prod() * stats.halfnorm.pdf(tau)

    assert found.se < 0.04
    assert abs(found.log_evidence - np.log(integrate.quad(joint, 0, 5, epsabs=0)[0])) < 4 * found.se


@pytest.mark.parametrize(("is_centred", "spread"), [(True, 0), (False, 1)])
def test_scores_are_within_their_monte_carlo_error(is_centred, spread):
    """With 21 parameters, weights would be too low at the draws that a density was fitted to."""
    rng = np.random.default_rng(1)
    y = spread * rng.normal(size=(20, 1)) + rng.normal(size=(20, 10))
    with pm.Model() as model:
        tau = pm.HalfNormal("tau")
        effect = pm.Normal("effect", 0, tau if is_centred else 1, shape=20)
        x = MarkovProcess("x", pm.Normal.dist(0, 0.3), lambda x: pm.Normal.dist(x, 0.3), shape=10)
        pm.Normal("y", (effect if is_centred else tau * effect)[:, None] + x, 1, observed=y)
        idata = sample(model, 500)
        found = [lfo(idata, 2, draws=600, random_seed=s, progressbar=False) for s in range(3)]

    def log_joint(tau, n):
        """The mean of the series has all that the data say of the walk."""
        logpdf, mean, own = stats.multivariate_normal.logpdf, y[:, :n].mean(0), np.eye(n) + tau**2
        walk = 0.09 * np.tri(n) @ np.tri(n).T
        shared = logpdf(mean, cov=own / 20 + walk) - logpdf(mean, cov=own / 20)
        return logpdf(y[:, :n], cov=own).sum() + shared + stats.halfnorm.logpdf(tau)

    grid = np.arange(0.02, 3, 0.04)
    exact = np.diff([logsumexp([log_joint(tau, n) for tau in grid]) for n in range(2, 11)])
    error = np.mean([own.mcse for own in found])
    assert error < 0.1 and not any(own.warning for own in found)
    assert abs(np.mean([own.elpd for own in found]) - exact.sum()) < 3 * error / 3**0.5
    # Each end of a window has an ESS of at least 180, so its score has an error of about 0.1.
    scores = np.mean([own.elpd_i for own in found], axis=0)
    np.testing.assert_allclose(scores, exact, atol=4 * 0.1 / 3**0.5)


@pytest.mark.parametrize("estimator", [None, lambda point, rng: 0.0])
def test_coordinates_are_standard_beside_an_integer_and_with_no_filter(estimator):
    """Each effect has been seen to be 1, with an sd of 0.5."""
    with pm.Model() as model:
        effect = pm.Normal("a", pm.Poisson("b", 3), pm.HalfNormal("c"), shape=(2, 2))
        if estimator is None:
            pm.Normal("y", effect, 0.5, observed=np.ones((2, 2)))
    rng = np.random.default_rng(0)
    noise, mu, log_sd = rng.normal(size=(2000, 4)), *rng.normal(0, 1.5, (2, 2000, 1))
    precision = 4 + np.exp(-2 * log_sd)
    effects = (4 + mu.round() * (precision - 4)) / precision + noise / precision**0.5
    draws = np.hstack([effects, mu, log_sd])
    coordinates = Coordinates.fitted(Hierarchy(Likelihood(model, [], None, estimator)), draws)
    standard, log_jacobian = coordinates.standardise(draws)
    assert (standard[:, :4] - noise).std() < 0.12
    np.testing.assert_allclose(log_jacobian, -2 * np.log(precision[:, 0]), atol=0.4)
    np.testing.assert_allclose(coordinates.positions(standard), draws, atol=1e-12)
