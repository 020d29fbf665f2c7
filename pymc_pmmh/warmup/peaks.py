"""Finding the posterior's peaks: a search from the start, and more from beyond valleys."""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_pmmh.mcmc.moves import State
from pymc_pmmh.warmup import constants as c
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

    def holds(self, positions: np.ndarray) -> bool:
        """Whether a position, or most of some, could be drawn from around it."""
        return bool(np.median(self.distance(positions)) < 2 + 2 * math.sqrt(len(self.free)))


def _new_searches(chain: TuningChain, kind: type[Search] = Search) -> list[Search]:
    return [kind(block, partial(chain.visit, block), chain.rng) for block in chain.target.blocks]


def _ended(chain: TuningChain, searches: list[Search]) -> Peak:
    noise, free = max(own.noise for own in searches), searches[0].block.coordinates
    return Peak(chain.state, [own.axes for own in searches], noise, free)


def stay(chain: TuningChain, guides: bool) -> Peak:
    """Leave the chain where it is, and learn only its settings and scales there."""
    chain.retune(4 * c.SEARCH_PARTICLES, guides=guides)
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
    chain.tuner.strictness = c.LENIENCE
    chain.retune(c.SEARCH_PARTICLES)
    tuned_at, calm = chain.state.lp, 0
    for _ in range(rounds):
        before = chain.state.lp
        chain.refresh_kept_seeds()
        for search in searches:
            chain.state = yield from search.along_axes(chain.state)
            if search.size**2 <= 50 * rounds:
                chain.state = yield from search.by_parabola(chain.state)
        noise = max(search.noise for search in searches)
        is_level = abs(chain.state.lp - before) < 2 + math.sqrt(size) + 2 * min(noise, c.ZERO_NOISE)
        calm = calm + 1 if is_level else 0
        # A guide learnt further down can hold the search back.
        if noise > c.NOISY or (is_level and abs(chain.state.lp - tuned_at) > 3 + size):
            chain.retune(c.SEARCH_PARTICLES * (4 if is_level else 1))
            tuned_at = chain.state.lp
        settled = noise < c.NOISY and np.mean([s.settled for s in searches]) > c.SETTLED_SHARE
        if calm >= c.CALM_ROUNDS[int(settled)]:
            break
    chain.tuner.strictness = 1.0
    return _ended(chain, searches)


def find_peaks(
    chain: TuningChain, rounds: int, earlier: np.ndarray | None = None, kind: type[Search] = Search
) -> Work[list[Peak]]:
    """Those that matter, the heaviest first. The chain is left at that one.

    `earlier` are draws of a like posterior, at one of which the chain is.
    """
    parameters, starts, peaks = chain.target.parameters, [chain.state], list[Peak]()
    axes = [] if earlier is None else [density_of(earlier, len(earlier)).fit.roots[0]]
    size = len(chain.state.position)
    surprising = parameters.constrain(parameters.default_position)[0] - 5 - 2.5 * size
    for number in range(c.MOST_SEARCHES):
        chain.state = starts.pop()
        peak = yield from climb(chain, rounds, () if number else axes, kind)
        if not any(old.holds(peak.state.position) for old in peaks):
            peaks = sorted([*peaks, peak], key=lambda own: -own.log_mass)
            if peak.log_mass > peaks[0].log_mass - c.NEGLIGIBLE:
                for ray in _rays(chain, peak):
                    starts += yield from _beyond_valley(chain, peak, ray)
            # A poor start can lead to a peak at which, say, noise explains all the data.
            is_stale = earlier is not None and not number and not peak.holds(earlier)
            if is_stale or (number < 2 and peaks[0].state.log_prior < surprising):
                starts.append(chain.new_start())
        starts = [start for start in starts if not any(own.holds(start.position) for own in peaks)]
        if not (starts := sorted(starts, key=lambda start: start.lp)):
            break
    chain.state = peaks[0].state
    return [peak for peak in peaks if peak.log_mass > peaks[0].log_mass - c.NEGLIGIBLE]


def _rays(chain: TuningChain, peak: Peak) -> list[np.ndarray]:
    """Steps of one sd: along each coordinate, and towards some far starts."""
    centre = peak.state.position
    axes = np.eye(len(centre))[peak.free]
    far = [axes.T @ axes @ (chain.far_position(c.FAR) - centre) for _ in range(c.FAR_STARTS)]
    return [ray / (peak.distance(centre + ray) + 1e-300) for ray in [*axes, *-axes, *far]]


def _beyond_valley(chain: TuningChain, peak: Peak, ray: np.ndarray) -> Work[list[State]]:
    """The high ground, if any, to which a ray from a peak rises again."""

    def at(step: np.ndarray) -> State:
        state = chain.visit(chain.target.blocks[0], peak.state, peak.state.position + step)
        return state if state and not math.isnan(state.lp) else nowhere

    states, nowhere = [peak.state], peak.state._replace(log_prior=-np.inf)
    for length in c.RAY:
        if (state := at(length * ray)).log_prior < peak.state.log_prior - c.NEGLIGIBLE:
            break
        states.append(state)
        yield
    levels = np.array([state.lp for state in states]).clip(-1e30)
    depths = np.maximum.accumulate(levels) - levels
    # Noise grows with the depth, so a rise must be large beside the valley.
    is_past = np.maximum.accumulate(depths) > 3 + 3 * peak.noise + 2 * depths
    best = states[np.where(is_past, levels, -np.inf).argmax()] if is_past.any() else nowhere
    for factor in c.ZOOM if is_past.any() else ():
        best = max(best, at(factor * (best.position - peak.state.position)), key=lambda own: own.lp)
    return [best] if best.lp > peak.state.lp - c.DEEPEST else []
