"""Predictions of data that read more than the present: lags, running sums or kept effects.

Each row must read all of those from the state that was predicted for its own time. So the model's
graph is run on paths that are pieced together from the states of every so many times, and then
again for the times in between.
"""

import math

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_pmmh.analysis.evaluator import Evaluator, along
from pymc_pmmh.analysis.observed import Observed
from pymc_pmmh.model.latents import Cells
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.model.parameters import Parameters
from pymc_pmmh.process.graphs import detached


def draw_rows(
    parameters: Parameters, layout: Layout, variable: Observed, axis: int, times: np.ndarray,
    thetas: np.ndarray, states: np.ndarray, rng: np.random.Generator,
) -> np.ndarray:  # fmt: skip
    """`states` are by draw, unit, time and row. `times` are those of the variable along `axis`."""
    lifted = {old: new for latent in layout.latents for old, new in latent.lifted.items()}
    node = detached(variable.whole, {**parameters.placeholders, **lifted}).owner
    graphs = [pt.broadcast_to(v, variable.data.shape) for v in node.op.dist_params(node)]
    needed = set(ancestors(graphs))
    read = [own for own in layout.readable(parameters.placeholders) if own[0] in needed]
    timed = {v: bool(layout.latents[number].time_axes) for v, number, _ in read}
    length, longest_lag = layout.timeline.length, max(lag for _, lag in layout.state.holds)
    period = min(longest_lag + 1 if all(timed.values()) else math.inf, length)
    evaluate = Evaluator(parameters, graphs, list(timed))

    found = np.empty((len(graphs), len(thetas), *variable.data.shape))
    for first in range(int(period)):
        if len(rows := np.flatnonzero(times % period == first)):
            inputs = {
                v: _pieced(layout, states, cells, timed[v], first, int(period)).astype(v.dtype)
                for v, _, cells in read
            }
            for whole, values in zip(found, evaluate(thetas, inputs, 0), strict=True):
                whole[along(axis, rows)] = values[along(axis, rows)]
    arguments = [own.astype(graph.dtype) for own, graph in zip(found, graphs, strict=True)]
    return np.asarray(node.op.rng_fn(rng, *arguments, found.shape[1:]), variable.whole.dtype)


def _pieced(
    layout: Layout, states: np.ndarray, cells: Cells, is_timed: bool, first: int, period: int
) -> np.ndarray:
    """Each value as the state holds it at the next of the times `first`, `first + period`, ..."""
    lags = (first - cells.time) % period * is_timed
    times = cells.time + lags if is_timed else np.full_like(lags, first)
    rows = np.full((layout.state.starts[-1], period), -1)
    for row, (component, lag) in enumerate(layout.state.holds):
        if lag < period:
            rows[component, lag] = row
    held = rows[cells.component, lags]
    values = states[:, cells.unit, times.clip(max=states.shape[2] - 1), held]
    return np.where(held >= 0, values, 0)  # What no such state holds, none of these rows reads.
