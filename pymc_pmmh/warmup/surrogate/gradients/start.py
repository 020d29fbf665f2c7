"""The first surrogate: the quadratic at a point near the top of the approximate posterior."""

import math

import numpy as np

from pymc_pmmh.mcmc.residual import Residual
from pymc_pmmh.mcmc.surrogate import Surrogate, flat
from pymc_pmmh.mcmc.trajectories import standard_density, standardise, surrogate_posterior
from pymc_pmmh.warmup.constants import BENDS, CLOUD, LEAST_GAIN, RESCALING, TINY_STEP
from pymc_pmmh.warmup.surrogate.ascent import ascend
from pymc_pmmh.warmup.surrogate.gradients.fit import local_quadratic
from pymc_pmmh.warmup.surrogate.gradients.windows import points_seen
from pymc_pmmh.warmup.tuning_chain import Work


class _Slope:
    """The approximate posterior under no surrogate, so that its effects are non-centred."""

    def __init__(self, residual: Residual) -> None:
        self.residual, self.parameters = residual, residual.force.parameters
        self.target = surrogate_posterior(residual.force, flat(len(residual.force.warps)))

    def levels_at(self, x: np.ndarray) -> Work[tuple[float, float]]:
        standard_density(t := self.target, x)
        level, gradient = self.residual.evaluate(t)
        self.latest = gradient + t.result[1:]
        yield
        return level, level - float(t.point[-1]) - self.parameters.constrain(t.position)[0]

    def move_to(self, _: np.ndarray) -> Work[np.ndarray]:
        self.residual.anchor_here()
        yield
        return self.latest

    def scales(self, x: np.ndarray) -> Work[np.ndarray]:
        """The sd of each coordinate given the others, from a step that is neither lost nor wild."""
        first, scales = (yield from self.move_to(x)), 1.0 * ~self.parameters.discrete
        for i in np.flatnonzero(scales):
            step = math.copysign(TINY_STEP, first[i])
            for _ in range(8):
                yield from self.levels_at(x + step * (np.arange(len(x)) == i))
                if BENDS[0] < (bend := abs((self.latest[i] - first[i]) * step)) < BENDS[1]:
                    scales[i] = abs(step) / math.sqrt(bend)
                    break
                step *= 100 if bend <= BENDS[0] else 0.03
        return np.where(self.parameters.bounded, scales.clip(max=1), scales)


def first_surrogate(
    residual: Residual, position: np.ndarray, is_cold: bool, rng: np.random.Generator
) -> Work[tuple[Surrogate, np.ndarray] | None]:
    """With that point. None if the approximation fails there."""
    slope, hyper, x = _Slope(residual), residual.force.hyper, np.empty(len(position))
    t, size, gain = slope.target, len(position), np.inf
    standardise(t, position, x)
    least = np.dot(LEAST_GAIN, [1, size]) if is_cold else np.inf
    while (top := (yield from slope.levels_at(x))[0]) > -np.inf and gain > RESCALING * size:
        scales = yield from slope.scales(x)
        x, gain = yield from ascend(slope.levels_at, slope.move_to, x, scales * ~hyper, least)
        if hyper.any():  # Free, they would inflate the scale of effects, and overfit.
            freed, more = yield from ascend(slope.levels_at, slope.move_to, x, scales, least)
            x, gain = (freed, gain + more) if more > size else (x, gain)
    if not top > -np.inf:
        return None
    position, count = t.position.copy(), round(np.dot(CLOUD, [1, len(t.features)]))
    residual.seen.clear()
    for offset in rng.normal(0, TINY_STEP, (count, size)):
        yield from slope.levels_at(x + offset * scales)
    if len(residual.seen) <= len(t.features):
        return None
    cloud = points_seen(residual, t, np.array([own[1] for own in residual.seen]), count)
    return local_quadratic(cloud.features, cloud.slopes), position
