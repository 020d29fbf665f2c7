"""Forecasts and scenarios, which continue each draw's own path."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.fits.lost_states import check_paths
from pymc_pmmh.analysis.fits.same_model import check_same_model
from pymc_pmmh.analysis.forecasting.carried import Carried
from pymc_pmmh.analysis.forecasting.feedback import carried_with_feedback
from pymc_pmmh.analysis.forecasting.future_data import FutureData
from pymc_pmmh.analysis.forecasting.future_model import FutureModel
from pymc_pmmh.analysis.forecasting.future_times import (
    TimeLabels,
    continuations,
    leaves_the_fitted_times,
    time_labels,
)
from pymc_pmmh.analysis.forecasting.interventions import intervene
from pymc_pmmh.analysis.forecasting.projection import Projection
from pymc_pmmh.analysis.output import as_dataset
from pymc_pmmh.analysis.placement import time_axis
from pymc_pmmh.model.names import dims_in_fit


def forecast(
    idata: xr.DataTree, periods: int | None = None, *, times: Any = None,
    data: Any = None, origin: Any = None, do: Mapping[Any, Any] | None = None,
    model: pm.Model | None = None, latent: Any = None, guide: Any = None, random_seed: Any = None,
    progressbar: bool = True,
) -> xr.DataTree:  # fmt: skip
    """Simulate states and observations on from the end of the data, once for each draw.

    Each draw's path goes on under that draw's parameters. Both are read from `idata.posterior` by
    label, so a fit may be thinned, sorted or edited first. Forecasts with the same `random_seed`
    share their randomness, so they may be compared draw by draw.

    Parameters
    ----------
    idata
        A fit whose posterior holds the paths.
    periods
        How many more times to keep, if the times of the process are evenly spaced.
    times
        In place of `periods`, the later times at which to keep the state.
    data
        A dict or a data frame with the future rows of each `pm.Data` that varies with time. Rows
        that are labelled with times are found by label; an array holds the future rows only, and a
        number stands for all of them. A `pm.Data` that is observed takes the forecast's own draws,
        unless it is given here.
    origin
        The label of the fitted time from which to go on, by default the last. `periods` and `data`
        count from it. The path up to there has seen all the data, so this is no backtest.
    do
        The values that some parameters take after the origin: numbers, arrays, or DataArrays, which
        may have the dims `chain` and `draw`.
    model, latent, guide
        Those that `PMMH` had. The `guide` serves only to check that the model is that of the fit.

    Returns
    -------
    A tree whose `predictions` hold the states, the observed variables and the Deterministics.
    """
    if (periods is None) == (times is None):
        raise ValueError("Give either `periods` or `times`.")
    fit = Fit(idata, model, latent, None)
    if not fit.likelihood.processes:
        raise ValueError("The model has no latent process to forecast.")
    check_same_model(Fit(idata, model, latent, guide) if isinstance(guide, Mapping) else fit)
    draws = {rv: fit.draws(rv.name) for rv in fit.likelihood.structure.latents}
    check_paths(fit)
    processes, back = continuations(fit, origin, periods, times)
    parameters, thetas = fit.parameters, fit.thetas_as_they_stand()
    changed = intervene(fit, thetas, do or {})
    layout = zip(parameters.rvs, parameters.spans.values(), parameters.shapes, strict=True)
    draws |= {rv: thetas[:, at].reshape(fit.size, *own).astype(rv.dtype) for rv, at, own in layout}

    future = FutureModel(
        fit.likelihood.structure,
        [(latent, own.times) for own in processes for latent in own.layout.latents],
        draws, back, changed, partial(time_axis, fit.likelihood),
    )  # fmt: skip
    future_data = FutureData(future)
    labels = time_labels(processes, fit.model.coords, times is None)
    rows = future_data.read({} if data is None else data, labels)
    carried, feeds = carried_with_feedback(future_data, rows)
    if any(leaves_the_fitted_times(p.layout.timeline.times, p.start, p.times) for p in processes):
        future_data.check_all_given(carried, rows)
    read = set(ancestors(carried.graphs))
    if idle := [v.name for v in changed if v not in read]:
        raise ValueError(
            f"`do` names {idle}, but nothing after the origin reads that. To change the parameters "
            "whose prior it sets, name those."
        )
    for name, reason in carried.left_out.items():
        warnings.warn(f"The forecast leaves out '{name}': {reason}", stacklevel=2)

    seed = int(np.random.default_rng(random_seed).integers(2**63))
    results, lost = Projection(fit, processes, future, carried, feeds, progressbar).run(
        thetas, seed
    )
    predictions = _labelled(fit, results, carried, labels)
    if back:
        predictions.attrs["times_after_origin"] = back
    if lost.any():
        warnings.warn(
            f"The forecast lost {lost.mean():.1%} of its draws, which are NaN in it: they passed "
            "the `max_events` of `gillespie`, or met an invalid rate or draw.",
            stacklevel=2,
        )
        predictions = predictions.where(xr.Variable(("chain", "draw"), ~lost.reshape(fit.shape)))
    return xr.DataTree.from_dict({"predictions": predictions})


def _labelled(
    fit: Fit, results: Mapping[str, np.ndarray], carried: Carried, times: Mapping[str, TimeLabels]
) -> xr.Dataset:
    """A dim that has only its future rows loses the model's labels, which are the past's."""
    model = fit.model
    variables = {name: (dims_in_fit(model, name, v.ndim - 1), v) for name, v in results.items()}
    rows = (carried.rows | carried.deterministics).items()
    cut = {variables[name][0][own.axis] for name, own in rows if len(own.positions)}
    coords = {dim: labels for dim, labels in model.coords.items() if dim not in cut}
    coords |= {dim: own.future for dim, own in times.items()}
    # Data that read lags have fewer rows than the path, and so a dim that ends as its does.
    ends = {model.coords[dim][-1]: dim for dim in times if model.coords.get(dim)}
    for name, own in rows:
        dim = variables[name][0][own.axis] if len(own.positions) else ""
        time = ends.get((model.coords.get(dim) or [None])[-1])
        if time and len(coords[time]) == len(own.positions):
            coords.setdefault(dim, coords[time])
    for name, own in carried.deterministics.items():
        dims = variables[name][0]
        if not len(own.positions) and (cut.intersection(dims) or len(set(dims)) < len(dims)):
            del variables[name]
    return as_dataset(variables, coords, {dim: fit.stats[dim].values for dim in ("chain", "draw")})
