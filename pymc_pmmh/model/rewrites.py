"""Rewriting effects, running sums and scans as processes that move in step with the others.

Each becomes a `Latent` whose step is its own graph, taken at one time and unit. That graph may read
the path of any latent variable, its own too. The compiler sees which elements it reads, keeps lags
for those of earlier times, and rejects the reading if any lies in the future or in another unit.
So this module need only offer the readings that the shapes allow.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import apply_ancestors, walk
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pymc_pmmh.model.independence import check_independent, is_independent, is_random
from pymc_pmmh.model.latents import (
    Cells,
    Latent,
    Placeholders,
    blank_panel,
    cells_of,
    is_flat,
    unit_axes_among,
)
from pymc_pmmh.model.loops import SLACK, Loop, as_loop, is_loop
from pymc_pmmh.process.graphs import detached, is_draw, read_by_value, rebuild, takes_rng
from pymc_pmmh.process.pymc_internals import CustomSymbolicDistRV
from pymc_pmmh.process.values import Values

MAX_HELD = 64
"""The most effects that the state of one series carries unchanged."""
ADVICE = (
    "Beside a process, a variable in `latent` must have an axis of its times, or else at most "
    f"{MAX_HELD} values; and in a panel, an axis of its series. Leave others as parameters, and "
    "write a `scan` that cannot be read as a MarkovProcess."
)

type Axes = tuple[int, ...]
type Value = Callable[[Any], list[Variable]]
"""Some variables' values in all units, at a position in the series: 0, or the clock's `index`."""


def has_loop(rv: Variable) -> bool:
    """Whether a variable is a `CustomDist` that is made by a recurrence."""
    op = rv.owner.op
    return isinstance(op, CustomSymbolicDistRV) and any(
        map(is_loop, apply_ancestors(op.fgraph.outputs))
    )


class Rewrite:
    """Collects the readings of some variables as series of one length."""

    def __init__(
        self, rvs: Sequence[Variable], length: int, placeholders: Placeholders, trial: Values
    ) -> None:
        self.length, self.trial = length, trial
        self.placeholders = dict(placeholders)
        """They include what takes the place of each loop of the model that has been lifted."""
        self.options: list[list[Latent]] = []
        self._plain = placeholders
        self._latent_values = {placeholders[rv] for rv in rvs}
        self._early: dict[Variable, tuple[Variable, int]] = {}
        """For the path of each loop, the initial values in it, and the time of its first step."""

    @property
    def has_lifted(self) -> bool:
        return bool(self._early)

    def is_read(self, graph: Variable) -> bool:
        """Whether a graph reads any of the variables, or any hidden value."""
        return bool(self._latent_values & read_by_value(graph))

    def add_loop(self, node: Apply, name: str) -> None:
        """Make a hidden process of a loop in the model's graph, if it has the length of one."""
        lifted = detached(node.outputs[0], self.placeholders).owner
        if takes_rng(node) and self.is_read(lifted.outputs[0]):
            raise ValueError(
                f"A `scan` over '{name}' makes a draw that the model does not name. Pass it the "
                "model's variables as `non_sequences`: it draws again those that it closes over."
            )
        if not is_random(lifted.outputs[0]) and (outputs := self._lift(lifted, name)):
            self.placeholders |= (new := dict(zip(node.outputs, outputs, strict=True)))
            formulas, wholes = {}, rebuild(node.outputs, self._plain)
            for path, whole in zip(self.options[-1][0].hidden, wholes, strict=True):
                whole = pt.moveaxis(whole, getattr(node.op, "axis", 0), 0)
                formulas[path] = pt.join(0, self.trial[path], whole)[-self.length :]
            self.options[-1] = [
                replace(own, formulas=formulas, lifted=new) for own in self.options[-1]
            ]

    def add_variable(self, rv: Variable) -> None:
        dist = detached(rv, self.placeholders)
        if not isinstance(dist.owner.op, CustomSymbolicDistRV):
            self.options.append(self._effects(rv, dist, rv.name))
            return

        def lift(node: Apply) -> Sequence[Variable] | None:
            if isinstance(node.op, SpecifyShape) and not any(node.outputs[0].broadcastable):
                return node.inputs[:1]  # A forecast's paths are longer.
            if is_loop(node):
                return self._lift(node, rv.name)
            return [self._hide(v, rv.name) if is_draw(v) else v for v in node.outputs]

        blanks = [v.type() for v in dist.owner.inputs]
        inner = dist.owner.op.fgraph.bind(blanks)[dist.index]
        first = len(self.options)
        [graph] = rebuild([inner], dict(zip(blanks, dist.owner.inputs, strict=True)))
        [graph] = rebuild([graph], {}, lift)
        own = self._effects(rv, graph, rv.name)
        has_hidden = len(self.options) > first and self.options[-1]
        if has_hidden and (views := self._views(rv, graph, own)):
            self.options[-1] = views
        else:
            self.options.append(own)

    def readings(self, processes: Sequence[list[Latent]]) -> Iterator[list[Latent]]:
        """Each choice of a reading for every variable, such that all have the same units."""
        options = [*processes, *self.options]

        def grid(latent: Latent) -> tuple[int, ...]:
            return self.trial.shape(latent.dynamics.times)

        def rank(latent: Latent) -> tuple[bool, bool]:
            """The first lends its dims to the filter, so it must have all the times."""
            is_whole = any((cells.time == 0).any() for cells in latent.cells.values())
            return not (is_whole and latent.time_axes), not latent.cells

        for shape in dict.fromkeys(map(grid, options[0])):
            for chosen in product(*([o for o in own if grid(o) == shape] for own in options)):
                times = chosen[0].dynamics.times
                latents = list(chosen[: len(processes)])
                for latent in sorted(chosen[len(processes) :], key=rank):
                    process = replace(latent.dynamics, times=times, t0=times[:, 0])
                    latents.append(replace(latent, dynamics=process))
                if not any(rank(latents[0])):
                    yield latents

    def _placeholder(self, shape: Sequence[int], dtype: str) -> Variable:
        variable = pt.tensor(dtype=dtype, shape=shape)
        self.trial.known[variable] = np.zeros(shape, dtype)
        self._latent_values.add(variable)
        return variable

    def _hide(self, draw: Variable, name: str) -> Variable:
        """Make hidden effects of a draw that a `CustomDist` makes outside its loop."""
        hidden = self._placeholder(self.trial.shape(draw), draw.dtype)
        self.options.append(self._effects(hidden, draw, name))
        return hidden

    def _effects(self, variable: Variable, graph: Variable, name: str) -> list[Latent]:
        """A variable as new values at each time, and as values that each series keeps."""
        shape = self.trial.shape(self.placeholders.get(variable, variable))
        batch, slack = range(len(shape)), self.length // 2
        if is_draw(graph):
            if is_flat(graph):
                raise ValueError(f"'{name}' has no prior to draw from. Give it a proper one.")
            batch, slack = batch[: len(shape) - graph.owner.op.ndim_supp], min(slack, SLACK)
            if math.prod(shape[: len(batch)]) > 1:
                check_independent(name, "elements", graph)
        elif is_random(graph):  # By a loop of another length.
            return []
        found = []
        for axis in (axis for axis in batch[::-1] if 0 <= self.length - shape[axis] <= slack):
            value = self._at_each_time(graph, axis, shape[axis])
            for axes in unit_axes_among([other for other in batch if other != axis]):
                found.append(self._latent(name, {variable: shape}, axes, (axis,), value))
        for axes in unit_axes_among(batch):
            if math.prod(shape) <= MAX_HELD * math.prod(shape[axis] for axis in axes):
                found.append(self._latent(name, {variable: shape}, axes, (), lambda _: [graph]))
        return found

    def _at_each_time(self, graph: Variable, axis: int, count: int) -> Value:
        """A variable that is shorter than the series, as innovations are, fills the end of it."""
        by_time = pt.moveaxis(graph, axis, 0)
        inputs = graph.owner.inputs if is_draw(graph) else [graph]
        if any(count in self.trial.shape(v) for v in inputs if hasattr(v, "dtype")):
            first, zeros = self.length - count, pt.zeros(self.trial.shape(by_time)[1:], graph.dtype)
            return lambda index: _from(first, index, lambda j: [by_time[j]], lambda _: [zeros])
        return lambda _: [by_time[0]]  # Any will do for a draw, and this serves a forecast too.

    def _lift(self, node: Apply, name: str) -> list[Variable] | None:
        """A loop's outputs, in terms of hidden paths that each step extends by one value."""
        varies = takes_rng(node) or self.is_read(node.outputs[0])
        if not (varies and (loop := as_loop(node, self.length, self.trial))):
            return None
        first, buffers, shapes = self.length - loop.steps, [], {}
        counts = [self.trial.shape(initial)[0] for initial in loop.initials]
        for initial, count in zip(loop.initials, counts, strict=True):
            shape = (self.length, *self.trial.shape(initial)[1:])
            path = self._placeholder(shape, initial.dtype)
            shapes[path] = shape
            before = count - first  # The initial values that come before the first time.
            buffers.append(pt.join(0, initial[:before], path) if before > 0 else path[-before:])
            self._early[path] = initial[max(before, 0) :], first

        def value(index: Any) -> list[Variable]:
            def waiting(j: Any) -> list[Variable]:
                return [
                    initial[pt.clip(j + count, 0, count - 1)] if count else initial.sum(axis=0)
                    for initial, count in zip(loop.initials, counts, strict=True)
                ]

            return _from(first, index, lambda j: loop.step(buffers, j), waiting)

        choices = _loop_units(loop, list(shapes.values()))
        self.options.append([self._latent(name, shapes, axes, (0,), value) for axes in choices])
        return loop.outputs(buffers)

    def _latent(
        self, name: str, shapes: dict[Variable, Axes], unit_axes: Axes, time_axes: Axes,
        value: Value,
    ) -> Latent:  # fmt: skip
        """Variables that move together. Without a time axis, they keep their first values."""
        lengths = [next(iter(shapes.values()))[axis] for axis in unit_axes]
        process = blank_panel(name, math.prod(lengths), self.length, bool(unit_axes))
        unit, index = process.clock.unit, process.clock.index
        places = pt.unravel_index(unit, lengths) if len(lengths) > 1 else [unit] * len(lengths)
        picks = dict(zip(unit_axes, places, strict=True))
        cells, states, keys, start = {}, [], [], 0
        for variable, shape in shapes.items():
            own = cells_of(shape, unit_axes, time_axes, start)
            cells[variable] = own._replace(time=own.time + (self.length - 1 - own.time.max()))
            axes = [axis for axis in range(len(shape)) if axis not in time_axes]
            keys.append(tuple(picks.get(axis, slice(None)) for axis in axes))
            core = [shape[axis] for axis in axes if axis not in picks]
            states.append(pt.tensor(dtype=variable.dtype, shape=core))
            start += math.prod(core)

        def at(position: Any) -> list[Variable]:
            return [v[key] if picks else v for v, key in zip(value(position), keys, strict=True)]

        step = at(index) if time_axes else states
        process = replace(process, states=states, init=at(0), step=step, reset=[False] * len(step))
        named = {v: own for v, own in cells.items() if v in self._plain}
        return Latent(named, process, unit_axes, time_axes, hidden={} if named else cells)

    def _views(self, rv: Variable, graph: Variable, own: Sequence[Latent]) -> list[Latent]:
        """The latest readings with `rv` in their state, if it only rearranges their values.

        It then needs no components of its own, and a forecast can go on from its stored path.
        """
        if not (paths := [path for path in self.options[-1][0].hidden if path in self._early]):
            return []
        # Number every value, and see where the numbers go. A path begins with its initial values.
        starts = [self._early[path][0] for path in paths]
        sources = [v for v in walk([graph, *starts], _rearranged) if not _rearranged(v)]
        numbers, total = Values({}), 0
        for source in dict.fromkeys([*paths, *sources]):
            if np.dtype(source.dtype).itemsize < 8:  # It could not hold them.
                return []
            shape = self.trial.shape(source)
            numbers.known[source] = total + np.arange(math.prod(shape)).reshape(shape)
            total += math.prod(shape)

        views = []
        for latent in self.options[-1]:
            table = np.full((3, total), -1)
            for path, start in zip(paths, starts, strict=True):
                cells, end = np.array(latent.hidden[path]), self._early[path][1]
                table[:, numbers[path]] = cells
                table[:, numbers[start].astype(int)] = cells[:, end - len(numbers[start]) : end]
            found = Cells(*table[:, numbers[graph].astype(int)])
            for option in own:
                units, times = option.unit_axes, option.time_axes
                is_steady = times and not np.ptp(found.component, axis=units + times).any()
                if is_steady and np.array_equal(found[:2], option.cells[rv][:2]):
                    views.append(
                        replace(latent, cells={rv: found}, unit_axes=units, time_axes=times)
                    )
        return views


def _from(first: int, index: Any, later: Value, earlier: Value) -> list[Variable]:
    """`later` from a given position on, and `earlier` before it. Both count from there."""
    if isinstance(index, int) or first <= 1:
        return (earlier if isinstance(index, int) and index < first else later)(index - first)
    pairs = zip(later(pt.maximum(index - first, 0)), earlier(index - first), strict=True)
    return [pt.switch(index >= first, *pair) for pair in pairs]


def _loop_units(loop: Loop, shapes: Sequence[Axes]) -> Iterator[Axes]:
    """The axes of a loop's paths along which its steps are sure to draw apart."""
    for axes in unit_axes_among(range(1, min(map(len, shapes)))):
        are_alike = len({tuple(shape[axis] for axis in axes) for shape in shapes}) == 1
        if not axes or (are_alike and all(is_independent(v, v.ndim - max(axes)) for v in loop.new)):
            yield axes


def _rearranged(variable: Variable) -> Sequence[Variable]:
    """The variables whose elements this one is made of, if it only moves them."""
    node = variable.owner
    if node and isinstance(node.op, Join | MakeVector | DimShuffle | ViewOp):
        return node.inputs
    is_part = node and isinstance(node.op, Subtensor)
    return (
        node.inputs[:1] if is_part and all(isinstance(v, Constant) for v in node.inputs[1:]) else ()
    )
