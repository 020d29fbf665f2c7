"""The textbook algorithm on our own fast filter, tuned by hand with the posterior already known."""

import numpy as np
from arviz_stats.base import array_stats
from measuring import timed

from pymc_pmmh.estimators.likelihood import Likelihood

MOST_PARTICLES = 100_000


def ess_per_second(model, idata, latent=None, seconds=10):
    """The better of two particle counts, which give log Z a variance of 1 and of 3 at the centre.

    The walk has the posterior's covariance, and starts in it. No tuning counts as time. Returns the
    rate and the count. If `seconds` buy too few moves for an ESS, it credits the chain with that of
    a noiseless walk, which it cannot reach.
    """
    likelihood, rng = Likelihood(model, latent), np.random.default_rng(0)
    positions = idata.sample_stats.position.values.reshape(
        -1, idata.sample_stats.position.shape[-1]
    )
    size, centre = positions.shape[1], positions.mean(axis=0)
    root = np.linalg.cholesky(np.atleast_2d(np.cov(positions.T))) * 2.2 / np.sqrt(size)

    def log_posterior(position, count):
        log_prior, _, theta = likelihood.parameters.constrain(position)
        if not np.isfinite(log_prior):
            return -np.inf
        return (
            log_prior
            + likelihood.estimate(theta, likelihood.new_seeds(rng), likelihood.plain(count)).log_z
        )

    def noise(count):
        return np.var(np.maximum([log_posterior(centre, count) for _ in range(20)], -1e9), ddof=1)

    count = 16
    while (variance := noise(count)) > 3 and count < MOST_PARTICLES:
        count = min(int(count * np.clip(variance / 2, 2, 8)), MOST_PARTICLES)

    def chain(count, length):
        position, current, draws = centre, log_posterior(centre, count), []
        for step in rng.normal(size=(length, size)) @ root.T:
            if np.log(rng.random()) < (proposed := log_posterior(position + step, count)) - current:
                position, current = position + step, proposed
            draws.append(position)
        return np.array(draws)

    rates = {}
    for aim in (1, 3):
        own = int(np.clip(count * variance / aim, 2, MOST_PARTICLES))
        each, _ = timed(lambda own=own: chain(own, 4))
        if (length := min(int(seconds / (each / 5)), 30_000)) < 200 * size:
            rates[own] = 0.3 / size / (each / 5)
        else:
            spent, draws = timed(lambda own=own, length=length: chain(own, length))
            rates[own] = array_stats.ess(draws.T[:, None]).min() / spent
    return max((rate, count) for count, rate in rates.items())
