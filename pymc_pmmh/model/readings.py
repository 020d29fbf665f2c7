"""The ways to see a MarkovProcess, one of PyMC's time series, or independent effects as a panel.

A PyMC time series with batch axes can be a panel, or one series of vectors. Which axes index the
units depends on what the data read, so each choice is offered as a *reading*, and the first under
which the likelihood factors is used.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Variable

from pymc_pmmh.model.independence import check_independent, hides_draws
from pymc_pmmh.model.latents import (
    Latent,
    Placeholders,
    blank_panel,
    cells_of,
    is_flat,
    is_process,
    unit_axes_among,
)
from pymc_pmmh.process.density import step_density
from pymc_pmmh.process.dynamics import Dynamics
from pymc_pmmh.process.graphs import detached, draws_in, is_draw, rebuild, substitute
from pymc_pmmh.process.op import MarkovProcessRV
from pymc_pmmh.process.pymc_internals import (
    EulerMaruyamaRV,
    RandomWalkRV,
)
from pymc_pmmh.process.tracing import trace_step
from pymc_pmmh.process.values import Values


def readings(
    rvs: Sequence[Variable], placeholders: Placeholders, trial: Values, guide: Any
) -> list[Latent]:
    """The ways to see one node's variables as a panel, from the most units to the fewest."""
    rv = rvs[0]
    shape = trial.shape(placeholders[rv])
    if isinstance(rv.owner.op, MarkovProcessRV):
        found = [_markov_process(rvs, placeholders, trial)]
    else:
        batch = range(rv.ndim - rv.owner.op.ndim_supp)
        options = unit_axes_among(batch)
        if not is_process(rv):
            if not batch and math.prod(shape) > 1:
                raise ValueError(
                    f"'{rv.name}' cannot be integrated out: its elements are drawn together, so it "
                    "does not factor into independent groups. Leave it out of `latent`."
                )
            options = options[:-1] or options  # All in one unit, they would not factor.
            return [_effects(rv, placeholders, trial, axes, guide) for axes in options]
        found = [_time_series(rv, placeholders, shape, axes) for axes in options]
    process = found[0].dynamics
    for part, graphs in (("start", process.init), ("step", process.step)):
        if any(map(is_flat, draws_in(graphs))):
            raise ValueError(
                f"The {part} of '{process.name}' is Flat, so particles cannot be drawn from it. "
                "Give it a proper distribution, such as a wide `pm.Normal.dist()`."
            )
    return found if guide is None else [_guided(latent, guide, placeholders) for latent in found]


def check_effects(effects: Sequence[Latent], placeholders: Placeholders) -> None:
    """Refuse effects, of which some may read others, that are not shown to be independent."""
    wholes = {placeholders[rv]: latent.whole for latent in effects for rv in latent.cells}
    for latent in effects:
        [(rv, cells)] = latent.cells.items()
        prior, drawn = detached(rv, placeholders), latent.whole
        for _ in effects:  # Each round puts in the draws of one more generation of parents.
            prior, drawn = rebuild([prior, drawn], wholes)
        if cells.unit.any() and hides_draws([drawn, *prior.owner.inputs]):
            check_independent(rv.name, "elements", drawn)
            if draws_in(prior.owner.inputs):  # Under a guide, the weights read these draws.
                check_independent(rv.name, "elements", prior)


def _markov_process(rvs: Sequence[Variable], placeholders: Placeholders, trial: Values) -> Latent:
    node = rvs[0].owner
    dynamics = node.op.dynamics(rebuild(node.inputs, placeholders))
    if len(rvs) < len(dynamics.states):
        raise ValueError(
            f"Only some states of '{dynamics.name}' are free variables. They move together, so "
            "none can be observed or set on its own: observe it with noise instead."
        )
    unit_axes, time_axes = ((0,), (1,)) if dynamics.is_panel else ((), (0,))
    cells, start = {}, 0
    for rv, state in zip(node.outputs, dynamics.states, strict=False):
        cells[rv] = cells_of(trial.shape(placeholders[rv]), unit_axes, time_axes, start)
        start += math.prod(state.type.shape)
    return Latent(cells, dynamics, unit_axes, time_axes)


def _panel(
    rv: Variable, batch: tuple[int, ...], axes: tuple[int, ...], length: int
) -> tuple[Dynamics, Callable[..., Variable]]:
    """A blank process, and a function that picks its unit from a tensor."""
    units = math.prod(batch[axis] for axis in axes)
    dynamics = blank_panel(rv.name, units, length, bool(axes))
    others = tuple(n for axis, n in enumerate(batch) if axis not in axes)

    def own(tensor: Any, core: tuple[int, ...] = ()) -> Variable:
        tensor = pt.moveaxis(pt.broadcast_to(tensor, batch + core), axes, tuple(range(len(axes))))
        return tensor.reshape((units, *others, *core))[dynamics.clock.unit]

    return dynamics, own


def _effects(
    rv: Variable, placeholders: Placeholders, trial: Values, axes: tuple[int, ...], guide: Any
) -> Latent:
    shape = trial.shape(placeholders[rv])
    prior = whole = detached(rv, placeholders)
    batch_ndim = rv.ndim - rv.owner.op.ndim_supp
    dynamics, own = _panel(rv, shape[:batch_ndim], axes, 1)
    weight = None
    if guide is not None:
        _check_effects_guide(rv, guide, placeholders, trial)
        whole = change_dist_size(detached(guide, placeholders), shape[:batch_ndim])
        weight = own(pm.logp(prior, placeholders[rv]) - pm.logp(whole, placeholders[rv])).sum()
    elif is_flat(rv):
        raise ValueError(f"'{rv.name}' has no prior to draw from, so it needs a `guide`.")
    init = own(whole, shape[batch_ndim:])
    dynamics = replace(dynamics, states=[init.type()], init=[init])
    return Latent({rv: cells_of(shape, axes, ())}, dynamics, axes, (), whole, init_weight=weight)


def _check_effects_guide(
    rv: Variable, guide: Any, placeholders: Placeholders, trial: Values
) -> None:
    if not (isinstance(guide, Variable) and is_draw(guide)) or guide in placeholders:
        raise TypeError(
            f"The guide for '{rv.name}' must be a `.dist()`, such as `pm.StudentT.dist()`."
        )
    if (guide.owner.op.ndim_supp, guide.dtype[0]) != (rv.owner.op.ndim_supp, rv.dtype[0]):
        raise TypeError(
            f"The guide for '{rv.name}' must match it in being discrete or continuous, and in "
            "being univariate or multivariate."
        )
    shape = trial.shape(placeholders[rv])
    try:
        np.broadcast_to(np.empty(trial.shape(detached(guide, placeholders))), shape)
    except ValueError as error:
        raise ValueError(f"The guide for '{rv.name}' must fit its shape, {shape}.") from error


def _time_series(
    rv: Variable, placeholders: Placeholders, shape: tuple[int, ...], axes: tuple[int, ...]
) -> Latent:
    op = rv.owner.op
    inputs = rebuild(rv.owner.inputs, placeholders)
    lags = 1
    time_axis = rv.ndim - op.ndim_supp
    dynamics, own = _panel(rv, shape[:time_axis], axes, shape[time_axis])
    if math.prod(shape[:time_axis]) > 1:
        for dist in inputs:
            if is_draw(dist) and hides_draws([dist]):
                check_independent(rv.name, "series", dist)
    if isinstance(op, RandomWalkRV):
        check_independent(rv.name, "innovations", inputs[1])
        init, innovation = (own(dist[0], shape[time_axis + 1 :]) for dist in inputs[:2])
        init = init.astype(rv.dtype)
        state = init.type()
        step = state + innovation
    elif isinstance(op, EulerMaruyamaRV):
        init = own(inputs[0]).astype(rv.dtype)
        state = init.type()
        drift, diffusion = op.sde_fn(state, *map(own, inputs[2:-1]))
        mean = state + op.dt * drift
        step = pm.Normal.dist(mean, np.sqrt(op.dt) * diffusion, shape=state.type.shape)
    else:
        lags = op.ar_order
        rhos = own(inputs[0], (lags + op.constant_term,))
        start = own(inputs[2], (lags,))
        # The starting values wait at the back of the state, and come round to the front in turn.
        init = pt.stack([start[..., -lag] for lag in range(lags)]).astype(rv.dtype)
        state = init.type()
        mean = sum(rhos[..., lag - lags] * state[lag] for lag in range(lags))
        drawn = pm.Normal.dist(mean + rhos[..., 0] * int(op.constant_term), own(inputs[1]))
        latest = pt.switch(dynamics.clock.index < lags, state[-1], drawn)
        step = pt.concatenate([latest[None], state[:-1]])
    dynamics = replace(dynamics, states=[state], init=[init], step=[step])
    return Latent(
        {rv: cells_of(shape, axes, (time_axis,))}, dynamics, axes, (time_axis,), lags=lags
    )


def _guided(latent: Latent, guide: Any, placeholders: Placeholders) -> Latent:
    process = latent.dynamics
    label = f"The guide for '{process.name}'"
    if isinstance(guide, Variable) or not callable(guide):
        raise TypeError(f"{label} must be a function like its transition.")
    step = rebuild(
        trace_step(guide, label, process.keys, process.states, process.clock), placeholders
    )
    for new, state in zip(step, process.states, strict=True):
        if (new.dtype, new.broadcastable) != (state.dtype, state.broadcastable):
            raise TypeError(
                f"{label} must return states of the same type and shape as its transition."
            )
    values = [state.type() for state in process.states]
    model_terms = step_density(process.step, values)
    guide_terms = step_density(step, values)
    if model_terms is None or guide_terms is None:
        raise ValueError(
            f"{label} needs a density for itself and for the transition, and one of them has none. "
            "In both, each state must be a draw of its own, at most shifted or scaled."
        )
    log_ratio = sum(model_terms) - sum(guide_terms)
    [weight] = substitute([log_ratio], dict(zip(values, step, strict=True)))
    return replace(latent, dynamics=replace(process, step=step), step_weight=weight)
