"""Finding a state from which a chain can start: one with p₀ Ẑ > 0."""

import numpy as np

from pymc_pmmh.estimators.likelihood import Likelihood, Tuning
from pymc_pmmh.mcmc.moves import State
from pymc_pmmh.model.parameters import Parameters
from pymc_pmmh.warmup import constants as c


def first_state(
    likelihood: Likelihood, given: np.ndarray, particles: int | None, rng: np.random.Generator,
    hint: np.ndarray | None = None,
) -> State:  # fmt: skip
    """At the `hint` if that will do, or else near the given position."""
    if hint is not None and (warm := _guided(likelihood, hint, particles, rng)).lp > -np.inf:
        return warm
    if np.isnan((home := _guided(likelihood, given, particles, rng)).lp):
        raise ValueError(f"The chain cannot start. {likelihood.explain(home.estimate)}")
    is_default = np.isclose(given, likelihood.parameters.default_position, rtol=1e-9, atol=0)
    if home.lp == -np.inf:
        home = _feasible(likelihood, home, is_default, particles is None, rng)
    # Only PyMC's defaults are jittered, and less if that costs much, as on a large covariate.
    for width in c.JITTERS if is_default.any() else ():
        offsets = is_default * rng.uniform(-width, width, (c.START_CANDIDATES, len(given)))
        places = [jitter(likelihood.parameters, home.position, own) for own in offsets]
        states = [_state(likelihood, own, home.estimate.tuning, rng) for own in places]
        if good := [state for state in states if state.lp > home.lp - c.JITTER_LOSS]:
            return max(good, key=lambda state: state.lp)
    return home


def jitter(
    parameters: Parameters, position: np.ndarray, offsets: np.ndarray, most_loss: float = 3
) -> np.ndarray:
    """Add each offset, shortened until it costs little log prior: priors can be narrow."""
    for i in np.flatnonzero(offsets):
        floor, moved = parameters.constrain(position)[0] - most_loss, position.copy()
        for shrink in 4.0 ** -np.arange(30):
            moved[i] = position[i] + offsets[i] * shrink
            if floor < parameters.constrain(moved)[0] < np.inf:
                position = moved
                break
    return position


def _guided(
    likelihood: Likelihood, position: np.ndarray, particles: int | None, rng: np.random.Generator
) -> State:
    """Under a vague initial state, no particle that follows the model may come near the data."""
    log_prior, _, theta = likelihood.parameters.constrain(position)
    if not np.isfinite(log_prior):
        raise ValueError(
            f"The prior has no density at the start, {likelihood.parameters.describe(theta)}. "
            "Give `initvals` inside its support."
        )
    count = particles or (c.START_POINTS if likelihood.is_smooth.all() else c.START_PARTICLES[0])
    return _state(likelihood, position, likelihood.guided_at(theta, count), rng)


def _feasible(
    likelihood: Likelihood, home: State, is_default: np.ndarray, may_grow: bool,
    rng: np.random.Generator,
) -> State:  # fmt: skip
    """Try ever further from home, with ever more particles, and climb on how far filters get."""
    parameters, size, tuning = likelihood.parameters, len(is_default), home.estimate.tuning
    steps = sum(layout.timeline.steps for layout in likelihood.layouts)
    furthest, record, spent = home.position, (-1, 0.0), 0
    for attempt in range(c.START_ATTEMPTS):
        count = max((own.particles for own in tuning), default=0)
        if may_grow and attempt % c.START_DOUBLING == c.START_DOUBLING - 1:
            tuning = tuple(
                s._replace(particles=min(2 * count, c.START_PARTICLES[1])) for s in tuning
            )
        may_move = is_default | (attempt >= c.START_ATTEMPTS // 4)
        reach = c.START_REACH ** rng.uniform(0, attempt / c.START_ATTEMPTS)
        offsets = may_move * rng.uniform(-reach, reach, size)
        for position in (furthest, jitter(parameters, home.position, offsets, 3 + attempt / 4)):
            if (state := _state(likelihood, position, tuning, rng)).lp > -np.inf:
                return state
        near = furthest + may_move * rng.normal(size=size) / 2 ** rng.uniform(0, 4)
        is_plausible = home.log_prior - attempt < parameters.constrain(near)[0] < np.inf
        if is_plausible and (progress := _progress(likelihood, near, tuning, rng)) > record:
            furthest, record = near, progress
        if (spent := spent + steps * count) > c.START_BUDGET:
            break
    if (last := _state(likelihood, home.position, tuning, rng)).lp > -np.inf:
        return last
    raise ValueError(
        f"The chain cannot start: Ẑ was zero at the start and at {attempt + 1} points near it. "
        f"{likelihood.explain(last.estimate)} Otherwise give better `initvals`, or more particles."
    )


def _progress(
    likelihood: Likelihood, position: np.ndarray, tuning: Tuning, rng: np.random.Generator
) -> tuple[int, float]:
    """How many times and groups the filters explain before they fail, and the log density there."""
    log_density, _, theta = likelihood.parameters.constrain(position)
    if not np.isfinite(log_density := log_density + likelihood.exact_terms.total(theta)):
        return -2, 0.0
    explained, seeds = 0, likelihood.new_seeds(rng)
    for i, span in enumerate(likelihood.spans[: len(likelihood.layouts)]):
        log_z = likelihood.workspace(i, tuning[i]).filtered(theta, seeds[span]).log_z
        counts = np.isfinite(log_z).sum(axis=1)
        explained += counts.sum()
        log_density += log_z[np.arange(len(counts)), counts - 1][counts > 0].sum()
    return explained, log_density


def _state(
    likelihood: Likelihood, position: np.ndarray, tuning: Tuning, rng: np.random.Generator
) -> State:
    log_prior, log_jacobian, theta = likelihood.parameters.constrain(position)
    estimate = likelihood.estimate(theta, likelihood.new_seeds(rng), tuning, with_path=True)
    return State(position, log_prior, log_jacobian, estimate)
