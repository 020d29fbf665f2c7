"""An earlier fit's draws, as positions of a model that may since have changed."""

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata

from pymc_pmmh.model.names import dims_in_fit
from pymc_pmmh.model.parameters import Parameters

MOST_DRAWS, FEWEST_DRAWS = 1500, 20


def earlier_draws(idata: xr.DataTree, parameters: Parameters) -> xr.Dataset:
    """All that warm-up needs of a fit: the draws of what are parameters now."""
    if "posterior" not in getattr(idata, "children", ()):
        raise TypeError("`warm_start` must be the result of `pm.sample`, with its `posterior`.")
    posterior = idata["posterior"].to_dataset()
    if not {"chain", "draw"} <= set(posterior.dims):
        raise ValueError("`warm_start` has lost a dim. Select with a list, as in `sel(chain=[0])`.")
    names = [rv.name for rv in parameters.rvs]
    if not (common := [name for name in names if name in posterior]):
        raise ValueError(f"`warm_start` has draws of none of the model's parameters, {names}.")
    return posterior[common].isel(draw=slice(-MOST_DRAWS, None)).load()


def earlier_positions(
    chain: xr.Dataset, parameters: Parameters, rng: np.random.Generator
) -> np.ndarray | None:
    """One chain's draws, completed from the prior. None if the prior now rules most of them out."""
    count, default = chain.sizes["draw"], parameters.constrain(parameters.default_position)[2]
    thetas = np.full((count, parameters.size), np.nan)
    for rv, span, shape in zip(
        parameters.rvs, parameters.spans.values(), parameters.shapes, strict=True
    ):
        if rv.name in chain and chain[rv.name].ndim == 1 + len(shape):
            thetas[:, span] = _by_label(chain[rv.name], parameters.model, shape).reshape(count, -1)
    is_new = np.zeros(len(parameters.discrete), bool)
    for coordinates, moved in parameters.influence():
        is_new[coordinates] = np.isnan(thetas[:, moved]).all(axis=0).any()
    positions, last = [], parameters.default_position
    for theta in np.where(np.isnan(thetas), default, thetas):
        position = np.where(is_new, last, parameters.unconstrain(theta))
        if np.isfinite(parameters.constrain(position)[0]):
            positions.append(last := _walk_in_prior(position, is_new, parameters, rng))
    if len(positions) < FEWEST_DRAWS or not np.ptp(positions[1:], axis=0).all():
        return None
    return np.array(positions[1:])


def _by_label(draws: xr.DataArray, model: pm.Model, shape: tuple[int, ...]) -> np.ndarray:
    """By draw and then in the model's order, with NaN for a label that the fit lacks."""
    coords, dims = coords_and_dims_for_inferencedata(model)[0], [*draws.dims]
    dims.remove("draw")
    wanted = dims_in_fit(model, str(draws.name), len(shape))
    dims = list(wanted) if set(wanted) == set(dims) else dims
    values = (draws if draws.dims == ("draw", *dims) else draws.transpose("draw", *dims)).values
    for axis, (old, new, length) in enumerate(zip(dims, wanted, shape, strict=True), 1):
        found, rows = draws.get_index(old), np.arange(length)
        if old == new and new in coords and found.is_unique:
            rows = found.get_indexer(pd.Index(coords[new]))
        gap = np.full_like(values.take([0], axis), np.nan, float)
        values = np.concatenate([values, gap], axis).take(rows.clip(max=len(found)), axis)
    return values


def _walk_in_prior(
    position: np.ndarray, free: np.ndarray, parameters: Parameters, rng: np.random.Generator
) -> np.ndarray:
    """Metropolis steps of all sizes, since nothing is known yet of a new coordinate's scale."""
    level = parameters.constrain(position)[0]
    for i in rng.permutation(np.repeat(np.flatnonzero(free), 4))[:40]:
        moved = position.copy()
        moved[i] += rng.normal() * 10 ** rng.uniform(-2, 1)
        if (new := parameters.constrain(moved)[0]) > level - rng.standard_exponential():
            position, level = moved, new
    return position
