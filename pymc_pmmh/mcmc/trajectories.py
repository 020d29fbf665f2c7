"""Hamiltonian Monte Carlo (Neal, 2011) on π̃, the prior times a surrogate likelihood.

Each trajectory is accepted or rejected under π̃. Any number of them is then reversible for π̃, so
the Hastings ratio of the whole is π̃(old) / π̃(new) (Liu, 2001, section 9.4).

A trajectory may also be *kicked*, at even intervals, by the gradient of what π̃ leaves of the log
posterior (Tuckerman, Berne and Martyna, 1992). The kinetic energy that kicks add does not count
towards its acceptance, and goes into the Hastings ratio instead. That holds for any force that is a
function of the position.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_pmmh.mcmc.prior_force import PriorForce
from pymc_pmmh.mcmc.surrogate import Surrogate, evaluate
from pymc_pmmh.numerics.matrices import combine
from pymc_pmmh.numerics.native import call_python, call_vector, entry
from pymc_pmmh.numerics.random import fill_normal, split, uniform

MOST_STEPS = 1000


class Leapfrog(NamedTuple):
    """How trajectories are run."""

    root: np.ndarray  # Its rows are the directions of unit momenta.
    step: float
    length: float  # The time that a trajectory takes on average.
    spacing: float = math.inf  # The time between kicks.


class SurrogatePosterior(NamedTuple):
    """π̃, and the memory in which it is evaluated. `PriorForce` describes its functions."""

    standardise: int
    to_features: int
    pull_back: int
    surrogate: Surrogate
    arguments: np.ndarray
    point: np.ndarray  # What `to_features` gave last. The next two are views of it.
    features: np.ndarray
    position: np.ndarray
    result: np.ndarray  # What `pull_back` gave last.
    work: np.ndarray
    vectors: np.ndarray
    transposed: np.ndarray
    kick: np.ndarray  # Where the residual leaves its gradient.


def surrogate_posterior(force: PriorForce, s: Surrogate) -> SurrogatePosterior:
    size, count = force.size, len(force.warps)
    basis = s.scale[:, None] * force.basis
    precision = abs((basis * (s.curvature[0] @ basis)).sum(axis=0))
    pull = s.linear[0] @ basis + precision * ((s.centre + s.offset) @ force.basis)
    point = np.zeros(count + size + 1)
    return SurrogatePosterior(
        force.standardise.address, force.to_features.address, force.pull_back.address, s,
        np.r_[np.zeros(size), precision, pull, np.zeros(count)], point, point[:count],
        point[count:-1], np.zeros(1 + size), np.zeros((5, count + 1)),
        np.zeros((6, size + size % 2)), np.zeros((size, size)), np.zeros(size),
    )  # fmt: skip


@entry
def standardise(t: SurrogatePosterior, position: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(t.position)):
        t.arguments[i] = position[i]
    call_vector(t.standardise, t.arguments, out)


@entry
def standard_density(t: SurrogatePosterior, standard: np.ndarray) -> float:
    """The log of π̃ in standard coordinates. All else is left in the target's memory."""
    size = len(t.position)
    for i in range(size):
        t.arguments[i] = standard[i]
    call_vector(t.to_features, t.arguments, t.point)
    value = evaluate(t.surrogate, t.features, t.arguments[size + 2 * len(t.features) :], t.work)
    call_vector(t.pull_back, t.arguments, t.result)
    return value + t.result[0]


@entry
def log_density(t: SurrogatePosterior, position: np.ndarray) -> float:
    """Of π̃ at a position."""
    standardise(t, position, t.vectors[5, : len(position)])
    return standard_density(t, t.vectors[5]) - t.point[-1]


@entry
def differentiate_features(
    t: SurrogatePosterior, standard: np.ndarray, images: np.ndarray, found: np.ndarray,
    jacobian: np.ndarray,
) -> None:  # fmt: skip
    """What `to_features` gives, and a row of its first slopes for each coordinate.

    Coordinates that move only the one feature in `images` are all stepped at once, and first.
    """
    size, moved = len(standard), t.point[: jacobian.shape[1]]
    for i in range(size):
        t.arguments[i] = standard[i]
    call_vector(t.to_features, t.arguments, found)
    for turn in range(-1, size):
        if turn < 0 or images[turn] < 0:
            for i in range(size):
                is_stepped = images[i] >= 0 if turn < 0 else i == turn
                t.arguments[i] = standard[i] + is_stepped * 1e-8 * (1.0 + abs(standard[i]))
            call_vector(t.to_features, t.arguments, moved)
            for i in range(size):
                step = t.arguments[i] - standard[i]
                for j in range(len(moved) if step else 0):
                    jacobian[i, j] = (moved[j] - found[j]) / step * (turn >= 0 or j == images[i])


def walk(t: SurrogatePosterior, position: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, float]:
    """A step in standard coordinates, and the log of its Jacobian."""
    log_density(t, position)
    before = t.point[-1]
    standard_density(t, t.vectors[5, : len(position)] + step)
    return t.position.copy(), t.point[-1] - before


@entry
def trajectories(
    t: SurrogatePosterior,
    d: Leapfrog,
    position: np.ndarray,
    key: int,
    residual: int,
    draws: np.ndarray,
    report: np.ndarray,
) -> float:
    """Move `position` in place, and return the log of the Hastings ratio.

    `residual` is the address of the object that gives the kicks. After each trajectory,
    `draws` gets the position, its standard coordinates and the gradient in those. `report` gets
    its chance of acceptance and whether it turned back.
    """
    size, v = len(position), t.vectors
    x, momentum, force, velocity, gone, here = v[0], v[1], v[2], v[3], v[4], v[5]
    for i in range(size):
        for j in range(size):
            t.transposed[i, j] = d.root[j, i]
    first = last = log_density(t, position)
    level = first + t.point[-1]
    for i in range(size):
        draws[0, 2, i] = t.result[1 + i]
    for n in range(len(draws)):
        own, gradient = split(key, n), draws[max(n - 1, 0), 2]
        # Short steps now and then reach into the neck of a funnel.
        shrink = min(0.01 + (uniform(own, 0) / 0.2) ** 2, 1.0)
        step = d.step * shrink * (0.7 + 0.6 * uniform(own, 1))
        length = d.length * (0.6 + 0.8 * uniform(own, 2)) * min(2 * step / d.step, 1.0)
        steps = min(math.ceil(length / step), MOST_STEPS)
        kicks = min(int(length / d.spacing + uniform(own, 5)), MOST_STEPS // 2)
        stride = 2 * math.ceil(steps / (2 * kicks)) if kicks else 0
        steps = stride * kicks or steps
        step = min(step, length / steps)
        fill_normal(momentum, split(own, 3))
        combine(t.transposed, gradient, force)
        energy = error = new = -level
        for i in range(size):
            x[i], gone[i] = here[i], 0.0
            energy += 0.5 * momentum[i] ** 2
        turned, given = False, 0.0
        for taken in range(1, steps + 1):
            for i in range(size):
                momentum[i] += 0.5 * step * force[i]
                gone[i] += step * momentum[i]
            combine(d.root, momentum, velocity)
            for i in range(size):
                x[i] += step * velocity[i]
            new = standard_density(t, x)
            combine(t.transposed, t.result[1:], force)
            error, onward = -new - energy, 0.0
            for i in range(size):
                momentum[i] += 0.5 * step * force[i]
                error += 0.5 * momentum[i] ** 2
                onward += momentum[i] * gone[i]
            if not error < np.inf:
                break
            turned |= onward < 0.0
            if kicks and taken % stride == stride // 2:
                call_python(residual, ())
                combine(t.transposed, t.kick, velocity)
                for i in range(size):
                    change = stride * step * velocity[i]
                    gain = change * (momentum[i] + 0.5 * change)
                    momentum[i], energy, given = momentum[i] + change, energy + gain, given + gain
        chance = math.exp(min(-error, 0.0)) if abs(error) < np.inf else 0.0
        accepted = uniform(own, 4) < chance
        if accepted:
            level, last, first = new, new - t.point[-1], first - given
        for i in range(size):
            position[i] = draws[n, 0, i] = t.position[i] if accepted else position[i]
            here[i] = draws[n, 1, i] = x[i] if accepted else here[i]
            draws[n, 2, i] = t.result[1 + i] if accepted else gradient[i]
        report[n, 0], report[n, 1] = chance, turned
    return first - last
