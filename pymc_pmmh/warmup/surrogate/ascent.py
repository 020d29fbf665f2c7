"""Coming from afar by quasi-Newton steps, each of which costs far less than a whole quadratic."""

from collections.abc import Callable

import numpy as np

from pymc_pmmh.warmup.constants import BACKTRACKS, MOST_ASCENTS, STALLED
from pymc_pmmh.warmup.tuning_chain import Work


def ascend(
    levels_at: Callable[[np.ndarray], Work[tuple[float, float]]],
    move_to: Callable[[np.ndarray], Work[np.ndarray]],
    x: np.ndarray, scales: np.ndarray, least_gain: float,
) -> Work[tuple[np.ndarray, float]]:  # fmt: skip
    """BFGS on the log posterior. It returns the best point met, and what it gained by that.

    `levels_at` gives the log posterior and the log likelihood, and `move_to` the gradient at the
    point last asked about. Only the likelihood counts as a gain, since the density of a
    hierarchical prior rises without end down its funnel.
    """
    level, likelihood = yield from levels_at(x)
    slope, best, reached = (yield from move_to(x)), x, [likelihood]
    inverse, length = np.diag(scales**2), 1.0
    for _ in range(MOST_ASCENTS):
        step = inverse @ slope
        # No coordinate may leap by more than about its own size on PyMC's unconstrained scale.
        room = 1 + abs(x) + 3 * scales
        length = min(3 * length, 1 / max(abs(step / room).max(), 1))
        for _ in range(BACKTRACKS):
            new, likelihood = yield from levels_at(x + length * step)
            if new > level:
                break
            length /= 4
        else:
            break
        x, step, level = x + length * step, length * step, new
        fall = slope - (slope := (yield from move_to(x)))
        if (curvature := step @ fall) > 0:
            turned = inverse @ fall / curvature
            cross = np.outer(step, turned - step * (1 + fall @ turned) / curvature / 2)
            inverse -= cross + cross.T
        best = x if likelihood > reached[-1] else best
        reached.append(max(likelihood, reached[-1]))
        if len(reached) > STALLED and reached[-1] - reached[-1 - STALLED] < least_gain:
            break
    return best, reached[-1] - reached[0]
