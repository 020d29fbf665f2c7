"""Where the values of latent variables, and the rows of data, lie in a filter's units and times."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_pmmh.model.latents import Cells, Latent
from pymc_pmmh.model.names import dims_in_fit
from pymc_pmmh.model.observations import Term
from pymc_pmmh.model.state import State
from pymc_pmmh.model.timeline import Timeline

UNPLACED = -1
"""The unit or time of a row that has none."""


class Rows(NamedTuple):
    """Some of a term's rows of data: their flat indices, and the unit and time of each."""

    term: Term
    flat: np.ndarray
    unit: np.ndarray
    time: np.ndarray
    is_timeless: Any = False
    """Which of them read only effects that their series keeps. They are weighed at its start."""
    read_the_present: bool = True
    """Whether all that they read are the model's own paths, each row at one time."""


@dataclass(frozen=True, eq=False)
class Layout:
    """Latent variables that are integrated out together, as one state vector, and their data."""

    model: pm.Model
    latents: Sequence[Latent]
    timeline: Timeline
    state: State
    rows: Sequence[Rows] = ()
    masked_rows: Sequence[Rows] = ()
    """Rows of the same terms that read no latent value. They may be `UNPLACED`."""
    noises: int = 0
    """The most standard normal draws that a step makes."""
    has_other_draws: bool = False

    @property
    def name(self) -> str:
        return " and ".join(f"'{latent.dynamics.name}'" for latent in self.latents if latent.cells)

    @property
    def is_process(self) -> bool:
        """Otherwise these are independent effects, whose units have one step each."""
        return not self.latents[0].is_iid

    @cached_property
    def latest_data(self) -> np.ndarray:
        """By unit and time, the length of the shortest prefix that has all the data so far."""
        lengths = np.zeros(self.timeline.kept.shape, int)
        for rows in self.rows:
            lengths[rows.unit, rows.time] = rows.time + 1
        return np.maximum.accumulate(lengths, axis=1)

    @property
    def units(self) -> int:
        return len(self.timeline.kept)

    @property
    def size(self) -> int:
        """The number of components of the state, with its lags."""
        return len(self.state.holds)

    @cached_property
    def cells(self) -> dict[Variable, Cells]:
        """Those of the model's own variables."""
        return {
            v: cells for v, number, cells in self.readable({}) if v in self.latents[number].cells
        }

    @property
    def time_axes(self) -> dict[Variable, int]:
        """Of those of the model's variables that change with time."""
        return {rv: axis for own in self.latents for rv in own.cells for axis in own.time_axes}

    def readable(
        self, placeholders: Mapping[Variable, Variable]
    ) -> Iterator[tuple[Variable, int, Cells]]:
        """Each placeholder that a graph may read, the number of its `Latent`, and its cells."""
        for number, latent in enumerate(self.latents):
            for variable, cells in (latent.cells | latent.hidden).items():
                cells = cells._replace(component=cells.component + self.state.starts[number])
                yield placeholders.get(variable, variable), number, cells

    def names_of(self, components: np.ndarray) -> list[str]:
        """The model's variables that hold any of these components of the state."""
        return [rv.name for rv, at in self.cells.items() if np.isin(at.component, components).any()]

    def paths(self, lineage: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """The values of the model's variables, from the state after each step."""
        for rv, index in self._path_index.items():
            yield rv.name, lineage.take(index).astype(rv.dtype, copy=False)

    @cached_property
    def _path_index(self) -> dict[Variable, np.ndarray]:
        kept = self.timeline.kept
        return {rv: kept[c.unit, c.time] * self.size + c.component for rv, c in self.cells.items()}

    def dims(self, rv: Variable) -> tuple[str, ...]:
        """A latent variable's dims, as they are named in a fit."""
        return dims_in_fit(self.model, rv.name, rv.ndim)

    @property
    def unit_dims(self) -> tuple[str, ...]:
        return self._dims_along(self.latents[0].unit_axes)

    @property
    def time_dims(self) -> tuple[str, ...]:
        """One for a process, and none for independent effects."""
        return self._dims_along(self.latents[0].time_axes)

    @property
    def time_dim(self) -> str:
        return self.time_dims[0]

    @property
    def time_lengths(self) -> dict[str, int]:
        """The length of each path, by its dim of time. Paths that move together may differ."""
        return time_lengths(self.model, self.latents)

    def _dims_along(self, axes: Sequence[int]) -> tuple[str, ...]:
        dims = self.dims(next(iter(self.cells)))
        return tuple(dims[axis] for axis in axes)


def time_lengths(model: pm.Model, latents: Iterable[Latent]) -> dict[str, int]:
    return {
        dims_in_fit(model, rv.name, rv.ndim)[axis]: cells.time.shape[axis]
        for latent in latents
        for rv, cells in latent.cells.items()
        for axis in latent.time_axes
    }
