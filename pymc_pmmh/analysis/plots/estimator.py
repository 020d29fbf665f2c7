"""The plot of log Ẑ, of its noise, and of how well the data are predicted."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, zip_longest
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_plots import PlotCollection, visuals

from pymc_pmmh.analysis.diagnosis.diagnose import noise_at_draws
from pymc_pmmh.analysis.diagnosis.outliers import predictive_densities
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.plots.figure import (
    CHAINS,
    DATA,
    NO_DATA,
    PAST,
    new_figure,
    tidied,
    time_values,
)


def plot_estimator(
    idata: xr.DataTree, *, model: pm.Model | None = None, latent: Any = None, guide: Any = "auto",
    estimator: Callable[..., Any] | None = None, random_seed: Any = None, progressbar: bool = True,
    backend: str | None = None, **kwargs: Any,
) -> PlotCollection:  # fmt: skip
    """Plot the trace of log Ẑ, its noise across the posterior, and how well the data are predicted.

    `model`, `latent`, `guide` and `estimator` are those that `PMMH` had. Further keywords go to
    `PlotCollection.wrap`.
    """
    fit = Fit(idata, model, latent, guide, estimator)
    rng = np.random.default_rng(random_seed)
    densities = {own.name: predictive_densities(fit, own, rng) for own in fit.likelihood.processes}
    log_z = fit.stats["log_z_hat"]
    titles = ["log Ẑ of each chain", "Standard deviation of log Ẑ, which should be near 1 or below"]
    titles += [f"Log predictive density of the data of {name}" for name in densities]
    plots, (trace, noise, *others) = new_figure(titles, backend, **kwargs)
    line = partial(visuals.line_xy, NO_DATA, width=0.8)
    for chain, color in zip(log_z.values, cycle(CHAINS)):
        line(trace, x=log_z["draw"].values, y=chain, color=color, alpha=0.7)
    draws, variances = noise_at_draws(fit, rng, progressbar)
    levels = log_z.values.ravel()[draws]
    visuals.scatter_xy(NO_DATA, noise, x=levels, y=np.sqrt(variances), color=PAST)
    line(noise, x=np.array([levels.min(), levels.max()]), y=np.ones(2), color=DATA)
    for target, own in zip(others, densities.values(), strict=True):
        x, lowest = time_values(own.get_index("time")), own.min("unit").values
        visuals.scatter_xy(NO_DATA, target, x=x, y=lowest, color=PAST, size=6)
    for target, label in zip_longest([trace, noise, *others], ["draw", "log Ẑ"], fillvalue="time"):
        visuals.labelled_x(NO_DATA, target, text=label)
    return tidied(plots)
