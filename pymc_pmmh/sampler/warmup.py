"""Warm-up: search for the posterior, then learn proposals, guides and particle counts from it."""

import math
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from pymc_pmmh.estimators.likelihood import SHARED
from pymc_pmmh.sampler.mixture import Mixture, effective_sizes
from pymc_pmmh.sampler.moves import Block, Kernel, Outcome, State, Target
from pymc_pmmh.sampler.particles import COUNTS, Tuner
from pymc_pmmh.sampler.proposals import Proposal
from pymc_pmmh.sampler.search import Search
from pymc_pmmh.sampler.window import Learner, has_spread

MAX_MOVES = 100
"""The cap on `moves_per_draw="auto"`."""
SEARCH_PARTICLES = 512
"""Far from the posterior no count would tame the noise, and the slope is steep enough without."""
SEARCHES = 3
FAR_SEARCHES, FAR = 10, 3.5
"""How many more searches a hard posterior in few dimensions gets, and how far out they start."""
WINDOWS = ((0.06, 1.6), (0.09, 1.6), (0.15, 1.4), (0.3, 1.1))
"""Each one's share of the planned moves, and how much it widens the proposal."""
SLOW = 6
"""Moves for one effective sample, from which a posterior counts as hard."""
POINTS = 8
"""At which the noise is measured."""
PATIENCE = 40
"""Rejections in a row after which warm-up estimates again."""


class Options(NamedTuple):
    """What the user has fixed."""

    particles: int | None
    moves: int | None
    random_walk_only: bool


class WarmUp:
    """One chain's warm-up. `advance` does the share of one tuning draw."""

    def __init__(
        self,
        target: Target,
        new_start: Callable[[float], State],
        options: Options,
        tune: int,
        rng: np.random.Generator,
    ) -> None:
        self.target, self.options, self.tune, self.rng = target, options, tune, rng
        self.new_start, self.state = new_start, new_start(1.0)
        blocks = target.blocks
        size = max(len(block.coordinates) for block in blocks)
        self.sweeps_per_draw = 2 + size**2 // 12
        shared = any(block.owner == SHARED for block in blocks)
        self.tuner = Tuner(target.likelihood, options.particles, rng, together=shared)
        self.kernel = Kernel((), options.moves or min(3 * size + 1, MAX_MOVES), False)
        self.outcomes: list[Outcome] = []
        """The true moves since this list was last emptied."""
        self._draws_left, self._pace = tune, self.sweeps_per_draw * len(blocks)
        self._program = self._run()

    def advance(self) -> None:
        self._draws_left -= 1
        for _ in islice(self._program, self._pace):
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
        for _ in range(20):  # Where the new settings give only far lower estimates, the old stay.
            state = self.target.visit(
                retuned, retuned.position, SHARED, False, self.rng, estimate.theta
            )
            if state is not None and state.lp > self.state.lp - 50:
                self.state = (
                    self.target.refresh(state, self.rng) if self.kernel.holds_seeds else state
                )
                return

    def _new_searches(self) -> list[Search]:
        return [Search(b, partial(self._visit, b), self.rng) for b in self.target.blocks]

    def _run(self) -> Iterator[None]:
        own_proposals, searches = self.target.user_proposal is None, self._new_searches()
        if own_proposals and self.tune:
            searches = yield from self._arrive()
        else:
            self._retune([self.state.estimate.theta], 4 * SEARCH_PARTICLES, guides=self.tune > 0)
            # With no warm-up the chain stays where it is, and only learns its scales there.
            for search in searches * 5 * (own_proposals and bool(self.target.likelihood.filters)):
                list(search.along_axes(self.state, stay=True))
        if self.tune:
            yield from self._learn(searches, may_leave=own_proposals)
        else:
            self._start_proposals(searches)

    def _start_proposals(self, searches: list[Search]) -> None:
        share = 0.5 * (self.tune > 0 and not self.options.random_walk_only)
        fits = [
            Mixture.from_axes(self.state.position[s.block.coordinates], s.axes) for s in searches
        ]
        self.kernel = self.kernel._replace(proposals=tuple(Proposal(f, share=share) for f in fits))

    def _learn(self, searches: list[Search], may_leave: bool) -> Iterator[None]:
        """Windows of growing length, and more while the fit spreads or the chain mixes slowly."""
        self._start_proposals(searches)
        planned = self.tune * self.sweeps_per_draw
        if planned < 100:
            self._retune(self._spread((yield from self._window(planned, [], 1.0))), COUNTS[-1])
            return
        history: list[np.ndarray] = []
        for share, widening in WINDOWS[:-1]:
            sweeps = math.ceil(share * planned)
            history.append((yield from self._window(sweeps, history[1:], widening)))
        sweeps, widening = math.ceil(WINDOWS[-1][0] * planned), WINDOWS[-1][1]
        while True:
            if len(history) % 2 or widening > WINDOWS[-1][1]:
                self._retune(self._spread(np.vstack(history[-2:])), COUNTS[-1])
            before = self.kernel.proposals
            history.append((yield from self._window(sweeps, history[-2:], widening)))
            effective = min([self._accepted + 1, *effective_sizes(history[-1])])
            needed = min(sweeps / effective, MAX_MOVES)
            # Slow mixing means corners that the fit has missed, and a long run to repay the hunt.
            slow = needed > SLOW
            worthwhile = min(1.5 * needed, MAX_MOVES / 3) if slow else needed / 4
            pairs = zip(before, self.kernel.proposals, strict=True)
            if any(has_spread(*pair, mixes_well=needed < SLOW / 2 + 1) for pair in pairs):
                worthwhile = MAX_MOVES / 3
            if sum(map(len, history)) >= worthwhile * self.tune:
                break
            if may_leave and slow and len(history) > len(WINDOWS):
                may_leave = False
                if elsewhere := (yield from self._look_elsewhere()):
                    return (yield from self._learn(elsewhere, may_leave=False))
            sweeps, widening = 2 * sweeps, 1.2 if slow else WINDOWS[-1][1]
        if self.options.moves is None:
            moves = math.ceil(needed * (0.7 if len(self.target.blocks) == 1 else 1.5))
            if len(history) > len(WINDOWS) + 2:
                # What took this long to learn has corners that even the last window did not meet.
                moves = math.ceil(max(1.5 * needed, sum(map(len, history)) / self.tune))
            self.kernel = self.kernel._replace(moves=min(moves, MAX_MOVES))

    def _look_elsewhere(self) -> Generator[None, None, list[Search]]:
        """A hard posterior may be a local mode. Search from afar, and move to a far better one."""
        state, kernel, size = self.state, self.kernel, len(self.state.position)
        for _ in range(FAR_SEARCHES * 3 // max(size, 3)):
            self.state = self.new_start(FAR)
            searches = yield from self._climb()
            if self.state.lp > self._level + 3 + size:
                return searches
        self.state, self.kernel = state, kernel
        return []

    def _climb(self) -> Generator[None, None, list[Search]]:
        searches, self.tuner.strictness = self._new_searches(), 0.4
        self._retune([self.state.estimate.theta], SEARCH_PARTICLES)
        for state in self._search(searches):
            self.state = state
            yield
        self.tuner.strictness = 1.0
        return searches

    def _arrive(self) -> Generator[None, None, list[Search]]:
        """Search, and again from other starts if that ends where the prior finds it surprising.

        A poor start can lead to a local mode in which, say, noise explains all the data.
        """
        found, surprising = [], self.state.log_prior - 5 - 2 * len(self.state.position)
        while True:
            searches = yield from self._climb()
            found.append((self.state, searches))
            self.state, searches = max(found, key=lambda pair: pair[0].lp)
            agree = sum(state.lp > self.state.lp - 5 - len(state.position) for state, _ in found)
            if self.state.log_prior > surprising or agree > 1 or len(found) == SEARCHES:
                return searches
            self.state = self.new_start(1.0)

    def _search(self, searches: list[Search]) -> Iterator[State]:
        """Rounds of search, until the log posterior stops rising and its estimate is quiet."""
        tuned_at, size, calm = self.state.lp, len(self.state.position), 0
        for _ in range(min(60, 2 + self.tune // 4)):
            before = self.state.lp
            if self.kernel.holds_seeds:
                self.state = self.target.refresh(self.state, self.rng)
            for search in searches:
                self.state = yield from search.along_axes(self.state)
                self.state = yield from search.by_parabola(self.state)
            noise = max(search.noise for search in searches)
            level = abs(self.state.lp - before) < 2 + math.sqrt(size) + 2 * min(noise, 10)
            calm = calm + 1 if level else 0
            if noise > 3 or (level and abs(self.state.lp - tuned_at) > 10 + size):
                self._retune([self.state.estimate.theta], SEARCH_PARTICLES * (4 if level else 1))
                tuned_at = self.state.lp
            settled = noise < 3 and np.mean([search.settled for search in searches]) > 0.7
            if calm >= (2 if settled else 6):
                return

    def _spread(self, positions: np.ndarray) -> list[np.ndarray]:
        """θ at the centre of some draws, at the outermost, and at others among them."""
        deviations = (positions - positions.mean(axis=0)) / (positions.std(axis=0) + 1e-300)
        _, distinct = np.unique(positions, axis=0, return_index=True)
        order = distinct[np.argsort((deviations[distinct] ** 2).sum(axis=1))]
        ranks = np.linspace(0, 1, POINTS) ** 0.5 * (len(order) - 1)
        return [self.target.parameters.constrain(p)[2] for p in positions[order[ranks.astype(int)]]]

    def _window(
        self, sweeps: int, earlier: list[np.ndarray], widening: float
    ) -> Generator[None, None, np.ndarray]:
        """Sample, then fit the proposals to these draws and the `earlier` ones."""
        learners = [
            Learner(*pair, widening)
            for pair in zip(self.target.blocks, self.kernel.proposals, strict=True)
        ]
        positions = np.empty((sweeps, len(self.state.position)))
        levels = np.empty(sweeps)
        self._pace = math.ceil(sweeps / max(self._draws_left / 3, 1))
        for sweep in range(sweeps):
            kernel = self.kernel._replace(proposals=tuple(learner.proposal for learner in learners))
            outcomes = self.target.sweep(self.state, kernel, sweep, self.rng)
            for learner, outcome in zip(learners, outcomes, strict=True):
                learner.see(self.state, outcome)
                self.state = outcome.state
                self.outcomes.append(outcome)
            for learner in learners:
                if learner.rejections > PATIENCE and self.target.user_proposal is None:
                    again, learner.rejections = (
                        self._visit(learner.block, self.state, self.state.position),
                        0,
                    )
                    self.state = again if again is not None and again.lp > -np.inf else self.state
            positions[sweep], levels[sweep] = self.state.position, self.state.lp
            yield
        self._level = float(levels.mean())
        self._accepted = min(learner.accepted for learner in learners)
        draws = np.vstack([*earlier, positions])
        proposals = [learner.refit(draws, self.options.random_walk_only) for learner in learners]
        self.kernel = self.kernel._replace(proposals=tuple(proposals))
        return positions
