"""Default fits of the wide, structured, assorted and unseen models, beside nutpie where it can.

    python benchmarks/defaults.py [model ...] [seed ...]

The seed is that of the sampler, and of the data where they are simulated. The last figure is the
largest difference from nutpie in a mean, a 5% or a 95% quantile, in Monte Carlo errors.
"""

import inspect
import sys

import assorted
import numpy as np
import structured
import unseen
import wide
from arviz_stats.base import array_stats
from measuring import compile_for, fit, nutpie

from pymc_pmmh.estimators.likelihood import Likelihood

WIDE = ["mixed", "recapture", "regression", "towns", "horseshoe", "nested", "epidemic"]


def disagreement(ours, theirs, names):
    worst = 0.0
    for name in names:
        a, b = (
            own.posterior[name].transpose(..., "chain", "draw").values for own in (ours, theirs)
        )
        cuts = np.quantile(np.concatenate([a, b], -2), [0.05, 0.95], axis=(-2, -1), keepdims=True)
        for x, y in [(a, b), *((1.0 * (a < cut), 1.0 * (b < cut)) for cut in cuts)]:
            error = np.hypot(array_stats.mcse(x), array_stats.mcse(y))
            worst = max(worst, np.max(abs(x.mean((-2, -1)) - y.mean((-2, -1))) / error))
    return worst


def report(name, seed):
    files = wide, structured, assorted, unseen
    build = next(getattr(file, name) for file in files if hasattr(file, name))
    takes = inspect.signature(build).parameters
    data = {"seed": seed} if {"seed", "data"} & set(takes) else {}
    model, latent = build(**data)
    compile_for(model, latent=latent)
    ours = fit(model, seed, {"compute_convergence_checks": False}, latent=latent)
    line = f"{name:11} seed {seed}  {ours.rate:6.1f}/s  ESS {ours.ess:5.0f}  R-hat {ours.rhat:.3f}"
    line += f"  {ours.seconds:4.0f} s"
    if "nuts" in takes:
        names = [rv.name for rv in Likelihood(model, latent).parameters.rvs]
        peer = nutpie(build(nuts=True, **data)[0], names, seed)
        line += (
            f"  nutpie {peer.rate:5.1f}/s ({ours.rate / peer.rate:.2f}x), R-hat {peer.rhat:.3f},"
        )
        line += f" {int(peer.idata.sample_stats.diverging.sum())} divergences"
        line += f"  {disagreement(ours.idata, peer.idata, names):.1f}"
    print(line, flush=True)


if __name__ == "__main__":
    for seed in [int(word) for word in sys.argv[1:] if word.isdigit()] or range(3):
        for name in [word for word in sys.argv[1:] if not word.isdigit()] or WIDE:
            report(name, seed)
