"""The evidence of a centred hierarchy counts the neck of its funnel."""

import numpy as np
import pymc as pm
from scipy import integrate, stats

from pymc_pmmh import PMMH, evidence


def test_effects_that_the_data_hardly_need():
    y = np.random.default_rng(1).normal(size=20)
    with pm.Model():
        effect = pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=20)
        level = pm.Normal("level", effect, 0.6, shape=20)
        pm.Normal("y", level, 0.8, observed=y)
        idata = pm.sample(
            500, step=PMMH(latent=[level]), chains=2, cores=1, random_seed=1, progressbar=False,
            compute_convergence_checks=False,
        )  # fmt: skip
        found = evidence(idata, draws=3000, random_seed=1, progressbar=False)

    def joint(tau):
        return stats.norm.pdf(y, 0, np.hypot(1, tau)).prod() * stats.halfnorm.pdf(tau)

    assert found.se < 0.04
    assert abs(found.log_evidence - np.log(integrate.quad(joint, 0, 5, epsabs=0)[0])) < 4 * found.se
