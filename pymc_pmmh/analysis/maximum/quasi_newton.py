"""A search for many parameters, whose steps take a number of estimates in proportion to theirs.

To measure the curvature takes their square. So it is learnt from how the slope changes between
steps, by the BFGS update (Nocedal and Wright, 2006, section 6.1), and is measured only at the top.
"""

import numpy as np

from pymc_pmmh.mcmc.moves import FEW, State
from pymc_pmmh.warmup.search import Search
from pymc_pmmh.warmup.tuning_chain import Work

MOST_STRETCH = 5.0
"""Of an axis, in one update."""
MOST_EFFORT = 4
"""A cloud for many parameters has so many points that further repeats hardly help."""


class QuasiNewton(Search):
    """With a few parameters, or while it `measures`, it is the plain search."""

    measures = False
    widest = np.inf
    _latest: tuple[np.ndarray, np.ndarray] | None = None
    """A position, and the gradient there."""

    def to_top(self, state: State, careful: bool) -> Work[State]:
        """A Newton step from a cloud as tight as the noise allows, unless it clearly loses."""
        state, self.settled = self._estimate_again(state), True
        # Where the top is flat, as at a bound, the axes must not grow without end.
        self.axes /= np.maximum(abs(self.axes).max(axis=0, initial=0) / self.widest, 1)
        radius, effort = np.clip(1.3 * self.noise**0.25, 0.1, 1), 2 + 6 * careful
        newton = yield from self._newton(state, radius, effort if self.noise > 1e-4 else 1)
        for shrink in () if newton is None else (1, 0.4, 0.1):
            new, gain = self._try(state, shrink * np.asarray(newton))
            if gain > -3 * self.noise:
                return new
        self.axes /= 3 if newton is None else 1
        return state

    def _newton(self, state: State, radius: float, effort: int = 1) -> Work[np.ndarray | None]:
        if self.size <= FEW or self.measures:
            effort = effort if self.size <= FEW else min(effort, MOST_EFFORT)
            return (yield from super()._newton(state, radius, effort))
        slope = np.zeros(self.size)
        for j, axis in enumerate(radius * self.axes.T):
            ahead, behind = (self._try(state, sign * axis)[1] for sign in (1, -1))
            slope[j] = (ahead - behind) / (2 * radius) if np.isfinite([ahead, behind]).all() else 0
            yield
        position, gradient = (
            state.position[self.block.coordinates],
            np.linalg.solve(self.axes.T, slope),
        )
        if self._latest is not None:
            self._update(
                position - self._latest[0], self._latest[1] - gradient, self.noise / radius
            )
        self._latest = position, gradient
        return self.axes @ (self.axes.T @ gradient)

    def _update(self, step: np.ndarray, fall: np.ndarray, error: float) -> None:
        """Turn the axes by the `fall` of the gradient over a step, if it is beyond its `error`."""
        step, fall = np.linalg.solve(self.axes, step), self.axes.T @ fall
        if not (bend := step @ fall) > 2 * error * np.sqrt(self.size * step @ step):
            return
        turn = np.eye(self.size) - np.outer(step, fall) / bend
        values, directions = np.linalg.eigh(turn @ turn.T + np.outer(step, step) / bend)
        stretches = np.sqrt(values.clip(MOST_STRETCH**-2, MOST_STRETCH**2))
        self.axes = self.axes @ (directions * stretches) @ directions.T
