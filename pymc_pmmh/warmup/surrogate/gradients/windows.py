"""Sampling the estimators' smooth approximation, and keeping the gradients that are met on the way.

Kicked trajectories follow it however poor the surrogate is, so no false peak can lead them astray.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_pmmh.mcmc.hamiltonian import run
from pymc_pmmh.mcmc.integers import hop, moves_with_hops
from pymc_pmmh.mcmc.residual import Residual
from pymc_pmmh.mcmc.trajectories import (
    Leapfrog,
    SurrogatePosterior,
    differentiate_features,
    log_density,
)
from pymc_pmmh.warmup.constants import AGREEMENT, MOST_KICKS, SLACK
from pymc_pmmh.warmup.surrogate import metric
from pymc_pmmh.warmup.surrogate.polynomial import solver
from pymc_pmmh.warmup.tuning_chain import Work


class Points(NamedTuple):
    positions: np.ndarray
    features: np.ndarray
    values: np.ndarray  # Of the approximate log likelihood.
    slopes: np.ndarray  # Its gradient in the features.
    weights: np.ndarray


def points_seen(
    residual: Residual, t: SurrogatePosterior, typical: np.ndarray, most: int
) -> Points:
    """Some of those since the last call. Points far below the `typical` levels count for less."""
    size, count = len(t.position), len(t.features)
    arguments, levels, values, gradients = map(np.array, zip(*residual.seen, strict=True))
    residual.seen.clear()
    low, median = np.quantile(typical, [0.25, 0.5])
    depths = (median - levels) / (4 * (median - low) + 4)
    kept = np.flatnonzero(depths < 30)
    kept = kept[np.linspace(0, len(kept) - 1, min(len(kept), most)).astype(int)]
    found, slopes = np.empty((len(kept), count + size)), arguments[kept, size + 2 * count :]
    jacobian = np.empty((size, count))
    for i, row in enumerate(kept):
        differentiate_features(
            t, arguments[row, :size].copy(), residual.force.images, found[i], jacobian
        )
        jacobian /= (norms := np.sqrt(np.einsum("ij,ij->j", jacobian, jacobian)) + 1e-300)
        slopes[i] += solver(jacobian.T @ jacobian, 1e-12)(gradients[row] @ jacobian) / norms
    return Points(
        found[:, count:], found[:, :count], values[kept], slopes, 1 / depths[kept].clip(1) ** 2
    )


class Level(NamedTuple):
    """The approximate log posterior."""

    standard: float  # In standard coordinates, where a funnel does not distort it.
    lp: float
    error: float  # What it exceeds the surrogate posterior by.


def level_at(residual: Residual, t: SurrogatePosterior, position: np.ndarray) -> Level:
    surrogate, standard = log_density(t, position), residual.evaluate(t)[0]
    if not standard > -np.inf:
        return Level(-np.inf, -np.inf, -np.inf)
    return Level(standard, lp := standard - t.point[-1], lp - surrogate)


class Window(NamedTuple):
    positions: np.ndarray  # Of the chain, once it has had time to arrive.
    levels: np.ndarray
    errors: np.ndarray
    leapfrog: Leapfrog
    agreement: float  # Of the kicked moves.


def window(
    residual: Residual, t: SurrogatePosterior, leapfrog: Leapfrog, position: np.ndarray,
    moves: int, directions: int, rng: np.random.Generator,
) -> Work[Window | None]:  # fmt: skip
    """Kicked moves, which adapt the steps, the length and the kicks. None if they need too many.

    A trajectory's kicks lie near one plane, and a fit needs gradients in many `directions`. So
    moves without kicks come between, which go as far as the surrogate can be trusted.
    """
    parameters, here, visited = residual.force.parameters, level_at(residual, t, position), []
    residual.anchor_here()

    def judge(new: np.ndarray, log_ratio: float) -> float:
        """Make a move, and say how well the approximation agrees with what proposed it."""
        nonlocal position, here
        if (new == position).all():  # The leapfrog steps were rejected.
            return AGREEMENT - SLACK
        gain = log_ratio + (there := level_at(residual, t, new)).lp - here.lp
        if gain > -rng.standard_exponential():
            position, here = new, there
        return math.exp(-abs(gain) / 2)

    def adapted(time: float, agreement: float, pace: float) -> float:
        return min(time * math.exp(1.5 * pace * (agreement - AGREEMENT)), 2 * leapfrog.length)

    reach, agreements = leapfrog.spacing, []
    for number in range(moves):
        pace = 1 / math.sqrt(1 + number / 3)
        agreements.append(judge(*run(t, leapfrog, position, 1, rng, residual)[:2]))
        # Where the surrogate is good, denser kicks cannot help: the gradients are at fault.
        spacing = max(adapted(leapfrog.spacing, agreements[-1], pace), reach / 2)
        if not here.lp > -np.inf or leapfrog.length / spacing > MOST_KICKS:
            return None
        unkicked = np.vstack([run(t, leapfrog, position, 1, rng).report for _ in range(3)])
        leapfrog = metric.adapted(leapfrog, unkicked, pace / 2)._replace(spacing=spacing)
        for _ in range(count := math.ceil(directions / moves)):
            # Repeats go further, once one trajectory may have its whole length.
            short = leapfrog._replace(length=min(reach, leapfrog.length))
            found = run(t, short, position, max(round(2 * reach / leapfrog.length), 1), rng)
            reach = adapted(reach, judge(*found[:2]) + SLACK, pace / math.sqrt(count))
            yield
        for _ in range(moves_with_hops(parameters) - 1):
            strides = parameters.discrete * 5 * np.sqrt(1 + abs(position))
            judge(*hop(position, strides, parameters, rng))
            yield
        yield
        visited.append((position, here.standard, here.error))
    positions, levels, errors = map(np.array, zip(*visited[moves // 4 :], strict=True))
    return Window(positions, levels, errors, leapfrog, float(np.mean(agreements[moves // 4 :])))
