"""The smallest bulk ESS per CPU second with all defaults, warm-up counted, beside the peers'."""

import models
import numpy as np
import peers
import plain
import pymc as pm
import pytensor
import pytensor.tensor as pt
from measuring import compile_for, fit, nutpie

SEEDS = (1, 2, 3)


def non_centred_volatility(y):
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 2), pm.HalfNormal("sigma", 1)
        rho = 2 * pm.Beta("rho_unit", 20, 1.5) - 1
        shocks = pm.Normal("shocks", shape=len(y))
        first = shocks[0] / pt.sqrt(1 - rho**2)
        later = pytensor.scan(
            lambda e, x, rho: rho * x + e, shocks[1:], first, rho, return_updates=False
        )
        pm.Normal(
            "y", 0, pt.exp((mu + sigma * pt.concatenate([first[None], later])) / 2), observed=y
        )
    return model


if __name__ == "__main__":
    for name, (_, y, *_) in plain.WORKLOADS.items():
        compile_for(model := getattr(models, name)(y))
        fits = [fit(model, seed) for seed in SEEDS]
        ours = np.median([result.rate for result in fits])
        rivals = {"plain": np.median([plain.ess_per_second(name, seed, 8000) for seed in SEEDS])}
        # Our positions are in the order of the parameters' names, and so are the plain loop's.
        covariance = np.cov(fits[0].idata.sample_stats.position.values.reshape(-1, 3).T)
        rivals["pypomp"] = peers.pomp_ess_per_second(name, covariance)
        if name == "volatility":  # NUTS cannot sample the chaotic or the discrete path.
            rivals["nutpie"] = nutpie(non_centred_volatility(y), ["mu", "rho_unit", "sigma"]).rate
        cells = [f"{rival} {rate:.1f} ({ours / rate:.1f}x)" for rival, rate in rivals.items()]
        print(
            f"{name:10} ours {ours:.0f}/s, fits of {np.median([r.seconds for r in fits]):.1f} s ",
            "  ".join(cells),
            flush=True,
        )
