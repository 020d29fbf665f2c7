"""Tuning Hamiltonian trajectories on a surrogate posterior, which takes no run of a filter."""

import math
from typing import NamedTuple

import numpy as np

from pymc_pmmh.mcmc.hamiltonian import run
from pymc_pmmh.mcmc.mixture import effective_sizes
from pymc_pmmh.mcmc.trajectories import Leapfrog, SurrogatePosterior, standard_density, standardise
from pymc_pmmh.warmup.constants import (
    BATCH,
    BRISK,
    LEAPFROG_ACCEPTANCE,
    LENGTH_TRIAL,
    LENGTHS,
    ROUND,
    TRIAL_COST,
    TURNING,
)


def draws(
    target: SurrogatePosterior, leapfrog: Leapfrog, position: np.ndarray, count: int,
    rng: np.random.Generator,
) -> np.ndarray:  # fmt: skip
    return run(target, leapfrog, position, count, rng).draws[:, 0].copy()


def by_curvature(target: SurrogatePosterior, position: np.ndarray, held: np.ndarray) -> np.ndarray:
    """A first metric. No coordinate is taken to spread much further than its own size."""
    standardise(target, position, x := np.empty(len(position)))

    def gradient(step: np.ndarray) -> np.ndarray:
        standard_density(target, x + step)
        return target.result[1:].copy()

    steps = np.diag(1e-6 * (1 + abs(x)))
    hessian = np.nan_to_num([(gradient(-own) - gradient(own)) / (2 * own.sum()) for own in steps])
    scales = (abs(np.diag(hessian)) + (floor := (1 + abs(x)) ** -2 / 4)) ** -0.5
    values, axes = np.linalg.eigh((hessian + hessian.T) / 2 * np.outer(scales, scales))
    precision = axes * abs(values) @ axes.T + np.diag(floor * scales**2)
    return np.ascontiguousarray(_power(precision, -0.5) * scales * np.outer(~held, ~held))


def among(target: SurrogatePosterior, positions: np.ndarray, old: np.ndarray) -> np.ndarray:
    """The metric that suits some positions."""
    standard, gradients = np.empty((2, *positions.shape))
    for i, position in enumerate(positions):
        standardise(target, position, standard[i])
        standard_density(target, standard[i])
        gradients[i] = target.result[1:]
    return _metric(standard, gradients, old)


def adapted(leapfrog: Leapfrog, report: np.ndarray, pace: float) -> Leapfrog:
    """With the step and the length moved towards their aims."""
    chance, turned = report.mean(axis=0)
    factor = math.exp(1.5 * pace * (chance - LEAPFROG_ACCEPTANCE)) if chance > 0.05 else 0.3
    length = leapfrog.length * math.exp(pace * (TURNING - turned))
    step = min(leapfrog.step * factor, 1.5)
    return leapfrog._replace(step=step, length=min(max(length, step), 150 * step))


def adapt(
    target: SurrogatePosterior, leapfrog: Leapfrog, position: np.ndarray, windows: tuple[int, ...],
    rng: np.random.Generator,
) -> tuple[Leapfrog, np.ndarray]:  # fmt: skip
    """Learn the step and the length throughout, and the metric after all windows but the last."""
    for number, window in enumerate(windows):
        seen = []
        for batch in range(math.ceil(window / BATCH)):
            latest = run(target, leapfrog, position, BATCH, rng)
            leapfrog = adapted(leapfrog, latest.report, 1 / math.sqrt(1 + batch))
            position = latest.position
            seen.append(latest.draws)
        if number < len(windows) - 1:
            later = np.concatenate(seen[len(seen) // 4 :])
            leapfrog = leapfrog._replace(root=_metric(later[:, 1], later[:, 2], leapfrog.root))
    return leapfrog, position


class Tuned(NamedTuple):
    leapfrog: Leapfrog
    draws: np.ndarray
    slowness: float  # The trajectories that an effective sample of the surrogate posterior takes.
    cost: float  # Of each, in rough nanoseconds.


def cost(target: SurrogatePosterior, leapfrog: Leapfrog) -> float:
    """Of a trajectory without kicks, in rough nanoseconds."""
    size, s = len(target.position), target.surrogate
    each = 2500 + 20 * size + 0.2 * (size**2 + len(s.centre) ** 2) + 3 * len(s.factors)
    return each * (1 + leapfrog.length / leapfrog.step)


def tune(
    target: SurrogatePosterior, leapfrog: Leapfrog, position: np.ndarray, rng: np.random.Generator
) -> Tuned:
    """The metric and the step, and then the cheapest of ever longer trajectories.

    A U-turn shows only the bulk of the coordinates. A few, as on a curved ridge, may need longer.
    """
    leapfrog, position = adapt(
        target, leapfrog, position, (60, max(150, 3 * len(position)), 60), rng
    )
    tried: list[Tuned] = []
    leapfrog = leapfrog._replace(length=0.8 * leapfrog.length)
    for _ in range(LENGTHS):
        count = int(np.clip(TRIAL_COST / cost(target, leapfrog), *LENGTH_TRIAL))
        position, _, draws, report = run(target, leapfrog, position, count, rng)
        seeming = slowness(draws[:, 0])  # Few draws understate a great slowness.
        slow = seeming * (1 + 10 * seeming / count)
        tried.append(Tuned(leapfrog, draws[:, 0], slow, cost(target, leapfrog)))
        costs = [own.slowness * own.cost for own in tried]
        if tried[-1].slowness < BRISK or costs[-1] > 1.2 * min(costs):
            break
        step = leapfrog.step * math.exp(3 * (report[:, 0].mean() - LEAPFROG_ACCEPTANCE))
        root = _metric(draws[:, 1], draws[:, 2], leapfrog.root)
        length = min(2 * leapfrog.length, 300 * step)
        leapfrog = leapfrog._replace(root=root, step=step, length=length)
    return [own for own, spent in zip(tried, costs, strict=True) if spent <= 1.2 * min(costs)][-1]


def slowness(draws: np.ndarray) -> float:
    """Of the slowest coordinate. R-hat also heeds its distance from the centre."""
    if not (draws := draws[:, np.ptp(draws, axis=0) > 0]).size:
        return len(draws)
    both = np.hstack([draws, abs(draws - draws.mean(axis=0))])
    both = (both - both.mean(axis=0)) / (both.std(axis=0) + 1e-300)
    suspects = np.argsort(-(both[2:] * (both[1:-1] + both[:-2])).sum(axis=0))[:6]
    heeded = np.where(suspects < draws.shape[1], 1.0, 0.7)
    return max((heeded * len(draws) / effective_sizes(both[:, suspects])).max(), 1.0)


def _metric(positions: np.ndarray, gradients: np.ndarray, old: np.ndarray) -> np.ndarray:
    """The geometric mean of the draws' covariance and the inverse of their gradients' covariance.

    For a Gaussian it is exact from as many draws as dimensions (Seyboldt and others, in nutpie).
    Few draws only correct the `old` root, and many replace it.
    """
    if not (moving := old.any(axis=0)).all():  # Trajectories hold the discrete coordinates.
        root, block = old.copy(), np.ix_(moving, moving)
        root[block] = _metric(positions[:, moving], gradients[:, moving], old[block])
        return root
    count, size = positions.shape
    spreads = positions.std(axis=0), gradients.std(axis=0)
    if not all((own > 0).all() and np.isfinite(own).all() for own in spreads):
        return old
    base = np.diag(np.sqrt(spreads[0] / spreads[1])) if count > 2 * size else old
    x, g = np.linalg.solve(base.T, positions.T), base @ gradients.T
    prior = (size / count) ** 2 * 0.05 * np.eye(size) + 1e-9 * np.eye(size)
    draws, forces = np.cov(x) + prior, np.cov(g) + prior
    half = _power(forces, 0.5)
    inverse = np.linalg.inv(half)
    values, axes = np.linalg.eigh(inverse @ _power(half @ draws @ half, 0.5) @ inverse)
    values = np.where(abs(np.log(values.clip(1e-30))) > np.log(ROUND), values.clip(1e-12), 1.0)
    return np.ascontiguousarray((axes * np.sqrt(values)) @ axes.T @ base)


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, axes = np.linalg.eigh(matrix)
    return (axes * values.clip(1e-300) ** exponent) @ axes.T
