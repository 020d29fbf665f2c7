"""Getting a pilot to the posterior: rounds of search, from one start or from several.

Each function yields after a little work, and returns the searches, which hold the rough shape.
"""

import math
from collections.abc import Generator, Iterator
from functools import partial

import numpy as np

from pymc_pmmh.sampler.moves import State
from pymc_pmmh.sampler.pilot import Pilot
from pymc_pmmh.sampler.search import Search

PARTICLES = 512
"""Far from the posterior no count would tame the noise, and the slope is steep enough without."""
STARTS = 3
FAR_STARTS, FAR = 10, 3.5
"""How many more starts a hard posterior in few dimensions gets, and how far out they lie."""

type Searching = Generator[None, None, list[Search]]


def stay(pilot: Pilot, guides: bool) -> list[Search]:
    """Leave the pilot where it is, and learn only its settings and scales there."""
    pilot.retune(4 * PARTICLES, guides=guides)
    searches = _new_searches(pilot)
    if pilot.target.likelihood.filters and pilot.target.user_proposal is None:
        for search in searches * 5:
            list(search.along_axes(pilot.state, stay=True))
    return searches


def arrive(pilot: Pilot, rounds: int) -> Searching:
    """Search, and again from other starts if that ends where the prior finds it surprising.

    A poor start can lead to a local mode in which, say, noise explains all the data.
    """
    size = len(pilot.state.position)
    surprising = pilot.state.log_prior - 5 - 2 * size
    found = []
    while True:
        searches = yield from _climb(pilot, rounds)
        found.append((pilot.state, searches))
        pilot.state, searches = max(found, key=lambda pair: pair[0].lp)
        agree = sum(state.lp > pilot.state.lp - 5 - size for state, _ in found)
        if pilot.state.log_prior > surprising or agree > 1 or len(found) == STARTS:
            return searches
        pilot.state = pilot.new_start()


def look_elsewhere(pilot: Pilot, rounds: int, level: float) -> Searching:
    """Search from afar for a mode far above `level`. Failing that, come back with no searches."""
    home = pilot.state, pilot.holds_seeds
    size = len(pilot.state.position)
    for _ in range(FAR_STARTS * 3 // max(size, 3)):
        pilot.state = pilot.new_start(FAR)
        searches = yield from _climb(pilot, rounds)
        if pilot.state.lp > level + 3 + size:
            return searches
    pilot.state, pilot.holds_seeds = home
    return []


def _new_searches(pilot: Pilot) -> list[Search]:
    return [Search(block, partial(pilot.visit, block), pilot.rng) for block in pilot.target.blocks]


def _climb(pilot: Pilot, rounds: int) -> Searching:
    searches = _new_searches(pilot)
    pilot.tuner.strictness = 0.4
    pilot.retune(PARTICLES)
    for state in _rounds(pilot, searches, rounds):
        pilot.state = state
        yield
    pilot.tuner.strictness = 1.0
    return searches


def _rounds(pilot: Pilot, searches: list[Search], rounds: int) -> Iterator[State]:
    """Search until the log posterior stops rising and its estimate is quiet."""
    size = len(pilot.state.position)
    tuned_at = pilot.state.lp
    calm = 0
    for _ in range(rounds):
        before = pilot.state.lp
        pilot.refresh_held_seeds()
        for search in searches:
            pilot.state = yield from search.along_axes(pilot.state)
            pilot.state = yield from search.by_parabola(pilot.state)
        noise = max(search.noise for search in searches)
        level = abs(pilot.state.lp - before) < 2 + math.sqrt(size) + 2 * min(noise, 10)
        calm = calm + 1 if level else 0
        # A guide learnt further down can hold the search back.
        if noise > 3 or (level and abs(pilot.state.lp - tuned_at) > 3 + size):
            pilot.retune(PARTICLES * (4 if level else 1))
            tuned_at = pilot.state.lp
        settled = noise < 3 and np.mean([search.settled for search in searches]) > 0.7
        if calm >= (2 if settled else 6):
            return
