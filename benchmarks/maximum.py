"""Seconds for `find_maximum` as the parameters grow: a regression with an autoregressive error.

python benchmarks/maximum.py
"""

from functools import partial

import numpy as np
import pymc as pm
from measuring import timed

from pymc_pmmh import MarkovProcess, find_maximum

TIMES = 200


def regression(predictors, counts):
    """Normal data get the Kalman filter, and counts the twisted one."""
    rng, error = np.random.default_rng(0), np.zeros(TIMES)
    x = rng.normal(size=(TIMES, predictors)) + 0.5 * rng.normal(size=(TIMES, 1))
    for time in range(1, TIMES):
        error[time] = 0.8 * error[time - 1] + 0.3 * rng.normal()
    signal = 2 + x @ rng.normal(0, 0.4 / predictors**0.5, predictors) + error
    with pm.Model() as model:
        rho, sigma = pm.Uniform("rho", -1, 1), pm.HalfNormal("sigma")
        z = MarkovProcess(
            "z", pm.Normal.dist(), lambda z: pm.Normal.dist(rho * z, sigma), shape=TIMES
        )
        mean = pm.Normal("level", 0, 5) + x @ pm.Normal("slopes", shape=predictors) + z
        if counts:
            pm.Poisson("y", pm.math.exp(mean), observed=rng.poisson(np.exp(signal)))
        else:
            pm.Normal("y", mean, pm.HalfNormal("noise"), observed=rng.normal(signal, 0.3))
    return model


if __name__ == "__main__":
    print(f"{'predictors':>10}{'normal':>8}{'counts':>8}")
    for predictors in (2, 10, 40):
        seconds = []
        for counts in (False, True):
            model = regression(predictors, counts)
            find = partial(find_maximum, model, random_seed=0, progressbar=False)
            seconds.append(min(timed(find)[0] for _ in range(2)))  # The first may compile.
        print("{:10}{:8.1f}{:8.1f}".format(predictors, *seconds), flush=True)
