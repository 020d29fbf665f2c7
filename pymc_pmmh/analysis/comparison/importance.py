"""Importance sampling over θ, with a fresh likelihood estimate at each draw."""

from dataclasses import dataclass, field

import numpy as np
from arviz_stats.base import array_stats

from pymc_pmmh.analysis.comparison.coordinates import Coordinates, Hierarchy
from pymc_pmmh.analysis.fits.fit import Fit, most_central
from pymc_pmmh.estimators.likelihood import Tuning
from pymc_pmmh.mcmc.mixture import effective_sizes
from pymc_pmmh.mcmc.proposals import Proposal
from pymc_pmmh.warmup.constants import COUNTS
from pymc_pmmh.warmup.importance import density_of, resample, tempered, weighted_density
from pymc_pmmh.warmup.particles import Tuner

GOOD_K = 0.7
COORDINATE_DRAWS = 1000
"""The most that standard coordinates are fitted to."""


@dataclass(frozen=True, eq=False)
class Density(Proposal):
    """A proposal in standard coordinates, whose `draws` and `log_density` are of positions."""

    coordinates: Coordinates = field(kw_only=True)

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.coordinates.positions(super().draws(count, rng))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        standard, log_jacobian = self.coordinates.standardise(points)
        return super().log_density(standard) - log_jacobian

    def aimed(
        self, positions: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator
    ) -> "Density":
        """A new one, fitted to weighted draws."""
        chosen = resample(tempered(log_weights, self.fit.size), COORDINATE_DRAWS, rng)
        coordinates = Coordinates.fitted(self.coordinates.hierarchy, positions[chosen])
        found = weighted_density(coordinates.standardise(positions)[0], log_weights, rng)
        return Density(found.fit, found.shear, coordinates=coordinates)


def posterior_density(fit: Fit, rng: np.random.Generator) -> Density:
    """A density fitted to the draws, each integer spread over the positions that round to it."""
    jittered = fit.positions.round() + rng.uniform(-0.5, 0.5, fit.positions.shape)
    draws = np.where(fit.parameters.discrete, jittered, fit.positions)
    coordinates = Coordinates.fitted(Hierarchy(fit.likelihood), draws[fit.spread(COORDINATE_DRAWS)])
    standard, _ = coordinates.standardise(draws)
    effective = sum(effective_sizes(chain) for chain in np.split(standard, fit.shape[0]))
    found = density_of(standard, max(float(np.sum(effective)) / max(draws.shape[1], 1), 2.0))
    return Density(found.fit, found.shear, coordinates=coordinates)


def fresh_tuning(fit: Fit, rng: np.random.Generator) -> Tuning:
    """Settings under which independent estimates are quiet, whatever the fit's own were."""
    thetas = [theta.copy() for theta in fit.thetas[[most_central(fit.positions), *fit.spread(10)]]]
    tuner = Tuner(fit.likelihood, None, rng, can_hold=False)
    return tuner.tune(thetas, fit.likelihood.plain(64), COUNTS[-1])


def pareto_smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights with their tail smoothed, and its shape k. Weights of zero are no part of it."""
    finite = log_weights[is_finite := np.isfinite(log_weights)]
    if len(finite) < 25:
        return log_weights, np.inf
    if np.ptp(np.sort(finite)[-len(finite) // 10 :]) < 1e-9:
        return log_weights, -np.inf
    normalised, k = array_stats.psislw(-finite)
    smoothed = log_weights.copy()
    smoothed[is_finite] = normalised + np.median(finite - normalised)
    return smoothed if k <= GOOD_K else log_weights, float(k)
