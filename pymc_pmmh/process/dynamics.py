"""A process for one particle, as graphs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from pytensor.graph.basic import Variable

from pymc_pmmh.process.graphs import substitute
from pymc_pmmh.process.schedule import Clock
from pymc_pmmh.process.tracing import Keys


@dataclass(frozen=True)
class Dynamics:
    """`init` and `step` are graphs of `states` and `clock`."""

    name: str
    keys: Keys
    states: Sequence[Variable]
    clock: Clock
    init: Sequence[Variable]
    step: Sequence[Variable]
    reset: Sequence[bool]
    times: Variable  # A row for each unit.
    t0: Variable  # An entry for each unit: its first time, if it has no earlier start.
    max_dt: float | None = None
    starts_early: bool = False
    is_panel: bool = False
    has_times: bool = False  # Whether the user gave `times`.

    def substitute(self, values: dict[Variable, Variable]) -> Self:
        times, t0, *graphs = substitute([self.times, self.t0, *self.init, *self.step], values)
        n = len(self.states)
        return replace(self, times=times, t0=t0, init=graphs[:n], step=graphs[n:])
