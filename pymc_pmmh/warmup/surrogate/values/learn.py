"""Learning the proposal from estimates alone: probe, climb, and pool rounds until it is good."""

import math
from typing import NamedTuple

import numpy as np

from pymc_pmmh.mcmc.hamiltonian import Hamiltonian
from pymc_pmmh.mcmc.prior_force import PriorForce
from pymc_pmmh.mcmc.surrogate import Surrogate
from pymc_pmmh.mcmc.trajectories import Leapfrog, surrogate_posterior
from pymc_pmmh.warmup.constants import (
    AFAR,
    ATTEMPTS,
    CHECKS,
    COUNTS,
    FEWEST,
    FIRST_TRAJECTORY,
    FLATTENING,
    GOOD_FIT,
    GOOD_SPREAD,
    MOST_POOLED,
    MOST_TERMS,
    OVERTIME,
    SEARCH_PARTICLES,
    TETHERS,
    TOGETHER,
    WARM_EXCESS,
    WILD,
)
from pymc_pmmh.warmup.surrogate import metric
from pymc_pmmh.warmup.surrogate.ascent import ascend
from pymc_pmmh.warmup.surrogate.moves import Learnt, finish, with_noise
from pymc_pmmh.warmup.surrogate.values.climb import climb
from pymc_pmmh.warmup.surrogate.values.record import (
    Record,
    evaluate,
    features_and_slopes,
    noise_here,
    probe,
)
from pymc_pmmh.warmup.surrogate.values.rounds import Rounds
from pymc_pmmh.warmup.tuning_chain import TuningChain, Work


class Candidate(NamedTuple):
    """A surrogate with tuned trajectories, and estimates at fresh draws from it."""

    surrogate: Surrogate
    tuned: metric.Tuned
    check: Record
    errors: np.ndarray
    spread: float


def learn_by_values(
    chain: TuningChain, force: PriorForce, tune: int, earlier: np.ndarray | None
) -> Work[Learnt | None]:
    """None if no polynomial serves the likelihood."""
    cold = chain.state, chain.keeps_seeds
    chain.retune(SEARCH_PARTICLES) if earlier is None else chain.begin_among(earlier)
    scales, groups = yield from probe(chain, force)
    if groups.terms > MOST_TERMS:
        return None
    if earlier is None and (yield from _approach(chain, force, scales)):
        chain.retune(SEARCH_PARTICLES)
        scales, _ = yield from probe(chain, force)
    points = chain.state.position + scales * chain.rng.normal(size=(50, len(scales)))
    rounds = Rounds(chain, force, groups, features_and_slopes(force, points)[0].std(axis=0))
    leapfrog = Leapfrog(np.diag(np.where(force.is_standard, 1.0, scales)), *FIRST_TRAJECTORY)
    if earlier is None:
        pool, leapfrog = yield from climb(rounds, leapfrog, scales)
        if chain.keeps_seeds and len(pool):  # Too few particles would tilt the whole surrogate.
            chain.retune_among(pool.positions, COUNTS[-1])
            pool = yield from _comparable(rounds, pool)
    else:
        pool, first = yield from _from_earlier(rounds, leapfrog, earlier)
        distance = _distance(pool, first.check) if first else np.inf
        if not first or (distance > 8 * TOGETHER and first.spread < WILD):
            chain.state, chain.keeps_seeds = cold
            return (yield from learn_by_values(chain, force, tune, None))
        if first.spread < GOOD_SPREAD and distance < 2 * TOGETHER:
            return (yield from _finish(rounds, first, 4 * len(pool)))
        pool, leapfrog = (yield from _comparable(rounds, pool)), first.tuned.leapfrog
    if len(pool) <= groups.terms:
        return None
    candidates: list[Candidate] = []
    while len(candidates) < ATTEMPTS:
        pool, surrogate, leapfrog = yield from _refine(rounds, pool, leapfrog, MOST_POOLED * tune)
        candidates.append(last := (yield from _candidate(rounds, surrogate, leapfrog)))
        if last.spread < GOOD_SPREAD or any(own.spread < last.spread for own in candidates):
            break
        leapfrog = last.tuned.leapfrog
        pool = last.check[last.check.lp > -np.inf] + (yield from _comparable(rounds, pool))
    best = min(candidates, key=lambda candidate: candidate.spread)
    return (yield from _finish(rounds, best, 2 * len(pool)))


def _comparable(rounds: Rounds, pool: Record) -> Work[Record]:
    """The pool after a change of settings, which shifts all the estimates that keep their seeds."""
    if not rounds.chain.target.likelihood.is_smooth.any():
        return pool
    return (yield from rounds.evaluate(pool.positions[-2 * rounds.length :]))


def _from_earlier(
    rounds: Rounds, leapfrog: Leapfrog, earlier: np.ndarray
) -> Work[tuple[Record, Candidate | None]]:
    """One round at the draws of an earlier fit, and at blends of them if they are too few."""
    rng, count = rounds.chain.rng, max(math.ceil(WARM_EXCESS * rounds.groups.terms), 2 * FEWEST)
    distinct = rng.permutation(np.unique(earlier, axis=0))
    first, second = rng.choice(distinct - distinct.mean(axis=0), (2, count))
    blends = distinct.mean(axis=0) + 0.9 * first + 0.45 * second
    pool = yield from rounds.evaluate(np.vstack([distinct, blends])[:count])
    if len(pool) < rounds.length or len(distinct) < 2 * rounds.groups.size:
        return pool, None
    surrogate = rounds.fit(pool, pool, rounds.force.warps)
    rounds.chain.move_to(pool.positions, pool.errors(surrogate))
    scales = np.where(rounds.force.is_standard, 1.0, earlier.std(axis=0))
    leapfrog = leapfrog._replace(root=np.diag(scales), step=0.1)
    return pool, (yield from _candidate(rounds, surrogate, leapfrog))


def _refine(
    rounds: Rounds, pool: Record, leapfrog: Leapfrog, most: int
) -> Work[tuple[Record, Surrogate, Leapfrog]]:
    """Points at which a surrogate has promised too much stay in the pool, and so mend the next."""
    force = rounds.force
    best = pool[-max(rounds.length, len(pool) // 3) :]
    spent, variance, distance, is_near, has_settled = len(best), np.inf, np.inf, False, False
    while True:
        surrogate = rounds.fit(pool, best, force.warps)
        errors = best.errors(surrogate)
        rounds.chain.move_to(best.positions, errors)
        share = rounds.groups.terms / len(pool)  # Of the errors that a larger pool would remove.
        # Only a large pool shows the tails, and beside the sampling to come it costs little.
        is_good = variance * share < GOOD_FIT and (variance < GOOD_FIT or len(pool) > most / 4)
        budget = max(most, 2 * rounds.length) * (OVERTIME if distance > 4 * TOGETHER else 1)
        if (has_settled and is_good) or spent > budget:
            return pool, surrogate, leapfrog
        widened, leapfrog, start, is_free = yield from _trusted(rounds, surrogate, leapfrog, best)
        count = max(rounds.length // 2, FEWEST, is_near * len(pool) // 3)
        batch = yield from rounds.evaluate_widely(
            rounds.design(widened, leapfrog, start, count, is_free), surrogate
        )
        if len(batch) < count / 2:
            return pool, surrogate, leapfrog
        fresh = batch.errors(surrogate)
        shortfall, spread = np.median(errors) - np.median(fresh), _spread(errors)
        distance, variance = _distance(best, batch), _spread(fresh) ** 2
        is_near = is_free and abs(shortfall) < 1 + spread and distance < 4 * TOGETHER
        has_settled = is_near and _spread(fresh) < 0.5 + 1.5 * spread and distance < TOGETHER
        gain = np.median(batch.lp) - np.median(best.lp)
        if gain > 2 * _spread(batch.lp):  # Still climbing: earlier rounds would only distort.
            pool = best
        # A tethered round is narrow, and so lies higher than the bulk ever will.
        if gain > 0 or (shortfall < 3 + 2 * spread and (is_free or gain > -2 * _spread(batch.lp))):
            best = batch
        pool, spent = pool + batch, spent + count
        pool = pool[-max(3 * rounds.length, most // 2) :]


def _trusted(
    rounds: Rounds, surrogate: Surrogate, leapfrog: Leapfrog, best: Record
) -> Work[tuple[Surrogate, Leapfrog, np.ndarray, bool]]:
    """The surrogate widened, and tethered to the pool as tightly as it needs to pass a trial.

    With it come its leapfrog, a position in its bulk, and whether it is free of any tether.
    """
    chain, force = rounds.chain, rounds.force
    errors = best.errors(surrogate)
    floor = np.median(errors) - 3 - 2 * _spread(errors) - rounds.groups.size / 8
    scaled = "linear", "curvature", "coefficients", "bounds"
    # A tether on each of many effects would crush the scale that they share.
    is_tethered = ~np.isin(np.arange(len(force.warps)), force.images)
    for tether in TETHERS:
        widened = surrogate._replace(
            **{key: FLATTENING * getattr(surrogate, key) for key in scaled}
        )
        widened.curvature[0] += tether * np.diag(is_tethered)
        target = surrogate_posterior(force, widened)
        tuned, position = metric.adapt(target, leapfrog, chain.state.position, (60, 24), chain.rng)
        trial = yield from rounds.evaluate(metric.draws(target, tuned, position, 15, chain.rng))
        if len(trial) > 7 and np.quantile(trial.errors(surrogate), 0.3) > floor:
            break
    return widened, tuned, position, not tether


def _candidate(rounds: Rounds, surrogate: Surrogate, leapfrog: Leapfrog) -> Work[Candidate]:
    chain, force = rounds.chain, rounds.force
    target = surrogate_posterior(force, surrogate)
    tuned = metric.tune(target, leapfrog, chain.state.position, chain.rng)
    for count in (CHECKS // 5, CHECKS):
        check = yield from evaluate(chain, force, tuned.draws[:: len(tuned.draws) // count])
        errors = np.nan_to_num(check.errors(surrogate), nan=-1e9).clip(-1e9)
        spread = _spread(errors[errors > -1e9]) if (errors > -1e9).any() else np.inf
        # At a false peak the estimators would be tuned for places that do not matter.
        if count < CHECKS and spread < WILD + 2 * math.sqrt(chain.tuner.variance):
            chain.retune_among(tuned.draws, COUNTS[-1])
    return Candidate(surrogate, tuned, check, errors, spread)


def _finish(rounds: Rounds, best: Candidate, spent: int) -> Work[Learnt | None]:
    chain, (surrogate, tuned, check, errors, spread) = rounds.chain, best
    chain.move_to(check.positions, errors)
    # A surrogate that errs much serves only for short moves, over which its error changes little.
    reach, leapfrog = min(1.0, 1.2 / max(spread, 1e-9)), tuned.leapfrog
    if reach**2 < 1 / rounds.force.size:  # A random walk would do as well.
        return None
    length = max(leapfrog.length * min(1.0, reach * math.sqrt(tuned.slowness)), leapfrog.step)
    proposal = Hamiltonian(rounds.force, surrogate, leapfrog._replace(length=length))
    expected = with_noise(0.83, (spread * reach) ** 2)
    return (yield from finish(chain, proposal, tuned, expected, 0, spent * chain.cost, reach))


def _approach(chain: TuningChain, force: PriorForce, scales: np.ndarray) -> Work[bool]:
    """Whether it had to: sharp data can put the start so far off that slopes dwarf the noise."""

    def levels(positions: np.ndarray) -> Work[np.ndarray]:
        return (yield from evaluate(chain, force, positions, same_seeds=True)).lp

    def move_to(position: np.ndarray) -> Work[np.ndarray]:
        chain.move_to(position[None], np.zeros(1))
        if (yield from noise_here(chain, force)) > 1 and chain.rng.random() < 0.2:
            chain.retune(SEARCH_PARTICLES)
        up = yield from levels(position + np.diag(scales))
        down = yield from levels(position - np.diag(scales))
        with np.errstate(invalid="ignore"):
            return np.nan_to_num((up - down) / (2 * scales), posinf=0, neginf=0)

    def levels_at(position: np.ndarray) -> Work[tuple[float, float]]:
        [lp] = yield from levels(position[None])
        return lp, lp - force.parameters.constrain(position)[0] if lp > -np.inf else lp

    position = chain.state.position
    if is_far := (((yield from move_to(position)) * scales) ** 2).mean() > AFAR:
        best, _ = yield from ascend(levels_at, move_to, position, scales, len(scales))
        chain.move_to(best[None], np.zeros(1))
    return is_far


def _spread(errors: np.ndarray) -> float:
    """A standard deviation that a few wild errors do not change."""
    return float(np.subtract(*np.quantile(errors, [0.84, 0.16]))) / 2


def _distance(old: Record, new: Record) -> float:
    """The mean square of the shift of the features, and of twice the log of their growth."""
    before, after = (own.features.std(axis=0) + 1e-300 for own in (old, new))
    shift = (new.features.mean(axis=0) - old.features.mean(axis=0)) / np.minimum(before, after)
    return float((shift**2 + 4 * np.log(after / before) ** 2).mean())
