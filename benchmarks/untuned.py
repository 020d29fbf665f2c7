"""The defaults against the hand-tuned textbook algorithm, on models that they were not tuned on."""

import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import textbook
from measuring import compile_for, fit

from pymc_pmmh import MarkovProcess, euler_multinomial


def growth(rng):
    x, y = 0.1, []
    for t in range(100):
        x = x / 2 + 25 * x / (1 + x**2) + 8 * np.cos(1.2 * t) + 10**0.5 * rng.normal()
        y.append(x**2 / 20 + rng.normal())
    push, noise = pm.HalfNormal("push", 10), pm.HalfNormal("noise", 10)

    def grow(x, index):
        return pm.Normal.dist(x / 2 + 25 * x / (1 + x**2) + 8 * pt.cos(1.2 * index), push)

    pm.Normal(
        "y", MarkovProcess("x", pm.Normal.dist(0, 10), grow, shape=100) ** 2 / 20, noise, observed=y
    )


def local_linear_trend(rng):
    y = (
        50
        + (rng.normal(0, 0.05, 120).cumsum() + rng.normal(0, 0.3, 120)).cumsum()
        + 0.5 * rng.standard_t(4, 120)
    )
    level, slope, noise = (pm.HalfNormal(name) for name in ("level", "slope", "noise"))
    x = MarkovProcess(
        "x",
        {"level": pm.Normal.dist(0, 100), "slope": pm.Normal.dist(0, 10)},
        lambda x: {
            "level": pm.Normal.dist(x.level + x.slope, level),
            "slope": pm.Normal.dist(x.slope, slope),
        },
        shape=120,
    )
    pm.StudentT("y", nu=4, mu=x.level, sigma=noise, observed=y)


def regimes(rng):
    z = rng.binomial(1, 0.06, 200).cumsum() % 2
    stay, means = pm.Beta("stay", 8, 1, shape=2), pm.Normal("means", [0, 2], 0.7)
    state = MarkovProcess(
        "z",
        pm.Bernoulli.dist(0.5),
        lambda z: pm.Bernoulli.dist(pt.switch(z, stay[1], 1 - stay[0])),
        shape=200,
    )
    pm.Normal(
        "y", means[state], pm.HalfNormal("noise"), observed=2 * z + 0.7 * rng.normal(size=200)
    )


def logistic_population(rng):
    """On the natural scale, with multiplicative noise."""
    size, y = 20.0, []
    for _ in range(60):
        y.append(rng.negative_binomial(30, 30 / (30 + size)))
        size *= np.exp(0.4 * (1 - size / 200) + 0.2 * rng.normal())
    rate, capacity, push = (
        pm.LogNormal("rate", -1, 1),
        pm.LogNormal("capacity", 5, 1),
        pm.HalfNormal("push", 0.5),
    )
    x = MarkovProcess(
        "x",
        pm.LogNormal.dist(3, 0.5),
        lambda x: x * pt.exp(rate * (1 - x / capacity)) * pm.LogNormal.dist(0, push),
        shape=60,
    )
    pm.NegativeBinomial("y", mu=x, alpha=30, observed=y)


def double_well(rng):
    x, y = 1.0, []
    for _ in range(100):
        y.append(x + 0.2 * rng.normal())
        for _ in range(5):
            x += 0.1 * (x - x**3) + 0.7 * 0.1**0.5 * rng.normal()
    pull, push, noise = (
        pm.LogNormal("pull", 0, 0.7),
        pm.HalfNormal("push"),
        pm.LogNormal("noise", -1.5, 0.5),
    )
    path = MarkovProcess(
        "x",
        pm.Normal.dist(),
        lambda x, dt: x + pull * (x - x**3) * dt + push * pt.sqrt(dt) * pm.Normal.dist(),
        times=np.arange(100) / 2,
        max_dt=0.1,
    )
    pm.Normal("y", path, noise, observed=y)


def seir(rng):
    well, latent, ill, y = 4980, 10, 10, []
    for _ in range(50):
        exposed, onset, gone = rng.binomial(
            [well, latent, ill], 1 - np.exp([-0.6 * ill / 5000, -0.5, -0.25])
        )
        well, latent, ill = well - exposed, latent + exposed - onset, ill + onset - gone
        y.append(rng.negative_binomial(20, 20 / (20.1 + 0.4 * onset)))
    beta, reported = pm.LogNormal("beta", -0.5, 0.5), pm.Beta("reported", 2, 2)

    def spread(x, dt):
        (exposed,), (onset,), (gone,) = (
            euler_multinomial(n, [rate], dt)
            for n, rate in ((x.S, beta * x.I / 5000), (x.E, 0.5), (x.I, 0.25))
        )
        return {"S": x.S - exposed, "E": x.E + exposed - onset, "I": x.I + onset - gone, "C": onset}

    x = MarkovProcess(
        "x", {"S": 4980, "E": 10, "I": 10, "C": 0}, spread, times=np.arange(1, 51), t0=0
    )
    pm.NegativeBinomial("y", mu=reported * x.C + 0.1, alpha=20, observed=y)


if __name__ == "__main__":
    for declare in (growth, local_linear_trend, regimes, logistic_population, double_well, seir):
        if declare.__name__ not in (sys.argv[1:] or [declare.__name__]):
            continue
        with pm.Model() as model:
            declare(np.random.default_rng(1))
        compile_for(model)
        ours = sorted((fit(model, seed) for seed in range(3)), key=lambda result: result.rate)[1]
        # A short run of a noisy walk meets too few of its long stays, and overstates its ESS.
        rate, count = textbook.ess_per_second(model, ours.idata, seconds=20)
        stats = ours.idata.sample_stats.isel(draw=-1)
        print(
            f"{declare.__name__:20} ours {ours.rate:.0f}/s ({ours.seconds:.0f} s, "
            f"R-hat {ours.rhat:.3f}, N {stats.num_particles.values}, "
            f"moves {stats.moves.values}, guides {stats.u_tuning.values[:, 1].sum():.0f}/4)  "
            f"textbook {rate:.1f}/s (N {count})  {ours.rate / rate:.1f}x",
            flush=True,
        )
