"""The same models in JAX and in pypomp, in double precision. Their times count all threads."""

import jax
import jax.numpy as jnp
import models
import numpy as np
import pandas as pd
import pypomp
from arviz_stats.base import array_stats
from jax.scipy import stats
from measuring import timed
from plain import WORKLOADS

jax.config.update("jax_enable_x64", True)


def volatility_move(x, u, key, first):
    rho, sigma = jnp.tanh(u[1] / 2), jnp.exp(u[2])
    spread = jnp.where(first, sigma / jnp.sqrt(1 - rho**2), sigma)
    return u[0] + rho * (x - u[0]) + spread * jax.random.normal(key, jnp.shape(x))


def ricker_move(x, u, key, first):
    return u[0] + x - jnp.exp(x) + jnp.exp(u[2]) * jax.random.normal(key, jnp.shape(x))


# name: (the state before the first move, the move, the log density of an observation)
SCALAR = {
    "volatility": (
        lambda u: u[0],
        volatility_move,
        lambda y, x, u: stats.norm.logpdf(y, 0, jnp.exp(x / 2)),
    ),
    "ricker": (
        lambda u: jnp.log(7.0),
        ricker_move,
        lambda y, x, u: stats.poisson.logpmf(y, jnp.exp(u[1] + x)),
    ),
}


def jax_filter(name, n):
    (start, move, density), (_, y, _, u, *_) = SCALAR[name], WORKLOADS[name]

    @jax.jit
    def run(u, key):
        def step(x, row):
            (t, y, key), particles = row, jnp.arange(n)
            x = move(x, u, key[0], t == 0)
            log_w = density(y, x, u)
            reached = jnp.cumsum(jnp.exp(log_w - log_w.max()))
            begins = jnp.ceil(reached * n / reached[-1] - jax.random.uniform(key[1])).astype(int)
            parents = jnp.minimum(
                jnp.zeros_like(particles).at[begins].add(1, mode="drop").cumsum(), n - 1
            )
            return x[parents], log_w.max() + jnp.log(reached[-1] / n)

        rows = jnp.arange(len(y)), jnp.asarray(y, float), jax.random.split(key, (len(y), 2))
        return jax.lax.scan(step, jnp.full(n, start(u)), rows)[1].sum()

    return lambda: float(run(u, jax.random.key(0)))


def pomp(name, u=None):
    """A workload in pypomp, with the unconstrained parameters u0, u1 and u2."""
    _, y, _, central, *_ = WORKLOADS[name]

    def vector(theta):
        return [theta[f"u{i}"] for i in range(3)]

    if name == "flu":
        names, substeps = ["S", "I"], 4

        def rinit(theta_, key, covars, t0):
            return {"S": 762.0, "I": 1.0}

        def rproc(X_, theta_, key, covars, t, dt):
            u, keys = vector(theta_), jax.random.split(key)
            infected = pypomp.random.fast_binomial(
                keys[0], X_["S"], -jnp.expm1(-jnp.exp(u[0]) * X_["I"] / 763 * dt)
            )
            recovered = pypomp.random.fast_binomial(
                keys[1], X_["I"], -jnp.expm1(-jnp.exp(u[1]) * dt)
            )
            return {"S": X_["S"] - infected, "I": X_["I"] + infected - recovered}

        def dmeas(Y_, X_, theta_, covars, t):
            return stats.poisson.logpmf(Y_["y"], jax.nn.sigmoid(theta_["u2"]) * X_["I"] + 1e-6)
    else:
        names, substeps, (start, move, density) = ["x"], 1, SCALAR[name]

        def rinit(theta_, key, covars, t0):
            return {"x": start(vector(theta_))}

        def rproc(X_, theta_, key, covars, t, dt):
            return {"x": move(X_["x"], vector(theta_), key, t == 0)}

        def dmeas(Y_, X_, theta_, covars, t):
            return density(Y_["y"], X_["x"], vector(theta_))

    data = pd.DataFrame({"y": y.astype(float)}, index=np.arange(1.0, len(y) + 1))
    theta = pypomp.PompParameters(
        {f"u{i}": float(v) for i, v in enumerate(central if u is None else u)}
    )
    return pypomp.Pomp(data, theta, names, 0.0, rinit, rproc, dmeas=dmeas, nstep=substeps)


def pomp_filter(name, n):
    if name == "london":
        measles = pypomp.models.UKMeasles
        model = measles.pomp(
            "London",
            pypomp.PompParameters(
                measles.AK_mles()["London"].to_dict() | {"mu": 0.02, "alpha": 0.976}
            ),
            "001",
        )
        assert len(model.ys) == len(models.london_data()[0])
    else:
        model = pomp(name)

    def run():
        model.pfilter(n, key=jax.random.key(0))
        return float(model.results()["logLik"].iloc[0])

    return run


def log_prior(name, u):
    def beta(x, a, b):
        return a * jax.nn.log_sigmoid(x) + b * jax.nn.log_sigmoid(-x)

    half_normal = u[2] - jnp.exp(2 * u[2]) / 2
    return {
        "volatility": -(u[0] ** 2) / 8 + beta(u[1], 20, 1.5) + half_normal,
        "ricker": -((u[0] - 4) ** 2) / 2 - (u[1] - 2) ** 2 / 2 + half_normal,
        "flu": -2 * (u[0] - 0.5) ** 2 - 2 * (u[1] + 0.7) ** 2 + beta(u[2], 9, 1),
    }[name]


def pomp_ess_per_second(name, covariance, length=3000):
    """pypomp's PMMH, given the plain loop's particle count and a good covariance for nothing."""
    model, names = pomp(name), ["u0", "u1", "u2"]
    walk = pypomp.MVNRWFull(covariance * 2.2**2 / 3, names)

    def dprior(theta_):
        return log_prior(name, [theta_[key] for key in names])

    def run():
        model.pmcmc(
            J=WORKLOADS[name][5], M=length, proposal=walk, dprior=dprior, key=jax.random.key(0)
        )
        return model.results_history[-1].traces()[names].to_numpy()

    run()
    seconds, draws = timed(run)
    return array_stats.ess(draws.T[:, None]).min() / seconds
