"""All of U as an `xarray.Dataset`."""

import numpy as np
import xarray as xr

from pymc_pmmh.estimators.filter import Filter, Run
from pymc_pmmh.estimators.likelihood import Estimate, Likelihood
from pymc_pmmh.kernels.filter import UNCHANGED

MAX_RECORD = 2**28
"""Numbers in one record: 2 GiB."""


def check_size(likelihood: Likelihood, particles: list[int]) -> None:
    systems = [f.system for f in likelihood.filters]
    size = sum(
        n * s.timeline.kept.size * (s.size + 2) for n, s in zip(particles, systems, strict=False)
    )
    if size > MAX_RECORD:
        raise ValueError(
            f"Keeping every particle at every time would take {size:,} numbers, and the limit is "
            f"{MAX_RECORD:,} (2 GiB). Use fewer particles; log Ẑ and the path have no such limit."
        )


def record(likelihood: Likelihood, estimate: Estimate) -> xr.Dataset:
    """Run an estimate again, keeping everything. Several filters' entries end in their names."""
    dataset = xr.Dataset({"log_z_hat": estimate.log_z})
    for f, span, settings in zip(
        likelihood.filters, likelihood.spans, estimate.tuning, strict=False
    ):
        own = _record(f, f.start(estimate.theta, settings), estimate.seeds[span])
        if len(likelihood.filters) > 1:
            name = f.system.latents[0].dynamics.name
            common = ["particle", "weights", "ancestors", "index", "log_z_increments", "ess"]
            plain = {
                key: f"{key}_{name}" for key in ("particles", "path", "filtered_mean") if key in own
            }
            own = own.rename(
                {key: f"{key}_{name}" for key in common if key in own or key in own.dims} | plain
            )
        dataset = dataset.merge(own)
    coords = likelihood.model.coords
    return dataset.assign_coords(
        {d: list(coords[d]) for d in dataset.dims if coords.get(d) is not None}
    )


def _history(run: Run, seeds: np.ndarray) -> tuple[np.ndarray, ...]:
    """By unit and time: the frames, and each particle's ancestor at the time before. Then K."""
    system, memory, count = run.system, run.memory(2), run.particles
    kept = system.timeline.kept - system.timeline.first_step[:-1, None]
    states = np.full((*kept.shape, system.size, count), np.nan)
    log_weights = np.full((*kept.shape, count), -np.inf)
    ancestors = np.tile(np.arange(count, dtype=np.int32), (*kept.shape, 1))
    picks = np.zeros(len(kept), np.int64)
    for unit, seed in enumerate(seeds):
        start, log_z = 0, 0.0
        for time, last in enumerate(kept[unit]):
            for offset in range(start, last + 1):
                log_z, _ = run.advance(memory, unit, seed, offset, offset + 1, log_z)
                if time and (parents := memory.parents[offset % 2, :count])[0] != UNCHANGED:
                    ancestors[unit, time] = ancestors[unit, time, parents]
            frame, start = memory.frames[last % 2, :, :count], last + 1
            if not log_z > -np.inf:
                break
            states[unit, time], log_weights[unit, time] = frame[: system.size], frame[-1]
        picks[unit] = memory.parents[-1, 0]
    return states, log_weights, ancestors, picks


def _record(estimator: Filter, run: Run, seeds: np.ndarray) -> xr.Dataset:
    states, log_weights, ancestors, picks = _history(run, seeds)
    so_far, ess = np.moveaxis(run.reports(seeds), -1, 0)
    with np.errstate(invalid="ignore"):
        weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        increments = np.diff(so_far, axis=1, prepend=0.0)
        means = np.where(weights[:, :, None] != 0, states * weights[:, :, None], 0).sum(axis=-1)
    lineage, units = np.empty(ess.shape, np.int64), np.arange(len(picks))
    lineage[:, -1] = picks
    for later in range(ess.shape[1] - 1, 0, -1):
        lineage[:, later - 1] = ancestors[units, later, lineage[:, later]]

    variables, cells = {}, run.system.cells
    for rv, (unit, time, component) in cells.items():
        dims, suffix = estimator.dims(rv), f"_{rv.name}" * (len(cells) > 1)
        particles = states[unit, time, component]
        if not np.isnan(particles).any():
            particles = particles.astype(rv.dtype)
        chosen = np.take_along_axis(particles, lineage[unit, time][..., None], axis=-1)[..., 0]
        if not (alive := so_far[unit, -1] > -np.inf).all():
            chosen = np.where(alive, chosen, np.nan)
        variables[f"particles{suffix}"] = (*dims, "particle"), particles
        variables[f"path{suffix}"] = dims, chosen
        variables[f"filtered_mean{suffix}"] = dims, means[unit, time, component]
    unit_dims, time_dims = estimator.axes
    sizes = xr.Dataset(variables).sizes
    for name, values, dims in [
        ("weights", weights, (*unit_dims, *time_dims, "particle")),
        ("ancestors", ancestors, (*unit_dims, *time_dims, "particle")),
        ("log_z_increments", increments, (*unit_dims, *time_dims)),
        ("ess", ess, (*unit_dims, *time_dims)),
        ("index", picks, unit_dims),
    ]:
        variables[name] = dims, values.reshape([sizes[dim] for dim in dims])
    return xr.Dataset(variables)
