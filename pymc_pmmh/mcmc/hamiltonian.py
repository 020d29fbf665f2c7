"""The proposal that moves all the parameters at once, along Hamiltonian trajectories."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pymc_pmmh.compiler.callbacks import Callback
from pymc_pmmh.mcmc.integers import hop, moves_with_hops
from pymc_pmmh.mcmc.prior_force import PriorForce
from pymc_pmmh.mcmc.residual import Residual
from pymc_pmmh.mcmc.surrogate import Surrogate, flat
from pymc_pmmh.mcmc.trajectories import (
    Leapfrog,
    SurrogatePosterior,
    surrogate_posterior,
    trajectories,
    walk,
)

WALK_SHARE, SHORT_SHARE = 0.02, 0.1
"""Of moves that are a random walk, and that are one short trajectory if none are kicked.

Where the surrogate is far too low, long moves are all rejected. Over a short one its error changes
little, so the chain still gets away. A kicked one gets away faster.
"""


class Run(NamedTuple):
    """Where some trajectories led. `trajectories` describes the rest."""

    position: np.ndarray
    log_ratio: float
    draws: np.ndarray
    report: np.ndarray


def run(
    target: SurrogatePosterior, leapfrog: Leapfrog, position: np.ndarray, count: int,
    rng: np.random.Generator, residual: Residual | None = None,
) -> Run:  # fmt: skip
    """Without a `residual` there are no kicks."""
    if residual:
        residual.target = target
    else:
        leapfrog = leapfrog._replace(spacing=math.inf)
    new, key = position.copy(), int(rng.random() * 2.0**63)
    record = np.empty((count, 3, len(new))), np.empty((count, 2))
    log_ratio = trajectories(target, leapfrog, new, key, id(residual), *record)
    Callback.raise_error()
    return Run(new, log_ratio, *record)


@dataclass(frozen=True, eq=False)
class Hamiltonian:
    force: PriorForce
    surrogate: Surrogate
    leapfrog: Leapfrog
    repeats: int = 1
    """The trajectories in a move without kicks."""
    kicked: float = 0.0
    """The share of moves that are one kicked trajectory."""
    residual: Residual | None = None
    strides: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """For each coordinate, if any is discrete. Trajectories leave those to hops of their own."""

    @cached_property
    def _target(self) -> SurrogatePosterior:
        return surrogate_posterior(self.force, self.surrogate)

    def propose(
        self, current: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, float, bool]:
        """A new position, the log of its Hastings ratio, and whether it is no random walk."""
        if len(self.strides) and rng.random() > 1 / moves_with_hops(self.force.parameters):
            return *hop(current, self.strides, self.force.parameters, rng), False
        size, leapfrog, kind = len(current), self.leapfrog, rng.random() - WALK_SHARE
        if kind < 0:
            step = rng.normal(0, 2 / math.sqrt(size), size) @ leapfrog.root
            return *walk(self._target, current, step), False
        count, residual = (1, self.residual) if kind < self.kicked else (self.repeats, None)
        if kind < SHORT_SHARE and not self.kicked:
            length = min(leapfrog.length, 1.0) * 10 ** -rng.random()
            count, leapfrog = 1, leapfrog._replace(step=min(leapfrog.step, length), length=length)
        return *run(self._target, leapfrog, current, count, rng, residual)[:2], True

    def pack(self) -> np.ndarray:
        root, *scalars = self.leapfrog
        counts = len(self.surrogate.centre), len(self.surrogate.coefficients), self.repeats
        anchor = self.residual.theta if self.residual else ()
        parts = counts, self.kicked, scalars, root, *self.surrogate, self.strides, anchor
        return np.concatenate(parts, axis=None)

    @classmethod
    def unpack(cls, numbers: np.ndarray, force: PriorForce) -> Self | None:
        """None if the model now has other features, as it may under another version."""
        features, monomials, repeats, kicked, *scalars = numbers[:7]
        if features != len(force.warps) or (kicked and force.gradients is None):
            return None
        empty = np.empty((force.size, force.size)), *flat(int(features), int(monomials))
        sizes = [*(like.size for like in empty), force.size * int(force.parameters.discrete.any())]
        *parts, strides, anchor = np.split(numbers[7:], np.cumsum(sizes))
        pairs = zip(parts, empty, strict=True)
        root, *arrays = (part.reshape(like.shape).astype(like.dtype) for part, like in pairs)
        residual = Residual(force, anchor.copy()) if kicked else None
        leapfrog = Leapfrog(root, *scalars)
        return cls(force, Surrogate(*arrays), leapfrog, int(repeats), kicked, residual, strides)
