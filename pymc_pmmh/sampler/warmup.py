"""Warm-up: search for the posterior, then learn proposals, guides and particle counts from it."""

import math
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats

from pymc_pmmh.estimators.likelihood import SHARED
from pymc_pmmh.sampler.moves import Block, Kernel, Outcome, State, Target
from pymc_pmmh.sampler.particles import COUNTS, Tuner
from pymc_pmmh.sampler.proposals import Proposal
from pymc_pmmh.sampler.search import Search

MAX_MOVES = 100
"""The cap on `moves_per_draw="auto"`."""
SEARCH_PARTICLES = 512
"""Far from the posterior no count would tame the noise, and the slope is steep enough without."""
WINDOWS = (0.1, 0.15, 0.25, 0.5)
POINTS = 10
"""At which the noise is measured."""
PATIENCE = 40
"""Rejections in a row after which warm-up estimates again."""


class Options(NamedTuple):
    """What the user has fixed."""

    particles: int | None
    moves: int | None
    random_walk_only: bool


def effective_size(draws: np.ndarray) -> float:
    """That of the slowest column."""
    if len(draws) < 8 or not draws.size:
        return 1.0 if draws.size else len(draws)
    moving = np.ptp(draws, axis=0) > 0
    sizes = (
        array_stats.ess(draws.T[moving, None], chain_axis=1, draw_axis=2) if moving.any() else 1.0
    )
    return float(np.clip(np.min(sizes), 1.0, len(draws)))


class WarmUp:
    """One chain's warm-up. `advance` does the share of one tuning draw."""

    def __init__(
        self, target: Target, state: State, options: Options, tune: int, rng: np.random.Generator
    ) -> None:
        self.target, self.state, self.options, self.tune, self.rng = (
            target,
            state,
            options,
            tune,
            rng,
        )
        blocks = target.blocks
        size = max(len(block.coordinates) for block in blocks)
        self.sweeps_per_draw = 2 + size**2 // 12
        shared = any(block.owner == SHARED for block in blocks)
        self.tuner = Tuner(target.likelihood, options.particles, shared, rng)
        self.kernel = Kernel((), options.moves or min(3 * size + 1, MAX_MOVES), False)
        self.outcomes: list[Outcome] = []
        """The true moves since this list was last emptied."""
        self._program = self._run()

    def advance(self) -> None:
        for _ in zip(range(self.sweeps_per_draw), self._program, strict=False):
            pass

    def finish(self) -> None:
        for _ in self._program:
            del self.outcomes[:-1000]

    def _visit(self, block: Block, state: State, position: np.ndarray) -> State | None:
        return self.target.visit(state, position, block.owner, self.kernel.holds_seeds, self.rng)

    def _retune(self, thetas: list[np.ndarray], most: int, guides: bool = True) -> None:
        estimate = self.state.estimate
        if not self.target.likelihood.filters:
            return
        tuning = self.tuner.tune(thetas, estimate.tuning, most, guides)
        self.kernel = self.kernel._replace(holds_seeds=self.tuner.holds_seeds)
        retuned = self.state._replace(estimate=estimate._replace(tuning=tuning))
        for _ in range(20):  # Where the new settings give only zeros, the old ones stay.
            state = self.target.visit(
                retuned, retuned.position, SHARED, False, self.rng, estimate.theta
            )
            if state is not None and state.lp > -np.inf:
                self.state = (
                    self.target.refresh(state, self.rng) if self.kernel.holds_seeds else state
                )
                return

    def _run(self) -> Iterator[None]:
        searches = [
            Search(block, partial(self._visit, block), self.rng) for block in self.target.blocks
        ]
        searching = self.target.user_proposal is None
        self._retune(
            [self.state.estimate.theta],
            SEARCH_PARTICLES if self.tune else 4 * SEARCH_PARTICLES,
            self.tune > 0,
        )
        spent = 0
        if searching and self.tune:
            for self.state in self._search(searches):
                spent += 1
                if spent % len(searches) == 0:
                    yield
        elif (
            searching and self.target.likelihood.filters
        ):  # With no warm-up, learn scales on the spot.
            for search in searches * 5:
                list(search.along_axes(self.state, stay=True))
        proposals = [
            Proposal.from_axes(self.state.position[s.block.coordinates], s.axes) for s in searches
        ]
        self.kernel = self.kernel._replace(proposals=tuple(proposals))

        planned = self.tune * self.sweeps_per_draw
        planned = max(planned - spent // len(searches), planned * 3 // 4)
        windows = WINDOWS if planned >= 100 else (1.0,) * (planned > 0)
        earlier = np.empty((0, len(self.state.position)))
        for number, share in enumerate(windows, 1):
            positions = yield from self._window(
                math.ceil(share * planned), earlier, number == len(windows)
            )
            earlier = (
                positions
                if number == 1
                else np.vstack([earlier[len(earlier) * (number == 2) :], positions])
            )
            if number == max(len(windows) - 1, 1):
                self._retune(self._spread(earlier), COUNTS[-1])

    def _search(self, searches: list[Search]) -> Iterator[State]:
        """Rounds of search, until one in which the log posterior has stopped rising."""
        tuned_at = self.state.lp
        size, calm = len(self.state.position), 0
        for _ in range(min(60, 2 + self.tune // 4)):
            before = self.state.lp
            if self.kernel.holds_seeds:
                self.state = self.target.refresh(self.state, self.rng)
            for search in searches:
                self.state = yield from search.along_axes(self.state)
                self.state = yield from search.by_parabola(self.state)
            noise = max(search.noise for search in searches)
            level = self.state.lp - before < 2 + math.sqrt(size) + 2 * noise
            calm = calm + 1 if level else 0
            if abs(self.state.lp - tuned_at) > 10 + size and (level or noise > 3):
                self._retune(
                    [self.state.estimate.theta], 4 * SEARCH_PARTICLES if level else SEARCH_PARTICLES
                )
                tuned_at = self.state.lp
            elif calm >= 5 or (
                calm >= 2 and np.mean([search.settled for search in searches]) > 0.7
            ):
                return

    def _spread(self, positions: np.ndarray) -> list[np.ndarray]:
        """θ at the centre of some draws, at the outermost, and at others among them."""
        deviations = (positions - positions.mean(axis=0)) / (positions.std(axis=0) + 1e-300)
        _, distinct = np.unique(positions, axis=0, return_index=True)
        order = distinct[np.argsort((deviations[distinct] ** 2).sum(axis=1))]
        ranks = np.linspace(0, 1, POINTS) ** 0.5 * (len(order) - 1)
        return [self.target.parameters.constrain(p)[2] for p in positions[order[ranks.astype(int)]]]

    def _window(
        self, sweeps: int, earlier: np.ndarray, last: bool
    ) -> Generator[None, None, np.ndarray]:
        """Sample, with the random walk's step adapting, then fit the proposals to the draws."""
        blocks, proposals = self.target.blocks, list(self.kernel.proposals)
        positions = np.empty((sweeps, len(self.state.position)))
        # By block, for the walk and for independent draws: moves made, and squared distance gone.
        tried, gone = np.full((len(blocks), 2), 1e-9), np.zeros((len(blocks), 2))
        log_steps, rejections = np.zeros(len(blocks)), np.zeros(len(blocks), int)
        for sweep in range(sweeps):
            moves = self.target.sweep(self.state, self.kernel, sweep, self.rng)
            for i, (block, outcome) in enumerate(zip(blocks, moves, strict=True)):
                kind = int(outcome.independent)
                tried[i, kind] += 1
                if outcome.probability:
                    assert outcome.proposed is not None
                    jump = proposals[i].whitener.dot(
                        (outcome.proposed.position - self.state.position)[block.coordinates]
                    )
                    gone[i, kind] += outcome.probability * jump.dot(jump)
                if not outcome.independent:
                    # The floor keeps noise, which caps the acceptance rate, from collapsing the step.
                    log_steps[i] = min(
                        max(
                            log_steps[i]
                            + (outcome.probability - 0.15) / math.sqrt(10 + tried[i, 0]),
                            -1.5,
                        ),
                        1,
                    )
                rejections[i] = 0 if outcome.accepted else rejections[i] + 1
                self.state = outcome.state
                self.outcomes.append(outcome)
            if sweep % 20 == 19 and not last:
                proposals = [
                    replace(p, step=math.exp(s)) for p, s in zip(proposals, log_steps, strict=True)
                ]
                self.kernel = self.kernel._replace(proposals=tuple(proposals))
            if self.target.user_proposal is None:
                for i in np.flatnonzero(rejections > PATIENCE):
                    again, rejections[i] = (
                        self._visit(blocks[i], self.state, self.state.position),
                        0,
                    )
                    self.state = again if again is not None and again.lp > -np.inf else self.state
            positions[sweep] = self.state.position
            yield

        draws = np.vstack([earlier, positions]) if last else positions
        for i, block in enumerate(blocks):
            own = draws[:, block.coordinates]
            walk, independent = (gone[i] / tried[i]) ** 2
            share = (
                np.clip(independent / (walk + independent + 1e-300), 0.1, 0.9)
                if tried[i, 1] > 10
                else 0.5
            )
            fitted = proposals[i].refit(own, effective_size(own)) if own.size else proposals[i]
            proposals[i] = replace(
                fitted, share=0.0 if self.options.random_walk_only else float(share)
            )
        moves_needed = math.ceil(sweeps / effective_size(positions) - 0.25)
        if last and self.options.moves is None and sweeps >= 50:
            self.kernel = self.kernel._replace(moves=min(moves_needed, MAX_MOVES))
        self.kernel = self.kernel._replace(proposals=tuple(proposals))
        return positions
