"""Integrated likelihood terms for leave-one-group-out comparison."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import logsumexp

from pymc_pmmh.analysis.fit import Fit, with_progress
from pymc_pmmh.sampler.particles import sample_log_z, variance

QUIET, MOST_REPEATS = 0.02, 30
"""The variance of a term that we aim for, and the most estimates that are averaged to get it."""


def compute_group_log_likelihood(
    idata: xr.DataTree, *, model: pm.Model | None = None, latent: Any = None, guide: Any = "auto",
    extend_inferencedata: bool = True, random_seed: Any = None, progressbar: bool = True,
) -> xr.DataTree | xr.Dataset:  # fmt: skip
    """Add a `log_likelihood` group with one term for each group or series, for `az.loo`.

    Each term has the latent variables integrated out. Groups without data are left out. `model`,
    `latent` and `guide` are those that `PMMH` had. It returns `idata`, or with
    `extend_inferencedata=False` the new group alone.
    """
    fit, rng = Fit(idata, model, latent, guide), np.random.default_rng(random_seed)
    likelihood = fit.likelihood
    grouped = [i for i, f in enumerate(likelihood.filters) if f.units > 1 and f.system.rows]
    if not grouped:
        raise ValueError(
            "The model has neither independent effects nor a panel. For one series use `lfo`."
        )
    terms = {}
    for i in grouped:
        estimator, (first, last) = likelihood.filters[i], likelihood.filters[i].readers()
        spans = zip(fit.parameters.rvs, fit.parameters.spans.values(), strict=True)
        if not estimator.is_iid and (
            own := [rv.name for rv, span in spans if (first == last)[span].any()]
        ):
            raise ValueError(
                f"Leaving out a series needs all parameters to be shared, but single series "
                f"of {estimator.name} have their own {own}. Compare by `lfo` or `evidence`."
            )
        trials = sample_log_z(estimator, fit.thetas[0].copy(), fit.tuning(0)[i], 16, rng)
        noise = variance(trials).mean()
        fresh = min(int(noise / QUIET), MOST_REPEATS)
        values = np.empty((fit.size, estimator.units))
        for draw in with_progress(range(fit.size), "Group terms", progressbar):
            # Leave-one-out weights are 1 / Ẑ. They are unbiased for the estimate that the chain
            # held, and for its average with fresh ones, but not for fresh ones alone.
            held = fit.estimate(draw)
            estimates = [held.factors[i].log_z]
            if fresh:
                estimates += list(sample_log_z(estimator, held.theta, held.tuning[i], fresh, rng))
            values[draw] = logsumexp(estimates, axis=0) - np.log(1 + fresh)
        has_data = np.unique(np.concatenate([rows.unit for rows in estimator.system.rows]))
        dims = estimator.axes[0]
        dim = "_".join(dims)
        labels = np.array(fit.model.coords.get(dim) or range(estimator.units))
        name = "_".join(dict.fromkeys(rows.term.name for rows in estimator.system.rows))
        coords = {"chain": fit.stats["chain"], "draw": fit.stats["draw"], dim: labels[has_data]}
        terms[name] = xr.DataArray(
            values[:, has_data].reshape(*fit.shape, -1), coords, list(coords)
        )
    if not extend_inferencedata:
        return xr.Dataset(terms)
    idata["log_likelihood"] = xr.Dataset(terms, attrs={"sample_dims": ["chain", "draw"]})
    return idata
