"""Whole paths of a process as a `scan`, for PyMC's predictive sampling. Filters do not use it."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import collect_default_updates
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pymc_pmmh.numerics.pytensor_internals import register_funcify_default_op_cache_key
from pymc_pmmh.process.dynamics import Dynamics
from pymc_pmmh.process.graphs import rngs_in, substitute
from pymc_pmmh.process.schedule import schedule


def _tables(times: np.ndarray, t0: np.ndarray, max_dt: float | None) -> tuple[np.ndarray, ...]:
    """A row for each step: its clock, and whether it opens a gap and a unit. Then, for each unit
    and time, the place of its state among all the starts and, after those, all the steps."""
    clock, opens_gap, counts = schedule(times, t0, max_dt)
    steps = np.column_stack([*clock, opens_gap, np.diff(clock.unit, prepend=-1)])
    taken, units = counts.cumsum().reshape(counts.shape), np.arange(len(counts))
    kept = np.where(counts.cumsum(axis=1) > 0, len(units) + taken - 1, units[:, None])
    return np.ascontiguousarray(steps), np.ascontiguousarray(kept)


class _Tables(Op):
    """Runs in NumPy under Numba too, which would take seconds to compile the same as a graph."""

    __props__ = ("max_dt",)

    def __init__(self, max_dt: float | None) -> None:
        self.max_dt = max_dt

    def make_node(self, times: Variable, t0: Variable) -> Apply:
        return Apply(self, [times, t0], [pt.dmatrix(), times.type.clone(dtype="int64")()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0], outputs[1][0] = _tables(inputs[0], inputs[1], self.max_dt)


@register_funcify_default_op_cache_key(_Tables)
def _tables_for_numba(op: _Tables, **kwargs: Any) -> Any:
    max_dt = op.max_dt

    @numba.njit
    def tables(times: np.ndarray, t0: np.ndarray) -> Any:
        with numba.objmode(steps="float64[:, ::1]", kept="int64[:, ::1]"):
            steps, kept = _tables(times, t0, max_dt)
        return steps, kept

    return tables


def _scan(
    graphs: Sequence[Variable], item: Variable, items: Variable,
    carried: dict[Variable, Variable], fixed: dict[Variable, Variable],
) -> tuple[list[Variable], dict[Variable, Variable]]:  # fmt: skip
    """Run random graphs for each `item`. The first of them give the next values of `carried`."""
    rngs = rngs_in(graphs)

    def body(*values: Variable) -> list[Variable]:
        given = dict(zip([item, *carried, *rngs, *fixed], values, strict=True))
        outputs = substitute(graphs, given)
        updates = collect_default_updates(outputs, must_be_shared=False)
        return outputs + [updates[given[rng]] for rng in rngs]

    starts = [*carried.values(), *[None] * (len(graphs) - len(carried)), *rngs]
    results = pytensor.scan(
        body, [items], starts, list(fixed.values()), return_updates=False, return_list=True
    )
    return results[: len(graphs)], dict(zip(rngs, results[len(graphs) :], strict=True))


def _starts(process: Dynamics) -> tuple[list[Variable], dict[Variable, Variable]]:
    """Each state's start in each unit, and the next RNGs."""
    unit = process.clock.unit
    if process.is_panel:
        return _scan(process.init, unit, pt.arange(process.times.shape[0]), {}, {})
    starts = substitute(process.init, {unit: 0})
    return [v[None] for v in starts], collect_default_updates(starts, must_be_shared=False)


def simulate(process: Dynamics) -> tuple[list[Variable], dict[Variable, Variable]]:
    """The paths and the final RNGs. One loop takes all the steps, unit after unit."""
    starts, init_rngs = _starts(process)
    steps, kept = _Tables(process.max_dt)(process.times, process.t0)
    step = pt.dvector()
    previous = {v: step[i].astype(v.dtype) for i, v in enumerate(process.clock)}
    unit, opens_gap, opens_unit = previous[process.clock.unit], step[4], step[5]
    carried, fixed = {}, {}
    for state, start, reset in zip(process.states, starts, process.reset, strict=True):
        carried[value := state.type()] = start[0]
        if process.is_panel:
            fixed[by_unit := start.type()] = start
            value = pt.switch(opens_unit, by_unit[unit], value)
        previous[state] = pt.switch(opens_gap, pt.zeros_like(value), value) if reset else value
    moved, step_rngs = _scan(substitute(process.step, previous), step, steps, carried, fixed)

    kept = kept if process.is_panel else kept[0]
    paths = [
        pt.specify_shape(pt.concatenate([start, later])[kept], kept.type.shape + state.type.shape)
        for state, start, later in zip(process.states, starts, moved, strict=True)
    ]
    return paths, init_rngs | step_rngs
