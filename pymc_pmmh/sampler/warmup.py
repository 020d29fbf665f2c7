"""Warm-up: search for the posterior, then learn proposals, guides and particle counts from it."""

import math
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from pymc_pmmh.estimators.likelihood import SHARED
from pymc_pmmh.sampler.history import History
from pymc_pmmh.sampler.mixture import Mixture
from pymc_pmmh.sampler.moves import Block, Kernel, Outcome, State, Target
from pymc_pmmh.sampler.particles import COUNTS, Tuner
from pymc_pmmh.sampler.proposals import Proposal
from pymc_pmmh.sampler.search import Search
from pymc_pmmh.sampler.window import Learner

MAX_MOVES = 100
"""The cap on `moves_per_draw="auto"`."""
SEARCH_PARTICLES = 512
"""Far from the posterior no count would tame the noise, and the slope is steep enough without."""
SEARCHES = 3
FAR_SEARCHES, FAR = 10, 3.5
"""How many more searches a hard posterior in few dimensions gets, and how far out they start."""
FIRST_WINDOWS = ((0.06, 1.6), (0.09, 1.6), (0.15, 1.4))
"""Each one's share of the planned moves, and how much it widens the proposal."""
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
        """Windows of growing length, until the fit has stopped spreading and has enough draws."""
        self._start_proposals(searches)
        planned, history = self.tune * self.sweeps_per_draw, History(self.kernel.proposals)
        if planned < 100:
            yield from self._window(planned, history, 1.0)
            self._retune(self._spread(history.latest(1)), COUNTS[-1])
            return
        for share, widening in FIRST_WINDOWS:
            yield from self._window(math.ceil(share * planned), history, widening)
        retuned_at, shortest, hard = 0, len(history), False
        while True:
            if len(history) >= 2 * retuned_at or hard:
                retuned_at = len(history)
                self._retune(self._spread(history.latest(0.5)), COUNTS[-1])
            widening = 1.2 if len(history) > shortest else 1.1
            yield from self._window(max(shortest, len(history) // 6), history, widening)
            needed, hard, samples = history.verdict(self.tuner.variance)
            if len(history) >= min(needed * samples, MAX_MOVES / 3) * self.tune:
                break
            if may_leave and hard and len(history) >= 4 * shortest:
                may_leave = False
                if elsewhere := (yield from self._look_elsewhere(history.level)):
                    return (yield from self._learn(elsewhere, may_leave=False))
        if self.options.moves is None:
            caution = 2.5 if hard else 0.7 if len(self.target.blocks) == 1 else 1.5
            self.kernel = self.kernel._replace(moves=min(math.ceil(caution * needed), MAX_MOVES))

    def _look_elsewhere(self, level: float) -> Generator[None, None, list[Search]]:
        """A hard posterior may be a local mode. Search from afar, and move to a far better one."""
        state, kernel, size = self.state, self.kernel, len(self.state.position)
        for _ in range(FAR_SEARCHES * 3 // max(size, 3)):
            self.state = self.new_start(FAR)
            searches = yield from self._climb()
            if self.state.lp > level + 3 + size:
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
            if noise > 3 or (level and abs(self.state.lp - tuned_at) > 3 + size):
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
        points = np.clip(len(positions) // 150, POINTS, 3 * POINTS)
        ranks = np.linspace(0, 1, points) ** 0.5 * (len(order) - 1)
        return [self.target.parameters.constrain(p)[2] for p in positions[order[ranks.astype(int)]]]

    def _window(self, sweeps: int, history: History, widening: float) -> Iterator[None]:
        """Sample, then fit the proposals to all but the earliest draws."""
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
        history.add(positions, levels.mean(), min(learner.accepted for learner in learners))
        draws = history.latest(0.85)
        proposals = tuple(each.refit(draws, self.options.random_walk_only) for each in learners)
        self.kernel = self.kernel._replace(proposals=proposals)
        history.fits[len(history)] = proposals
