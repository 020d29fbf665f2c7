"""The plot of each path, with its data and its forecasts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_plots import PlotCollection, visuals

from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.fits.lost_states import check_paths
from pymc_pmmh.analysis.fits.same_model import check_same_model
from pymc_pmmh.analysis.plots.figure import (
    CHAINS,
    DATA,
    NO_DATA,
    PAST,
    draw_bands,
    new_figure,
    tidied,
    time_values,
)
from pymc_pmmh.analysis.plots.observed_series import fitted_draws, observed_series
from pymc_pmmh.model.names import variable_names

SCENARIOS = CHAINS[1:]
LEGENDS = {"matplotlib": "label", "plotly": "name", "bokeh": "legend_label"}
"""The keyword by which each backend names a line."""
MAX_PANELS = 24

type Panels = dict[str, tuple[xr.DataArray, str]]
"""By title, a series and its dim of time."""


def _panels(variables: Iterable[xr.DataArray], times: set[str]) -> Panels:
    """A titled series for each unit and component of each variable."""
    panels: Panels = {}
    for values in variables:
        for time in times.intersection(values.dims if values.size else ()):
            others = [dim for dim in values.dims if dim not in ("chain", "draw", time)]
            for index in np.ndindex(*(values.sizes[dim] for dim in others)):
                series = values.isel(dict(zip(others, index, strict=True)))
                labels = ", ".join(str(series[dim].values) for dim in others)
                panels[f"{values.name}[{labels}]" if others else str(values.name)] = series, time
    return panels


def _within(values: xr.DataArray, kept: Mapping[Any, xr.DataArray]) -> xr.DataArray:
    """The part of an array whose labels are among those `kept`, in the array's own order."""
    for dim in set(kept) & set(values.dims):
        values = values.isel({dim: values.get_index(dim).isin(np.atleast_1d(kept[dim]))})
        values = values if kept[dim].ndim else values.squeeze(dim)
    return values


def _times_after(past: np.ndarray, future: np.ndarray) -> np.ndarray:
    """Where a forecast could not continue uneven labels, its times follow at their mean spacing."""
    kinds = past.dtype.kind + future.dtype.kind
    can_be_spaced = set(kinds) <= set("Miuf")
    if not can_be_spaced or kinds == "MM" or ("M" not in kinds and future[0] > past[-1]):
        return future
    return past[-1] + (past[-1] - past[0]) / max(len(past) - 1, 1) * np.arange(1, len(future) + 1)


def _misfit(state: xr.DataArray, data: xr.DataArray) -> float:
    """The share of the data's variance that a state's mean leaves unexplained."""
    centre = state.mean(("chain", "draw"))
    shared = (dim for dim in centre.coords if dim in data.coords and not data[dim].ndim)
    if any(centre[dim].ndim or centre[dim] != data[dim] for dim in shared):
        return np.inf  # They belong to different series.
    means, observed = centre.to_series(), data.to_series()
    if not means.index.equals(observed.index):
        means = means.groupby(level=0).mean().reindex(observed.index)
    return float(((observed - means) ** 2).mean() / (observed.var(ddof=0) or np.nan))


def _host(title: str, data: xr.DataArray, states: Panels) -> str:
    """The panel for some data: that of the state which they follow best, or else their own."""
    misfits = {own: _misfit(state, data) for own, (state, _) in states.items()}
    return min(
        (own for own in misfits if misfits[own] < 0.8), key=misfits.__getitem__, default=title
    )


def _predictions(idata: xr.DataTree, forecast: Any) -> dict[str, xr.Dataset]:
    """By the name of the scenario, which is empty for a lone forecast."""
    if forecast is None:
        return {"": idata["predictions"].to_dataset()} if "predictions" in idata.children else {}
    scenarios = {"": forecast} if isinstance(forecast, xr.DataTree) else forecast
    if not all("predictions" in getattr(own, "children", ()) for own in scenarios.values()):
        raise TypeError("`forecast` must be a result of `forecast`, or a dict of them by name.")
    return {str(name): own["predictions"].to_dataset() for name, own in scenarios.items()}


def _in_time(predictions: xr.Dataset, times: Iterable[str]) -> Iterator[xr.DataArray]:
    """A vector with no dim of time gets one, if it has a row for each time of the forecast."""
    for values in predictions.values():
        dims = [dim for dim in values.dims if dim not in ("chain", "draw")]
        if dims == [f"{values.name}_dim_0"] and dims[0] not in times:
            for time in (t for t in times if predictions.sizes.get(t) == values.sizes[dims[0]]):
                values = values.rename({dims[0]: time}).assign_coords({time: predictions[time]})
                break
        yield values


def _in_time_order(fit: Fit, names: Sequence[str], times: Mapping[str, pd.Index]) -> xr.Dataset:
    """These variables of the posterior, which may have been sorted by anything."""
    posterior = fit.posterior.drop_vars(set(fit.posterior) - set(names))
    if not names or any(n not in posterior or not {*times} & {*posterior[n].dims} for n in names):
        raise ValueError(
            f"There is no path to plot: each of {names} must be in the posterior, with a dim of "
            "time."
        )
    for dim, labels in times.items():
        if dim in posterior.dims and labels.is_unique:
            order = labels.get_indexer(posterior.get_index(dim)).argsort()
            posterior = posterior.isel({dim: order})
    return posterior


def _legend(backend: str, label: str) -> dict[str, Any]:
    """The keywords that put a line in the legend."""
    if not label or backend not in LEGENDS:
        return {}
    return {LEGENDS[backend]: label} | ({"showlegend": True} if backend == "plotly" else {})


def plot_states(
    idata: xr.DataTree, var_names: Any = None, *, forecast: Any = None,
    coords: dict[str, Any] | None = None, ci_probs: Sequence[float] = (0.5, 0.9),
    model: pm.Model | None = None, latent: Any = None, backend: str | None = None, **kwargs: Any,
) -> PlotCollection:  # fmt: skip
    """Plot the median and central bands of each path, with the data and any forecast.

    A state that is always 0 or 1 is drawn as its probability of being 1. Data that follow a state
    share its panel, and all data have the bands of their fitted values. The fit is read by label,
    so it may be sorted or sliced first.

    Parameters
    ----------
    var_names
        The paths to plot, or Deterministics of them. By default, all paths.
    forecast
        A result of `forecast`, or a dict of them by the name of their scenario. By default, the
        fit's own `predictions` if it has any.
    coords
        The units, components or times to show, as `DataArray.sel` takes them.
    ci_probs
        The probability within each band.
    model, latent
        Those that `PMMH` had.
    backend, **kwargs
        Passed to `PlotCollection.wrap`.
    """
    fit = Fit(idata, model, latent, None)
    check_same_model(fit)
    check_paths(fit)
    if not (processes := fit.likelihood.processes):
        raise ValueError(
            "The model has no latent process, so there is no path to plot. For independent effects "
            "use `az.plot_forest`."
        )
    times = {dim: fit.labels(dim, n) for own in processes for dim, n in own.time_lengths.items()}
    paths = [rv.name for process in processes for rv in process.time_axes]
    names, coords = paths if var_names is None else variable_names(var_names), coords or {}
    posterior = _in_time_order(fit, names, times)
    posterior = posterior.sel({dim: at for dim, at in coords.items() if dim in posterior.dims})
    kept = {dim: at for dim, at in posterior.coords.items() if dim not in ("chain", "draw")}
    untimed = {dim: at for dim, at in kept.items() if dim not in times}

    def chosen(values: xr.DataArray, labels: Mapping[Any, xr.DataArray]) -> xr.DataArray:
        own = {dim: at for dim, at in coords.items() if dim in values.dims and dim not in kept}
        return _within(values.sel(own), labels)

    orders = {name: fit.model.named_vars_to_dims.get(name, ()) for name in names}
    in_order = (posterior[n].transpose(..., *orders[n], missing_dims="ignore") for n in names)
    states = _panels(in_order, {*times})
    data = _panels((chosen(values, kept) for values in observed_series(fit, kept)), {*times})
    hosts = {title: _host(title, series, states) for title, (series, _) in data.items()}
    titles = list(dict.fromkeys([*states, *hosts.values()]))
    if len(titles) > MAX_PANELS:
        raise ValueError(
            f"That would be {len(titles)} panels, and the limit is {MAX_PANELS}. Choose some by "
            "`coords` or `var_names`."
        )
    guests = {title: [name for name, host in hosts.items() if host == title] for title in titles}
    shown = [" and ".join(dict.fromkeys([title, *guests[title]])) for title in titles]
    redrawn = observed_series(fit, kept, fitted_draws(fit))
    fitted = _panels((chosen(values, kept) for values in redrawn), {*times})
    scenarios = _predictions(idata, forecast)
    futures = [
        _panels((chosen(values, untimed) for values in _in_time(own, times)), {*times})
        for own in scenarios.values()
    ]
    is_one_axis = len({tuple(labels) for labels in times.values()}) == 1
    kwargs["figure_kwargs"] = {"sharex": is_one_axis} | kwargs.get("figure_kwargs", {})
    plots, targets = new_figure(shown, backend, **kwargs)
    for title, target in zip(titles, targets, strict=True):
        past, time = (data | states)[title]
        visuals.labelled_x(NO_DATA, target, text=time)
        if title in states:
            draw_bands(target, time_values(past.get_index(time)), past, ci_probs, PAST)
        for guest in guests[title]:
            series, dim = data[guest]
            x = time_values(series.get_index(dim))
            visuals.scatter_xy(NO_DATA, target, x=x, y=series.values, color=DATA, size=6)
        for series, dim in (
            fitted[guest] for guest in guests[title] if guest in fitted.keys() - {title}
        ):
            # Two full sets of bands in one panel would blur.
            x = time_values(series.get_index(dim))
            draw_bands(target, x, series, sorted(ci_probs)[-1:], PAST, 0.1, with_centre=False)
        for (label, own), ahead, color in zip(scenarios.items(), futures, cycle(SCENARIOS)):
            before = time_values(
                times[time][: len(times[time]) - own.attrs.get("times_after_origin", 0)]
            )
            legend = _legend(plots.backend, label) if target is targets[0] else {}
            # For the same reason, the data's forecast hides the state's.
            for name in [guest for guest in guests[title] if guest in ahead] or {title} & {*ahead}:
                series, dim = ahead[name]
                x = _times_after(before, time_values(series.get_index(dim)))
                draw_bands(target, x, series, ci_probs, color, **legend)
                legend = {}
        if title in fitted:
            draw_bands(target, time_values(past.get_index(time)), fitted[title][0], ci_probs, PAST)
    return tidied(plots)
