"""Learning the proposal for a few parameters, from every estimate that warm-up makes."""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls
from scipy.special import logsumexp, softmax
from scipy.stats import skew

from pymc_pmmh.estimators.noise import unguided
from pymc_pmmh.mcmc.mixture import Mixture
from pymc_pmmh.mcmc.proposals import Proposal
from pymc_pmmh.warmup.constants import (
    ANTITHETIC,
    CANDIDATES,
    COUNTS,
    DEFENCE,
    EFFORT,
    EXPLORING,
    GUIDE_CHECKS,
    LEAST_MASS,
    MAX_MOVES,
    MOST_EFFORT,
    SCALES,
    SKEWED,
    TAIL_CAUTION,
)
from pymc_pmmh.warmup.importance import Pool, resample, tempered, weighted_density
from pymc_pmmh.warmup.peaks import Peak
from pymc_pmmh.warmup.tuning_chain import TuningChain, Work, best_moves


def learn_mixture(chain: TuningChain, peaks: list[Peak], tune: int) -> Work[tuple[Proposal, int]]:
    """The proposal and the moves for a draw.

    Each fit is judged by the batch that follows it, so mass that it has missed prolongs warm-up.
    """
    rng, size = chain.rng, len(chain.state.position)
    fits = [Mixture.from_axes(peak.state.position, peak.axes[0]) for peak in peaks]
    density = Proposal(Mixture.joined(fits, np.ones(len(fits))))
    first = count = min(60 + 30 * size, tune)
    pool, spent, tuned_at = None, 0, first / 2
    while True:
        batch = yield from _batch(chain, density.widened(EXPLORING), count)
        pool, spent = pool.joined(batch) if pool else batch, spent + count
        if np.isfinite(pool.log_joint).sum() < 5 + 3 * size:  # Too few to fit anything to.
            if spent >= MOST_EFFORT * tune / 4:
                return replace(density, share=0.0), MAX_MOVES
            density = density.scaled(0.7) if spent > first else density
            chain.retune(COUNTS[-1])
            pool = None if chain.keeps_seeds else pool
            continue
        slowness, density = _slowness(pool, density), _refit(pool, peaks, rng)
        caution = TAIL_CAUTION if abs(skew(_typical(pool, rng))).max() > SKEWED else 1
        if is_misled := (yield from _guide_misses(chain, batch, pool)):
            chain.tuner.misled.update(chain.target.likelihood.estimators)
        elif pool.size >= max(tune * min(EFFORT * caution * slowness, MOST_EFFORT), 3 * first):
            break
        if is_misled or spent >= 4 * tuned_at:
            chain.move_to(pool.positions, pool.log_weights)
            chain.retune_among(_typical(pool, rng), COUNTS[-1])
            # New seeds shift all the estimates that keep them, so old ones no longer compare.
            pool, tuned_at = None if is_misled or chain.keeps_seeds else pool, spent
        count = max(first, pool.size // 3 if pool else 0)
    chain.move_to(pool.positions, pool.log_weights)
    finalists = [*map(density.scaled, SCALES), _by_least_squares(pool, density, rng)]
    seeming = [_slowness(pool, own) for own in finalists]
    density = finalists[np.argmin(seeming)]
    # These are judged by the very estimates that they were fitted to, and the last fit was not.
    slowness = min(seeming) * np.sqrt(max(slowness / min(seeming[:-1]), 1))
    gain = ANTITHETIC / size * (2 / (1 + slowness)) ** 2
    slowness = max(slowness * caution**0.5 / (1 + gain), 1)
    walking = 3 * size * (1 + min(chain.tuner.variance, 2))
    share = 0.0 if chain.options.random_walk_only else np.clip(walking / slowness / 2, 0.5, 0.92)
    return replace(density, share=float(share)), best_moves(slowness, spent)


def _batch(chain: TuningChain, density: Proposal, count: int) -> Work[Pool]:
    positions, lp = density.draws(count, chain.rng), np.empty(count)
    for i, position in enumerate(positions):
        state = chain.visit(chain.target.blocks[0], chain.state, position)
        lp[i] = state.lp if state and state.lp > -np.inf else -np.inf
        yield
    return Pool.of(density, positions, lp)


def _guide_misses(chain: TuningChain, batch: Pool, pool: Pool) -> Work[bool]:
    """Whether plain particles find real mass where the guided ones found next to none.

    A guide learnt at one end of a ridge can fail at the other, and hide that end from the chain.
    """
    likelihood, tuning = chain.target.likelihood, chain.state.estimate.tuning
    if not any(own.reference for own in tuning):
        return False
    plain = tuple(unguided(estimator, 64) for estimator in likelihood.estimators)
    log_intensity = pool.log_intensity[-batch.size :]
    matters = logsumexp(pool.log_weights) + np.log(LEAST_MASS) + log_intensity
    for i in np.flatnonzero(batch.log_joint < matters - 8)[:GUIDE_CHECKS]:
        log_prior, _, theta = likelihood.parameters.constrain(batch.positions[i].copy())
        if np.isfinite(log_prior) and all(
            log_prior + likelihood.estimate(theta, likelihood.new_seeds(chain.rng), plain).log_z
            > matters[i] - 2
            for _ in range(2)
        ):
            return True
        yield
    return False


def _truncated(pool: Pool) -> np.ndarray:
    """Log weights of which none is far above the rest by luck alone (Ionides, 2008)."""
    log_weights = pool.log_weights
    return np.minimum(log_weights, logsumexp(log_weights) - np.log(pool.size) / 2)


def _typical(pool: Pool, rng: np.random.Generator) -> np.ndarray:
    log_weights = tempered(_truncated(pool), pool.positions.shape[1])
    return pool.positions[resample(log_weights, pool.size, rng)]


def _refit(pool: Pool, peaks: list[Peak], rng: np.random.Generator) -> Proposal:
    """One density for all the draws, or one for those nearest each peak, whichever fits better."""
    positions, log_weights = pool.positions, _truncated(pool)
    whole = weighted_density(positions, log_weights, rng)
    nearest = np.argmin([peak.distance(positions) for peak in peaks], axis=0)
    weights = softmax(log_weights)
    masses = np.bincount(nearest, weights)
    if len(kept := np.flatnonzero(masses > LEAST_MASS)) < 2:
        return whole
    kept = kept[np.argsort(-masses[kept])]
    cells = [(positions[nearest == k], log_weights[nearest == k]) for k in kept]
    fits = [weighted_density(*cell, rng, may_shear=False).fit for cell in cells]
    apart = Proposal(Mixture.joined(fits, np.sqrt(masses[kept])))
    return max(whole, apart, key=lambda density: weights @ density.log_density(positions))


def _by_least_squares(pool: Pool, density: Proposal, rng: np.random.Generator) -> Proposal:
    """The mixture, from many candidate components, that best follows the estimates themselves.

    Where their noise is small, these say far more of the shape than weighted draws do.
    """
    fit, points, log_weights = density.fit, pool.positions, _truncated(pool)
    points = density.shear.straighten(points) if density.shear else points
    drawn = points[rng.choice(pool.size, CANDIDATES, p=softmax(log_weights))]
    shapes = rng.choice(len(fit.weights), CANDIDATES, p=fit.weights)
    scales = rng.uniform(0.6, 0.95, (CANDIDATES, 1))
    means = np.vstack(
        [fit.means, fit.means[shapes] + (1 - scales**2) * (drawn - fit.means[shapes])]
    )
    roots = np.vstack([fit.roots, fit.roots[shapes] * scales[..., None]])
    # The error is that of the ratio to the present density, as an average under that density.
    log_scale = (fit.log_density(points) + pool.log_intensity) / 2
    log_sum, shares = Mixture(np.ones(len(means)), means, roots).at(points)
    columns = shares * np.exp(log_sum - log_scale)[:, None]
    target = np.exp(log_weights + pool.log_intensity - logsumexp(log_weights) - log_scale)
    kept = np.arange(len(means))
    while True:
        weights = nnls(columns[:, kept], target, maxiter=10_000)[0]
        if np.count_nonzero(weights) < fit.room:
            break
        kept = kept[np.argsort(-weights)[: np.count_nonzero(weights) - 1]]
    kept, weights = np.r_[0, kept[weights > 0]], weights[weights > 0]
    weights = np.r_[DEFENCE, (1 - DEFENCE) * weights / weights.sum()]
    return replace(density, fit=Mixture(weights, means[kept], roots[kept]))


def _slowness(pool: Pool, density: Proposal) -> float:
    """The independent proposals that an effective sample takes, by a chain's mean stay."""
    log_density = density.log_density(pool.positions)
    order = np.argsort(ratios := pool.log_joint - log_density)
    offered = softmax(log_density - pool.log_intensity)[order]
    held = softmax(_truncated(pool))[order]
    ratios = np.exp((ratios[order] - ratios.max()).clip(-300))
    leaving = (offered * ratios).cumsum() / ratios + 1 - offered.cumsum()
    return float(2 * held @ (1 / leaving.clip(0.005)) - 1)
