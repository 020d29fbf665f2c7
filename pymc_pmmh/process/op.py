"""A process as a node of the model's graph, which PyMC can copy, simulate and score."""

from collections.abc import Sequence
from typing import Any

import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors

from pymc_pmmh.process.density import NoDensity, step_density
from pymc_pmmh.process.dynamics import Dynamics
from pymc_pmmh.process.graphs import draws_in, fixed_inputs, rngs_in, substitute, without_draws
from pymc_pmmh.process.pymc_internals import logprob_rules, support_point_rules
from pymc_pmmh.process.schedule import Clock
from pymc_pmmh.process.simulation import simulate


class MarkovProcessRV(SymbolicRandomVariable):
    """Draws a path for each state. Its inputs are what the process reads, and then its RNGs."""

    _print_name = ("MarkovProcess", "\\operatorname{MarkovProcess}")
    template: Dynamics
    placeholders: list[Variable]

    def dynamics(self, inputs: Sequence[Variable]) -> Dynamics:
        """The process in terms of a node's inputs, which may have been replaced since."""
        return self.template.substitute(self.bind(inputs))

    def bind(self, inputs: Sequence[Variable]) -> dict[Variable, Variable]:
        """Map each placeholder of the template to the node's input that it stands for."""
        return dict(zip(self.placeholders, inputs, strict=False))

    def make_thunk(
        self, node: Apply, storage_map: Any, compute_map: Any, no_recycling: Any, impl: Any = None
    ) -> Any:
        # PyMC simulates in Python to learn a shape, and should not wait for a C compiler.
        with pytensor.config.change_flags(cxx="" if impl == "py" else pytensor.config.cxx):
            return super().make_thunk(node, storage_map, compute_map, no_recycling, impl)

    def update(self, node: Apply) -> dict[Variable, Variable]:
        rngs = node.inputs[len(self.placeholders) :]
        return dict(zip(rngs, node.outputs[len(self.template.states) :], strict=True))


def make_paths(process: Dynamics, model_variables: Sequence[Variable]) -> list[Variable]:
    """Build the process's node. The parts of its graphs that no step changes become its inputs."""
    graphs = [process.times, process.t0, *process.init, *process.step]
    varying = {*process.states, *process.clock, *draws_in(graphs, model_variables)}
    inputs = fixed_inputs(graphs, varying, model_variables)
    placeholders = [v.type() for v in inputs]
    template = process.substitute(dict(zip(inputs, placeholders, strict=True)))

    # Two processes may be given one `.dist()`. With new RNGs, each has a draw of its own.
    own = {rng: pt.random.shared_rng(seed=0) for rng in rngs_in([*template.init, *template.step])}
    template = template.substitute(own)
    rngs = [rng.type() for rng in own]
    paths, next_rngs = simulate(template.substitute(dict(zip(own.values(), rngs, strict=True))))
    op = MarkovProcessRV(
        [*placeholders, *rngs],
        [*paths, *(next_rngs.get(rng, rng) for rng in rngs)],
        ndim_supp=paths[0].ndim,
    )
    op.template, op.placeholders = template, placeholders
    fresh = [pt.random.shared_rng(seed=None) for _ in rngs]
    return op(*inputs, *fresh, return_list=True)[: len(paths)]


def _for_each(graphs: Sequence[Variable], values: dict[Variable, Variable]) -> list[Variable]:
    """Vectorise graphs over arrays of values for some of their inputs."""
    used = set(ancestors(graphs))
    values = {old: new for old, new in values.items() if old in used}
    return vectorize_graph(list(graphs), values) if values else list(graphs)


@support_point_rules.register(MarkovProcessRV)
def _constant_path(op: MarkovProcessRV, rv: Variable, *inputs: Variable) -> Variable:
    # Draws are replaced in the template, where the model's own random variables do not show.
    process = op.template
    [typical] = without_draws([process.init[rv.index]])
    units = pt.arange(process.times.shape[0])
    [typical] = _for_each([typical], {process.clock.unit: units[:, None]})
    path = pt.broadcast_to(typical, (*process.times.shape, *process.states[rv.index].type.shape))
    return substitute([path if process.is_panel else path[0]], op.bind(inputs))[0]


@logprob_rules.register(MarkovProcessRV)
def _path_density(
    op: MarkovProcessRV, values: Sequence[Variable], *inputs: Variable, **kwargs: Any
) -> Variable | list[Variable]:
    process = op.template
    hides_states = process.max_dt or process.starts_early or any(process.reset)
    new = [state.type() for state in process.states]
    first = None if hides_states or len(values) != len(new) else step_density(process.init, new)
    later = first and step_density(process.step, new)
    if not first or not later:
        parameters = inputs[: len(op.placeholders)]
        terms = [NoDensity(process.name)(value, *parameters) for value in values]
    else:
        paths = [value if process.is_panel else value[None] for value in values]
        units = pt.arange(process.times.shape[0])
        at_start = {state: path[:, 0] for state, path in zip(new, paths, strict=True)}
        first = _for_each(first, at_start | {process.clock.unit: units})
        times, length = process.times, process.times.shape[1]
        unit, index = divmod(pt.flatnonzero(~pt.isnan(times) & (pt.arange(length) > 0)), length)
        clock = Clock(t := times[unit, index - 1], times[unit, index] - t, index, unit)
        steps = dict(zip(process.clock, clock, strict=True))
        for state, following, path in zip(process.states, new, paths, strict=True):
            steps[state] = path[unit, index - 1]
            steps[following] = path[unit, index]
        terms = [a.sum() + b.sum() for a, b in zip(first, _for_each(later, steps), strict=True)]
        terms = substitute(terms, op.bind(inputs))
    return terms if len(terms) > 1 else terms[0]
