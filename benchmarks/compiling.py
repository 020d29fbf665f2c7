"""Seconds to declare large models, and from there to the first estimate, with no cache on disk.

Small models first compile what all models share. Each large one is timed with plain particles, and
then with the method that PMMH would choose, the learning of its guide included. Name cases to run
only those, as in `compiling.py ring:300 streams:200`.
"""

import sys
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from measuring import timed

from pymc_pmmh import MarkovProcess, compile_likelihood, gillespie

TIMES = 20
CASES = [
    "ring:300", "ring:3000", "ring:4000", "mixing:90", "mixing:3000", "patches:300", "named:100",
    "events:50", "streams:200", "gauges:200", "regimes:200", "processes:30",
]  # fmt: skip


def counts(*shape):
    return np.random.default_rng(0).poisson(3, (TIMES, *shape))


def vector(size, step):
    sigma = pm.HalfNormal("sigma")
    start = pm.Normal.dist(shape=size)
    x = MarkovProcess("x", start, lambda x: pm.Normal.dist(step(x), sigma), shape=(TIMES, size))
    pm.Poisson("y", pt.exp(x), observed=counts(size))


def ring(size):
    """Each real state is drawn towards its neighbour, and is observed."""
    vector(size, lambda x: 0.5 * x + 0.3 * pt.tanh(pt.roll(x, 1)))


def mixing(size):
    """Each state reads all the others, through a dense matrix."""
    weights = np.random.default_rng(0).normal(size=(size, size)) / size
    vector(size, lambda x: weights @ pt.tanh(x))


def patches(size):
    """An epidemic in `size / 3` patches, which infect each other."""
    beta, n = pm.HalfNormal("beta"), size // 3

    def step(x):
        cases = pm.Binomial.dist(x.S, -pt.expm1(-beta * (x.I + x.I.mean()) / 1000))
        cured = pm.Binomial.dist(x.I, 0.3)
        return {"S": x.S - cases, "I": x.I + cases - cured, "R": x.R + cured}

    start = {"S": np.full(n, 990), "I": np.full(n, 10), "R": np.zeros(n, int)}
    x = MarkovProcess("x", start, step, shape=TIMES)
    pm.Poisson("y", 0.3 * x.I + 0.1, observed=counts(n))


def named(size):
    """A chain of compartments, each a named state."""
    p, keys = pm.Beta("p", 2, 2), [f"c{i}" for i in range(size)]

    def step(x):
        flows = [pm.Poisson.dist(3), *(pm.Binomial.dist(x[key], p) for key in keys)]
        return {key: x[key] + flows[i] - flows[i + 1] for i, key in enumerate(keys)}

    x = MarkovProcess("x", dict.fromkeys(keys, 5), step, shape=TIMES)
    pm.Poisson("y", x[keys[-1]] + 0.1, observed=counts())


def events(size):
    """Individuals that pass through a chain of compartments, in continuous time."""
    rate, unit = pm.HalfNormal("rate"), np.eye(size + 1, size)

    def step(x, dt):
        return gillespie(
            x, dt, lambda x: [(rate * x[i], unit[i + 1] - unit[i]) for i in range(size)]
        )

    x = MarkovProcess("x", np.full(size, 5), step, shape=(TIMES, size))
    pm.Poisson("y", x[:, -1] + 0.1, observed=counts())


def streams(size):
    """One state, read by many observed variables of one form."""
    sigma, level = pm.HalfNormal("sigma"), pm.Normal("level", shape=size)
    x = MarkovProcess("x", 0.0, lambda x: pm.Normal.dist(0.9 * x, sigma), shape=TIMES)
    for i, y in enumerate(counts(size).T):
        pm.Poisson(f"y{i}", pt.exp(level[i] + (1 + i / size) * x), observed=y)


def gauges(size):
    """The same with normal errors, for the Kalman filter, and a parameter of its own for each."""
    x = MarkovProcess("x", 0.0, lambda x: pm.Normal.dist(0.9 * x), shape=TIMES)
    for i, y in enumerate(counts(size).T):
        pm.Normal(f"y{i}", (2 + i / size) * x, pm.HalfNormal(f"sigma{i}"), observed=y)


def regimes(size):
    """Many streams on a finite state, for the forward algorithm."""
    level = pm.Normal("level", shape=size)
    x = MarkovProcess("x", 0, lambda x: pm.Bernoulli.dist(0.1 + 0.8 * x), shape=TIMES)
    for i, y in enumerate(counts(size).T):
        pm.Poisson(f"y{i}", pt.exp(level[i] + (2 + i / size) * x), observed=y)


def processes(size):
    """Series of one form, each declared as a process of its own."""
    sigma = pm.HalfNormal("sigma", shape=size)
    for i, y in enumerate(counts(size).T):
        x = MarkovProcess(
            f"x{i}", 0.0, lambda x, i=i: pm.Normal.dist(0.9 * x, sigma[i]), shape=TIMES
        )
        pm.Poisson(f"y{i}", pt.exp(x), observed=y)


def declared(build, size):
    with pm.Model() as model:
        build(size)
    return model


def first_estimate(model, guide):
    point = {rv.name: np.full(rv.type.shape, 0.3) for rv in model.free_RVs if rv.name[0] != "x"}
    try:
        compile_likelihood(model, num_particles=100, guide=guide)(point, random_seed=1)
    except ValueError as error:
        if "limit" not in str(error):
            raise
        return " (refused)"
    return ""


def large(name, size):
    seconds, model = timed(lambda: declared(globals()[name], int(size)))
    print(f"{name:>9} of {size:>4}: declared in {seconds:.1f} s", end="", flush=True)
    for label, guide in {"plain": None, "chosen method": "auto"}.items():
        seconds, note = timed(partial(first_estimate, model, guide))
        print(f", {label} {seconds:.1f} s{note}", end="", flush=True)
    print()


if __name__ == "__main__":
    pytensor.config.numba__cache = False
    for build, size in {ring: 1, patches: 3, events: 1, gauges: 1, regimes: 1}.items():
        first_estimate(declared(build, size), "auto")
    for case in sys.argv[1:] or CASES:
        large(*case.split(":"))
