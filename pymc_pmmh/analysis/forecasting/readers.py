"""Carrying a transition or an observed variable over to longer data, without changing the past.

A forecast runs the model's own graphs on data with more rows, and holds summaries such as
`u.mean()` at the values that they had in the fit. That is right only if every past step and row
keeps its value, so this module evaluates the past both ways, and refuses if they differ.
"""

from collections.abc import Collection, Mapping, Sequence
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
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_pmmh.analysis.forecasting.carried import Replacements
from pymc_pmmh.analysis.forecasting.summaries import with_fitted_summaries
from pymc_pmmh.process.graphs import rebuild, scalar_op_of
from pymc_pmmh.process.values import Values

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
            values, varying = Values(self.points[0]), [*self.states, *self.past]
            held = with_fitted_summaries(both, self.fitted, longer, values, varying, self.rewritten)
            self.evaluate(held[count:], self.future)
            graphs = held
        future, overruns = self.evaluate(graphs[count:], self.future)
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

    def evaluate(self, graphs: Sequence[Variable], steps: Steps) -> tuple[list[Any], int]:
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
        (old, _), (new, _) = self.evaluate(before, self.past), self.evaluate(after, self.past)
        pairs = zip(self.probes, old, new, strict=True)
        return [probe for probe, a, b in pairs if not all(map(_starts_with, b, a))]


def _starts_with(longer: np.ndarray, start: np.ndarray) -> bool:
    head = longer[tuple(map(slice, start.shape))]
    rounding = 1e-11 * np.abs(start[np.isfinite(start)]).max(initial=0)
    return head.shape == start.shape and np.allclose(head, start, 0, rounding, equal_nan=True)
