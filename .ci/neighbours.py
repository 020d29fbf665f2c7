"""Each package fits the same mixed model in one process, and their answers agree."""

from importlib.metadata import version

import bambi
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pymc_extras

from pymc_pmmh import PMMH

group = np.arange(60) // 5
rng = np.random.default_rng(0)
y = rng.poisson(np.exp(1 + 0.5 * rng.normal(size=12)[group]))
quiet = {"chains": 2, "cores": 1, "random_seed": 1, "quiet": True}

with pm.Model() as model:
    z = pm.Normal("z", shape=12)
    pm.Poisson("y", pm.math.exp(pm.Normal("Intercept", 0, 2) + 0.5 * z[group]), observed=y)
    fits = {
        "pymc_pmmh": pm.sample(step=PMMH(latent=["z"]), **quiet),
        "nutpie": nutpie.sample(
            nutpie.compile_pymc_model(model), chains=2, cores=1, seed=1, progress_bar=False
        ),
        "pymc-extras": pymc_extras.fit(method="laplace", random_seed=1, progressbar=False),
    }
priors = {
    "Intercept": bambi.Prior("Normal", mu=0, sigma=2),
    "1|group": bambi.Prior("Normal", mu=0, sigma=bambi.Prior("LogNormal", mu=-0.693, sigma=0.01)),
}
data = pd.DataFrame({"y": y, "group": group})
fits["bambi"] = bambi.Model("y ~ (1|group)", data, "poisson", priors).fit(**quiet)

means = {name: float(fit.posterior["Intercept"].mean()) for name, fit in fits.items()}
for name, mean in means.items():
    print(f"  {name} {version(name)}, on PyMC {pm.__version__}: {mean:.3f}")
assert np.ptp(list(means.values())) < 0.06  # The posterior sd is 0.16.
