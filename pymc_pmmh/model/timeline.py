"""The steps of latent variables that are filtered together.

A *unit* is a series or a group that has a filter of its own. Its first *step* draws the initial
state, and each later one is a call of the transition. Steps are numbered unit after unit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_pmmh.model.latents import Latent
from pymc_pmmh.process.schedule import Clock, schedule, substeps
from pymc_pmmh.process.values import Values


class Timeline(NamedTuple):
    times: np.ndarray  # By unit and position in the path.
    kept: np.ndarray  # The step that gives the state at each of those.
    first_step: np.ndarray  # Of each unit, and one past the last.
    # The rest have an entry for each call of the transition.
    unit: np.ndarray
    position: np.ndarray  # In the path, of the state that its gap leads to.
    opens_gap: np.ndarray
    clocks: list[Clock]  # For each latent variable.
    active: list[np.ndarray]  # One with fewer substeps than the others sits out the rest.

    @property
    def length(self) -> int:
        """The number of times in a unit's path."""
        return self.kept.shape[1]

    @property
    def steps(self) -> int:
        return int(self.first_step[-1])

    @property
    def steps_in_unit(self) -> np.ndarray:
        return np.diff(self.first_step)

    @property
    def kept_in_unit(self) -> np.ndarray:
        """`kept`, counted from each unit's own first step."""
        return self.kept - self.first_step[:-1, None]

    @property
    def steps_by_kind(self) -> list[np.ndarray]:
        """The steps that draw an initial state, and those that call the transition if any do."""
        starts = self.first_step[:-1]
        later = np.delete(np.arange(self.steps), starts)
        return [starts, later] if len(later) else [starts]


def timeline(latents: Sequence[Latent], trial: Values, first_index: int) -> Timeline:
    processes = [latent.dynamics for latent in latents]
    schedules = [schedule(trial[p.times], trial[p.t0], p.max_dt) for p in processes]
    counts = np.max([own.counts for own in schedules], axis=0)
    gap, substep = substeps(counts)
    clocks, active = [], []
    for own in schedules:
        count = own.counts.ravel()
        step = np.minimum((count.cumsum() - count)[gap] + substep, count.sum() - 1)
        t, dt, index, unit = (values[step] for values in own.clock)
        clocks.append(Clock(t, dt, index + first_index, unit))
        active.append(substep < count[gap])
    first_step = np.r_[0, (counts.sum(axis=1) + 1).cumsum()]
    kept = first_step[:-1, None] + counts.cumsum(axis=1)
    times = np.asarray(trial[latents[0].dynamics.times])
    unit, position = np.divmod(gap, counts.shape[1])
    return Timeline(
        times, kept, first_step, unit, position + first_index, substep == 0, clocks, active
    )
