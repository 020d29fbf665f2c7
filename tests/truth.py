"""Exact answers, and the checks that compare estimates with them."""

import numpy as np
import pymc as pm
from scipy import special, stats

from pymc_pmmh import compile_likelihood


def kalman(y, mean, cov, F, Q, H, R, c=0.0):
    """The log likelihood of x[t] = F[t] x[t-1] + c[t] + N(0, Q[t]), y[t] = H[t] x[t] + N(0, R[t]).

    x[0] is N(mean, cov), and NaN in `y` is missing. Each matrix is a scalar, one matrix, or one
    for each time.
    """
    y = np.asarray(y, float).reshape(len(y), -1)
    mean, cov = np.atleast_1d(mean).astype(float), np.atleast_2d(cov).astype(float)
    F, Q, H, R = (np.broadcast_to(m, (len(y), *np.atleast_2d(m).shape[-2:])) for m in (F, Q, H, R))
    c, total = np.broadcast_to(c, (len(y), len(mean))), 0.0
    for t, row in enumerate(y):
        if t:
            mean, cov = F[t] @ mean + c[t], F[t] @ cov @ F[t].T + Q[t]
        if (seen := ~np.isnan(row)).any():
            h = H[t][seen]
            spread = h @ cov @ h.T + R[t][np.ix_(seen, seen)]
            total += stats.multivariate_normal.logpdf(row[seen], h @ mean, spread)
            gain = np.linalg.solve(spread, h @ cov).T
            mean, cov = mean + gain @ (row[seen] - h @ mean), cov - gain @ h @ cov
    return total


def forward(start, transition, emission):
    """The log likelihood of a finite chain, where `emission[t, k]` is p(y[t] | state k)."""
    belief = np.asarray(start) * emission[0]
    transition = np.broadcast_to(transition, (len(emission), len(start), len(start)))
    for matrix, row in zip(transition[1:], emission[1:], strict=True):
        belief = belief @ matrix * row
    return np.log(belief.sum())


def quadrature(dist, nodes=400):
    """Points and weights that integrate against a frozen SciPy distribution."""
    if hasattr(dist, "pmf"):
        points = np.arange(dist.ppf(1e-14), dist.ppf(1 - 1e-14) + 1)
        return points, dist.pmf(points)
    z = np.linspace(-7.5, 7.5, nodes)
    return dist.ppf(special.ndtr(z)), stats.norm.pdf(z) * (z[1] - z[0])


def assert_unbiased(loglik, point, exact, runs=2000, precision=0.05):
    """mean(Ẑ) / L is 1 within four standard errors, and the error is small enough to tell."""
    ratios = np.exp([loglik(point, random_seed=seed) - exact for seed in range(runs)])
    error = ratios.std(ddof=1) / np.sqrt(runs)
    assert abs(ratios.mean() - 1) <= 4 * error + 1e-9, f"{ratios.mean():.4f} ± {error:.4f}"
    assert error < precision


def assert_likelihood(model, point, exact, num_particles=500, runs=200, precision=0.02, **options):
    loglik = compile_likelihood(model, num_particles=num_particles, **options)
    assert_unbiased(loglik, point, exact, runs, precision)


def assert_follows(draws, dist):
    """A chi-squared test against a frozen SciPy distribution, with narrow bins in the tails."""
    draws = np.ravel(draws)
    tail = np.array([20, 100, 500]) / draws.size
    levels = np.r_[tail, np.linspace(0.05, 0.95, 19), 1 - tail]
    edges = np.unique(dist.ppf(levels))
    expected = np.diff(np.r_[0, dist.cdf(edges), 1]) * draws.size
    counts = np.bincount(np.searchsorted(edges, draws), minlength=len(expected))
    assert np.isfinite(draws).all()
    possible = expected > 1e-9
    assert not counts[~possible].any()
    statistic = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    assert stats.chi2.sf(statistic, max(possible.sum() - 1, 1)) > 1e-5


def assert_scores_as_pymc(model, point=None, seeds=(0, 1), **options):
    """With one particle, log Ẑ is PyMC's log density of the data given that particle's path."""
    point, loglik = point or {}, compile_likelihood(model, num_particles=1, **options)
    terms = [*model.observed_RVs, *model.potentials]
    plain = pm.model.transform.conditioning.remove_value_transforms(model)
    logp = plain.compile_fn(
        plain.logp([plain[term.name] for term in terms]),
        inputs=plain.value_vars,
        on_unused_input="ignore",
        mode="FAST_COMPILE",
    )
    for seed in seeds:
        run = loglik.run(point, random_seed=seed)
        paths = {
            rv.name: run.get(f"path_{rv.name}", run.get("path")).values
            for rv in model.free_RVs
            if rv.name not in point
        }
        assert np.isfinite(run.log_z_hat)
        np.testing.assert_allclose(run.log_z_hat, logp(point | paths), rtol=1e-8)
