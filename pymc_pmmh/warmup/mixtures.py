"""Learning the proposal for a few parameters, from every estimate that warm-up makes.

Draw a batch from the last fit, add it to the pool and fit again. Each fit is judged by the batch
that follows it, so mass that it has missed prolongs warm-up.
"""

from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from pymc_pmmh.estimators.noise import unguided
from pymc_pmmh.mcmc.mixture import Mixture
from pymc_pmmh.mcmc.proposals import Proposal
from pymc_pmmh.warmup import constants as c
from pymc_pmmh.warmup.importance import Pool, resample, tempered, weighted_density
from pymc_pmmh.warmup.particles import with_spare_particles
from pymc_pmmh.warmup.peaks import Peak
from pymc_pmmh.warmup.tuning_chain import TuningChain, Work, best_moves


class Fit(NamedTuple):
    density: Proposal
    typical: np.ndarray
    """Rough draws from the posterior."""
    trials: tuple[float, ...] = (np.inf,)
    """The slowness of each fit before it, on the batch that followed and all earlier ones."""

    @property
    def slowness(self) -> float:
        """One trial can pass by luck, where a thin tail has not been met."""
        return max(self.trials[-c.TRIALS :])


def learn_mixture(chain: TuningChain, peaks: list[Peak], tune: int) -> Work[tuple[Proposal, int]]:
    """The proposal and the moves for a draw."""
    parts = [Mixture.from_axes(peak.state.position, peak.axes[0]) for peak in peaks]
    fit = Fit(Proposal(Mixture.joined(parts, np.ones(len(parts)))), chain.state.position[None])
    least = min(c.FIRST_BATCH * (2 + len(chain.state.position)), tune)
    pool = empty = Pool((), fit.typical[:0], np.zeros(0), np.zeros(0))
    for number in count():
        batch = yield from _batch(chain, fit.density, max(least, pool.size // c.FEWEST_BATCHES))
        pool = pool.joined(batch) if pool.size else batch
        fit = _updated(fit, pool, peaks, chain.rng)
        effort = min(
            c.EFFORT * fit.slowness * (c.CURVE_CAUTION if fit.density.shear else 1), c.MOST_EFFORT
        )
        if is_misled := (yield from _guide_misses(chain, pool, batch.size)):
            chain.tuner.misled.update(chain.target.likelihood.estimators)
        elif pool.size >= max(tune * effort, c.FEWEST_BATCHES * least):
            break
        is_moving = fit.trials[-1] > c.MOVING and not chain.keeps_seeds
        if is_misled or is_moving or number in c.RETUNES:
            _retune(chain, fit, pool, may_grow=number in c.RETUNES[1:])
            # New seeds shift all the estimates that keep them, so old ones no longer compare.
            pool = empty if is_misled or chain.keeps_seeds else pool
    chain.move_to(pool.positions, pool.log_weights)
    return _finish(chain, fit, pool.size) if fit.slowness < np.inf else (fit.density, c.MAX_MOVES)


def _updated(fit: Fit, pool: Pool, peaks: list[Peak], rng: np.random.Generator) -> Fit:
    """Fitted to the pool, or just narrower if too few of its estimates are positive."""
    size = pool.positions.shape[1]
    if np.isfinite(pool.log_joint).sum() < c.FIT_DRAWS * (2 + size) / 2:
        return fit._replace(density=fit.density.scaled(c.NARROWING), trials=(np.inf,))
    typical = pool.positions[resample(tempered(pool.truncated, size), pool.size, rng)]
    return Fit(_refit(pool, peaks, rng), typical, (*fit.trials, _slowness(pool, fit.density)))


def _retune(chain: TuningChain, fit: Fit, pool: Pool, may_grow: bool) -> None:
    """A fit that is still moving may lie far out, where no count would tame the noise."""
    chain.move_to(pool.positions, pool.log_weights)
    counts = [c.EARLY_PARTICLES, *(own.particles for own in chain.state.estimate.tuning)]
    chain.retune_among(fit.typical, c.COUNTS[-1] if may_grow else max(counts))


def _finish(chain: TuningChain, fit: Fit, spent: int) -> tuple[Proposal, int]:
    """The fit with its share of independent draws, and the moves."""
    size, slowness = fit.density.fit.size, fit.slowness
    walking = 3 * size * (1 + min(chain.tuner.variance, 2))
    share = np.clip(walking / slowness / 2, *c.INDEPENDENT) * (not chain.options.random_walk_only)
    # A second antithetic move undoes the first, so only a lone one gains.
    is_lone = slowness < c.LONE_MOVE and not fit.density.shear
    # The last fit has since learnt from whatever spoilt the worse of the trials.
    moves = 1 if is_lone else best_moves(min(fit.trials[-c.TRIALS :]), spent)
    if (chain.options.moves or moves) == 1 and not (chain.options.particles or chain.keeps_seeds):
        chain.adopt(with_spare_particles(chain.target.likelihood, chain.state.estimate.tuning))
    return replace(fit.density, share=float(share)), moves


def _batch(chain: TuningChain, density: Proposal, size: int) -> Work[Pool]:
    density = density.widened(c.EXPLORING)
    positions, lp = density.draws(size, chain.rng), np.empty(size)
    for i, position in enumerate(positions):
        state = chain.visit(chain.target.blocks[0], chain.state, position)
        lp[i] = state.lp if state and state.lp > -np.inf else -np.inf
        yield
    return Pool.of(density, positions, lp)


def _guide_misses(chain: TuningChain, pool: Pool, latest: int) -> Work[bool]:
    """Whether plain particles find real mass where the latest guided estimates found next to none.

    A guide learnt at one end of a ridge can fail at the other, and hide that end from the chain.
    """
    likelihood, rng = chain.target.likelihood, chain.rng
    pairs = zip(likelihood.estimators, chain.state.estimate.tuning, strict=True)
    if not any(own.reference and e not in chain.tuner.misled for e, own in pairs):
        return False
    plain = tuple(unguided(estimator, c.CHECK_PARTICLES) for estimator in likelihood.estimators)
    matters = logsumexp(pool.log_weights) + np.log(c.LEAST_MASS) + pool.log_intensity[-latest:]
    for i in np.flatnonzero(pool.log_joint[-latest:] < matters - c.MISSED[0])[: c.GUIDE_CHECKS]:
        log_prior, _, theta = likelihood.parameters.constrain(pool.positions[i - latest].copy())
        runs = (likelihood.estimate(theta, likelihood.new_seeds(rng), plain) for _ in range(2))
        bar = matters[i] - c.MISSED[1] - log_prior
        if np.isfinite(bar) and all(run.log_z > bar for run in runs):
            return True
        yield
    return False


def _refit(pool: Pool, peaks: list[Peak], rng: np.random.Generator) -> Proposal:
    """One density for all the draws, or one for those nearest each peak, whichever fits better."""
    positions, log_weights = pool.positions, pool.truncated
    whole = weighted_density(positions, log_weights, rng)
    nearest = np.argmin([peak.distance(positions) for peak in peaks], axis=0)
    weights = softmax(log_weights)
    masses = np.bincount(nearest, weights)
    if len(kept := np.flatnonzero(masses > c.LEAST_MASS)) < 2:
        return whole
    kept = kept[np.argsort(-masses[kept])]
    cells = [(positions[nearest == k], log_weights[nearest == k]) for k in kept]
    fits = [weighted_density(*cell, rng, may_shear=False).fit for cell in cells]
    apart = Proposal(Mixture.joined(fits, np.sqrt(masses[kept])))
    return max(whole, apart, key=lambda density: weights @ density.log_density(positions))


def _slowness(pool: Pool, density: Proposal) -> float:
    """The independent proposals that an effective sample takes, by how long a chain would stay.

    A stay counts as the square of its distance from the mean, in the coordinate that fares worst.
    """
    log_density = density.log_density(pool.positions)
    order = np.argsort(ratios := pool.log_joint - log_density)
    offered = softmax(log_density - pool.log_intensity)[order]
    held, points = softmax(pool.truncated)[order], pool.positions[order]
    ratios = np.exp((ratios[order] - ratios.max()).clip(-300))
    leaving = ((offered * ratios).cumsum() / ratios + 1 - offered.cumsum()).clip(0.5 / c.MAX_MOVES)
    squares = (points - held @ points) ** 2 + 1e-300
    squares = (squares / (held @ squares)).clip(max=c.OUTERMOST**2)
    return float(((held * (2 / leaving - 1)) @ squares / (held @ squares)).max())
