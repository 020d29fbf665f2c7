"""R-hat and bulk ESS with all defaults, for five seeds. Name models to run only those."""

import sys

import models
from measuring import fit

CASES = {
    "volatility": (lambda: models.volatility(models.simulated_returns()), None),
    "ricker": (lambda: models.ricker(models.simulated_counts()), None),
    "nile": (models.nile, None),
    "flu": (models.flu, None),
    "cbpp": (models.cbpp, ["z"]),
    "eight_schools": (models.eight_schools, ["theta"]),
    "consett": (models.consett_measles, None),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        build, latent = CASES[name]
        for seed in range(5):
            result = fit(build(), seed, latent=latent)
            verdict = "ok" if result.rhat <= 1.01 and result.ess >= 800 else "FAILED"
            print(
                f"{name:14} seed {seed}  R-hat {result.rhat:.4f}  ESS {result.ess:5.0f}  "
                f"{result.seconds:5.1f} s  {verdict}",
                flush=True,
            )
