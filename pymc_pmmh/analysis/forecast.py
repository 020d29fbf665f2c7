"""Continuing each draw's own path, under its own θ."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.pytensorf import find_rng_nodes, replace_rng_nodes, reseed_rngs
from pytensor.graph.basic import Variable

from pymc_pmmh.analysis.fit import Fit, with_progress
from pymc_pmmh.analysis.future import dates_at, future_rows, longer_data, next_labels, unmasked
from pymc_pmmh.estimators.filter import Filter
from pymc_pmmh.estimators.likelihood import check_count
from pymc_pmmh.estimators.run import UNTWISTED, Run
from pymc_pmmh.graph.system import System
from pymc_pmmh.process.schedule import as_times, check_times
from pymc_pmmh.process.tracing import copied, in_order, rebuild


def forecast(
    idata: xr.DataTree, periods: int | None = None, *, times: Any = None,
    data: Mapping[str, Any] | None = None, model: pm.Model | None = None, latent: Any = None,
    guide: Any = None, random_seed: Any = None, progressbar: bool = True,
) -> xr.DataTree:  # fmt: skip
    """Simulate states and observations past the end of the data, once for each draw.

    Parameters
    ----------
    idata
        A fit whose posterior holds the paths.
    periods, times
        How many more of the process's regular steps to take, or else the later times to keep.
    data
        The future rows, and only those, of each `pm.Data` that varies with time.
    model, latent
        Those that `PMMH` had. A `guide` has no part in a forecast, and is ignored.

    Returns
    -------
    A tree whose `predictions` hold the states and the observed variables under their own names.
    """
    if (periods is None) == (times is None):
        raise ValueError("Give either `periods` or `times`.")
    fit, rng = Fit(idata, model, latent, None), np.random.default_rng(random_seed)
    processes = [f for f in fit.likelihood.filters if not f.is_iid]
    if not processes:
        raise ValueError("The model has no latent process to forecast.")
    paths = {rv: _draws(fit, rv) for rv in fit.likelihood.structure.latents}
    longer = longer_data(fit.model, data or {}, {f.axes[1][0] for f in processes})
    variables, coords = {}, {}
    for process in processes:
        future = _future_times(process, periods, times)
        [dim], length = process.axes[1], process.system.timeline.kept.shape[1]
        coords[dim] = _labels(
            fit.model.coords.get(dim), process.system.timeline.times, future, times is None
        )
        if dim in fit.model.dim_lengths:
            total = pt.as_tensor(np.int64(length + future.shape[1]))
            if longer.setdefault(fit.model.dim_lengths[dim], total).data != total.data:
                raise ValueError(
                    f"`data` must have {future.shape[1]} rows along '{dim}': the future ones only."
                )
        continued = _states(fit, process, future, paths, longer, rng, progressbar)
        for rv, (axis, values) in continued.items():
            variables[rv.name] = process.dims(rv), values
            paths[rv] = np.concatenate([paths[rv], values], axis + 1)
    variables |= _observations(fit, paths, longer, rng, progressbar)

    predictions = xr.Dataset(
        {
            name: (("chain", "draw", *dims), values.reshape(*fit.shape, *values.shape[1:]))
            for name, (dims, values) in variables.items()
        },
        attrs={"sample_dims": ["chain", "draw"]},
    )
    known = fit.model.coords | {dim: fit.stats[dim].values for dim in ("chain", "draw")} | coords
    grown = {dim for dim, length in fit.model.dim_lengths.items() if length in longer} - set(coords)
    labelled = [dim for dim in predictions.dims if known.get(dim) is not None and dim not in grown]
    return xr.DataTree.from_dict(
        {"predictions": predictions.assign_coords({d: list(known[d]) for d in labelled})}
    )


def _draws(fit: Fit, rv: Variable) -> np.ndarray:
    if rv.name not in fit.idata["posterior"]:
        raise ValueError(
            f"The fit has no draws of '{rv.name}' to continue: keep it in `var_names`."
        )
    values = fit.idata["posterior"][rv.name].values[:, : fit.shape[1]]
    return values.reshape(fit.size, *values.shape[2:])


def _future_times(process: Filter, periods: int | None, times: Any) -> np.ndarray:
    """A row for each unit."""
    past = process.system.timeline.times
    if periods is None:
        future = np.atleast_1d(as_times(times, process.name.strip("'"), "times"))
        if not (future[..., 0] > np.nanmax(past, axis=1)).all():
            raise ValueError(
                f"`times` must begin after the last time of {process.name}, {np.nanmax(past):g}."
            )
        return np.broadcast_to(future, (len(past), future.shape[-1]))
    rows = [
        next_labels(row[~np.isnan(row)], check_count(periods, "periods", 10**6)) for row in past
    ]
    if any(row is None for row in rows):
        raise ValueError(
            f"The times of {process.name} are uneven, so give `times` in place of `periods`."
        )
    return np.array(rows)


def _labels(labels: Any, past: np.ndarray, future: np.ndarray, regular: bool) -> Any:
    """The time coordinate continued, or failing that the new times or positions."""
    count = future.shape[1]
    positions = past.shape[1] + np.arange(count)
    if labels is None:
        return positions
    steps, shared = next_labels(past[0], count), (future == future[0]).all()
    in_step = regular or (steps is not None and np.allclose(steps, future[0]))
    if in_step and (continued := next_labels(labels, count)) is not None:
        return continued
    if shared and (dates := dates_at(labels, past[0], future[0])) is not None:
        return dates
    own_clock = np.array_equal(labels, past[0])
    return future[0] if own_clock or (shared and future[0, 0] > np.nanmax(past)) else positions


def _states(
    fit: Fit, process: Filter, future: np.ndarray, paths: Mapping[Variable, np.ndarray],
    longer: Mapping[Variable, Variable], rng: np.random.Generator, progressbar: bool,
) -> dict[Variable, tuple[int, np.ndarray]]:  # fmt: skip
    """Each path's axis of time and its continuation, by the filter's kernels on one particle."""
    old = process.system
    grid = np.column_stack([np.nanmax(old.timeline.times, axis=1), future])
    latents, last = [], np.zeros((fit.size, old.units, old.size))
    for latent in old.latents:
        dynamics, [axis] = latent.dynamics, latent.time_axes
        check_times(dynamics.name, grid, grid[:, 0], dynamics.max_dt)
        step = rebuild(dynamics.step, longer)
        dynamics = replace(
            dynamics, step=step, times=pt.as_tensor(grid), t0=pt.as_tensor(grid[:, 0])
        )
        latents.append(replace(latent, dynamics=dynamics))
        for rv in latent.cells:
            unit, _, component = (cells.take(0, axis) for cells in old.cells[rv])
            for lag in range(latent.lags):
                last[:, unit, component + lag * component.size // old.units] = paths[rv].take(
                    -1 - lag, axis + 1
                )
    system = System(latents, [], fit.parameters, first_index=old.timeline.kept.shape[1] - 1)
    run = Run(system, UNTWISTED, 1)
    memory = run.memory(run.longest)
    kept = system.timeline.kept - system.timeline.first_step[:-1, None]
    states = np.empty((fit.size, old.units, future.shape[1], old.size))
    memory.frames[0, -1, 1:] = -np.inf
    for draw in with_progress(range(fit.size), "Forecasting states", progressbar):
        system.env.fill(run.plan.env, fit.thetas[draw].copy())
        for unit in range(old.units):
            memory.frames[0, : old.size, 0] = last[draw, unit]
            seed = int(rng.integers(2**63))
            if np.isnan(run.advance(memory, unit, seed, 1, run.lengths[unit])[0]):
                raise ValueError(
                    f"The state of {process.name} became NaN in the forecast, at "
                    f"{fit.parameters.describe(fit.thetas[draw])}. Check the future `data`."
                )
            states[draw, unit] = memory.frames[kept[unit, 1:], : old.size, 0]
    continued = {}
    for latent in old.latents:
        [axis] = latent.time_axes
        for rv in latent.cells:
            unit, _, component = (cells.take([0], axis) for cells in old.cells[rv])
            time = np.arange(future.shape[1]).reshape(-1, *[1] * (rv.ndim - axis - 1))
            continued[rv] = axis, states[:, unit, time, component].astype(rv.dtype)
    return continued


def _can_be_drawn(rv: Variable) -> bool:
    """PyMC gives a CustomDist that has only a density a `random` that raises."""
    random = getattr(rv.owner.op, "_random_fn", None)
    return not getattr(random, "__qualname__", "").startswith("default_not_implemented")


def _observations(
    fit: Fit, paths: Mapping[Variable, np.ndarray], longer: Mapping[Variable, Variable],
    rng: np.random.Generator, progressbar: bool,
) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:  # fmt: skip
    """The new rows of each observed variable that the longer paths and data give some."""
    model, structure = fit.model, fit.likelihood.structure
    inputs = {rv: pt.tensor(dtype=rv.dtype, shape=values.shape[1:]) for rv, values in paths.items()}
    structure.trial.known |= {inputs[rv]: values[0] for rv, values in paths.items()}
    new, graphs, dims = {**structure.stand_ins, **longer, **inputs}, {}, {}
    for rv in in_order(model.observed_RVs):
        name = rv.name
        if f"{name.removesuffix('_observed')}_unobserved" in model.named_vars:
            name = name.removesuffix("_observed")
        shape = structure.trial.shape(rebuild([model[name]], structure.stand_ins)[0])
        try:
            whole = rv if name == rv.name else unmasked(rv, shape)
            found = future_rows(whole, shape, structure.stand_ins, new, structure.trial)
        except (ValueError, IndexError, AssertionError) as error:
            raise ValueError(
                f"'{name}' cannot be carried into the future: {error}\nEverything that it reads "
                "and that varies with time must be a `pm.Data`, with its future rows in `data`."
            ) from error
        if found and not _can_be_drawn(whole):
            warnings.warn(
                f"The forecast leaves out '{name}': give its CustomDist a `random` or a `dist`.",
                stacklevel=3,
            )
        elif found:
            graphs[name], axis = found
            given = model.named_vars_to_dims.get(name) or [None] * len(shape)
            dims[name] = tuple(dim or f"{name}_dim_{i}" for i, dim in enumerate(given))
            if name == rv.name:
                new[rv] = pt.concatenate([structure.stand_ins[rv], graphs[name]], axis)
    if not graphs:
        return {}
    outputs = replace_rng_nodes(copied(list(graphs.values())))
    function = fit.parameters.compile(outputs, list(inputs.values()))
    reseed_rngs(find_rng_nodes(outputs), int(rng.integers(2**63)))
    draws = [
        function(fit.thetas[draw], *(values[draw] for values in paths.values()))
        for draw in with_progress(range(fit.size), "Forecasting data", progressbar)
    ]
    return {
        name: (dims[name], np.array(values))
        for name, values in zip(graphs, zip(*draws, strict=True), strict=True)
    }
