"""The chain as warm-up holds it: free to jump, to estimate again and to change its estimators."""

from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pymc_pmmh.estimators.likelihood import SHARED, Tuning
from pymc_pmmh.mcmc.hamiltonian import Hamiltonian
from pymc_pmmh.mcmc.moves import Block, Outcome, Sampler, State, Target
from pymc_pmmh.mcmc.proposals import Proposal
from pymc_pmmh.warmup.constants import BURN_IN, COUNTS, MAX_MOVES, MOVE_OVERHEAD, NOISE_POINTS
from pymc_pmmh.warmup.particles import Tuner
from pymc_pmmh.warmup.start import first_state, jitter

type Work[T] = Generator[None, None, T]
"""It yields after each estimate, so that PyMC can show progress and hear Ctrl-C."""


class Options(NamedTuple):
    """What the user has fixed."""

    particles: int | None
    moves: int | None
    random_walk_only: bool


class TuningChain:
    def __init__(
        self, target: Target, start: np.ndarray, options: Options, rng: np.random.Generator,
        hint: np.ndarray | None = None,
    ) -> None:  # fmt: skip
        self.target = target
        self.options = options
        self.rng = rng
        self._start = start
        shared = any(block.owner == SHARED for block in target.blocks)
        self.tuner = Tuner(target.likelihood, options.particles, rng, together=shared)
        self.keeps_seeds = False
        self.outcomes: list[Outcome] = []
        """The latest true moves, for the progress bar."""
        self.state = self.new_start(hint)
        self._needed = max((own.particles for own in self.state.estimate.tuning), default=0)
        """For Ẑ not to be zero at the start. No cap on the particles may lie below it."""

    @property
    def cost(self) -> float:
        """Rough nanoseconds of a move under the present settings, without its proposal."""
        pairs = zip(self.target.likelihood.estimators, self.state.estimate.tuning, strict=True)
        return MOVE_OVERHEAD + sum(
            np.dot(e.cost(own.method), [1, own.particles]) for e, own in pairs
        )

    def new_start(self, hint: np.ndarray | None = None) -> State:
        likelihood, particles = self.target.likelihood, self.options.particles
        return first_state(likelihood, self._start, particles, self.rng, hint)

    def far_position(self, width: float) -> np.ndarray:
        offsets = width * self.rng.uniform(-1, 1, len(self._start))
        return jitter(self.target.parameters, self._start, offsets, 2 + width)

    def sweep(self, sampler: Sampler, number: int) -> Iterator[Outcome]:
        del self.outcomes[:-1000]
        for outcome in self.target.sweep(self.state, sampler, number, self.rng):
            self.state = outcome.state
            self.outcomes.append(outcome)
            yield outcome

    def burn_in(self, proposal: Proposal | Hamiltonian) -> Work[float]:
        """Some true moves, and their mean chance of acceptance."""
        sampler, total = Sampler((proposal,), 1, self.keeps_seeds), 0.0
        for number in range(BURN_IN):
            total += sum(outcome.probability for outcome in self.sweep(sampler, number))
            yield
        return total / BURN_IN

    def move_to(self, positions: np.ndarray, log_weights: np.ndarray) -> None:
        """Jump to one of these positions, drawn by weight."""
        for row in np.argsort(-log_weights - self.rng.gumbel(size=len(positions)))[:20]:
            state = self.target.visit(self.state, positions[row].copy(), SHARED, True, self.rng)
            if state is not None and state.lp > -np.inf:
                self.state = state
                return

    def visit(self, block: Block, state: State, position: np.ndarray) -> State | None:
        return self.target.visit(state, position, block.owner, self.keeps_seeds, self.rng)

    def estimate_again(self, block: Block) -> None:
        again = self.visit(block, self.state, self.state.position)
        if again is not None and again.lp > -np.inf:
            self.state = again

    def refresh_kept_seeds(self) -> None:
        if self.keeps_seeds:
            self.state = self.target.refresh(self.state, self.rng)

    def begin_among(self, positions: np.ndarray) -> None:
        """Jump to one of some draws, and tune the estimators for them all."""
        self.move_to(positions, np.zeros(len(positions)))
        self.retune_among(positions, COUNTS[-1])

    def retune_among(self, positions: np.ndarray, most: int) -> None:
        """Tune the estimators at the centre of some draws, at the outermost, and between."""
        deviations = (positions - positions.mean(axis=0)) / (positions.std(axis=0) + 1e-300)
        _, distinct = np.unique(positions, axis=0, return_index=True)
        order = distinct[np.argsort((deviations[distinct] ** 2).sum(axis=1))]
        points = np.clip(len(positions) // 150, *NOISE_POINTS)
        ranks = np.linspace(0, 1, points) ** 0.5 * (len(order) - 1)
        chosen = positions[order[ranks.astype(int)]]
        self.retune(most, [self.target.parameters.constrain(own)[2] for own in chosen])

    def retune(self, most: int, thetas: Sequence[np.ndarray] = (), guides: bool = True) -> None:
        """Choose guides, and up to `most` particles, for these points or else for the present."""
        if not self.target.likelihood.layouts:
            return
        estimate, most = self.state.estimate, max(most, self._needed)
        tuning = self.tuner.tune(thetas or [estimate.theta], estimate.tuning, most, guides)
        self.keeps_seeds = self.tuner.keeps_seeds
        self.adopt(tuning)

    def adopt(self, tuning: Tuning) -> None:
        estimate, position = self.state.estimate, self.state.position
        retuned = self.state._replace(estimate=estimate._replace(tuning=tuning))
        for _ in range(20):  # Where the new settings give only far lower estimates, the old stay.
            state = self.target.visit(retuned, position, SHARED, False, self.rng, estimate.theta)
            if state is not None and state.lp > self.state.lp - 50:
                self.state = state
                self.refresh_kept_seeds()
                return


def best_moves(slowness: float, spent: float) -> int:
    """The moves for each of 1,000 draws that make an effective sample cheapest, warm-up counted.

    A draw must be worth half of an independent one, or R-hat would be high by chance.
    """
    moves = np.arange(1, MAX_MOVES + 1)
    correlation = ((slowness - 1) / (slowness + 1)) ** moves
    worth = (1 - correlation) / (1 + correlation)
    return int(moves[np.argmax(worth * worth.clip(max=0.5) / (spent + 1000 * (moves + 1)))])
