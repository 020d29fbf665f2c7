"""The end of either route: how a draw's work is shared between trajectories and filters."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, softmax

from pymc_pmmh.mcmc.hamiltonian import Hamiltonian
from pymc_pmmh.mcmc.integers import moves_with_hops
from pymc_pmmh.warmup.constants import CAUTION, MAX_MOVES
from pymc_pmmh.warmup.surrogate.metric import Tuned
from pymc_pmmh.warmup.tuning_chain import TuningChain, Work, best_moves


class Learnt(NamedTuple):
    proposal: Hamiltonian | None
    moves: int
    trust: float
    """About the share of its worth that a move keeps, as what it follows is not the posterior."""
    draws: np.ndarray
    """From about the posterior, with which another route can begin."""


def expected_acceptance(errors: np.ndarray) -> float:
    """Of independent draws from a surrogate, given the log posterior's excess over it at some."""
    weights = softmax(np.nan_to_num(errors, nan=-1e300, posinf=1e300, neginf=-1e300))
    return float(np.minimum.outer(weights, weights).sum() - 1) / (len(errors) - 1)


def with_noise(acceptance: float, variance: float) -> float:
    """A normal error of sd σ leaves 2Φ(−σ / √2) of independent proposals accepted."""
    return 2 * ndtr(-math.sqrt(ndtri(acceptance / 2) ** 2 + variance / 2))


def finish(
    chain: TuningChain, proposal: Hamiltonian, tuned: Tuned, expected: float, extra: float,
    spent: float, reach: float = 1.0,
) -> Work[Learnt]:  # fmt: skip
    """`expected` is the acceptance, `extra` any further cost of a move, `spent` warm-up's cost.

    A move may go only a `reach` of the way to an independent draw.
    """
    correlation = (tuned.slowness - 1) / (tuned.slowness + 1)
    if proposal.kicked == 1:
        most = 1.0
    elif reach == 1:
        most = 2 * tuned.slowness + 1
    else:
        most = max(tuned.slowness * reach**2, 1)
    repeats = np.unique(np.geomspace(1, most, 30).round())
    costs = chain.cost + extra + repeats * tuned.cost

    def slowness(acceptance: float) -> np.ndarray:
        return 2 / (acceptance * np.minimum(1 - correlation**repeats, reach**2)) - 1

    # Trajectories that cost little beside a filter insure against a slowness not yet seen.
    totals = slowness(expected) * costs
    best = np.flatnonzero(totals <= 1.03 * totals.min())[-1]
    proposal = replace(proposal, repeats=int(repeats[best]))
    # A chain that is lucky in its burn-in has yet to meet the places where the surrogate is low.
    acceptance = yield from chain.burn_in(replace(proposal, strides=np.zeros(0)))
    moves = best_moves(
        CAUTION * slowness(min(expected, acceptance + 0.05))[best], spent / costs[best]
    )
    moves = min(moves * moves_with_hops(chain.target.parameters), MAX_MOVES)
    return Learnt(proposal, moves, reach**2 * min((acceptance + 0.2) / expected, 1), tuned.draws)
