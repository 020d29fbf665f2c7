"""Pictures of a fit, on any backend of `arviz_plots`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_plots import PlotCollection, visuals

from pymc_pmmh.analysis.diagnose import filter_health, noise_at_draws
from pymc_pmmh.analysis.fit import Fit
from pymc_pmmh.graph.structure import variable_names

PAST, FUTURE, DATA = "#1f77b4", "#e8751a", "#333333"
CHAINS = (PAST, FUTURE, "#2ca02c", "#9467bd", "#8c564b", "#e377c2")
MAX_PANELS = 24
NO_DATA = xr.DataArray(np.nan)


def _figure(
    titles: Sequence[str], backend: str | None, **kwargs: Any
) -> tuple[PlotCollection, list[Any]]:
    columns = 1 + (len(titles) > 4)
    size = {
        "figsize": (400 + 500 * columns, 40 + 220 * -(-len(titles) // columns)),
        "figsize_units": "dots",
    }
    kwargs["figure_kwargs"] = size | kwargs.get("figure_kwargs", {})
    panels = xr.Dataset(dict.fromkeys(titles, 0))
    plots = PlotCollection.wrap(
        panels, cols=["__variable__"], backend=backend, **{"col_wrap": columns} | kwargs
    )
    targets = [plots.get_target(title, {}) for title in titles]
    for title, target in zip(titles, targets, strict=True):
        visuals.labelled_title(NO_DATA, target, text=title)
    return plots, targets


def _series(values: xr.DataArray, time: str) -> Iterator[tuple[str, xr.DataArray]]:
    """One titled series for each unit and component."""
    others = [dim for dim in values.dims if dim not in ("chain", "draw", time)]
    for index in np.ndindex(*(values.sizes[dim] for dim in others)):
        labels = ", ".join(str(values[dim].values[i]) for dim, i in zip(others, index, strict=True))
        yield (
            f"{values.name}{f'[{labels}]' * bool(others)}",
            values.isel(dict(zip(others, index, strict=True))),
        )


def _axis(values: xr.DataArray, time: str) -> np.ndarray:
    index = values.get_index(time)
    return np.asarray(index.to_timestamp() if hasattr(index, "to_timestamp") else index)


def _bands(target: Any, draws: xr.DataArray, time: str, probs: Sequence[float], color: str) -> None:
    x, samples = _axis(draws, time), ("chain", "draw")
    for prob in probs:
        low, high = draws.quantile([(1 - prob) / 2, (1 + prob) / 2], samples).values
        visuals.fill_between_y(
            NO_DATA, target, x=x, y_bottom=low, y_top=high, color=color, alpha=0.22
        )
    visuals.line_xy(NO_DATA, target, x=x, y=draws.median(samples).values, color=color, width=1.2)


def _tracks(state: xr.DataArray, data: xr.DataArray) -> bool:
    """Whether data are the state plus noise, near enough to share its panel."""
    centre = state.mean(("chain", "draw"))
    return centre.shape == data.shape and float(((data.values - centre) ** 2).mean()) < 0.8 * float(
        data.var()
    )


def plot_states(
    idata: xr.DataTree, var_names: Any = None, *, forecast: xr.DataTree | None = None,
    coords: dict[str, Any] | None = None, ci_probs: Sequence[float] = (0.5, 0.9),
    model: pm.Model | None = None, latent: Any = None, backend: str | None = None, **kwargs: Any,
) -> PlotCollection:  # fmt: skip
    """Plot the median and central bands of each path, with the data and any forecast.

    Data that track a state share its panel. `var_names` may name Deterministics of the path too,
    `coords` selects units, components or times, and `forecast` defaults to the fit's own
    `predictions`. Further keywords go to `PlotCollection.wrap`.
    """
    fit = Fit(idata, model, latent, None)
    processes = [f for f in fit.likelihood.filters if not f.is_iid]
    time_dims = {f.axes[1][0] for f in processes}
    names = (
        [rv.name for f in processes for rv in f.system.cells]
        if var_names is None
        else variable_names(var_names)
    )
    posterior, source = idata["posterior"].to_dataset(), idata if forecast is None else forecast
    if not names or any(
        name not in posterior or not time_dims & set(posterior[name].dims) for name in names
    ):
        raise ValueError(
            f"There is no path to plot: each of {names} must be in the posterior, with a dim of time."
        )
    predictions = (
        source["predictions"].to_dataset() if "predictions" in source.children else xr.Dataset()
    )

    def panels(
        variables: Sequence[xr.DataArray], future: bool = False
    ) -> dict[str, tuple[xr.DataArray, str]]:
        found = {}
        for values in variables:
            for time in time_dims.intersection(values.dims):
                chosen = {
                    d: v
                    for d, v in (coords or {}).items()
                    if d in values.dims and not (future and d == time)
                }
                found |= {
                    title: (series, time) for title, series in _series(values.sel(chosen), time)
                }
        return found

    states, ahead = (
        panels([posterior[name] for name in names]),
        panels(list(predictions.values()), True),
    )
    data = panels(list(_observed(fit, posterior, processes)))
    hosts = {
        title: next((own for own, (state, _) in states.items() if _tracks(state, series)), title)
        for title, (series, _) in data.items()
    }
    titles = list(dict.fromkeys([*states, *hosts.values()]))
    if len(titles) > MAX_PANELS:
        raise ValueError(
            f"That would be {len(titles)} panels, and the limit is {MAX_PANELS}. Choose some by `coords` or `var_names`."
        )
    shown = [" and ".join([t, *(d for d, host in hosts.items() if host == t != d)]) for t in titles]
    plots, targets = _figure(shown, backend, **kwargs)
    for title, target in zip(titles, targets, strict=True):
        if title in states:
            _bands(target, *states[title], ci_probs, PAST)
        guests = [name for name, host in hosts.items() if host == title]
        for series, time in map(data.__getitem__, guests):
            visuals.scatter_xy(
                NO_DATA, target, x=_axis(series, time), y=series.values, color=DATA, size=6
            )
        for name in dict.fromkeys([title, *guests]):
            if name in ahead:
                _bands(target, *ahead[name], ci_probs, FUTURE)
    return plots


def _observed(fit: Fit, posterior: xr.Dataset, processes: Sequence[Any]) -> Iterator[xr.DataArray]:
    """The data that read a process, with NaN in their gaps, along its dim of time."""
    for process in processes:
        [time] = process.axes[1]
        for rows in process.system.rows:
            name, data = rows.term.name, rows.term.data
            if data is None:
                continue
            dims = fit.model.named_vars_to_dims.get(name, ())
            if (
                time in dims and name in posterior
            ):  # PyMC has put the data among the imputed values.
                values = posterior[name].astype(float)
                yield values.isel(chain=0, draw=0, drop=True).where(
                    values.std(("chain", "draw")) < 1e-9 * abs(values).max()
                )
            elif time in dims:
                yield xr.DataArray(
                    data, {d: posterior[d] for d in dims if d in posterior.dims}, dims, name
                )
            elif data.size == np.size(rows.term.present):
                labels = posterior[time].values[rows.time]
                yield xr.DataArray(data.ravel()[rows.flat], {time: labels}, time, name)


def plot_estimator(
    idata: xr.DataTree, *, model: pm.Model | None = None, latent: Any = None, guide: Any = "auto",
    estimator: Callable[..., Any] | None = None, random_seed: Any = None, progressbar: bool = True,
    backend: str | None = None, **kwargs: Any,
) -> PlotCollection:  # fmt: skip
    """Plot the trace of log Ẑ, its noise across the posterior, and each filter's ESS over time.

    `model`, `latent`, `guide` and `estimator` are those that `PMMH` had. Further keywords go to
    `PlotCollection.wrap`.
    """
    fit, rng = Fit(idata, model, latent, guide, estimator), np.random.default_rng(random_seed)
    health, log_z = filter_health(fit, rng), fit.stats["log_z_hat"]
    titles = ["log Ẑ by draw, for each chain", "Standard deviation of log Ẑ, against log Ẑ"]
    titles += [
        f"ESS of a bootstrap filter of {name} over time, as a share of its particles"
        for name in health
    ]
    plots, (trace, noise, *others) = _figure(titles, backend, **kwargs)
    for number, chain in enumerate(log_z.values):
        visuals.line_xy(
            NO_DATA,
            trace,
            x=log_z["draw"].values,
            y=chain,
            color=CHAINS[number % len(CHAINS)],
            alpha=0.7,
            width=0.8,
        )
    draws, variances = noise_at_draws(fit, rng, progressbar)
    levels = log_z.values.ravel()[draws]
    visuals.scatter_xy(NO_DATA, noise, x=levels, y=np.sqrt(variances), color=PAST)
    visuals.line_xy(
        NO_DATA,
        noise,
        x=np.array([levels.min(), levels.max()]),
        y=np.ones(2),
        color=DATA,
        width=0.8,
    )
    for target, own in zip(others, health.values(), strict=True):
        visuals.line_xy(
            NO_DATA,
            target,
            x=_axis(own["ess"], "time"),
            y=own["ess"].min("unit").values,
            color=PAST,
            width=1,
        )
    return plots
