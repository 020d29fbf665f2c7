"""Draws for compartment models."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable


def euler_multinomial(n: Any, rates: Sequence[Any], dt: Any) -> tuple[TensorVariable, ...]:
    """The numbers, out of `n`, that leave a compartment by each route within `dt`.

    Each individual leaves with probability `1 - exp(-sum(rates) * dt)`, and picks its route in
    proportion to the rates.

    Parameters
    ----------
    n
        The size of the compartment, or an array of sizes.
    rates
        One rate for each route, each of which broadcasts against `n`.
    dt
        The length of the step.

    Returns
    -------
    One count for each route, each shaped like `n`.
    """
    routes = [pt.as_tensor(rate).astype("float64") for rate in rates]
    if not routes:
        raise ValueError("`euler_multinomial` needs the rate of at least one route.")
    remaining = [sum(routes[k:]) for k in range(len(routes))]
    # A negative rate makes the probability NaN, which the filter reports.
    valid = reduce(pt.and_, [rate >= 0 for rate in routes])
    left = pm.Binomial.dist(n, pt.switch(valid, -pt.expm1(-remaining[0] * dt), float("nan")))
    counts = []
    for rate, total in zip(routes[:-1], remaining, strict=False):
        counts.append(pm.Binomial.dist(left, pt.switch(total > 0, rate / total, 0.0)))
        left = left - counts[-1]
    return (*counts, left)
