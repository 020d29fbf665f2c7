"""Moves of one discrete parameter at a time."""

import math

import numpy as np

from pymc_pmmh.model.parameters import Parameters

LEAP_SHARE = 0.3
"""Of the hops of a label or a change point, whose modes need not be neighbours."""
HOPS = 4
"""Of each discrete parameter, for each move of the others."""


def moves_with_hops(parameters: Parameters) -> int:
    return 1 + HOPS * int(parameters.discrete.sum())


def leap(
    old: np.ndarray, coordinate: int, parameters: Parameters, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Evenly over its range. The second result is the log of the Hastings ratio."""
    new, (low, high) = old.copy(), parameters.ranges[coordinate]
    new[coordinate] = rng.uniform(low, high)
    # Another parameter may have widened the range, and no leap leads back out there.
    return new, 0.0 if low <= old[coordinate] <= high else -np.inf


def hop(
    old: np.ndarray, strides: np.ndarray, parameters: Parameters, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """A leap or a whole number of steps, for one of the coordinates that have a stride."""
    coordinate = int(rng.choice(np.flatnonzero(strides)))
    if coordinate in parameters.ranges and rng.random() < LEAP_SHARE:
        return leap(old, coordinate, parameters, rng)
    new, step = old.copy(), rng.normal(0, strides[coordinate] * 10 ** -rng.random())
    new[coordinate] += math.copysign(math.ceil(abs(step)), step)
    return new, 0.0
