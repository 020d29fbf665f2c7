"""Getting to the posterior: each round ends in a Newton step within a trust region."""

import math

import numpy as np

from pymc_pmmh.mcmc.surrogate import Surrogate, flat
from pymc_pmmh.mcmc.trajectories import Leapfrog, surrogate_posterior
from pymc_pmmh.warmup.constants import (
    LEAST_CURVATURES,
    MOST_SHORT_STEPS,
    MOST_STEPS,
    SEARCH_PARTICLES,
    STEP_TRIAL,
)
from pymc_pmmh.warmup.surrogate import metric
from pymc_pmmh.warmup.surrogate.values.record import Record, noise_here
from pymc_pmmh.warmup.surrogate.values.rounds import Rounds
from pymc_pmmh.warmup.tuning_chain import Work


def climb(rounds: Rounds, leapfrog: Leapfrog, scales: np.ndarray) -> Work[tuple[Record, Leapfrog]]:
    """The first whole round from which a step gains little.

    Early rounds are short, and fit only the diagonal of a large quadratic.
    """
    chain, size = rounds.chain, rounds.groups.size
    count = 6 * size if rounds.groups.terms > 12 * size else rounds.length
    steps = chain.rng.normal(size=(count, rounds.force.size)) * scales
    points, radius = chain.state.position + steps, 10 * math.sqrt(size)
    surrogate = flat(len(rounds.probed))
    for step in range(MOST_STEPS):
        # In opposite pairs, the curvature that a short round leaves out is not taken for slope.
        if is_short := count < rounds.length:
            points = np.vstack([points[::2], 2 * points.mean(axis=0) - points[::2]])
        batch = yield from rounds.evaluate_widely(points, surrogate)
        if len(batch) <= 2 * size:
            break
        surrogate, leapfrog, trial, radius = yield from _step(rounds, batch, leapfrog, radius)
        chain.move_to(trial.positions, trial.lp)
        gain = np.median(trial.lp) - np.median(batch.lp) if len(trial) else 0.0
        if gain < 3 + size / 4 and not is_short and radius > math.sqrt(size):
            break
        if (gain < size / 2 and step > 1) or step >= MOST_SHORT_STEPS:
            count = rounds.length
        points = rounds.design(surrogate, leapfrog, chain.state.position, count)
        if (yield from noise_here(chain, rounds.force)) > 0.5:
            chain.retune_among(points, SEARCH_PARTICLES)
    return batch, leapfrog


def _step(
    rounds: Rounds, batch: Record, leapfrog: Leapfrog, radius: float
) -> Work[tuple[Surrogate, Leapfrog, Record, float]]:
    """A concave quadratic whose peak is near enough for its promise to come true.

    With it come its leapfrog, the trial of it, and the next radius, in the batch's sds.
    """
    rng, force, fitted = rounds.chain.rng, rounds.force, rounds.fit(batch, batch)
    curvatures, axes = np.linalg.eigh(fitted.curvature[0])
    curvatures, slopes = abs(curvatures), fitted.linear[0] @ axes
    start = batch.positions[np.argsort(batch.lp)[3 * len(batch) // 4]]
    level = np.median(batch.errors(fitted))
    for least in LEAST_CURVATURES:
        stiffness, damping = curvatures.clip(least), 0.0
        while (reach := float(np.linalg.norm(slopes / (stiffness + damping)))) > radius:
            damping = 1.3 * damping + 0.01
        linear = axes @ (slopes * stiffness / (stiffness + damping))
        curvature = axes * stiffness @ axes.T
        surrogate = fitted._replace(linear=linear[None], curvature=curvature[None])
        target = surrogate_posterior(force, surrogate)
        tuned, position = metric.adapt(target, leapfrog, start, (24, 48, 18), rng)
        trial = yield from rounds.evaluate(metric.draws(target, tuned, position, STEP_TRIAL, rng))
        if len(trial) > STEP_TRIAL // 2:
            gain = max(np.median(trial.lp) - np.median(batch.lp), 0)
            shortfall = level - np.median(trial.errors(fitted)) - 3 - len(slopes) / 4
            if shortfall < 1.5 * gain or gain > 3 + len(slopes) / 4:
                radius = max(radius, 3 * reach) if shortfall < gain / 3 else reach
                break
        radius = reach / 3
    return surrogate, tuned, trial, radius
