"""Densities and draws of a mixture of multivariate Student-t distributions."""

import math
from typing import NamedTuple

import numpy as np

from pymc_pmmh.numerics.native import entry, routine, stack_array
from pymc_pmmh.numerics.random import normal, split, uniform

MOST_COMPANY, LEVELS = 32, 6
"""The points among which an antithetic draw is found, and the levels of their tree of halves.
More would make it little more opposite."""


class Components(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    roots: np.ndarray  # Lower triangular, as are their inverses.
    whiteners: np.ndarray
    log_peaks: np.ndarray
    freedom: int  # Even, so that a χ² is a sum of exponentials.


@routine
def log_density(mixture: Components, x: np.ndarray, shares: np.ndarray) -> float:
    """Also fills `shares` with each component's share of the density."""
    top, nu = -np.inf, mixture.freedom
    for k in range(shares.size):
        distance = 0.0
        for i in range(x.size):
            white = 0.0
            for j in range(i + 1):
                white += mixture.whiteners[k, i, j] * (x[j] - mixture.means[k, j])
            distance += white * white
        shares[k] = mixture.log_peaks[k] - (nu + x.size) / 2 * math.log1p(distance / nu)
        top = max(top, shares[k])
    total = 0.0
    for k in range(shares.size):
        shares[k] = math.exp(shares[k] - top)
        total += shares[k]
    for k in range(shares.size):
        shares[k] /= total
    return top + math.log(total)


@entry
def log_densities(
    mixture: Components, points: np.ndarray, out: np.ndarray, shares: np.ndarray
) -> None:
    for n in range(len(points)):
        out[n] = log_density(mixture, points[n], shares[n])


@routine
def _draw(mixture: Components, key: int, out: np.ndarray) -> None:
    k, left = 0, uniform(key, 0)
    while k < mixture.weights.size - 1 and left >= mixture.weights[k]:
        k, left = k + 1, left - mixture.weights[k]
    product = 1.0
    for i in range(mixture.freedom // 2):
        product *= uniform(key, 2 + i)
    stretch = math.sqrt(mixture.freedom / (-2.0 * math.log(product)))
    for i in range(out.size):
        out[i] = stretch * normal(split(key, 1), i)
    for i in range(out.size - 1, -1, -1):
        total = mixture.means[k, i]
        for j in range(i + 1):
            total += mixture.roots[k, i, j] * out[j]
        out[i] = total


@entry
def draw(mixture: Components, key: int, out: np.ndarray) -> None:
    for n in range(len(out)):
        _draw(mixture, split(key, n), out[n])


@entry
def draw_antithetic(
    mixture: Components, x: np.ndarray, key: int, points: np.ndarray, work: np.ndarray
) -> tuple[int, float]:
    """Fill `points` with x and draws. Return the row opposite x, and the log Hastings ratio.

    The points are halved along one axis, each half along the next, and so on. The opposite one is
    in the other half each time. That relation is symmetric and blind to which point is x, so the
    move is reversible for the mixture.
    """
    count, size = points.shape
    for i in range(size):
        points[0, i] = x[i]
    draw(mixture, split(key, 0), points[1:])
    heights, cells = stack_array(MOST_COMPANY), stack_array(LEVELS, MOST_COMPANY)
    cells[0], first, level = 0.0, int(uniform(key, 1) * size), 0
    while level < size and count >> level > 1:
        axis = (first + level) % size
        for n in range(count):
            heights[n] = 0.0
            for j in range(axis + 1):
                heights[n] += mixture.whiteners[0, axis, j] * (points[n, j] - mixture.means[0, j])
        for n in range(count):
            below = 0
            for m in range(count):
                below += (cells[level, m] == cells[level, n]) & (heights[m] < heights[n])
            cells[level + 1, n] = 2 * cells[level, n] + (2 * below >= count >> level)
        level += 1
    for n in range(1, count):
        if cells[level, n] + cells[level, 0] == (1 << level) - 1:
            return n, log_density(mixture, x, work) - log_density(mixture, points[n], work)
    return 0, -np.inf  # Only ties can leave a cell empty.
