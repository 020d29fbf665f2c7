"""The graphs that a forecast runs, once they have been carried over to longer data."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_pmmh.process.graphs import rebuild

type Replacements = Mapping[Variable, Variable]


class FutureRows(NamedTuple):
    """A variable on the longer data, and its positions after the origin along its axis of time."""

    graph: Variable
    shape: tuple[int, ...]
    axis: int = 0
    positions: np.ndarray = np.zeros(0, int)
    """None, for a variable that has no time."""

    @property
    def future_part(self) -> Variable:
        return self.graph.take(self.positions, self.axis) if len(self.positions) else self.graph


class Carried(NamedTuple):
    data: Replacements
    """The constant that takes the place of each `pm.Data` with future rows."""
    steps: dict[Variable, Variable]
    """What takes the place of each output of a transition, and of each path that it reads."""
    rows: dict[str, FutureRows]
    """A draw of each observed variable that has future rows."""
    deterministics: dict[str, FutureRows]
    left_out: dict[str, str]
    """Why some variables are not forecast."""
    values: list[np.ndarray]
    """Numbers that change whenever the data change the forecast."""

    @property
    def graphs(self) -> list[Variable]:
        variables = (self.rows | self.deterministics).values()
        return [*self.steps.values(), *(own.graph for own in variables)]

    def replaced(self, values: Replacements) -> "Carried":
        new = iter(rebuild(self.graphs, values))
        return self._replace(
            data={data: values.get(own, own) for data, own in self.data.items()},
            steps={step: next(new) for step in self.steps},
            rows={name: own._replace(graph=next(new)) for name, own in self.rows.items()},
            deterministics={k: v._replace(graph=next(new)) for k, v in self.deterministics.items()},
        )
