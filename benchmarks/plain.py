"""The plain loop: textbook PMMH in scalar Numba, which every speed ratio is stated against.

Bootstrap filter, systematic resampling at every step, a Gaussian random walk. It is given a good
particle count and proposal covariance for nothing. Models and priors are those of models.py, and
`u` is the unconstrained parameter vector.
"""

import math

import models
import numpy as np
from arviz_stats.base import array_stats
from measuring import timed
from numba import njit
from scipy.special import expit, log_expit, logit


@njit
def resample(log_weights, ancestors, rng):
    """Fill `ancestors` and return the log of the mean weight."""
    n, top = log_weights.size, log_weights.max()
    if not np.isfinite(top):
        return -np.inf
    weights = np.exp(log_weights - top)
    total = weights.sum()
    point, reached, j = rng.random() * total / n, weights[0], 0
    for i in range(n):
        while reached < point and j < n - 1:
            j += 1
            reached += weights[j]
        ancestors[i] = j
        point += total / n
    return top + math.log(total / n)


@njit
def volatility(y, u, n, rng):
    mu, rho, sigma = u[0], math.tanh(u[1] / 2), math.exp(u[2])
    old, new, log_w, a, log_z = np.full(n, mu), np.empty(n), np.empty(n), np.arange(n), 0.0
    for t in range(y.size):
        sd = sigma if t else sigma / math.sqrt(1 - rho * rho)
        for i in range(n):
            new[i] = mu + rho * (old[a[i]] - mu) + sd * rng.standard_normal()
            log_w[i] = -0.5 * (new[i] + y[t] ** 2 * math.exp(-new[i]))
        log_z += resample(log_w, a, rng) - 0.5 * math.log(2 * math.pi)
        old, new = new, old
    return log_z


@njit
def ricker(y, u, n, rng):
    r, phi, sigma = math.exp(u[0]), math.exp(u[1]), math.exp(u[2])
    old, new, log_w, a, log_z = np.full(n, 7.0), np.empty(n), np.empty(n), np.arange(n), 0.0
    for t in range(y.size):
        for i in range(n):
            new[i] = r * old[a[i]] * math.exp(sigma * rng.standard_normal() - old[a[i]])
            log_w[i] = (y[t] * math.log(phi * new[i]) if y[t] else 0.0) - phi * new[i]
        log_z += resample(log_w, a, rng) - math.lgamma(y[t] + 1)
        old, new = new, old
    return log_z


@njit
def flu(y, u, n, rng):
    beta, recover, rho = math.exp(u[0]), -math.expm1(-math.exp(u[1]) / 4), 1 / (1 + math.exp(-u[2]))
    old, new = np.empty((n, 2), np.int64), np.empty((n, 2), np.int64)
    old[:, 0], old[:, 1] = 762, 1
    log_w, a, log_z = np.empty(n), np.arange(n), 0.0
    for t in range(y.size):
        for i in range(n):
            well, ill = old[a[i], 0], old[a[i], 1]
            for _ in range(4):
                infected = rng.binomial(well, 1 - math.exp(-beta * ill / 763 / 4))
                well, ill = well - infected, ill + infected - rng.binomial(ill, recover)
            new[i, 0], new[i, 1] = well, ill
            log_w[i] = y[t] * math.log(rho * ill + 1e-6) - (rho * ill + 1e-6)
        log_z += resample(log_w, a, rng) - math.lgamma(y[t] + 1)
        old, new = new, old
    return log_z


@njit
def consett(y, beta, eta, rho, n, rng):
    old, new = np.empty((n, 2), np.int64), np.empty((n, 2), np.int64)
    old[:, 0], old[:, 1] = round(eta * 38_000), 1
    log_w, a, log_z, recover = np.empty(n), np.arange(n), 0.0, -math.expm1(-2 / 7)
    for t in range(y.size):
        for i in range(n):
            well, ill, count = old[a[i], 0], old[a[i], 1], 0
            for _ in range(7):
                infected = rng.binomial(well, 1 - math.exp(-beta * ill / 38_000 / 7))
                recovered = rng.binomial(ill, recover)
                well, ill, count = well - infected, ill + infected - recovered, count + recovered
            new[i, 0], new[i, 1] = well, ill
            p = 10 / (10 + rho * count)
            log_w[i] = 10 * math.log(p) + (y[t] * math.log1p(-p) if y[t] else 0.0)
        log_z += resample(log_w, a, rng)
        log_z += math.lgamma(y[t] + 10) - math.lgamma(10) - math.lgamma(y[t] + 1)
        old, new = new, old
    return log_z


@njit
def leave(count, rate, dt, rng):
    """Those who move on, and all who leave, the dead included."""
    left = rng.binomial(count, -math.expm1(-(rate + 0.02) * dt))
    return rng.binomial(left, rate / (rate + 0.02)), left


@njit
def london(y, times, months, populations, births, r0, amplitude, rho, n, rng):
    old, new, dt = np.empty((n, 3), np.int64), np.empty((n, 3), np.int64), 1 / 365.25
    shares = np.array([0.0297, 5.17e-5, 5.14e-5, 0.97])
    old[:] = np.round(np.interp(times[0] - 7 * dt, months, populations) * shares / shares.sum())[:3]
    log_w, a, log_z, beta, born = np.empty(n), np.arange(n), 0.0, np.empty(7), np.empty(7)
    for t in range(y.size):
        for k in range(7):
            now = times[t] + (k - 7) * dt
            day = now % 1 * 365.25
            in_term = 7 <= day <= 100 or 115 <= day <= 199 or 252 <= day <= 300 or 308 <= day <= 356
            season = 1 + amplitude * 0.2411 / 0.7589 if in_term else 1 - amplitude
            beta[k] = (
                -r0 * season * math.expm1(-30.42 * dt) / dt / np.interp(now, months, populations)
            )
            entering = 0.557 / dt if abs(now % 1 - 251 / 365) < dt / 2 else 0.0
            born[k] = np.interp(now, months, births) * (0.443 + entering) * dt
        for i in range(n):
            well, latent, ill, count = old[a[i], 0], old[a[i], 1], old[a[i], 2], 0
            for k in range(7):
                noise = rng.gamma(dt / 0.0878**2, 0.0878**2) / dt
                exposed, left_well = leave(well, beta[k] * (ill + 2.9) ** 0.976 * noise, dt, rng)
                infectious, left_latent = leave(latent, 28.9, dt, rng)
                recovered, left_ill = leave(ill, 30.4, dt, rng)
                well, latent = (
                    well + rng.poisson(born[k]) - left_well,
                    latent + exposed - left_latent,
                )
                ill, count = ill + infectious - left_ill, count + recovered
            new[i, 0], new[i, 1], new[i, 2] = well, latent, ill
            mean = rho * count
            scale = math.sqrt(2 * mean * (1 - rho + 0.116**2 * mean)) + 1e-18
            below = math.erfc((mean - y[t] + 0.5) / scale) if y[t] > 0 else 0.0
            log_w[i] = math.log((math.erfc((mean - y[t] - 0.5) / scale) - below) / 2 + 1e-18)
        log_z += resample(log_w, a, rng)
        old, new = new, old
    return log_z


def half_normal(log_x):
    return log_x - math.exp(2 * log_x) / 2


def beta(log_odds, a, b):
    return a * log_expit(log_odds) + b * log_expit(-log_odds)


# name: (filter, data, log prior of u, a central u, its natural values, particles for a chain)
WORKLOADS = {
    "volatility": (
        volatility, models.simulated_returns(),
        lambda u: -u[0] ** 2 / 8 + beta(u[1], 20, 1.5) + half_normal(u[2]),
        np.array([-1, logit(0.985), math.log(0.18)]),
        lambda u: {"mu": u[0], "rho_unit": expit(u[1]), "sigma": math.exp(u[2])}, 130,
    ),
    "ricker": (
        ricker, models.simulated_counts(),
        lambda u: -((u[0] - 4) ** 2) / 2 - (u[1] - 2) ** 2 / 2 + half_normal(u[2]),
        np.array([3.8, math.log(10), math.log(0.3)]),
        lambda u: {"log_r": u[0], "phi": math.exp(u[1]), "sigma": math.exp(u[2])}, 400,
    ),
    "flu": (
        flu, models.FLU_IN_BED,
        lambda u: -2 * (u[0] - 0.5) ** 2 - 2 * (u[1] + 0.7) ** 2 + beta(u[2], 9, 1),
        np.array([math.log(1.9), math.log(0.48), logit(0.98)]),
        lambda u: {"beta": math.exp(u[0]), "gamma": math.exp(u[1]), "rho": expit(u[2])}, 80,
    ),
}  # fmt: skip


def chain(name, start, covariance, length, rng):
    run, y, log_prior, *_, n = WORKLOADS[name]
    steps = rng.multivariate_normal(np.zeros(3), covariance * 2.2**2 / 3, length)
    u, current, draws = start, run(y, start, n, rng) + log_prior(start), []
    for step in steps:
        proposed = run(y, u + step, n, rng) + log_prior(u + step)
        if math.log(rng.random()) < proposed - current:
            u, current = u + step, proposed
        draws.append(u)
    return np.array(draws)


def ess_per_second(name, seed, length=12_000):
    """Smallest bulk ESS per CPU second, with the pilot runs left out of the time."""
    rng = np.random.default_rng(seed)
    draws = chain(name, WORKLOADS[name][3], 0.003 * np.eye(3), 1000, rng)
    draws = chain(name, draws[-1], np.cov(draws.T), 2000, rng)
    seconds, draws = timed(lambda: chain(name, draws[-1], np.cov(draws.T), length, rng))
    return array_stats.ess(draws.T[:, None]).min() / seconds
