"""Adaptive multiple importance sampling over θ (Cornuet and others, 2012).

Warm-up fits its proposals with it, and `evidence` and `lfo` integrate with it.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from pymc_pmmh.mcmc.mixture import Mixture
from pymc_pmmh.mcmc.proposals import Proposal
from pymc_pmmh.warmup.constants import FIT_DRAWS


class Pool(NamedTuple):
    """Batches from several densities, weighted as if all were drawn from their mixture."""

    batches: tuple[tuple[Proposal, int], ...]
    positions: np.ndarray
    log_joint: np.ndarray
    """The estimate of the log posterior at each position, or a row of them for several targets."""
    log_intensity: np.ndarray
    """The sum of the batches' densities, each times its size."""

    @classmethod
    def of(cls, density: Proposal, positions: np.ndarray, log_joint: np.ndarray) -> Self:
        log_intensity = np.log(len(positions)) + density.log_density(positions)
        return cls(((density, len(positions)),), positions, log_joint, log_intensity)

    def joined(self, other: Self) -> Self:
        ours = np.logaddexp(self.log_intensity, other._log_intensity_at(self.positions))
        theirs = np.logaddexp(other.log_intensity, self._log_intensity_at(other.positions))
        return type(self)(
            self.batches + other.batches,
            np.concatenate([self.positions, other.positions]),
            np.concatenate([self.log_joint, other.log_joint]),
            np.concatenate([ours, theirs]),
        )

    def with_columns(self, count: int) -> Self:
        return self._replace(log_joint=self.log_joint[:, :count])

    def _log_intensity_at(self, positions: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce([np.log(n) + q.log_density(positions) for q, n in self.batches])

    @property
    def size(self) -> int:
        return len(self.positions)

    @property
    def log_weights(self) -> np.ndarray:
        """They sum to an estimate of the target's mass."""
        return (self.log_joint.T - self.log_intensity).T

    @property
    def truncated(self) -> np.ndarray:
        """Log weights of which none is far above the rest by luck alone (Ionides, 2008)."""
        log_weights = self.log_weights
        return np.minimum(log_weights, np.logaddexp.reduce(log_weights) - np.log(self.size) / 2)


def effective_size(log_weights: np.ndarray) -> np.ndarray:
    """Of each column."""
    return 1 / (softmax(log_weights, axis=0) ** 2).sum(axis=0)


def standard_error(log_weights: np.ndarray) -> float:
    """Of the log of their mean."""
    return float(np.sqrt(max(1 / effective_size(log_weights) - 1 / len(log_weights), 0)))


def tempered(log_weights: np.ndarray, size: int) -> np.ndarray:
    """Weights flattened until they rest on enough draws to fit a density in `size` dimensions."""
    enough = min(FIT_DRAWS * (2 + size), np.isfinite(log_weights).sum() / 2)
    while effective_size(log_weights) < enough:
        log_weights = 0.8 * log_weights
    return log_weights


def resample(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Rows drawn systematically, in order."""
    cumulative = softmax(log_weights).cumsum()
    return cumulative.searchsorted(cumulative[-1] * (rng.random() + np.arange(count)) / count)


def density_of(draws: np.ndarray, effective: float, may_shear: bool = True) -> Proposal:
    """A heavy-tailed density fitted to draws that are worth `effective` independent ones."""
    mean = draws.mean(axis=0)
    size = draws.shape[1]
    if not size:
        return Proposal(Mixture(np.ones(1), mean[None], np.empty((1, 0, 0))))
    # The ridge stands in for directions that too few draws cannot span.
    ridge = np.diag(draws.std(axis=0) + 1e-12 * abs(mean) + 1e-100) * min(1, size / effective) ** 2
    axes = np.hstack([(draws - mean).T / np.sqrt(len(draws)), ridge])
    first = Proposal(Mixture.from_axes(mean, axes))
    return first.refit(draws, np.full(size, effective), may_shear)


def weighted_density(
    positions: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator, may_shear: bool = True
) -> Proposal:
    log_weights = tempered(log_weights, positions.shape[1])
    size = float(effective_size(log_weights))
    return density_of(positions[resample(log_weights, int(4 * size), rng)], size, may_shear)
