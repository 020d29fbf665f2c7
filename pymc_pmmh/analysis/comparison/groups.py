"""Integrated likelihood terms for leave-one-group-out comparison."""

from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import logsumexp, softmax

from pymc_pmmh.analysis.comparison.exact_rows import place_exact_rows
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.fits.same_model import check_same_model
from pymc_pmmh.analysis.output import with_progress
from pymc_pmmh.estimators.noise import sample_log_z, variance
from pymc_pmmh.model.layout import Layout

QUIET, MOST_REPEATS = 0.02, 30
"""The variance of a term that we aim for, and the most estimates that are averaged to get it."""
FRESH_REPEATS, SCALES = 4, [2**k for k in range(13)]
"""In place of a held estimate: how many fresh ones, and the multiples of its particles to try."""


def compute_group_log_likelihood(
    idata: xr.DataTree, *, model: pm.Model | None = None, latent: Any = None, guide: Any = "auto",
    extend_inferencedata: bool = True, random_seed: Any = None, progressbar: bool = True,
) -> xr.DataTree | xr.Dataset:  # fmt: skip
    """Add a `log_likelihood` group with one term for each group or series, for `az.loo`.

    Each term has the latent variables integrated out. Groups without data are left out. `model`
    and `guide` are those that `PMMH` had. It returns `idata`, or with
    `extend_inferencedata=False` the new group alone.
    """
    fit = Fit(idata, model, latent, guide)
    check_same_model(fit)
    rng = np.random.default_rng(random_seed)
    likelihood = fit.likelihood
    grouped = [i for i, layout in enumerate(likelihood.layouts) if layout.units > 1 and layout.rows]
    if not grouped:
        raise ValueError(
            "The model has neither independent effects nor a panel. For one series use `lfo`."
        )
    terms = {}
    for i in grouped:
        _check_parameters_are_shared(fit, i)
        layout = likelihood.layouts[i]
        groups = place_exact_rows(likelihood, layout, "unit")
        values = _log_terms(fit, i, rng, progressbar)
        for draw in range(fit.size * (groups >= 0).any()):
            exact = likelihood.exact_terms.by_row(fit.thetas[draw].copy())
            values[draw] += np.bincount(groups[groups >= 0], exact[groups >= 0], layout.units)
        name = "_".join(dict.fromkeys(rows.term.name for rows in layout.rows))
        terms[name] = _labelled(fit, layout, values, groups[groups >= 0])
    if not extend_inferencedata:
        return xr.Dataset(terms)
    idata["log_likelihood"] = xr.Dataset(terms, attrs={"sample_dims": ["chain", "draw"]})
    return idata


def _check_parameters_are_shared(fit: Fit, i: int) -> None:
    if not fit.likelihood.layouts[i].is_process:
        return
    estimator = fit.likelihood.estimators[i]
    first, last = estimator.readers
    spans = zip(fit.parameters.rvs, fit.parameters.spans.values(), strict=True)
    if own := [rv.name for rv, span in spans if (first == last)[span].any()]:
        raise ValueError(
            f"Leaving out a series needs all parameters to be shared, but single series "
            f"of {estimator.name} have their own {own}. Compare by `lfo` or `evidence`."
        )


def _log_terms(fit: Fit, i: int, rng: np.random.Generator, progressbar: bool) -> np.ndarray:
    """The log factors of the `i`th filter, by draw and unit."""
    likelihood, units = fit.likelihood, fit.likelihood.layouts[i].units

    def fresh(draw: int, repeats: int, scale: int = 1) -> np.ndarray:
        settings = fit.tuning(draw)[i]
        workspace = likelihood.workspace(i, settings._replace(particles=scale * settings.particles))
        return sample_log_z(workspace, units, fit.thetas[draw].copy(), repeats, rng)

    def noise(scale: int) -> np.ndarray:
        return np.mean([variance(fresh(draw, 8, scale)) for draw in fit.spread(4)], axis=0)

    @cache
    def quiet_scale() -> int:
        """How many times the fit's particles make the mean of a few fresh estimates quiet."""
        for scale in SCALES:
            if noise(scale).max() < FRESH_REPEATS * QUIET:
                return scale
        raise ValueError(
            f"The estimates of {likelihood.layouts[i].name} cannot be rebuilt here, and "
            "new ones are too noisy. Pass the fit's `guide`, or run the fit again."
        )

    repeats = min(int(noise(1).mean() / QUIET), MOST_REPEATS)
    values = np.empty((fit.size, units))
    for draw in with_progress(range(fit.size), "Group terms", progressbar):
        # Leave-one-out weights are 1 / Ẑ. They are unbiased for the estimate that the chain held,
        # and for its average with fresh ones. Fresh ones alone must be quiet, and even then their
        # mean's relative variance is a bias, which we take out.
        if held := fit.held(draw):
            log_z, bias = np.array([held.factors[i].log_z, *fresh(draw, repeats)]), 0.0
        else:
            log_z = fresh(draw, FRESH_REPEATS, quiet_scale())
            bias = softmax(log_z, axis=0).var(axis=0, ddof=1) * FRESH_REPEATS
        values[draw] = logsumexp(log_z, axis=0) - np.log(len(log_z)) + np.log1p(bias)
    return values


def _labelled(fit: Fit, layout: Layout, values: np.ndarray, others: np.ndarray) -> xr.DataArray:
    """By chain, draw and those units that have data, of which `others` are some."""
    has_data = np.unique(np.concatenate([others, *(rows.unit for rows in layout.rows)]))
    dim = "_".join(layout.unit_dims)
    labels = np.array(fit.model.coords.get(dim) or range(layout.units))
    coords = {"chain": fit.stats["chain"], "draw": fit.stats["draw"], dim: labels[has_data]}
    return xr.DataArray(values[:, has_data].reshape(*fit.shape, -1), coords, list(coords))
