"""Nanoseconds per particle and step for common distributions and vector states, at 1,000 particles.

The ratio is to the plain loop on `volatility`. "Ready" is the time to build and first run the
filter, which includes compiling it if the cache is cold.
"""

import numpy as np
import plain
import pymc as pm
import pytensor.tensor as pt
from measuring import best_seconds, timed

from pymc_pmmh import MarkovProcess, compile_likelihood

LENGTH, PARTICLES = 200, 1000

# Each takes a real number, and is used both as an observation and as a transition.
DISTRIBUTIONS = {
    "Normal": lambda x: pm.Normal.dist(x, 1),
    "StudentT": lambda x: pm.StudentT.dist(4, mu=x, sigma=1),
    "Laplace": lambda x: pm.Laplace.dist(x, 1),
    "Logistic": lambda x: pm.Logistic.dist(x, 1),
    "Cauchy": lambda x: pm.Cauchy.dist(x, 1),
    "Gumbel": lambda x: pm.Gumbel.dist(x, 1),
    "SkewNormal": lambda x: pm.SkewNormal.dist(mu=x, sigma=1, alpha=2),
    "Uniform": lambda x: pm.Uniform.dist(x - 20, x + 20),
    "TruncatedNormal": lambda x: pm.TruncatedNormal.dist(x, 1, lower=-1),
    "Censored": lambda x: pm.Censored.dist(pm.Normal.dist(x, 1), -0.5, None),
    "NormalMixture": lambda x: pm.NormalMixture.dist([0.9, 0.1], pt.stack([x, x], -1), [1, 3]),
    "LogNormal": lambda x: pm.LogNormal.dist(x, 1),
    "HalfNormal": lambda x: pm.HalfNormal.dist(pt.exp(x)),
    "Exponential": lambda x: pm.Exponential.dist(pt.exp(x)),
    "Gamma": lambda x: pm.Gamma.dist(3, pt.exp(x)),
    "InverseGamma": lambda x: pm.InverseGamma.dist(3, pt.exp(x)),
    "Weibull": lambda x: pm.Weibull.dist(1.5, pt.exp(x)),
    "Wald": lambda x: pm.Wald.dist(pt.exp(x), 2),
    "Beta": lambda x: pm.Beta.dist(20 * pt.sigmoid(x), 20 * pt.sigmoid(-x)),
    "Bernoulli": lambda x: pm.Bernoulli.dist(logit_p=x),
    "Binomial": lambda x: pm.Binomial.dist(20, logit_p=x),
    "BetaBinomial": lambda x: pm.BetaBinomial.dist(9 * pt.sigmoid(x), 9 * pt.sigmoid(-x), 20),
    "Poisson": lambda x: pm.Poisson.dist(5 * pt.exp(x)),
    "NegativeBinomial": lambda x: pm.NegativeBinomial.dist(mu=5 * pt.exp(x), alpha=5),
    "ZeroInflatedPoisson": lambda x: pm.ZeroInflatedPoisson.dist(0.8, 5 * pt.exp(x)),
    "Geometric": lambda x: pm.Geometric.dist(pt.sigmoid(x)),
    "Categorical": lambda x: pm.Categorical.dist(logit_p=pt.stack([x, -x, 0 * x], -1)),
    "OrderedLogistic": lambda x: pm.OrderedLogistic.dist(x, [-1, 1]),
}


def as_observation(distribution):
    x = MarkovProcess("x", 0.0, lambda x: pm.Normal.dist(0.9 * x, 0.2), shape=LENGTH)
    y = pm.draw(distribution(pt.zeros(LENGTH)), random_seed=1, mode="FAST_COMPILE")
    pm.modelcontext(None).register_rv(distribution(x), "y", observed=y)


def as_transition(distribution):
    x = MarkovProcess("x", 0.0, lambda x: 1.0 * distribution(x / (9 + abs(x))), shape=LENGTH)
    pm.Normal("y", x, 5, observed=np.zeros(LENGTH))


def vector(size):
    rng = np.random.default_rng(0)
    move = 0.9 * np.linalg.qr(rng.normal(size=(size, size)))[0]
    x = MarkovProcess(
        "x", np.zeros(size), lambda x: pm.Normal.dist(move @ x, 0.3), shape=(LENGTH, size)
    )
    pm.Normal("y", x, 3, observed=rng.normal(size=(LENGTH, size)))


def cost(declare, argument):
    with pm.Model() as model:
        declare(argument)
    ready, (loglik, _) = timed(
        lambda: (loglik := compile_likelihood(model, num_particles=PARTICLES), loglik({}))
    )
    each = best_seconds(lambda: loglik({}, random_seed=1), 5) / (LENGTH * PARTICLES) * 1e9
    return f"{each:6.1f} ns ({each / baseline:.2f}x, ready in {ready:.1f} s)"


if __name__ == "__main__":
    loop, y, _, u, *_ = plain.WORKLOADS["volatility"]
    rng = np.random.default_rng(0)
    baseline = best_seconds(lambda: loop(y, u, PARTICLES, rng)) / (len(y) * PARTICLES) * 1e9
    print(f"plain loop {baseline:.1f} ns")
    for name, distribution in DISTRIBUTIONS.items():
        observed, drawn = cost(as_observation, distribution), cost(as_transition, distribution)
        print(f"{name:20} observed {observed}   drawn {drawn}", flush=True)
    for size in (2, 5, 10, 20):
        print(f"dense state of {size:2}    {cost(vector, size)}", flush=True)
