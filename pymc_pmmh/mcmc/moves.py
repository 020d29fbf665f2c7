"""The Metropolis–Hastings move, as a pure function of an immutable state."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pymc_pmmh.estimators.likelihood import SHARED, UNREAD, Estimate, Likelihood
from pymc_pmmh.mcmc.hamiltonian import Hamiltonian
from pymc_pmmh.mcmc.integers import leap
from pymc_pmmh.mcmc.prior_force import PriorForce, prior_force
from pymc_pmmh.mcmc.proposals import Proposal

FEW = 10
"""The most parameters for which a proposal is fitted to the chain's draws from the outset."""
MAX_BLOCK = 50
"""Larger blocks are split: a full covariance of that size cannot be learnt in a warm-up."""
MOVES_PER_REFRESH = 3
APART_SHARE = 0.5
"""Of a block's moves that take its labels and change points apart from the rest of it.

Their modes need not be neighbours. A joint move can neither find those nor avoid the gaps between.
"""


type Proposals = tuple[Proposal | Hamiltonian, ...]


class State(NamedTuple):
    position: np.ndarray
    log_prior: float
    log_jacobian: float
    estimate: Estimate

    @property
    def lp(self) -> float:
        return self.log_prior + self.estimate.log_z


class Block(NamedTuple):
    """Coordinates of the position that move together."""

    coordinates: np.ndarray
    owner: int
    """The one unit whose filter reads them, or `SHARED`, or `UNREAD`."""
    ranged: tuple[int, ...] = ()
    """Those of the coordinates that may leap to anywhere in their range."""


class Sampler(NamedTuple):
    """What warm-up tunes, beside the estimators' settings, which the state's estimate holds."""

    proposals: Proposals
    """One for each block, or a Hamiltonian one for them all."""
    moves: int
    keeps_seeds: bool
    """Whether iid groups keep their seeds when θ moves, and get new ones in moves of their own."""


class Outcome(NamedTuple):
    state: State
    proposed: State | None
    """None if the prior ruled the proposal out."""
    probability: float
    accepted: bool
    independent: bool = False


def find_blocks(likelihood: Likelihood) -> list[Block]:
    """One block for everything, unless there are many, and several units have their own."""
    of_theta = likelihood.owners()
    owners = np.empty(len(likelihood.parameters.discrete), int)
    for span, moved in likelihood.parameters.influence():
        readers = set(of_theta[moved]) - {UNREAD} or {UNREAD}
        owners[span] = readers.pop() if len(readers) == 1 else SHARED
    if len(owners) <= FEW or len(set(owners[owners >= 0])) < 2:
        owners[:] = SHARED
    groups = {owner: np.flatnonzero(owners == owner) for owner in np.unique(owners).tolist()}
    return [
        Block(part, owner, tuple(i for i in part.tolist() if i in likelihood.parameters.ranges))
        for owner, group in (groups or {SHARED: owners}).items()
        for part in np.array_split(group, math.ceil(len(group) / MAX_BLOCK) or 1)
    ]


class Target:
    """The posterior, extended by the estimators' randomness."""

    def __init__(
        self, likelihood: Likelihood, user_proposal: Callable[..., Any] | None = None
    ) -> None:
        self.likelihood = likelihood
        self.parameters = likelihood.parameters
        self.user_proposal = user_proposal
        self._whole = [Block(np.arange(len(self.parameters.discrete)), SHARED)]
        self.blocks = self._whole if user_proposal else find_blocks(likelihood)

    @cached_property
    def force(self) -> PriorForce | None:
        """What Hamiltonian proposals need, if they suit the model."""
        parameters, continuous = self.parameters, (~self.parameters.discrete).sum()
        has_funnel = continuous > 3 and parameters.is_hierarchical and not parameters.discrete.any()
        suits = (continuous > FEW or has_funnel) and not self.user_proposal
        return prior_force(self.likelihood) if suits else None

    def visit(
        self, state: State, position: np.ndarray, owner: int, keeps_seeds: bool,
        rng: np.random.Generator, theta: np.ndarray | None = None,
    ) -> State | None:  # fmt: skip
        """The state at a position, with new randomness for the units that the change affects."""
        log_prior, log_jacobian, natural = self.parameters.constrain(position)
        if not -np.inf < log_prior < np.inf:
            return None
        likelihood, old = self.likelihood, state.estimate
        theta = natural if theta is None else theta
        if owner == SHARED:
            seeds = likelihood.new_seeds(rng)
            if keeps_seeds:
                seeds = np.where(likelihood.is_smooth, old.seeds, seeds)
            estimate = likelihood.estimate(theta, seeds, old.tuning, with_path=True)
        else:
            unit = None if owner == UNREAD else owner
            estimate = likelihood.update(old, theta, unit, int(rng.integers(2**63)))
        return State(position, log_prior, log_jacobian, estimate)

    def move(
        self,
        state: State,
        block: Block,
        proposal: Proposal | Hamiltonian,
        keeps_seeds: bool,
        rng: np.random.Generator,
    ) -> Outcome:
        """Propose θ′ and U′, and keep either both of them or the whole of the old state."""
        theta, independent = None, False
        if self.user_proposal is not None:
            position, theta, log_ratio = self._ask_user(self.user_proposal, state, rng)
        elif block.ranged and isinstance(proposal, Proposal) and rng.random() < APART_SHARE:
            position, log_ratio, independent = self._apart(state.position, block, proposal, rng)
        else:
            position, own = state.position.copy(), block.coordinates
            position[own], log_ratio, independent = proposal.propose(position[own], rng)
        proposed = self.visit(state, position, block.owner, keeps_seeds, rng, theta)
        if proposed is None:
            return Outcome(state, None, 0.0, False, independent)
        log_ratio += proposed.lp - state.lp
        if theta is not None:  # The user's ratio is one of densities on the natural scale.
            log_ratio -= proposed.log_jacobian - state.log_jacobian
        probability = math.exp(min(log_ratio, 0.0)) if log_ratio > -np.inf else 0.0
        accepted = rng.random() < probability
        kept = proposed if accepted else state
        return Outcome(kept, proposed, probability, accepted, independent)

    def _apart(
        self, old: np.ndarray, block: Block, proposal: Proposal, rng: np.random.Generator
    ) -> tuple[np.ndarray, float, bool]:
        """Walk with the ranged coordinates held, or else draw one of them evenly over its range."""
        new, free = old.copy(), np.array([i not in block.ranged for i in block.coordinates])
        if free.any() and rng.random() < 0.6:
            new[block.coordinates[free]] += proposal.step_in(free, rng)
            return new, 0.0, False
        return *leap(old, block.ranged[rng.integers(len(block.ranged))], self.parameters, rng), True

    def _ask_user(
        self, proposal: Callable[..., Any], state: State, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, float]:
        point = self.parameters.to_point(state.estimate.theta)
        result = proposal(dict(point), rng)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and isinstance(result[0], dict)):
            raise TypeError(
                "`proposal` must return a new point, as a dict, and the log of its Hastings ratio."
            )
        if unknown := set(result[0]) - set(point):
            raise KeyError(
                f"`proposal` returned {sorted(unknown)}, but the parameters are {list(point)}."
            )
        if math.isnan(log_ratio := float(result[1])):
            raise ValueError(f"`proposal` returned NaN as its log ratio, from {point}.")
        theta = self.parameters.from_point(point | result[0])
        position = self.parameters.unconstrain(theta)
        # A value out of its transform's reach, such as shares that do not sum to 1, has no prior.
        if not np.allclose(self.parameters.constrain(position)[2], theta, rtol=1e-6, atol=1e-9):
            position = np.full_like(position, np.nan)
        return position, theta, log_ratio

    def refresh(self, state: State, rng: np.random.Generator) -> State:
        return state._replace(estimate=self.likelihood.refresh_groups(state.estimate, rng))

    def sweep(
        self, state: State, sampler: Sampler, number: int, rng: np.random.Generator
    ) -> Iterator[Outcome]:
        """Move each block once. `number` counts sweeps, some of which also refresh held seeds."""
        if sampler.keeps_seeds and number % MOVES_PER_REFRESH == 0:
            state = self.refresh(state, rng)
        blocks = self._whole if isinstance(sampler.proposals[0], Hamiltonian) else self.blocks
        for block, proposal in zip(blocks, sampler.proposals, strict=True):
            outcome = self.move(state, block, proposal, sampler.keeps_seeds, rng)
            state = outcome.state
            yield outcome
