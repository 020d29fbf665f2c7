"""The cost of an effective sample in a logistic mixed model, as the groups grow in number."""

import sys

import numpy as np
import pymc as pm
import textbook
from measuring import compile_for, fit, nutpie

ROWS = 5


def logistic(groups, centred=True):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(groups), ROWS)
    x = rng.normal(size=len(group))
    y = rng.logistic(size=len(group)) < -0.5 + x + rng.normal(size=groups)[group]
    with pm.Model() as model:
        beta, sigma = pm.Normal("beta", 0, 3, shape=2), pm.HalfNormal("sigma", 2)
        z = (
            pm.Normal("z", 0, sigma, shape=groups)
            if centred
            else sigma * pm.Normal("z", shape=groups)
        )
        pm.Bernoulli("y", logit_p=beta[0] + beta[1] * x + z[group], observed=y)
    return model


if __name__ == "__main__":
    compile_for(logistic(100), latent=["z"])
    previous = None
    for groups in map(int, sys.argv[1:] or (100, 1000, 10_000)):
        # PyMC's check of every effect would cost as much as the fit, and nutpie makes none.
        ours = fit(
            model := logistic(groups),
            latent=["z"],
            sample_options={"compute_convergence_checks": False},
        )
        line = f"{groups:6} groups: {1000 / ours.rate:.2f} ms an effective sample"
        line += f", R-hat {ours.rhat:.3f}, {ours.seconds:.0f} s"
        line += f", {previous / ours.rate:.1f}-fold" if previous else ""
        if groups == 1000:
            rate, count = textbook.ess_per_second(model, ours.idata, ["z"], seconds=20)
            peer = nutpie(logistic(groups, centred=False), ["beta", "sigma"]).rate
            line += f"; textbook at N={count} {ours.rate / rate:.0f}x dearer"
            line += f"; nutpie {ours.rate / peer:.1f}x dearer"
        print(line, flush=True)
        previous = ours.rate
