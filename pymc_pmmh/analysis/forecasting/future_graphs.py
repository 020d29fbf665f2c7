"""Carrying a transition or an observed variable over to longer data, without changing the past.

A forecast runs the model's own graphs on data with more rows, and holds summaries such as
`u.mean()` at the values that they had in the fit. That is right only if every past step and row
keeps its value, so this module evaluates the past both ways, and refuses if they differ.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import Switch
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import SearchsortedOp
from pytensor.tensor.sort import ArgSortOp
from pytensor.tensor.subtensor import AdvancedSubtensor, IncSubtensor, Subtensor

from pymc_pmmh.process.graphs import core_op, is_draw, rebuild, scalar_op_of
from pymc_pmmh.process.values import Values

type Replacements = Mapping[Variable, Variable]
type Steps = Mapping[Variable, np.ndarray]
"""The value of each part of a transition's clock at each step. An observed variable has none."""


class RefusedError(ValueError):
    """The longer data would give a wrong forecast. The message is ready for the user."""


class StepValues(Values):
    """Values at many steps at once. Reading past the end of an array is noted, and is no error."""

    def __init__(self, given: Mapping[Variable, Any]) -> None:
        super().__init__(given)
        self.overruns: set[Apply] = set()

    def _run(self, node: Apply, inputs: list[Any]) -> list[Any]:
        op = node.op.core_op if isinstance(node.op, Blockwise) else None
        if not isinstance(op, Subtensor | AdvancedSubtensor):
            return super()._run(node, inputs)

        def read(array: np.ndarray, *positions: np.ndarray) -> np.ndarray:
            result: list[list[Any]] = [[None]]
            try:
                op.perform(node, [array, *positions], result)
            except IndexError:
                self.overruns.add(node)
                op.perform(node, [array, *map(np.zeros_like, positions)], result)
            return result[0][0]

        return [np.vectorize(read, signature=node.op.signature)(*inputs)]


@dataclass(frozen=True)
class Reader:
    """A transition or an observed variable, as something that reads data."""

    label: str
    graphs: Sequence[Variable]
    """What a forecast runs."""
    probes: Sequence[Variable]
    """Graphs without draws, whose values at the past steps or rows must not change."""
    fitted: Replacements
    """What the model's variables stand for in the fit."""
    points: Sequence[Mapping[Variable, Any]]
    """Values of the parameters, paths and states at which to evaluate the probes."""
    states: Sequence[Variable] = ()
    """The variables that differ between particles."""
    past: Steps = field(default_factory=dict)
    future: Steps = field(default_factory=dict)
    rewritten: Collection[int] = ()
    """The lengths of the fitted series, if the forecast begins before their end."""

    def carried(self, longer: Replacements) -> tuple[list[Variable], list[np.ndarray]]:
        """The graphs on the longer data, and numbers that change if the forecast does."""
        count, both = len(self.graphs), [*self.graphs, *self.probes]
        before = rebuild(self.probes, self.fitted)
        graphs = rebuild(both, {**self.fitted, **longer})
        # A summary that sets a length, as `ceil(T / 7)` may, cannot be held.
        with suppress(ValueError, IndexError, AssertionError):
            held = self._with_fitted_summaries(both, longer)
            self._evaluate(held[count:], self.future)
            graphs = held
        future, overruns = self._evaluate(graphs[count:], self.future)
        if changed := self._changed(before, graphs[count:]):
            grown = [v for v in ancestors(changed, self.fitted) if v in longer and v.ndim]
            culprits = [v for v in grown if isinstance(v, SharedVariable)] or grown
            names = " and ".join(f"'{v.name}'" for v in culprits) or "the dim of time"
            raise RefusedError(
                f"The future rows of {names} would change the past of {self.label}, so the "
                "forecast would not continue the fitted model. Each past row must keep its place "
                "and its value. Compute the covariate in NumPy, and put it in a `pm.Data`."
            )
        return graphs[:count], [np.array(overruns), *chain(*future)]

    def _evaluate(self, graphs: Sequence[Variable], steps: Steps) -> tuple[list[Any], int]:
        """Each graph's value at each point, for all steps at once, and how many reads overran."""
        read = set(ancestors(graphs))
        if clock := [part for part in steps if part in read]:
            # The series of a panel mostly share their steps, and each need be evaluated only once.
            rows = np.unique(np.column_stack([steps[part] for part in clock]), axis=0)
            if not len(rows):
                return [[np.empty(0)] for _ in graphs], 0
            columns = {v: pt.as_tensor(rows[:, i].astype(v.dtype)) for i, v in enumerate(clock)}
            graphs = vectorize_graph(list(graphs), columns)
        values = [StepValues(point) for point in self.points]
        results = [[np.asarray(own[graph]) for own in values] for graph in graphs]
        if not all(self._is_guarded(node, graphs) for node in values[0].overruns):
            raise IndexError("it reads past the end of an array.")
        return results, len(values[0].overruns)

    def _is_guarded(self, read: Apply, graphs: Sequence[Variable]) -> bool:
        """Whether a `switch` on the clock may discard what is read. The compiler will know."""
        return any(
            isinstance(scalar_op_of(node), Switch)
            and read.outputs[0] in ancestors(node.inputs[1:])
            and not set(ancestors(node.inputs[:1])) & {*self.states, *read.outputs}
            for node in toposort(graphs)
        )

    def _changed(self, before: Sequence[Variable], after: Sequence[Variable]) -> list[Variable]:
        """The probes whose past is not the start of their longer values."""
        if list(before) == list(after):
            return []
        (old, _), (new, _) = self._evaluate(before, self.past), self._evaluate(after, self.past)
        pairs = zip(self.probes, old, new, strict=True)
        return [probe for probe, a, b in pairs if not all(map(_starts_with, b, a))]

    def _with_fitted_summaries(
        self, graphs: Sequence[Variable], longer: Replacements
    ) -> list[Variable]:
        """The graphs on the longer data, but with the fit's value for each summary over time.

        A summary is a reduction along an axis that grows or is rewritten, or else a single number
        that enters real arithmetic, such as `u[-1]` or the `T` of `arange(T) / T`.
        """
        new = {**self.fitted, **longer}
        nodes = list(toposort(graphs, blockers=new))
        variables = [v for node in nodes for v in (*node.inputs, *node.outputs)]
        old = dict(zip(variables, rebuild(variables, self.fitted), strict=True))
        values = Values(self.points[0])
        moving = {*self.states, *self.past, *(v for v in old if is_draw(v) and v not in new)}

        def shapes(v: Variable) -> list[tuple[int, ...]]:
            return [np.shape(values[own]) for own in (old[v], new.get(v, v))]

        def has_grown(v: Variable) -> bool:
            return v not in moving and len(set(shapes(v))) > 1

        def is_number(v: Variable) -> bool:
            return v not in moving and all(np.prod(shape) == 1 for shape in shapes(v))

        def is_summary(node: Apply) -> bool:
            [series], [result] = node.inputs, node.outputs
            if has_grown(series):
                return not has_grown(result)
            has_time = [bool({*shapes(v)[0]} & {*self.rewritten}) for v in (series, result)]
            return has_time == [True, False]

        for node in nodes:
            op, output = node.op, node.outputs[0]
            is_real = isinstance(op, Elemwise) and any(
                v.dtype.startswith("float") for v in (output, *node.inputs)
            )
            inputs = [old[v] if is_real and is_number(v) else new.get(v, v) for v in node.inputs]
            if inputs != node.inputs:
                copy = node.clone_with_new_inputs(inputs, strict=False)
                new = dict(zip(node.outputs, copy.outputs, strict=True)) | new
            if moving.intersection([*node.inputs, *node.outputs]):
                moving.update(node.outputs)
            elif isinstance(op, CAReduce) and is_summary(node):
                new[output] = old[output]
            elif isinstance(op, IncSubtensor) and has_grown(output):
                from_end = any(values[position] < 0 for position in inputs[2:])
                if from_end and not has_grown(node.inputs[1]):
                    # `linspace` sets its last element, which would then lie in the future.
                    return rebuild(graphs, {**self.fitted, **longer})
        return [new.get(graph, graph) for graph in graphs]

    def check_knots(self, longer: Replacements, timed: set[Variable]) -> None:
        """Refuse to interpolate a `pm.Data` past its last knot, where `interp` would hold it level.

        Data vary with time if they are among `timed`, or are read at points that only increase.
        """
        for at, knots, tables in _interpolations(self.probes, self.fitted):
            if not (data := [v for v in tables if isinstance(v, SharedVariable) and v.ndim]):
                continue
            [[past, *_]], _ = self._evaluate(rebuild([at], self.fitted), self.past)
            carried = rebuild([at, knots], {**self.fitted, **longer})
            (future, ends), _ = self._evaluate(carried, self.future)
            reach, end = max((a.max(), b.max()) for a, b in zip(future, ends, strict=True))
            follows_time = (past < reach).all() and (np.diff(past.ravel()) >= 0).all()
            if reach > end + 1e-9 * abs(end) and (follows_time or timed.intersection(data)):
                names = " and ".join(f"'{v.name}'" for v in data)
                raise RefusedError(
                    f"The forecast of {self.label} interpolates {names} at {reach:g}, but the "
                    f"knots end at {end:g}. Make the knots a `pm.Data` too, and give the future "
                    "knots and their values in `data`."
                )


def _starts_with(longer: np.ndarray, start: np.ndarray) -> bool:
    head = longer[tuple(map(slice, start.shape))]
    rounding = 1e-11 * np.abs(start[np.isfinite(start)]).max(initial=0)
    return head.shape == start.shape and np.allclose(head, start, 0, rounding, equal_nan=True)


def _interpolations(
    graphs: Sequence[Variable], blockers: Replacements
) -> Iterator[tuple[Variable, Variable, list[Variable]]]:
    """For each `pt.interp`: where it is read, its knots, and all that its values are made from.

    It leaves no Op of its own. It sorts the knots and the values alike, and searches the knots.
    """
    nodes = list(toposort(graphs, blockers=blockers))
    for search in nodes:
        if not isinstance(core_op(search), SearchsortedOp):
            continue
        knots, at = search.inputs[:2]
        for order in ancestors([knots], blockers):
            if order.owner and isinstance(order.owner.op, ArgSortOp):
                tables = {node.inputs[0] for node in nodes if order in node.inputs[1:]}
                yield at, knots, list(ancestors(tables - {order.owner.inputs[0]}, blockers))
