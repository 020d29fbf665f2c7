"""Finding the data that a model predicts far worse than the rest."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.estimators.noise import best_at
from pymc_pmmh.model.layout import Layout

DRAWS, PARTICLES = 5, 1000
SURPRISE = 9.0
"""Data whose log predictive density is this far below the usual are outlying: 4.2 sd, if normal."""


def _pays_for_the_start(has_data: np.ndarray, size: int) -> np.ndarray:
    """By unit, the times that it can take to pin down a vague state of `size` numbers.

    As many times in a row are enough, but not if there are gaps, which may hide a season. Since
    sparse data may never have such a run, no more than three times as many data are set aside.
    """
    so_far = has_data.cumsum(axis=1)
    in_a_row = so_far - np.maximum.accumulate(so_far * ~has_data, axis=1)
    return so_far <= so_far.min(axis=1, keepdims=True, initial=3 * size, where=in_a_row >= size)


def predictive_densities(fit: Fit, process: Layout, rng: np.random.Generator) -> xr.DataArray:
    """By unit and time, the log density of the data given all earlier data: a median over draws.

    It is from the best filter that does not look ahead, and is NaN where there are no data, and for
    the first data, which pay for a vague start. The coordinate `rows` counts the data, and `doubt`
    is the most that the draws disagreed in the times just before.
    """
    likelihood, timeline = fit.likelihood, process.timeline
    rows = np.zeros(timeline.kept.shape)
    for term in process.rows:
        np.add.at(rows, (term.unit, term.time), 1)
    is_early = _pays_for_the_start(rows > 0, process.size)
    number, thetas = likelihood.layouts.index(process), fit.thetas[fit.spread(DRAWS)]
    settings = best_at(likelihood.estimators[number], thetas[-1].copy(), PARTICLES)
    if settings.reference:  # A guide may look ahead to those first data, and no further.
        settings = settings._replace(foresight=int(np.median(is_early.sum(axis=1))))
        is_early[:, : settings.foresight] = True
    workspace = likelihood.workspace(number, settings)
    seeds = rng.integers(2**63, size=(len(thetas), process.units))
    log_z = [workspace.filtered(*own).log_z for own in zip(thetas, seeds, strict=True)]
    with np.errstate(invalid="ignore"):
        increments = np.diff(log_z, prepend=0.0)
        densities, ranges = np.median(increments, axis=0), np.ptp(increments, axis=0)
    doubt = np.zeros(rows.shape)
    for unit, seen in enumerate(map(np.flatnonzero, rows)):
        earlier = np.r_[np.zeros(process.size), ranges[unit, seen]]
        doubt[unit, seen] = sliding_window_view(earlier, process.size)[:-1].max(axis=1)
    densities[is_early | (rows == 0)] = np.nan
    labels = fit.model.coords.get(process.time_dim) or np.nanmax(timeline.times, axis=0)
    dims = "unit", "time"
    coords = {"time": list(labels), "rows": (dims, rows), "doubt": (dims, doubt)}
    return xr.DataArray(densities, coords, dims)


def outlying_times(densities: xr.DataArray) -> list[Any]:
    """The times at which some unit's data are far less probable than its others."""
    is_outlying = np.zeros(densities.sizes["time"], bool)
    columns = densities.values, densities["rows"].values, densities["doubt"].values
    for own, rows, doubt in zip(*columns, strict=True):
        if len(times := np.flatnonzero(~np.isnan(own))) > 2:
            per_row = own[times] / rows[times]
            usual, lower = np.quantile(np.maximum(per_row, -1e300), [0.5, 0.25])
            shortfall = (usual - per_row - 3 * (usual - lower)) * rows[times]
            # Where no guide applies, filters may lose the data. They are then surprised by their
            # own errors, which differ from run to run.
            is_outlying[times] |= shortfall > SURPRISE + 2 * doubt[times]
    return densities.indexes["time"][is_outlying].tolist()
