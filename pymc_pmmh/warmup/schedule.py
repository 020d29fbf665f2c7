"""Warm-up as a whole: which route a model takes, and how its work is shared among tuning draws."""

from itertools import islice

import numpy as np

from pymc_pmmh.mcmc.moves import FEW, Proposals, Sampler
from pymc_pmmh.mcmc.prior_force import PriorForce
from pymc_pmmh.warmup.constants import HEALTHY, MAX_MOVES, PACE, SHORTEST, TRUSTED
from pymc_pmmh.warmup.importance import density_of
from pymc_pmmh.warmup.mixtures import learn_mixture
from pymc_pmmh.warmup.peaks import climb, find_peaks, stay
from pymc_pmmh.warmup.surrogate.gradients.learn import learn_by_gradients
from pymc_pmmh.warmup.surrogate.moves import Learnt
from pymc_pmmh.warmup.surrogate.values.learn import learn_by_values
from pymc_pmmh.warmup.tuning_chain import TuningChain, Work
from pymc_pmmh.warmup.windows import first_proposals, learn_in_windows


def _learn(
    chain: TuningChain, tune: int, earlier: np.ndarray | None
) -> Work[tuple[Proposals, int]]:
    """The proposals, and the moves for a draw."""
    target, size = chain.target, len(chain.state.position)
    rounds = min(60, 2 + tune // 4)
    if earlier is not None and (not tune or target.user_proposal):
        chain.move_to(earlier, np.zeros(len(earlier)))
    if not tune:
        return first_proposals(chain, stay(chain, guides=False)), min(3 * size + 1, MAX_MOVES)
    if target.user_proposal or not size:
        return (yield from learn_in_windows(chain, stay(chain, guides=True), tune))
    is_few = tune >= SHORTEST and size <= FEW
    peaks = (yield from find_peaks(chain, rounds, earlier)) if is_few else []
    if tune >= SHORTEST and len(peaks) < 2 and not chain.options.random_walk_only and target.force:
        together, chain.tuner.together = chain.tuner.together, True
        found = yield from _learn_surrogate(chain, target.force, tune, earlier)
        if found.proposal:
            return (found.proposal,), found.moves
        chain.tuner.together = together
    if is_few:
        proposal, moves = yield from learn_mixture(chain, peaks, tune)
        # The mixture was fitted under one set of seeds, and may not cover what others lead to.
        if not chain.keeps_seeds or (yield from chain.burn_in(proposal)) > HEALTHY:
            return (proposal,), moves
        return (yield from learn_in_windows(chain, peaks[0]._replace(state=chain.state), tune))
    axes = []
    if earlier is not None:
        chain.begin_among(earlier)
        parts = (earlier[:, block.coordinates] for block in target.blocks)
        axes = [density_of(own, len(own)).fit.roots[0] for own in parts]
    return (yield from learn_in_windows(chain, (yield from climb(chain, rounds, axes)), tune))


def _learn_surrogate(
    chain: TuningChain, force: PriorForce, tune: int, earlier: np.ndarray | None
) -> Work[Learnt]:
    """By the cheaper route, and by the other if that one fails or proves untrue."""
    if force.parameters.discrete.any():
        routes = [learn_by_gradients]
    elif force.has_cheap_gradients:
        routes = [learn_by_gradients, learn_by_values]
    else:
        routes = [learn_by_values, learn_by_gradients]
    best = Learnt(None, 0, -1.0, np.zeros(0))
    for learn in routes:
        if best.trust < TRUSTED and (found := (yield from learn(chain, force, tune, earlier))):
            best, earlier = max(best, found, key=lambda own: own.trust), found.draws
    return best


class WarmUp:
    """One chain's warm-up. Its `sampler` has no proposals until it ends.

    `earlier` are the draws of a warm start.
    """

    def __init__(self, chain: TuningChain, tune: int, earlier: np.ndarray | None) -> None:
        self.chain = chain
        self.sampler = Sampler((), chain.options.moves or 1, False)
        self._pace = PACE * len(chain.target.blocks)
        self._work = self._run(tune, earlier)

    def _run(self, tune: int, earlier: np.ndarray | None) -> Work[None]:
        proposals, moves = yield from _learn(self.chain, tune, earlier)
        self.sampler = Sampler(proposals, self.chain.options.moves or moves, self.chain.keeps_seeds)

    def advance(self) -> None:
        """Do one tuning draw's share."""
        for _ in islice(self._work, self._pace):
            pass

    def finish(self) -> None:
        for _ in self._work:
            pass
