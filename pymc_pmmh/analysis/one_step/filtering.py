"""Draws of each state given the data so far, and given only the earlier data.

A filter that never looks ahead can lose the data, as when the start is vague or a state hardly
moves. A guide that has looked ahead to time t does not, but is of use only from t on. So the times
are cut into *stages*, each with a filter of its own that looks ahead to the stage's first time.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_pmmh.estimators.noise import best_at
from pymc_pmmh.estimators.protocol import Estimator, Settings, Simulator, Workspace
from pymc_pmmh.model.layout import Layout

PARTICLES, GUIDED_PARTICLES = 1000, 256
REPEATS, TRIAL_DRAWS = 12, 64
"""The runs by which a filter is judged, and the draws that each gives."""
MOST_DISAGREEMENT = 0.15
"""The share of a state's variance that may lie between runs: one over their effective size."""
DEAREST_RUN = 1e8
"""Rough nanoseconds, beyond which a filter gets no more particles unless the user asks."""
TRIES = 50
"""For a draw to be valid, and its filter not to lose every particle."""


class Stage(NamedTuple):
    times: range
    settings: Settings
    workspace: Workspace


class StepAhead:
    """The filters for one process, chosen at a typical θ. `simulate` has no guide of the user."""

    def __init__(
        self, estimator: Estimator, layout: Layout, simulate: Simulator, theta: np.ndarray,
        particles: int | None, rng: np.random.Generator,
    ) -> None:  # fmt: skip
        self.estimator, self.layout, self.simulate, self.rng = estimator, layout, simulate, rng
        self.has_data = np.zeros(layout.timeline.kept.shape, bool)
        for rows in layout.rows:
            self.has_data[rows.unit, rows.time] = True
        self.doubtful: list[int] = []
        """The times at which even the best filter is poor."""
        self.stages = list(self._stages(theta, particles))

    def _seeds(self) -> np.ndarray:
        return self.rng.integers(2**63, size=self.layout.units)

    def cost(self, settings: Settings) -> float:
        fixed, each = self.estimator.cost(settings.method)
        return fixed + each * settings.particles

    def _stages(self, theta: np.ndarray, particles: int | None) -> Iterator[Stage]:
        first = best_at(self.estimator, theta, PARTICLES)
        is_guided = first.reference is not None
        count = particles or (GUIDED_PARTICLES if is_guided else PARTICLES)
        start, length, span = 0, self.layout.timeline.length, 16
        while start < length:
            settings = first._replace(particles=count, foresight=start + 1)
            times = range(start, min(start + span, length) if is_guided else length)
            workspace = self.estimator.workspace(settings)
            poor = [] if first.method.is_exact else self._poor_times(workspace, theta, times)
            later = [time for time in poor if is_guided and time > start]
            if poor != later and not particles and 4 * self.cost(settings) < DEAREST_RUN:
                count *= 4
            elif not later and times.stop < length:
                span *= 8
            else:
                stop = min(later, default=length)
                self.doubtful += [time for time in poor if time < stop]
                yield Stage(range(start, stop), settings, workspace)
                start, span = stop, 2 * (stop - start) + 4
                count = particles or GUIDED_PARTICLES

    def _poor_times(self, workspace: Workspace, theta: np.ndarray, times: range) -> list[int]:
        """Those at which independent runs disagree about some state, or many have died."""
        runs = (
            workspace.draw_filtered(theta, self._seeds(), TRIAL_DRAWS, times)
            for _ in range(REPEATS)
        )
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            means, variances = np.stack([(run.mean(-1), run.var(-1)) for run in runs], axis=1)
            between = np.nanvar(means, axis=0, ddof=1)
            total = between + np.nanmean(variances + 1e-20 * means**2, axis=0)
        dead = np.isnan(means).mean(axis=0)
        is_poor = ((between > MOST_DISAGREEMENT * total) | (dead > 0.5)).any(axis=2)
        poor = np.flatnonzero((is_poor & self.has_data[:, times]).any(axis=0))
        # Once every run has died, the later times say nothing.
        return [times[i] for i in poor if not (dead[:, :i] == 1).any()]

    def draw(self, theta: np.ndarray, count: int) -> np.ndarray:
        """The predicted and the filtered states, by unit, time, component and draw.

        They are NaN where the data are impossible, or the model hardly ever has a valid state.
        """
        states = self._attempt(theta, count)
        for _ in range(TRIES):
            if not (failed := np.isnan(states)).any():
                break
            states[failed] = self._attempt(theta, count)[failed]
        return states

    def _attempt(self, theta: np.ndarray, count: int) -> np.ndarray:
        filtered = np.zeros((*self.has_data.shape, self.layout.size, count))
        for times, _, workspace in self.stages:
            filtered[:, times] = workspace.draw_filtered(theta, self._seeds(), count, times)
        # In a gap a guide is already steering towards the next data, so the model alone goes on.
        predicted = self.simulate(theta, filtered, self.has_data, self._seeds())
        return np.stack([predicted, np.where(self.has_data[..., None, None], filtered, predicted)])

    def explain(self, theta: np.ndarray) -> str:
        return self.stages[-1].workspace.explain(theta, self._seeds())

    def warn_if_rough(self) -> None:
        if self.doubtful:
            first = np.nanmax(self.layout.timeline.times[:, self.doubtful[0]])
            warnings.warn(
                f"The filter of {self.layout.name} rests on few particles at {len(self.doubtful)} "
                f"of its times, from {first:g} on, so the states there and the next predictions "
                f"are rough. Raise `num_particles` above {self.stages[0].settings.particles}.",
                stacklevel=3,
            )
