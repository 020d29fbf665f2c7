"""Importance sampling over θ, with a fresh likelihood estimate at each draw."""

from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats

from pymc_pmmh import stored_proposals
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.estimators.likelihood import Tuning
from pymc_pmmh.mcmc import hamiltonian
from pymc_pmmh.mcmc.mixture import effective_sizes
from pymc_pmmh.mcmc.moves import Target
from pymc_pmmh.mcmc.proposals import Proposal
from pymc_pmmh.warmup.constants import COUNTS
from pymc_pmmh.warmup.importance import density_of
from pymc_pmmh.warmup.particles import Tuner

GOOD_K = 0.7


def posterior_density(fit: Fit, rng: np.random.Generator) -> Proposal:
    """A density fitted to the draws, each integer spread over the positions that round to it."""
    jittered = fit.positions.round() + rng.uniform(-0.5, 0.5, fit.positions.shape)
    return _fitted(fit, np.where(fit.parameters.discrete, jittered, fit.positions))


def _fitted(fit: Fit, draws: np.ndarray) -> Proposal:
    effective = sum(effective_sizes(chain) for chain in np.split(draws, fit.shape[0]))
    return density_of(draws, max(float(np.sum(effective)) / max(draws.shape[1], 1), 2.0))


class Standardised(NamedTuple):
    """A density in the sampler's standard coordinates, where hierarchies have no funnel."""

    density: Proposal
    coordinates: hamiltonian.Approximation
    force: object  # It owns the code that `coordinates` points to.

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        standard, log_density = self.density.draw(rng)
        hamiltonian.standard_density(self.coordinates, standard)
        return self.coordinates.position.copy(), log_density - self.coordinates.point[-1]


def closest_density(fit: Fit, rng: np.random.Generator) -> Proposal | Standardised:
    """In whichever coordinates suit the draws. A plain density misses the neck of a funnel."""
    plain = posterior_density(fit, rng)
    if not fit.parameters.is_hierarchical:
        return plain
    packed = stored_proposals.from_pieces(fit.stats["proposal_tuning"].values[0])
    proposals = stored_proposals.unpack(packed, Target(fit.likelihood))
    if not (proposals and isinstance(proposals[0], hamiltonian.Hamiltonian)):
        return plain
    force = proposals[0].force
    coordinates = hamiltonian.approximate(force, proposals[0].surrogate)
    draws, log_jacobians = np.empty(fit.positions.shape), np.empty(fit.size)
    for i, position in enumerate(fit.positions):
        hamiltonian.standardise(coordinates, position.copy(), draws[i])
        hamiltonian.standard_density(coordinates, draws[i])
        log_jacobians[i] = coordinates.point[-1]
    density = _fitted(fit, draws)
    gains = density.log_density(draws) - log_jacobians - plain.log_density(fit.positions)
    return Standardised(density, coordinates, force) if gains.mean() > 0 else plain


def fresh_tuning(fit: Fit, rng: np.random.Generator) -> Tuning:
    """Settings under which independent estimates are quiet, whatever the fit's own were."""
    positions = fit.positions / (fit.positions.std(axis=0) + 1e-300)
    central = ((positions - positions.mean(axis=0)) ** 2).sum(axis=1).argmin()
    thetas = [theta.copy() for theta in fit.thetas[[central, *fit.spread(10)]]]
    tuner = Tuner(fit.likelihood, None, rng, can_hold=False)
    return tuner.tune(thetas, fit.likelihood.plain(64), COUNTS[-1])


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the weights' tail. Weights of zero are no part of it."""
    finite = log_weights[np.isfinite(log_weights)]
    if len(finite) < 25:
        return np.inf
    if np.ptp(np.sort(finite)[-len(finite) // 10 :]) < 1e-9:
        return -np.inf
    return float(array_stats.psislw(-finite)[1])
