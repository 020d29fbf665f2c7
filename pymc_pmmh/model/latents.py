"""A latent variable of any kind as a panel: independent Markov series, called units.

Independent effects are a panel whose series have one time each.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_pmmh.process.dynamics import Dynamics
from pymc_pmmh.process.graphs import rebuild
from pymc_pmmh.process.op import MarkovProcessRV
from pymc_pmmh.process.pymc_internals import (
    AutoRegressiveRV,
    EulerMaruyamaRV,
    FlatRV,
    HalfFlatRV,
    RandomWalkRV,
)
from pymc_pmmh.process.schedule import new_clock

type Placeholders = Mapping[Variable, Variable]

TIME_SERIES = (RandomWalkRV, AutoRegressiveRV, EulerMaruyamaRV)


class Cells(NamedTuple):
    """The unit, time and state component of each element of a model variable."""

    unit: np.ndarray
    time: np.ndarray
    component: np.ndarray

    @property
    def time_axis(self) -> int | None:
        """None for effects that do not change."""
        return next((a for a in range(self.time.ndim) if np.diff(self.time, axis=a).any()), None)

    def longer(self, shape: Sequence[int]) -> "Cells":
        """Those of the same variable, with more times at its end."""
        widths = [(0, new - old) for new, old in zip(shape, self.time.shape, strict=True)]
        unit, time, component = (np.pad(cells, widths, "edge") for cells in self)
        later = sum(
            np.maximum(i + 1 - n, 0)
            for i, n in zip(np.indices(shape), self.time.shape, strict=True)
        )
        return Cells(unit, time + later, component)


@dataclass(frozen=True)
class Latent:
    """One reading of a latent variable: its dynamics, and where its elements lie in the state."""

    cells: dict[Variable, Cells]
    """For each of the model's variables that the process holds."""
    dynamics: Dynamics
    unit_axes: tuple[int, ...]
    time_axes: tuple[int, ...]
    whole: Variable | None = None
    """For independent effects, the draw of all of them, on which other effects may depend."""
    init_weight: Variable | None = None
    step_weight: Variable | None = None
    """The log ratios of the model's density to that of the user's guide."""
    lags: int = 1
    """How many past values the state holds, latest first."""
    hidden: dict[Variable, Cells] = field(default_factory=dict)
    """By their placeholders, the values that it holds and the model does not name."""
    formulas: dict[Variable, Variable] = field(default_factory=dict)
    """Those hidden values that follow from the model's variables, as graphs of them."""
    lifted: dict[Variable, Variable] = field(default_factory=dict)
    """The outputs of the model's loop that it stands for, as graphs of its hidden values."""

    @property
    def is_iid(self) -> bool:
        return self.whole is not None

    @property
    def has_user_guide(self) -> bool:
        return self.init_weight is not None or self.step_weight is not None

    def continued(
        self, times: np.ndarray, new: Mapping[Variable, Variable], placeholders: Placeholders
    ) -> "Latent":
        """At later times, from a given state. `new` has its steps, and longer paths to read."""
        paths = {placeholders.get(v, v): at for v, at in (self.cells | self.hidden).items()}
        longer = {new[v]: at.longer(new[v].type.shape) for v, at in paths.items() if v in new}
        process = replace(
            self.dynamics, times=pt.as_tensor(times), t0=pt.as_tensor(times[:, 0]),
            init=[pt.zeros(state.type.shape) for state in self.dynamics.states],
            step=rebuild(self.dynamics.step, new),
        )  # fmt: skip
        return replace(self, dynamics=process, hidden=self.hidden | longer)


def is_process(rv: Variable) -> bool:
    return isinstance(rv.owner.op, (MarkovProcessRV, *TIME_SERIES))


def is_flat(draw: Variable) -> bool:
    return isinstance(draw.owner.op, FlatRV | HalfFlatRV)


def unit_axes_among(batch: Sequence[int]) -> list[tuple[int, ...]]:
    """The choices of axes that index the units, from the most units to a single one."""
    return list(dict.fromkeys([tuple(batch), *((axis,) for axis in batch), ()]))


def cells_of(
    shape: Sequence[int], unit_axes: Sequence[int], time_axes: Sequence[int], start: int = 0
) -> Cells:
    def counting(axes: Sequence[int]) -> np.ndarray:
        own = [n if axis in axes else 1 for axis, n in enumerate(shape)]
        return np.broadcast_to(np.arange(math.prod(own)).reshape(own), shape)

    rest = [axis for axis in range(len(shape)) if axis not in (*unit_axes, *time_axes)]
    return Cells(counting(unit_axes), counting(time_axes), counting(rest) + start)


def blank_panel(name: str, units: int, length: int, is_panel: bool) -> Dynamics:
    """A process with times but no states yet."""
    times = pt.broadcast_to(pt.arange(length, dtype="float64"), (units, length))
    return Dynamics(
        name, keys=None, states=[], clock=new_clock(), init=[], step=[], reset=[False], times=times,
        t0=times[:, 0], is_panel=is_panel,
    )  # fmt: skip
