"""Climbing the posterior in one block's coordinates, and learning its rough shape on the way.

None of this is a valid Markov move. It estimates again at the current θ, and follows slopes
greedily. Steps are sized by how much they change the log posterior beside the noise of its
estimate, since tuning them to an acceptance rate collapses them when noise caps that rate.
"""

import math
from collections.abc import Callable

import numpy as np

from pymc_pmmh.mcmc.moves import Block, State
from pymc_pmmh.warmup import constants as c
from pymc_pmmh.warmup.tuning_chain import Work

type Visit = Callable[[State, np.ndarray], State | None]


class Search:
    """One block's search. The columns of `axes` aim to be a square root of its covariance."""

    def __init__(self, block: Block, visit: Visit, rng: np.random.Generator) -> None:
        self.block, self.visit, self.rng = block, visit, rng
        self.size = len(block.coordinates)
        self.axes = c.FIRST_AXIS * np.eye(self.size)
        self.noise = 0.0
        """Of the difference between two estimates."""
        self.settled = self.saw_zero = False
        self.daring = c.DARING

    @property
    def radius(self) -> float:
        """How many standard deviations it takes to lower the log posterior clearly."""
        return math.sqrt(2 + 4 * self.noise)

    def _try(self, state: State, step: np.ndarray) -> tuple[State, float]:
        position = state.position.copy()
        position[self.block.coordinates] += step
        new = self.visit(state, position)
        return (new, new.lp - state.lp) if new and new.lp > -np.inf else (state, -np.inf)

    def _estimate_again(self, state: State) -> State:
        first, _ = self._try(state, np.zeros(self.size))
        second, change = self._try(first, np.zeros(self.size))
        self.saw_zero = first is state or second is first
        seen = max(c.ZERO_NOISE, self.noise) if self.saw_zero else abs(change)
        self.noise = (self.noise + seen) / 2
        return second

    def _follow(self, state: State, step: np.ndarray) -> State:
        """Go on in a direction, with doubling steps, while that clearly gains."""
        floor = state.log_prior - self.daring
        for _ in range(40):
            new, gain = self._try(state, step)
            if not gain > 1 + self.noise or new.log_prior < floor:
                break
            state, step = new, 2 * step
        return state

    def along_axes(self, state: State, stay: bool = False) -> Work[State]:
        """Step both ways along each axis, and rescale it by the curvature that shows."""
        self.settled, self.daring = True, 2 * self.daring
        for j in self.rng.permutation(self.size):
            state = self._estimate_again(state)
            step = self.axes[:, j] * self.radius * self.rng.choice([-1, 1])
            (ahead, gain), (behind, other_gain) = self._try(state, step), self._try(state, -step)
            best, drop = max(gain, other_gain), -(gain + other_gain) / 2
            if drop < np.inf:
                factor = np.clip(
                    (self.radius**2 / 2 / max(drop, 1e-9)) ** c.DAMPING, *c.AXIS_FACTORS
                )
            else:  # A wall, unless estimates here are zero by chance.
                factor = 1.0 if self.saw_zero else c.AT_WALL[int(best > -(self.radius**2))]
            self.axes[:, j] *= factor if abs(self.axes[:, j]).max() * factor < 1e12 else 1
            self.settled &= bool(factor * c.AXIS_FACTORS[1] > 1)
            if not stay and best > 3 + 2 * self.noise:
                state = self._follow(*((ahead, step) if gain == best else (behind, -step)))
            elif not stay and gain > -self.rng.standard_exponential():
                state = ahead
            yield
        return state

    def _newton(self, state: State, radius: float, effort: int = 1) -> Work[np.ndarray | None]:
        """Regress on a cloud of nearby points, turn the axes, and return the way to the top."""
        size = self.size
        rows, columns = np.tril_indices(size)
        # Points come in opposite pairs, so that slope and skew cannot pass for curvature.
        points = self.rng.standard_normal((effort * (3 * len(rows) // 2 + 4), size))
        points *= radius * (size / 4) ** 0.25 / np.linalg.norm(points, axis=1, keepdims=True)
        gains = np.empty((len(points), 2))
        for i, point in enumerate(points):
            gains[i] = [self._try(state, sign * self.axes @ point)[1] for sign in (1, -1)]
            yield
        drops = -gains.mean(axis=1)
        usable = drops < c.CLIFF * (1 + np.median(abs(drops)))
        if usable.sum() < len(rows) + 2:
            return None
        centre = np.mean([self._estimate_again(state).lp for _ in range(2 * effort**2)]) - state.lp
        points, gains = points[usable], gains[usable] - centre
        slope = np.linalg.lstsq(points, (gains[:, 0] - gains[:, 1]) / 2)[0]
        curvature = np.zeros((size, size))
        products = points[:, rows] * points[:, columns]
        curvature[rows, columns] = np.linalg.lstsq(products, -gains.sum(axis=1))[0]
        values, directions = np.linalg.eigh((curvature + curvature.T) / 2)
        self.settled &= bool(values.min() > c.CURVED)
        values = np.clip(abs(values), *c.CURVATURES)
        newton = self.axes @ directions @ (directions.T @ slope / values)
        self.axes = self.axes @ directions / np.sqrt(values)
        return newton

    def by_parabola(self, state: State) -> Work[State]:
        """A Newton step. Where no top shows, a small gain may only lead down a funnel."""
        if self.size < 2 or (newton := (yield from self._newton(state, self.radius))) is None:
            return state
        least = 0 if self.settled else 0.5 + self.size / 2 + self.noise
        for step in np.outer(c.BACKTRACKING, newton):
            new, gain = self._try(state, step)
            if gain > least and new.log_prior > state.log_prior - self.daring:
                return self._follow(new, step)
        return state
