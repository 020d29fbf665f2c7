"""The initial law and the transition of latent variables, as scalar expressions."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_pmmh.compiler.codegen import MAX_OPERATIONS, TOO_LARGE, is_operation
from pymc_pmmh.compiler.densities import UnitsMixedError
from pymc_pmmh.compiler.draws import Form, lower_draws
from pymc_pmmh.compiler.environment import Environment
from pymc_pmmh.compiler.expressions import Expr, Level, choose, fold, load, switch
from pymc_pmmh.compiler.rewrites import prepare
from pymc_pmmh.compiler.rules import scalarise
from pymc_pmmh.compiler.scalariser import NoScalarFormError, Reader, Scalariser
from pymc_pmmh.model.latents import Cells, Latent
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.model.state import distinct_reads
from pymc_pmmh.model.timeline import Timeline
from pymc_pmmh.process.graphs import draws_in, substitute


class Transition(NamedTuple):
    """How one particle gets its next state. Columns have an entry for each step of this kind."""

    state: list[Expr]
    log_weight: Expr
    """Zero, unless the state is drawn from a guide that the user gave."""
    noises: int
    """How many standard normal draws it reads from the frame."""
    other_draws: int
    theta_reads: list[np.ndarray]


def prepared(
    scalariser: Scalariser, graphs: Sequence[Variable], by_quantile: bool, form: Form | None
) -> list[tuple[Variable, int]]:
    """Every element of each graph, end to end, ready to be asked for."""
    for draw in draws_in(graphs):
        scalariser.check_shape(draw)
    graphs = prepare(lower_draws(graphs, scalariser.trial, by_quantile, form), scalariser.trial)
    return [(graph, i) for graph in graphs for i in range(scalariser.ids(graph).size)]


def _total(weights: Sequence[Variable | None]) -> Variable:
    return sum((weight for weight in weights if weight is not None), pt.constant(0.0))


def _path_readers(
    layout: Layout, env: Environment, unit: np.ndarray, position: np.ndarray,
    unfinished: Sequence[np.ndarray], value: Callable[[int, int], Expr],
) -> dict[Variable, Reader]:  # fmt: skip
    """How steps read the paths of latent variables, given the `value` of a component at a lag.

    `unfinished` says, for each latent variable and step, whether it has yet to reach that time.
    """
    drawing: list[int] = []  # Only a guide can make a value depend on itself.

    def read(number: int, cells: Cells, flat: np.ndarray) -> Expr:
        latent, needed = layout.latents[number], np.broadcast_to(flat >= 0, unit.shape)
        units, times, components = (own.flat[flat] for own in cells)
        lags = (position - times) * bool(latent.time_axes)
        pairs, which = distinct_reads(components, lags, needed)
        faults = {
            "in another series. Series that interact belong in one vector state": units != unit,
            "at a later time. It may read up to the position `index`": lags < 0,
            "too long ago. Keep what it needs of the past in the state": lags > layout.state.reach,
            "between its times. Make them named states of one process, to share substeps or `t0`": (
                unfinished[number] & (lags == 0)
            ),
            "to draw that same value": (lags == 0) & np.isin(components, drawing),
        }
        for fault, found in faults.items():
            if (found & needed).any():
                name = latent.dynamics.name
                raise UnitsMixedError(f"A step of {layout.name} reads '{name}' {fault}.")
        values = []
        for component, lag in pairs:
            drawing.append(component)
            values.append(value(component, lag))
            drawing.pop()
        return choose(values, which)

    readable = layout.readable(env.parameters.placeholders) if layout.is_process else ()
    return {variable: partial(read, number, cells) for variable, number, cells in readable}


def _state(layout: Layout, value: Callable[[int, int], Expr]) -> list[Expr]:
    """Each row's new value. The loop also meets the rows that these values ask for."""
    state, values, operations = layout.state, [], set()
    for row, held in enumerate(state.holds):
        values.append(value(*(held if row >= state.given else (row, 0))))
        new = values[-1:]
        for node in new:  # Counting as we go refuses a huge step before most of it is built.
            if node.level == Level.PARTICLE and node.key not in operations:
                operations.update([node.key] * is_operation(node))
                new += node.args
        if len(operations) > MAX_OPERATIONS:
            raise NoScalarFormError(TOO_LARGE)
    return values


def initial_law(
    layout: Layout, env: Environment, by_quantile: bool = False, form: Form | None = None
) -> Transition:
    """`by_quantile` draws continuous effects from normal noise, which a guide can steer."""
    parameters, latents = env.parameters, layout.latents
    for latent in latents:
        for variable in (*latent.dynamics.states, *latent.dynamics.clock):
            parameters.trial.known[variable] = np.zeros(variable.type.shape, variable.dtype)
    graphs = [init for latent in latents for init in latent.dynamics.init]
    graphs.append(_total([latent.init_weight for latent in latents]))
    wholes = {rv: latent.whole for latent in latents if latent.is_iid for rv in latent.cells}
    # Effects and their guides may read each other. Putting in one at a time copies no draw.
    for rv in list(wholes):
        placeholder = parameters.placeholders[rv]
        if placeholder in ancestors([wholes[rv]]):
            raise ValueError(f"The guides leave '{rv.name}' to be drawn given itself.")
        resolved = substitute([*graphs, *wholes.values()], {placeholder: wholes[rv]})
        graphs, rest = resolved[: len(graphs)], resolved[len(graphs) :]
        wholes = dict(zip(wholes, rest, strict=True))

    def value(component: int, lag: int) -> Expr:
        """Nothing reads a lag from before the first time, so any value will do for it."""
        graph, i = elements[component]
        return s.element(graph, np.array([i]))

    units, trial = np.arange(layout.units), parameters.trial
    early = [trial[latent.dynamics.t0] < layout.timeline.times[:, 0] for latent in latents]
    readers = _path_readers(layout, env, units, 0 * units, early, value)
    clock = {latent.dynamics.clock.unit: units for latent in latents}
    s = Scalariser(scalarise, env, readers, clock, noise_row=layout.size + 1)
    elements = prepared(s, graphs, by_quantile, form)
    state, log_weight = _state(layout, value), value(-1, 0)
    if wholes:
        s.check_rows_draw_apart(layout.units)
    return Transition(state, log_weight, s.noises, s.sites, s.theta_reads)


def transition(layout: Layout, env: Environment, form: Form | None = None) -> Transition:
    steps, latents, rows = layout.timeline, layout.latents, layout.state
    has_substeps = any(latent.dynamics.max_dt for latent in latents)

    def held(component: int, lag: int) -> Expr:
        return load("frame", rows.row(component, lag))

    def read(start: int, reset: bool, flat: np.ndarray) -> Expr:
        components, which = np.unique(np.where(flat >= 0, flat, flat.max()), return_inverse=True)
        places = np.array([rows.row(start + i, 0) for i in components.tolist()])
        return switch(steps.opens_gap & reset, 0, load("frame", places[which]))

    def element(number: int, i: int) -> Expr:
        """Of a latent variable's step, and last its weight, in the steps that it takes."""
        graph, flat = elements[number][i]
        with _blaming(latents[number], steps):
            return s.element(graph, np.where(steps.active[number], flat, -1))

    def value(component: int, lag: int) -> Expr:
        if lag:  # The lags move on as a gap opens.
            before = held(component, lag - 1)
            return switch(steps.opens_gap, before, held(component, lag)) if has_substeps else before
        number = bisect(rows.starts, component) - 1
        new, active = element(number, component - rows.starts[number]), steps.active[number]
        return new if active.all() else switch(active, new, held(component, 0))

    unfinished = [np.r_[(active & ~steps.opens_gap)[1:], False] for active in steps.active]
    readers = _path_readers(layout, env, steps.unit, steps.position, unfinished, value)
    clock: dict[Variable, np.ndarray] = {}
    for latent, values, start in zip(latents, steps.clocks, rows.starts, strict=False):
        clock |= dict(zip(latent.dynamics.clock, values, strict=True))
        for variable, reset in zip(latent.dynamics.states, latent.dynamics.reset, strict=True):
            readers[variable] = partial(read, start, reset)
            start += math.prod(variable.type.shape)
    s = Scalariser(scalarise, env, readers, clock, noise_row=layout.size + 1)
    elements = []
    for latent in latents:
        with _blaming(latent, steps):
            graphs = [*latent.dynamics.step, _total([latent.step_weight])]
            elements.append(prepared(s, graphs, False, form))
    state = _state(layout, value)
    log_weights = [switch(active, element(i, -1), 0) for i, active in enumerate(steps.active)]
    return Transition(state, fold("add", log_weights), s.noises, s.sites, s.theta_reads)


@contextmanager
def _blaming(latent: Latent, steps: Timeline) -> Iterator[None]:
    try:
        yield
    except IndexError as error:
        raise ValueError(
            f"The transition of '{latent.dynamics.name}' reads past the end of an array: {error}. "
            f"A covariate read by `index` needs {steps.position.max() + 1} entries, one for each "
            "time, those of a forecast included."
        ) from error
