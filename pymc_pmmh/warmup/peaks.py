"""Finding the posterior's peaks: a search from the start, and more from beyond valleys."""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_pmmh.mcmc.moves import State
from pymc_pmmh.warmup.constants import (
    DEEPEST,
    FAR,
    FAR_STARTS,
    MOST_SEARCHES,
    NEGLIGIBLE,
    RAY,
    SEARCH_PARTICLES,
)
from pymc_pmmh.warmup.importance import density_of
from pymc_pmmh.warmup.search import Search
from pymc_pmmh.warmup.tuning_chain import TuningChain, Work


class Peak(NamedTuple):
    """Where a search ended, and for each block a square root of the covariance there."""

    state: State
    axes: list[np.ndarray]
    noise: float
    free: np.ndarray
    """The coordinates of the first block. Distances are in these."""

    @property
    def log_mass(self) -> float:
        return self.state.lp + sum(np.linalg.slogdet(own)[1] for own in self.axes)

    def distance(self, positions: np.ndarray) -> np.ndarray:
        """In standard deviations."""
        away = (positions - self.state.position)[..., self.free]
        return np.linalg.norm(np.linalg.solve(self.axes[0], away.T), axis=0)

    @property
    def reach(self) -> float:
        return 2 + 2 * math.sqrt(len(self.free))

    def holds(self, state: State) -> bool:
        return bool(self.distance(state.position) < self.reach)


def _new_searches(chain: TuningChain, kind: type[Search] = Search) -> list[Search]:
    return [kind(block, partial(chain.visit, block), chain.rng) for block in chain.target.blocks]


def _ended(chain: TuningChain, searches: list[Search]) -> Peak:
    noise, free = max(own.noise for own in searches), searches[0].block.coordinates
    return Peak(chain.state, [own.axes for own in searches], noise, free)


def stay(chain: TuningChain, guides: bool) -> Peak:
    """Leave the chain where it is, and learn only its settings and scales there."""
    chain.retune(4 * SEARCH_PARTICLES, guides=guides)
    searches = _new_searches(chain)
    if chain.target.likelihood.layouts and chain.target.user_proposal is None:
        for search in searches * 5:
            list(search.along_axes(chain.state, stay=True))
    return _ended(chain, searches)


def climb(
    chain: TuningChain, rounds: int, axes: Iterable[np.ndarray] = (), kind: type[Search] = Search
) -> Work[Peak]:
    """Search until the log posterior stops rising and its estimate is quiet. `axes` are a guess."""
    searches, size = _new_searches(chain, kind), len(chain.state.position)
    for search, guess in zip(searches, axes, strict=False):
        search.axes = guess.copy()
    chain.tuner.strictness = 0.4
    chain.retune(SEARCH_PARTICLES)
    tuned_at, calm = chain.state.lp, 0
    for _ in range(rounds):
        before = chain.state.lp
        chain.refresh_kept_seeds()
        for search in searches:
            chain.state = yield from search.along_axes(chain.state)
            if search.size**2 <= 50 * rounds:
                chain.state = yield from search.by_parabola(chain.state)
        noise = max(search.noise for search in searches)
        level = abs(chain.state.lp - before) < 2 + math.sqrt(size) + 2 * min(noise, 10)
        calm = calm + 1 if level else 0
        # A guide learnt further down can hold the search back.
        if noise > 3 or (level and abs(chain.state.lp - tuned_at) > 3 + size):
            chain.retune(SEARCH_PARTICLES * (4 if level else 1))
            tuned_at = chain.state.lp
        settled = noise < 3 and np.mean([search.settled for search in searches]) > 0.7
        if calm >= (2 if settled else 6):
            break
    chain.tuner.strictness = 1.0
    return _ended(chain, searches)


def find_peaks(
    chain: TuningChain, rounds: int, earlier: np.ndarray | None = None, kind: type[Search] = Search
) -> Work[list[Peak]]:
    """Those that matter, the heaviest first. The chain is left at that one.

    Draws of an `earlier` fit stand for the first search, if they still lie on the posterior.
    """
    peaks: list[Peak] = []
    starts = [chain.state]
    surprising = chain.state.log_prior - 5 - 2 * len(chain.state.position)
    for number in range(MOST_SEARCHES):
        if number or earlier is None:
            chain.state = starts.pop()
            peak = yield from climb(chain, rounds, kind=kind)
        else:
            chain.begin_among(earlier)
            peak = yield from climb(chain, rounds, density_of(earlier, len(earlier)).fit.roots[:1])
            starts *= bool(np.median(peak.distance(earlier)) > peak.reach)
        if not any(old.holds(peak.state) for old in peaks):
            peaks = sorted([*peaks, peak], key=lambda own: -own.log_mass)
            if peak.log_mass > peaks[0].log_mass - NEGLIGIBLE:
                starts += yield from _beyond_valleys(chain, peak)
            # A poor start can lead to a peak at which, say, noise explains all the data.
            if peaks[0].state.log_prior < surprising and number < 2:
                starts.append(chain.new_start())
        starts = [start for start in starts if not any(own.holds(start) for own in peaks)]
        if not (starts := sorted(starts, key=lambda start: start.lp)):
            break
    chain.state = peaks[0].state
    return [peak for peak in peaks if peak.log_mass > peaks[0].log_mass - NEGLIGIBLE]


def _beyond_valleys(chain: TuningChain, peak: Peak) -> Work[list[State]]:
    """High ground on rays from a peak: along each coordinate, and through some far starts."""
    centre, found = peak.state.position, []
    axes = np.eye(len(centre))[peak.free]
    far = [axes.T @ axes @ (chain.far_position(FAR) - centre) for _ in range(FAR_STARTS)]
    for ray in [*axes, *-axes, *far]:
        states = [peak.state]
        for step in np.outer(RAY, ray / (peak.distance(centre + ray) + 1e-300)):
            state = yield from _away(chain, peak, step)
            if state.log_prior < peak.state.log_prior - NEGLIGIBLE:
                break
            states.append(state)
        levels = np.array([state.lp for state in states]).clip(-1e30)
        depths = np.maximum.accumulate(levels) - levels
        # Noise grows with the depth, so a rise must be large beside the valley.
        is_past = np.maximum.accumulate(depths) > 3 + 3 * peak.noise + 2 * depths
        if is_past.any():
            best = states[np.where(is_past, levels, -np.inf).argmax()]
            for factor in (RAY[1] / RAY[0]) ** (np.outer(0.5 ** np.arange(1, 6), [1, -1]).ravel()):
                state = yield from _away(chain, peak, factor * (best.position - centre))
                best = max(best, state, key=lambda own: own.lp)
            found += [best] * (best.lp > peak.state.lp - DEEPEST)
    return found


def _away(chain: TuningChain, peak: Peak, step: np.ndarray) -> Work[State]:
    state = chain.visit(chain.target.blocks[0], peak.state, peak.state.position + step)
    yield
    return state if state and not math.isnan(state.lp) else peak.state._replace(log_prior=-np.inf)
