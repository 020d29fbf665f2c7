"""A stochastic SIR model of influenza at an English boarding school in 1978.

The counts are of the boys in bed, out of 763, on each of 14 days. The transition is a simulator
with no density. Prints a summary, and saves `influenza.png` in the current folder.
"""

import os

import arviz as az
import numpy as np
import pymc as pm

from pymc_pmmh import PMMH, MarkovProcess, plot_states

DRAWS = int(os.environ.get("PMMH_DRAWS", 1000))
IN_BED = np.array([3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4])
BOYS = 763


def main():
    days = np.arange(1, len(IN_BED) + 1)
    with pm.Model(coords={"day": days}):
        beta = pm.LogNormal("beta", 0.5, 0.5)  # Infectious contacts a day.
        gamma = pm.LogNormal("gamma", -0.7, 0.5)  # Recoveries a day.
        rho = pm.Beta("rho", 9, 1)  # The share of the infectious who are in bed.
        pm.Deterministic("R0", beta / gamma)

        def spread(x, dt):
            infected = pm.Binomial.dist(x.S, 1 - pm.math.exp(-beta * x.I / BOYS * dt))
            recovered = pm.Binomial.dist(x.I, 1 - pm.math.exp(-gamma * dt))
            return {"S": x.S - infected, "I": x.I + infected - recovered}

        x = MarkovProcess(
            "x", {"S": BOYS - 1, "I": 1}, spread, times=days, t0=0, max_dt=0.25, dims="day"
        )
        pm.Poisson("in_bed", rho * x.I + 1e-6, observed=IN_BED, dims="day")

        idata = pm.sample(DRAWS, step=PMMH(), random_seed=1)
        print(az.summary(idata, var_names=["beta", "gamma", "rho", "R0"]))
        plot_states(idata).savefig("influenza.png")
    print("Saved influenza.png")


if __name__ == "__main__":
    main()
