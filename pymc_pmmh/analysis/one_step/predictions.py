"""One-step-ahead predictions: each observation as it was foreseen from the earlier ones."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_pmmh.analysis.evaluator import Draws
from pymc_pmmh.analysis.fits.fit import Fit, most_central
from pymc_pmmh.analysis.fits.same_model import check_same_model
from pymc_pmmh.analysis.observed import Observed, redrawn
from pymc_pmmh.analysis.one_step.filtering import StepAhead
from pymc_pmmh.analysis.one_step.lagged_rows import draw_rows
from pymc_pmmh.analysis.one_step.variables import (
    predictable,
    read_at_the_same_time,
    reading_the_past,
)
from pymc_pmmh.analysis.output import as_dataset, with_progress
from pymc_pmmh.analysis.placement import time_axis
from pymc_pmmh.estimators.likelihood import Likelihood, check_count
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.model.names import dims_in_fit

BUDGET, MOST_FROM_A_RUN = 1e9, 16
"""Where the filters would take more nanoseconds than this, each run gives several draws."""
OVERHEAD = 1e5
"""Rough nanoseconds for each stage of each series, beside its filter."""


def one_step_ahead(
    idata: xr.DataTree | Mapping[str, Any], *, draws: int = 1000, num_particles: int | None = None,
    model: pm.Model | None = None, latent: Any = None, guide: Any = "auto",
    random_seed: Any = None, progressbar: bool = True,
) -> xr.DataTree:  # fmt: skip
    """Draw each observation given only the earlier ones, and each state given the data so far.

    Draws at different times are independent of each other, given the parameters: they are no path.

    Parameters
    ----------
    idata
        A fit, or a dict with a value for each parameter. Only values that were fitted to earlier
        data make the predictions out of sample.
    draws
        How many to make, in one chain. They are spread evenly over the draws of a fit.
    num_particles
        For each series, where no method is exact. By default, enough for independent runs to agree.
    model, latent, guide
        Those that `PMMH` had.

    Returns
    -------
    A tree with `posterior_predictive` and `observed_data`, for ArviZ's plots, and `filtered`.
    """
    draws = check_count(draws, "draws")
    particles = None if num_particles is None else check_count(num_particles, "num_particles")
    rng = np.random.default_rng(random_seed)
    if isinstance(idata, Mapping) and not isinstance(idata, xr.DataTree):
        likelihood = Likelihood(pm.modelcontext(model), latent, guide)
        posterior = likelihood.parameters.from_point(idata)[None]
    else:
        fit = Fit(idata, model, latent, guide)
        check_same_model(fit)
        likelihood, latent, posterior = fit.likelihood, fit.latent, fit.thetas_as_they_stand()
    if not likelihood.processes:
        raise ValueError("The model has no latent process, so its data have no order in time.")
    structure, model = likelihood.structure, likelihood.model
    unguided = Likelihood(model, latent) if likelihood.has_guide else likelihood
    central = posterior[most_central(posterior)].copy()
    filters = [
        StepAhead(estimator, layout, plain.simulate, central, particles, rng)
        for estimator, layout, plain in zip(
            likelihood.estimators, likelihood.layouts, unguided.estimators, strict=True
        )
        if layout.is_process
    ]
    thetas, predicted, filtered, whole_states = _states(
        likelihood, filters, posterior, draws, progressbar
    )
    for own in filters:
        own.warn_if_rough()

    variables = list(predictable(likelihood))
    point = {model[name]: v for name, v in likelihood.parameters.to_point(thetas[0]).items()}
    point |= {rv: values[0] for rv, values in filtered.items()}
    afresh = list(read_at_the_same_time(likelihood, variables, point))
    lagged = reading_the_past(likelihood)
    present = [own for own in variables if own.name not in lagged]
    if any(rv not in [own.rv for own in present] for pair in afresh for rv in pair):
        raise ValueError(
            f"Data are read by others of the same time, and {list(lagged)} read a lag, a running "
            "sum or a series' own effect. Make that a named state."
        )
    rows = redrawn(structure, present, thetas, predicted, int(rng.integers(2**63)), afresh)
    for variable in (own for own in variables if own.name in lagged):
        layout = lagged[variable.name]
        place = time_axis(likelihood, variable.name, variable.data.shape)
        assert place is not None
        rows[variable.name] = draw_rows(
            structure.parameters, layout, variable, *place, thetas, whole_states[layout], rng
        )
    predictive, observed, coords = _for_arviz(variables, rows, model.coords)
    paths = (rv for process in likelihood.processes for rv in process.cells)
    states = {rv.name: (dims_in_fit(model, rv.name, rv.ndim), filtered[rv]) for rv in paths}
    samples = {"chain": [0], "draw": range(draws)}
    groups = {
        "posterior_predictive": as_dataset(predictive, coords, samples),
        "observed_data": as_dataset(observed, coords, {}),
        "filtered": as_dataset(states, model.coords, samples),
    }
    return xr.DataTree.from_dict(groups)


def _states(
    likelihood: Likelihood, filters: Sequence[StepAhead], posterior: np.ndarray, draws: int,
    progressbar: bool,
) -> tuple[np.ndarray, Draws, Draws, dict[Layout, np.ndarray]]:  # fmt: skip
    """The θ of each draw, and each latent variable as it was predicted and as it was filtered.

    The last result has the whole predicted state of each process whose data read its past.
    """
    cost = sum(
        f.cost(own.settings) + OVERHEAD * f.layout.units for f in filters for own in f.stages
    )
    runs = math.ceil(draws / np.clip(draws * cost / BUDGET, 1, MOST_FROM_A_RUN))
    thetas = np.empty((draws, posterior.shape[1]))
    cells = {rv: at for own in filters for rv, at in own.layout.cells.items()}
    both = {rv: np.empty((2, draws, *at.unit.shape), rv.dtype) for rv, at in cells.items()}
    wholes = {
        layout: np.empty((draws, *layout.timeline.kept.shape, layout.size))
        for layout in reading_the_past(likelihood).values()
    }
    groups = np.array_split(np.arange(draws), runs)
    for run in with_progress(range(runs), "One step ahead", progressbar):
        group = groups[run]
        thetas[group] = theta = posterior[int((run + 0.5) / runs * len(posterior))].copy()
        for own in filters:
            states = np.moveaxis(own.draw(theta, len(group)), -1, 1)
            if np.isnan(states).any():
                place = likelihood.parameters.describe(theta)
                raise ValueError(f"The filter cannot go on. At {place}, {own.explain(theta)}.")
            for rv, at in own.layout.cells.items():
                both[rv][:, group] = states[:, :, *at]
            if own.layout in wholes:
                wholes[own.layout][group] = states[0]
    predicted, filtered = ({rv: values[i] for rv, values in both.items()} for i in range(2))
    return thetas, predicted, filtered, wholes


def _for_arviz(
    variables: Sequence[Observed], rows: Mapping[str, np.ndarray], coords: Mapping[str, Any]
) -> tuple[Any, Any, Any]:
    """The draws, the data and their coords.

    ArviZ's plots need vectors, and take NaN for a value below all.
    """
    predictive, observed, coords = {}, {}, dict(coords)
    for own in variables:
        predictive[own.name] = own.dims, rows[own.name]
        if (seen := ~np.isnan(own.data)).all():
            observed[own.name] = own.dims, own.data
        if seen.any() and (own.data.ndim > 1 or not seen.all()):
            name = f"{own.name}_observed"
            predictive[name] = (f"{name}_dim_0",), rows[own.name][:, seen]
            observed[name] = (f"{name}_dim_0",), own.data[seen].astype(own.whole.dtype)
            if seen.ndim == 1 and (labels := coords.get(own.dims[0])):
                coords[f"{name}_dim_0"] = list(compress(labels, seen))
    return predictive, observed, coords
