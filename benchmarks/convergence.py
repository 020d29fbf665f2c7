"""R-hat and bulk ESS with all defaults. Name models, or seeds, to run only those."""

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
    seeds = [int(word) for word in sys.argv[1:] if word.isdigit()] or range(5)
    for name in [word for word in sys.argv[1:] if not word.isdigit()] or CASES:
        build, latent = CASES[name]
        for seed in seeds:
            result = fit(build(), seed, latent=latent)
            verdict = "ok" if result.rhat <= 1.01 and result.ess >= 800 else "FAILED"
            print(
                f"{name:14} seed {seed}  R-hat {result.rhat:.4f}  ESS {result.ess:5.0f}  "
                f"{result.seconds:5.1f} s  {verdict}",
                flush=True,
            )
