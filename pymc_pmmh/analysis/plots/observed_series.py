"""A model's observed data as labelled series in time, to be shown beside its paths."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.observed import Observed, observed_variables, redrawn
from pymc_pmmh.analysis.placement import row_numbers
from pymc_pmmh.model.layout import Layout, Rows

DRAWS = 1000


def fitted_draws(fit: Fit) -> dict[str, np.ndarray]:
    """The data that read a process, drawn again around some of the paths."""
    structure, chosen = fit.likelihood.structure, fit.spread(DRAWS)
    names = {rows.term.name for process in fit.likelihood.processes for rows in process.rows}
    variables = [v for v in observed_variables(structure) if v.name in names and v.can_be_drawn]
    try:
        latents = {rv: fit.draws(rv.name)[chosen] for rv in structure.latents}
        return redrawn(structure, variables, fit.thetas_as_they_stand()[chosen], latents, seed=0)
    except ValueError:  # The fit was sliced, so its paths are not whole.
        return {}


def observed_series(
    fit: Fit, kept: Mapping[Any, xr.DataArray], draws: Mapping[str, np.ndarray] | None = None
) -> Iterator[xr.DataArray]:
    """The data that read a process, along its dim of time, or else these `draws` of them.

    `kept` has the fit's own labels.
    """
    variables = {own.name: own for own in observed_variables(fit.likelihood.structure)}
    for process in fit.likelihood.processes:
        for rows in process.rows:
            name, data = rows.term.name, rows.term.data
            if data is None or (draws is not None and name not in draws):
                continue
            own = variables[name]
            values = xr.DataArray(own.data, dims=own.dims, name=name)
            if draws is not None:
                values = xr.DataArray(
                    draws[name][None], dims=("chain", "draw", *own.dims), name=name
                )
            if process.time_lengths.keys() & own.dims:
                yield values.assign_coords({d: fit.labels(d, values.sizes[d]) for d in own.dims})
            elif data.size == np.size(rows.term.present):
                yield from _by_series(fit, process, rows, own, values, kept)


def _by_series(
    fit: Fit, process: Layout, rows: Rows, own: Observed, values: xr.DataArray,
    kept: Mapping[Any, xr.DataArray],
) -> Iterator[xr.DataArray]:  # fmt: skip
    """Data with no dim of time, placed by the series and the time that each row reads."""
    time, numbers = process.time_dim, row_numbers(fit.likelihood.structure, rows.term).ravel()
    elements = np.argsort(numbers)[(numbers < 0).sum() :][rows.flat]
    samples = values.dims[: values.ndim - own.data.ndim]
    flat = values.values.reshape(*values.shape[: len(samples)], -1)[..., elements]
    times = fit.labels(time, process.timeline.length)[rows.time]
    data = xr.DataArray(flat, {time: times}, (*samples, time))
    rv, cells = next(iter(process.cells.items()))
    sizes = dict(zip(process.dims(rv), cells.unit.shape, strict=True))
    labels = {dim: fit.labels(dim, sizes[dim]) for dim in process.unit_dims}
    for unit, series in enumerate(product(*labels.values())):
        place = dict(zip(labels, series, strict=True))
        if all(at in np.atleast_1d(kept.get(dim, at)) for dim, at in place.items()):
            title = f"{own.name}[{', '.join(map(str, series))}]" if series else own.name
            chosen = np.flatnonzero(rows.unit == unit)
            in_time = chosen[np.argsort(rows.time[chosen], kind="stable")]
            yield data.isel({time: in_time}).assign_coords(place).rename(title)
