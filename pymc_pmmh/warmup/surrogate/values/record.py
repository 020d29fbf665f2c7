"""The record of warm-up's estimates, and the probes with which it begins."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_pmmh.mcmc.prior_force import PriorForce
from pymc_pmmh.mcmc.surrogate import Surrogate, flat
from pymc_pmmh.mcmc.surrogate import evaluate as polynomial
from pymc_pmmh.mcmc.trajectories import SurrogatePosterior, log_density, surrogate_posterior
from pymc_pmmh.warmup.surrogate.values.fit import Groups, find_groups
from pymc_pmmh.warmup.tuning_chain import TuningChain, Work


@dataclass(frozen=True)
class Record:
    """Estimates of the posterior density, with a row for each."""

    positions: np.ndarray
    features: np.ndarray
    log_z: np.ndarray  # By unit. The first column is for rows of data that their unit skips.
    lp: np.ndarray

    def __len__(self) -> int:
        return len(self.lp)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(np.concatenate, pairs))

    def errors(self, surrogate: Surrogate) -> np.ndarray:
        """Each estimate less the surrogate, up to a constant."""
        size = self.features.shape[1]
        memory = np.empty(size), np.empty((5, size + 1))
        values = [polynomial(surrogate, own, *memory) for own in self.features]
        return np.where(self.lp > -np.inf, self.log_z.sum(axis=1) - values, -np.inf)


def exact_part(force: PriorForce) -> SurrogatePosterior:
    """The prior and the exact terms, with no surrogate."""
    return surrogate_posterior(force, flat(len(force.warps)))


def evaluate(
    chain: TuningChain, force: PriorForce, positions: np.ndarray, same_seeds: bool = False
) -> Work[Record]:
    """Under the chain's settings. Groups always keep its seeds, which makes their noise smooth."""
    likelihood, held = chain.target.likelihood, chain.state.estimate
    exact = exact_part(force)
    features = np.zeros((len(positions), len(force.warps)))
    log_z = np.zeros((len(positions), 1 + likelihood.units))
    lp = np.full(len(positions), -np.inf)
    for i, position in enumerate(positions):
        log_prior, _, theta = likelihood.parameters.constrain(position)
        if np.isfinite(log_prior):
            fresh = likelihood.new_seeds(chain.rng)
            seeds = np.where(likelihood.is_smooth | same_seeds, held.seeds, fresh)
            estimate = likelihood.estimate(theta, seeds, held.tuning)
            if estimate.log_z > -np.inf:
                lp[i], log_z[i, 1:] = log_prior + estimate.log_z, estimate.by_unit
                log_z[i, 0] = lp[i] - log_density(exact, position) - log_z[i].sum()
                features[i] = exact.features
        yield
    return Record(positions, features, log_z, np.where(np.isfinite(log_z[:, 0]), lp, -np.inf))


def features_and_slopes(force: PriorForce, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each position. A slope is that of a feature in its own hierarchical effect, or zero."""
    exact, features = exact_part(force), []
    for position in np.vstack([positions, positions + (force.images >= 0)]):
        log_density(exact, position)
        features.append(exact.features.copy())
    here, there = np.split(np.array(features), 2)
    return here, there - here


def noise_here(chain: TuningChain, force: PriorForce) -> Work[float]:
    """The standard deviation of the estimate where the chain is."""
    lp = (yield from evaluate(chain, force, np.tile(chain.state.position, (5, 1)))).lp
    return float(lp.std(ddof=1)) if np.isfinite(lp).all() else 10.0


def probe(chain: TuningChain, force: PriorForce) -> Work[tuple[np.ndarray, Groups]]:
    """Step both ways along each coordinate, to find its scale and which units read it."""
    position = chain.state.position
    wanted = max(1.0, 3 * (yield from noise_here(chain, force)))
    centre = yield from evaluate(chain, force, position[None], same_seeds=True)
    scales, unsettled = np.full(len(position), 0.1), np.arange(len(position))
    reads = np.ones((centre.log_z.shape[1], centre.features.shape[1]), bool)
    for attempt in range(12):
        steps = np.diag(scales)[unsettled]
        up = yield from evaluate(chain, force, position + steps, same_seeds=True)
        down = yield from evaluate(chain, force, position - steps, same_seeds=True)
        for i in np.flatnonzero(up.lp > -np.inf) if attempt == 0 else ():
            if len(moved := np.flatnonzero(up.features[i] != centre.features[0])) == 1:
                changes = abs(up.log_z[i] - centre.log_z[0])
                reads[:, moved[0]] = changes > 1e-12 * abs(centre.lp[0])
        drop = abs(2 * centre.lp[0] - up.lp - down.lp)
        factors = np.sqrt(wanted / (drop + 1e-9)).clip(0.05, 20)
        scales[unsettled] *= factors.clip(max=8)
        if not len(unsettled := unsettled[(factors == 0.05) | (factors == 20)]):
            break
    return scales / 2, find_groups(reads)
