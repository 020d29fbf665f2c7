"""Recognising the fits of version 0.1.0 whose paths have lost their last state.

That version traced a large filter in segments of steps. If a series filled its last segment, its
last state was overwritten: by zeros if that was its only segment, and otherwise by a particle of an
earlier step. The sizes below are those of that version, and must not follow today's filter.
"""

import math

import numpy as np
from scipy.stats import ks_2samp

from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.model.layout import Layout

UNSEGMENTED, SEGMENT, LANES, MOST_NOISES = 2**18, 2**22, 4, 40
FRESH_PATHS = 20


def check_paths(fit: Fit) -> None:
    """Raise a `ValueError` if the stored paths have lost their last state."""
    for process in fit.likelihood.processes:
        if fit.is_format_1 and has_lost_state(fit, process):
            raise ValueError(
                f"The last state of {process.name} is lost: pymc_pmmh 0.1.0 stored zeros or an "
                "earlier state in its place. The parameters and the earlier states are right, "
                "but the fit must be run again."
            )


def has_lost_state(fit: Fit, process: Layout) -> bool:
    """Whether any chain of a fit of format 1 has lost the last state of a process."""
    filters = fit.likelihood.layouts
    tunings = fit.stats["u_tuning"].values[:, 0].reshape(fit.shape[0], len(filters), -1)
    return any(
        _chain_has_lost_state(fit, process, chain, int(particles), bool(guided))
        for chain, (particles, guided) in enumerate(tunings[:, filters.index(process), :2])
    )


def _segment(longest: int, particles: int, rows: int) -> int:
    """The steps in a segment, or 0 if the filter was traced without the fault."""
    frame = rows * LANES * math.ceil(particles / LANES)
    span = min(longest, max(SEGMENT // frame, math.isqrt(longest)))
    return span if longest * frame > UNSEGMENTED and span > 1 else 0


def _chain_has_lost_state(
    fit: Fit, process: Layout, chain: int, particles: int, guided: bool
) -> bool:
    steps, names = process.timeline.steps_in_unit, [rv.name for rv in process.cells]
    longest = int(steps.max())
    # A guide added a row for each count that it steered, and the fit does not say how many.
    most = MOST_NOISES if guided and process.has_other_draws else process.noises
    spans = [
        _segment(longest, particles, process.size + k + 1) for k in range(process.noises, most + 1)
    ]
    full = {span: steps % span == 0 for span in spans if span and (steps % span == 0).any()}
    if not full:
        return False
    if not all(name in fit.posterior for name in names):  # What was made from the path is suspect.
        return bool(set(fit.posterior) - {rv.name for rv in fit.parameters.rvs})

    draws = chain * fit.shape[1] + np.arange(fit.shape[1])
    stored = _ends(process, {name: fit.draws(name)[draws] for name in names})
    zeroed = (stored[..., -1] == 0).all(axis=(0, 2)) & (steps == longest)
    stale = [units for span, units in full.items() if span < longest or span == 2]
    if not (stale or zeroed.any()):
        return False
    if all(span in full for span in spans):
        return True

    # The sizes leave it open, so the stored paths are compared with new ones.
    rng = np.random.default_rng(0)
    estimates = (fit.fresh(draw, rng) for draw in rng.choice(draws, FRESH_PATHS))
    paths = [fit.likelihood.paths(own) for own in estimates if np.isfinite(own.log_z)]
    fresh = _ends(process, {name: np.array([path[name] for path in paths]) for name in names})
    if (zeroed & (fresh[..., -1].any(axis=2).mean(axis=0) > 0.5)).any():
        return True
    if not stale:
        return False
    distinct = np.unique(fit.stats["log_z_hat"].values[chain], return_index=True)[1]
    samples = [
        np.concatenate([ends[..., 1:], np.diff(ends)], axis=-1)[:, np.any(stale, axis=0)]
        for ends in (stored[distinct], fresh)
    ]
    chances = ks_2samp(*samples).pvalue
    return bool(chances.min() * chances.size < 1e-3)


def _ends(process: Layout, paths: dict[str, np.ndarray]) -> np.ndarray:
    """The states at the last two times, by draw, series, component and time."""
    unit_dims, time_dims = process.unit_dims, process.time_dims
    ends = []
    for name, values in paths.items():
        dims = process.dims(process.model[name])
        *units, time = (1 + dims.index(dim) for dim in (*unit_dims, *time_dims))
        last = values.take([-2, -1], time, mode="wrap").astype(float)
        last = np.moveaxis(last, [*units, time], [*range(1, 1 + len(units)), -1])
        ends.append(last.reshape(len(values), process.units, -1, 2))
    return np.concatenate(ends, axis=2)
