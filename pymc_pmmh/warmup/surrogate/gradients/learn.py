"""Learning the proposal from gradients: ascend, refit after each window, and tune the moves.

No filter runs until the end. If no polynomial serves, every move is a kicked trajectory.
"""

import math

import numpy as np

from pymc_pmmh.estimators.likelihood import SHARED
from pymc_pmmh.mcmc.hamiltonian import Hamiltonian
from pymc_pmmh.mcmc.prior_force import PriorForce
from pymc_pmmh.mcmc.residual import Residual
from pymc_pmmh.mcmc.trajectories import (
    Leapfrog,
    SurrogatePosterior,
    surrogate_posterior,
)
from pymc_pmmh.warmup.constants import (
    AGREEMENT,
    CHECKS,
    CLOSE_FIT,
    DIRECTIONS,
    FEWEST_MOVES,
    FIRST_TRAJECTORY,
    GOOD_ACCEPTANCE,
    KICKED_ACCEPTANCE,
    KICKED_COST,
    KICKED_SHARE,
    SAFE_SPACING,
    SLACK,
    WINDOW_MOVES,
)
from pymc_pmmh.warmup.surrogate import metric
from pymc_pmmh.warmup.surrogate.gradients.fit import fit_to_gradients
from pymc_pmmh.warmup.surrogate.gradients.start import first_surrogate
from pymc_pmmh.warmup.surrogate.gradients.windows import Points, level_at, points_seen, window
from pymc_pmmh.warmup.surrogate.moves import Learnt, expected_acceptance, finish, with_noise
from pymc_pmmh.warmup.tuning_chain import TuningChain, Work


def learn_by_gradients(
    chain: TuningChain, force: PriorForce, tune: int, earlier: np.ndarray | None
) -> Work[Learnt | None]:
    """None if there is no approximation, or if it fails."""
    if force.gradients is None:
        return None
    position = chain.state.position if earlier is None else earlier[-1].copy()
    residual, rng = Residual(force, force.parameters.constrain(position)[2], True), chain.rng
    if not (found := (yield from first_surrogate(residual, position, earlier is None, rng))):
        return None
    t, position = surrogate_posterior(force, found[0]), found[1]
    root = metric.by_curvature(t, position, force.parameters.discrete)
    leapfrog = Leapfrog(root, *FIRST_TRAJECTORY, SAFE_SPACING)
    directions = round(np.dot(DIRECTIONS, [1, len(t.features)]))
    pool: list[Points] = []
    for number, share in enumerate(WINDOW_MOVES):
        more = directions * (number < len(WINDOW_MOVES) - 1)  # The last shows what kicks alone do.
        moves = max(math.ceil(share * tune), FEWEST_MOVES)
        last = yield from window(residual, t, leapfrog, position, moves, more, rng)
        if last is None:
            return _given_up(pool)
        position, leapfrog, positions = last.positions[-1].copy(), last.leapfrog, last.positions
        if number == len(WINDOW_MOVES) - 1:
            break
        # The first window has a poor surrogate and may still be arriving, so it serves only once.
        pool = [*pool[-2:] * (number > 1), points_seen(residual, t, last.levels, 2 * directions)]
        met, features, values, slopes, weights = map(np.concatenate, zip(*pool, strict=True))
        if (typical := weights == 1).sum() > len(t.features):
            surrogate = fit_to_gradients(features, values, slopes, weights, force.warps, number > 0)
            t = surrogate_posterior(force, surrogate)
            leapfrog = leapfrog._replace(root=metric.among(t, met[typical], leapfrog.root))
        if number > 1 and last.errors.std() < CLOSE_FIT:
            tuned = metric.tune(t, leapfrog, position, rng)
            trial = tuned.draws[:: len(tuned.draws) // CHECKS]
            errors = np.array([level_at(residual, t, own.copy()).error for own in trial])
            if (acceptance := expected_acceptance(errors)) > GOOD_ACCEPTANCE:
                return (yield from _finish(chain, residual, t, tuned, met, acceptance))
        if number > 4 and last.agreement < AGREEMENT - SLACK:  # Kicks alone would not serve.
            return _given_up(pool)
    slowness = max(KICKED_ACCEPTANCE * (metric.slowness(positions) + 1) - 1, 1)
    tuned = metric.Tuned(leapfrog, positions, slowness, metric.cost(t, leapfrog))
    return (yield from _finish(chain, residual, t, tuned, positions, None))


def _given_up(pool: list[Points]) -> Learnt | None:
    return Learnt(None, 0, 0.0, pool[-1].positions[pool[-1].weights == 1]) if pool else None


def _finish(
    chain: TuningChain, residual: Residual, t: SurrogatePosterior, tuned: metric.Tuned,
    met: np.ndarray, acceptance: float | None,
) -> Work[Learnt]:  # fmt: skip
    """`acceptance` is that of moves without kicks, or None if there are to be none."""
    force, leapfrog, spent = residual.force, tuned.leapfrog, residual.evaluations * residual.cost
    chain.begin_among(tuned.draws)
    residual = Residual(force, chain.state.estimate.theta)
    errors = []
    for position in tuned.draws[:: 1 + 2 * len(tuned.draws) // CHECKS].copy():
        state = chain.target.visit(chain.state, position, SHARED, chain.keeps_seeds, chain.rng)
        lp = float(state.lp) if state else -np.inf
        errors.append(lp - float(level_at(residual, t, position).lp))
        yield
    trust = expected_acceptance(np.array(errors)) / with_noise(1.0, chain.tuner.variance)

    leapfrog = leapfrog._replace(spacing=min(leapfrog.spacing, SAFE_SPACING))
    kicks = residual.cost * leapfrog.length / leapfrog.spacing
    share = 1.0 if acceptance is None else min(KICKED_SHARE, KICKED_COST * chain.cost / kicks)
    discrete = force.parameters.discrete
    strides = discrete * (1 + 5 * met.std(axis=0)) if discrete.any() else np.zeros(0)
    proposal = Hamiltonian(force, t.surrogate, leapfrog, 1, share, residual, strides)
    expected = with_noise(acceptance or KICKED_ACCEPTANCE, chain.tuner.variance)
    learnt = yield from finish(chain, proposal, tuned, expected, share * kicks, spent)
    return learnt._replace(trust=trust * learnt.trust)
